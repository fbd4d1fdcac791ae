from array import array

import keras
import numpy as np

from tests.models import Apply, data, net, spoilt, watched_fit, watched_predict
from tfinspect.inspector.overview import curve, skips, timeline, validation
from tfinspect.record import Call


def test_a_long_history_is_thinned_and_keeps_its_spike():
    losses = np.ones(100_003)
    losses[54_321], losses[-1] = 1e6, np.nan
    thinned = curve(Call("fit", "net", losses=array("f", losses)))
    assert len(thinned["x"]) <= 600
    assert thinned["y"][thinned["x"].index(54_321)] == 1e6
    assert thinned["log"]


def test_every_skip_of_a_long_call_is_in_one_of_a_few_marks():
    skipped = sorted(np.random.default_rng(0).choice(100_000, 5000, replace=False).tolist())
    marks = skips(Call("fit", "net", step_count=100_000, skipped=skipped))
    assert len(marks) <= 300
    assert sum(mark["count"] for mark in marks) == 5000
    assert (marks[0]["first"], marks[-1]["last"]) == (skipped[0], skipped[-1])


def test_a_step_whose_nan_only_decided_an_argmax_is_not_drawn_as_healthy():
    model = keras.Sequential([Apply(lambda h: keras.ops.argmax(keras.ops.log(h), -1))])
    x, _ = spoilt(sample=9)
    x[27] = x[9]
    run = watched_predict(model, x, steps=[2, 3])
    errors = {step["number"]: step["error"] for step in timeline(run, run.calls[0])["steps"]}
    assert errors == {0: False, 1: True, 2: False, 3: True}


def test_many_validations_are_thinned_and_keep_their_worst():
    losses = dict.fromkeys(range(0, 50_000, 10), 1.0) | {12_340: 9.0}
    thinned = validation(Call("fit", "net", validation_losses=losses))
    assert len(thinned["x"]) <= 300
    assert thinned["y"][thinned["x"].index(12_340)] == 9


def test_the_views_are_told_of_a_validation_loss_that_comes_after_its_last_step():
    run = watched_fit(net(), *data(8))
    before = run.revision
    run.calls[0].validation_losses[0] = 1.0
    assert run.revision != before
