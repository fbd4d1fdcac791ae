"""An interrupt may come between any two lines of tfinspect."""

import contextlib
import itertools
import linecache
import os
import random
import re
import sys
import threading
from pathlib import Path

import pytest

import tfinspect
from tests.models import assert_identical, data, fit, is_finite, length_net, log_net, spoilt, state
from tfinspect import progress
from tfinspect.monitor.reporter import Reporter
from tfinspect.private import tf_private

PACKAGE = str(Path(tfinspect.__file__).parent)
ROUNDS = int(os.environ.get("TFINSPECT_INTERRUPTS", "10"))


@contextlib.contextmanager
def interrupted_at(moment, counted):
    """Raises at that line, of those that tfinspect runs outside a replay's inner loop.

    It waits for the next line if this one may release a lock. Python handles no signal just before
    that, and a lock left held would hang a later test's threads.
    """

    def on_line(frame, event, argument):
        if event == "line":
            counted.append(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}")
            if moment and len(counted) >= moment:
                line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
                if not re.match(r" *with [\w.]*_lock\b", line):
                    raise KeyboardInterrupt
        return on_line

    def on_call(frame, event, argument):
        file = frame.f_code.co_filename
        is_inner = any(part in file for part in ("/replay/", "/record/", "/diagnose/", "/graph/"))
        return on_line if file.startswith(PACKAGE) and not is_inner else None

    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("by_callback", [False, True])
def test_after_an_interrupt_at_any_moment_the_origin_is_found_and_restorable(
    by_callback, monkeypatch
):
    monkeypatch.setattr(Reporter, "_new_warnings", lambda self: [])  # It only reads, and is slow.
    listening = list(tf_private.op_callbacks_of_this_thread())
    x, y = data(96)
    x[75] = 0.0  # Step 9 ruins the weights, and step 10 shows it.
    model = length_net(optimizer="adam")
    model.optimizer.build(model.trainable_weights)
    watched_variables, start = [*model.variables, *model.optimizer.variables], state(model)

    def attempt(moment):
        for variable, value in zip(watched_variables, start, strict=True):
            variable.assign(value)
        callback, counted = tfinspect.Callback(), []
        interrupt = interrupted_at(moment, counted)
        with contextlib.suppress(KeyboardInterrupt), tfinspect.capture() as run, interrupt:
            fit(model, x, y, callbacks=[callback] if by_callback else [])
        return (callback.run if by_callback else run), counted

    attempt(None)
    lines, good = len(attempt(None)[1]), state(model)
    reached = 0
    for moment in random.Random(0).sample(range(lines // 2, lines), ROUNDS):
        run, counted = attempt(moment)
        assert set(tf_private.op_callbacks_of_this_thread()) <= set(listening), counted[-1]
        assert is_finite(model) or run.known_errors or run.unwatched, counted[-1]
        if not is_finite(model) or run.origin:
            reached += 1
            assert run.origin, counted[-1]
            assert (run.origin.step, run.origin.op_type) == (9, "Sqrt"), counted[-1]
            run.restore()
            assert_identical(state(model), good)
    assert reached > ROUNDS // 4


def test_the_seconds_counter_ends_with_the_function_that_waits(monkeypatch):
    monkeypatch.setattr(progress, "TICK_SECONDS", 0.01)

    def wait_that_never_leaves_its_block():
        block = progress.shown("waiting")
        block.__enter__()
        return block

    block = wait_that_never_leaves_its_block()
    (counter,) = (t for t in threading.enumerate() if t.name == "tfinspect-progress")
    counter.join(30)
    assert not counter.is_alive()
    block.__exit__(None, None, None)


def test_an_interrupted_restore_is_whole():
    x, y = data(96)
    x[75] = 0.0
    model = length_net(optimizer="adam")
    with tfinspect.capture(stop=False) as run:
        fit(model, x, y)
    ruined, counted = state(model), []
    with interrupted_at(None, counted):
        run.restore()
    good = state(model)
    writes = [n for n, line in enumerate(counted, 1) if line.startswith("variables.py")]
    for moment in writes[:: len(writes) // 40]:
        for variable, value in zip(
            [*model.variables, *model.optimizer.variables], ruined, strict=True
        ):
            variable.assign(value)
        with contextlib.suppress(KeyboardInterrupt), interrupted_at(moment, []):
            run.restore()
        assert_identical(state(model), good if is_finite(model) else ruined)


def test_an_interrupt_while_the_good_weights_are_picked_loses_no_step():
    x, y = data(32)
    x[11] = 0.0
    with tfinspect.capture() as run:
        fit(length_net(), x, y)
    step, counted = run.origin.recorded, []
    with interrupted_at(None, counted):
        assert run.source.shelf.keep_sound(step.owner, step.number) is step
    for moment in range(1, len(counted)):
        with contextlib.suppress(KeyboardInterrupt), interrupted_at(moment, []):
            run.source.shelf.keep_sound(step.owner, step.number)
        assert step in run.steps, counted[moment - 1]


def test_an_interrupt_as_keras_loop_returns_loses_none_of_its_steps(monkeypatch):
    call, executions = tf_private.call_function, itertools.count()

    def interrupted(*arguments):
        results = call(*arguments)
        if next(executions) == 1:
            raise KeyboardInterrupt
        return results

    monkeypatch.setattr(tf_private, "call_function", interrupted)
    with pytest.raises(KeyboardInterrupt), tfinspect.capture() as run:
        fit(log_net(steps_per_execution=4), *spoilt(6 * 8 + 3, 160))
    assert run.calls[0].step_count == 8
    assert (run.origin.step, run.origin.samples) == (6, (51,))
