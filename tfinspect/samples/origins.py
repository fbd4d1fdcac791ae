"""Find the op of a pipeline's map that made a non-finite value with which a batch arrived."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfinspect.execute import batch
from tfinspect.execute.stages import Maps, MapsRun
from tfinspect.record import Array, Birth, as_real
from tfinspect.record.ops import facts_of
from tfinspect.replay.recorder import Recorder
from tfinspect.samples import maps
from tfinspect.samples.grid import Grid
from tfinspect.samples.lots import MapInput

_DRAWS_MOST = 24
_VALUES_MOST = 64 << 20


class Origin(NamedTuple):
    """The op in a pipeline's maps at which a NaN or an infinity is born, and a replay of them."""

    run: MapsRun
    birth: Birth
    place: Hashable
    """Equal for two values that are born at the same op."""
    dump_count: int
    """How many dumps the replay of the maps has."""
    born_in: Array | None
    """The tensor in which it is born. Where the maps take batches, only the row's part of that."""
    operand: float | None
    """The value that the op could not take, if one of its operands can be singled out."""
    note: str | None
    """A sentence on how the maps' replay differs from the step, if it does."""


class Unknown(NamedTuple):
    """Says that neither a map nor the row's own record could be shown to have made the value."""

    sentence: str


SPREAD = Unknown("A map on the whole batch brought the value from another row.")
_BY_CHANCE = Unknown("A map of the pipeline is random, and did not give this value again.")
_UNSEEN = Unknown("The value may have been made by a map that could not be replayed.")
_REBUILT = (
    "The pipeline's maps were replayed on a rebuilt batch, not on the one that failed. Its row 0 "
    "is the record of the row at fault, and its other rows may be other records."
)


class Origins:
    """Replays a row's maps, from the last to the first, to find where its bad value was born.

    It keeps each series of maps that it has parsed, so use one for all the rows of a call.
    """

    def __init__(self) -> None:
        self._parsed: dict[Hashable, Maps] = {}

    def of(
        self, feeds: Sequence[MapInput], is_complete: bool, arrived: Array
    ) -> Origin | Unknown | None:
        """`arrived` is the row as the step got it. `None` says that the value was in the record.

        `is_complete` says whether `feeds` has all the maps that can have made the value.
        """
        wanted = np.asarray(arrived)
        for feed in map(_with_row_in_front, reversed(feeds)):
            functions = feed.maps.functions
            is_random = any(map(maps.is_random, functions))
            tries = range(_DRAWS_MOST if is_random else 1)
            found = next(filter(None, (self._replay(feed, wanted, is_random) for _ in tries)), None)
            if found is None:
                if is_random and any(map(maps.can_make_nan, functions)):
                    return _BY_CHANCE
                is_complete = is_complete and not feed.maps.can_mix_rows
            elif feed.maps.on_batches and 0 not in (found.birth.rows or [0]):
                return SPREAD
            elif found.birth.source != "input":
                return found
            elif found.born_in is not None:
                wanted = found.born_in
        return None if is_complete else _UNSEEN

    def _replay(self, feed: MapInput, wanted: Array, is_random: bool) -> Origin | None:
        """If the maps give the wanted value, where it is born. That may be in their argument."""
        functions, is_batch = feed.maps
        if functions not in self._parsed:
            self._parsed[functions] = Maps([function.concrete for function in functions])
        parsed, recorder = self._parsed[functions], Recorder(_VALUES_MOST)
        record = parsed.snapshot(
            feed.element, functions[0].takes, feed.maps.argument_names, is_batch
        )
        draws: dict[Hashable, Any] = {}

        def rows_of(serial: int) -> Sequence[Any]:
            array = recorder.values.get(serial)
            return list(array) if array is not None and is_batch and array.ndim else [array]

        for harm in parsed.replay(record, draws, recorder):
            if harm.role != "output" or harm.dump is None:
                continue
            if not any(_is_alike(made, wanted, is_random) for made in rows_of(harm.dump)):
                continue
            births = [recorder.births[number] for number in recorder.drafts[harm.dump].births]
            roots = [recorder.births[b.parents[0]] if b.parents else b for b in births]
            birth = min(roots, key=lambda root: (0 not in (root.rows or [0]), root.dump))
            node = recorder.drafts[birth.dump].node
            return Origin(
                MapsRun(parsed, record, draws, harm.dump),
                birth,
                node.place,
                recorder.serial,
                born_in=rows_of(birth.dump)[0],
                operand=_operand_at_fault(birth, node.op_type),
                note=_REBUILT if is_batch else None,
            )
        return None


def _operand_at_fault(birth: Birth, op_type: str) -> float | None:
    accepts = facts_of(op_type).accepts
    if accepts is not None and accepts.operand < len(birth.operands):
        return birth.operands[accepts.operand]
    return birth.operands[0] if len(birth.operands) == 1 else None


def _with_row_in_front(feed: MapInput) -> MapInput:
    """A birth tells of its first element, so the row that is asked about changes places with 0."""
    if not feed.row:
        return feed
    grid = Grid.of(feed.element, batch.row_count({"element": feed.element}))
    if feed.row >= grid.size:
        return feed
    return MapInput(feed.maps, grid.with_rows(grid, [feed.row, 0], at=[0, feed.row]).data, 0)


def _is_alike(made: Array | None, wanted: Array, is_random: bool) -> bool:
    """Whether both have the same number of non-finite elements. For random maps, any number."""
    if made is None:
        return True  # It was too large to keep.
    holes, others = (~np.isfinite(as_real(np.asarray(array))) for array in (made, wanted))
    return bool(holes.any() and (is_random or holes.sum() == others.sum()))
