"""Which steps of a window went wrong. The step here adds a number to a variable."""

import math

import pytest
import tensorflow as tf

from tfinspect.execute.compiled import router
from tfinspect.execute.job import Single
from tfinspect.execute.variables import Variables, non_finite
from tfinspect.monitor import locate, symptoms
from tfinspect.monitor.window import Position, Ran, Window

NAN, INF = math.nan, math.inf


def window_of(steps, edits=None, edited_since=(), real_results=None):
    """Each step is what it adds to the variable, and what it adds to its result."""
    total = tf.Variable(0.0, name="total")

    @tf.function
    def step(added, shown):
        before = total.read_value()
        total.assign_add(added)
        return tf.where(tf.math.is_finite(before), before, 0.0) + shown

    known, ran, signs, start = Variables(), [], {}, {"total": tf.constant(0.0)}
    for number, pair in enumerate(steps):
        args = tuple(map(tf.constant, pair))
        concrete = router.trace(step, args, {})
        job = router.Router(step, "function", None).job(concrete, args, {}, args, {"x": args})
        known.add(job.variables.values())
        edit = {"total": tf.constant(edits[number])} if number in (edits or {}) else {}
        known.write(edit)
        outputs = [Single(job).run(with_increments=False)]
        if number in (real_results or {}):
            outputs = [tf.constant(real_results[number])]
        position, group = Position(number, None, 0, number), range(number, number + 1)
        ran.append(Ran(job, position, edit, False, group, outputs, {}))
        if sign := symptoms.sign_in(job, outputs):
            signs[number] = sign
    for value in edited_since:
        total.assign(value)
    spoilt = non_finite(known.read(["total"]))
    return Window(known, start, ran, signs, spoilt, frozenset(["total"] if edited_since else []))


def found(window):
    return [
        (
            fault.moment.position.number,
            [harm.name for harm in fault.symptom.harms],
            float(fault.moment.snapshot.variables["total"]),
        )
        for fault in locate.faults(window)
    ]


OK = (1.0, 0.0)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([OK, OK, OK], []),
        ([OK, (1.0, NAN), OK, (1.0, INF)], [(1, [""], 1.0), (3, [""], 3.0)]),
        ([OK, OK, (NAN, 0.0), OK, OK], [(2, ["total"], 2.0)]),
        ([OK, OK, (INF, 0.0)], [(2, ["total"], 2.0)]),
        ([OK, (NAN, NAN), OK], [(1, ["", "total"], 1.0)]),
    ],
    ids=["healthy", "two results", "silent", "silent in the last step", "both"],
)
def test_each_fault_comes_with_the_variables_from_before_it(steps, expected):
    assert found(window_of(steps)) == expected


def test_what_was_written_between_steps_is_applied():
    assert found(window_of([OK, OK, OK, (NAN, 0.0)], edits={2: 50.0})) == [(3, ["total"], 51.0)]


def test_a_value_that_was_written_from_outside_is_no_steps_fault():
    assert found(window_of([OK, OK, OK], edits={1: NAN})) == []
    assert found(window_of([OK, OK], edited_since=[NAN])) == []


def test_a_later_write_does_not_excuse_the_step():
    assert found(window_of([OK, (NAN, 0.0)], edited_since=[NAN])) == [(1, ["total"], 1.0)]


@pytest.mark.parametrize(
    ("real", "exact", "drifted"), [(1.0, True, False), (1.0001, False, False), (7.0, False, True)]
)
def test_the_run_forward_is_compared_with_the_real_results(real, exact, drifted):
    (fault,) = locate.faults(window_of([OK, OK, (NAN, NAN), OK], real_results={1: real}))
    assert (fault.moment.position.number, fault.moment.exact) == (2, exact)
    assert fault.symptom.drifted == drifted
