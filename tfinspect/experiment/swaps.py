"""The experiment that names a sample: a healthy row of the batch in the place of the suspects."""

from collections.abc import Iterable

from tfinspect.experiment.bench import Bench, Fault, Result
from tfinspect.experiment.changes import Rows, keeps_shapes
from tfinspect.record import Check, Trace


class Swaps:
    """The runs of one step with rows exchanged. Faults in the same rows share their runs."""

    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self._results: dict[Rows, Result] = {}

    def without(self, fault: Fault, rows: Iterable[int]) -> Check | None:
        """The check, if the fault is gone once these rows are. They must not be all the rows."""
        suspects, count = self._with_other_bad_rows(set(rows)), self.bench.row_count
        healthy = next(row for row in range(count) if row not in suspects)
        order = tuple(healthy if row in suspects else row for row in range(count))
        words = "with another row in its place"
        if len(suspects) > 1:
            words = "with other rows in their place"
        whole, fixed_shapes = (
            self._run(Rows(order)),
            [keeps_shapes(leaf.value) for leaf in self.bench.leaves],
        )
        # An eager step was recorded with its shapes, which another text or ragged row changes.
        is_mixed = any(fixed_shapes) and not all(fixed_shapes)
        for result in (whole, self._run(Rows(order, dense_only=True))) if is_mixed else (whole,):
            if result.cures(fault):
                return Check("sample", words, cured=True, sound=result.is_sound)
        is_stuck = (
            not (all(fixed_shapes) or self.bench.executable.is_compiled) and whole.ended_early
        )
        if is_stuck and self._moves_with(fault, suspects):
            return Check("sample", "with that row moved elsewhere", cured=True)
        return None

    def _with_other_bad_rows(self, suspects: set[int]) -> set[int]:
        """The stand-in must have no fault of its own, nor a value that another fault hid."""
        trace = self.bench.trace
        given = [birth for birth in trace.births if birth.source == "input"]
        for others in (trace.faults, given):
            joined = suspects.union(*(other.rows or () for other in others))
            suspects = joined if len(joined) < self.bench.row_count else suspects
        return suspects

    def _moves_with(self, fault: Fault, suspects: set[int]) -> bool:
        """Whether the fault follows these rows in a rotated batch, which keeps its shapes."""
        order = (*range(1, self.bench.row_count), 0)
        place = self.bench.trace.dumps[fault.dump].node.place
        before, after = (
            _rows_at(place, t) for t in (self.bench.trace, self._run(Rows(order)).trace)
        )
        return bool(before) and before <= suspects and before == {order[row] for row in after}

    def _run(self, rows: Rows) -> Result:
        if rows not in self._results:
            self._results[rows] = self.bench.run(rows)
        return self._results[rows]


def _rows_at(place: object, trace: Trace) -> set[int]:
    there = (fault for fault in trace.faults if trace.dumps[fault.dump].node.place == place)
    return {row for fault in there for row in fault.rows or ()}
