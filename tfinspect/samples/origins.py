"""Find the op of a pipeline's map that made a non-finite value with which a batch arrived."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfinspect.execute import batch
from tfinspect.execute.stages import Maps, MapsRun
from tfinspect.record import Array, Birth, as_real
from tfinspect.record.ops import facts_of
from tfinspect.replay.recorder import Recorder
from tfinspect.samples.grid import Grid
from tfinspect.samples.lots import Feed
from tfinspect.samples.pipeline import facts

_DRAWS_MOST = 24
_VALUES_MOST = 64 << 20


class Origin(NamedTuple):
    """Where in some maps the value is born."""

    run: MapsRun
    birth: Birth
    place: Hashable
    dump_count: int
    born_in: Array | None
    """The tensor of the birth, or the row's share of it."""
    operand: float | None
    """The value that the op could not take, if one of its operands can be singled out."""


class Unknown(NamedTuple):
    """Neither a map nor the row's own record could be shown to have made it."""

    sentence: str


SPREAD = Unknown("A map on the whole batch brought the value from another row.")
_BY_CHANCE = Unknown("A map of the pipeline is random, and did not give this value again.")
_UNSEEN = Unknown("The value may have been made by a map that could not be replayed.")


class Origins:
    """Each chain of maps is parsed once."""

    def __init__(self) -> None:
        self._maps: dict[Hashable, Maps] = {}

    def of(
        self, feeds: Sequence[Feed], is_complete: bool, arrived: Array, row: int
    ) -> Origin | Unknown | None:
        """`arrived` is the row as the step got it. `None` says that the value was in the record."""
        wanted = np.asarray(arrived)
        for chain, element in reversed(feeds):
            feed = Feed(chain, element if chain.is_batched else _with_first(element, row))
            is_random = any(map(facts.may_differ, chain.functions))
            tries = (self._replay(feed, wanted, is_random) for _ in range(_DRAWS_MOST))
            found = next(filter(None, tries), None) if is_random else next(tries)
            if found is None:
                if is_random and any(map(facts.can_make_nan, chain.functions)):
                    return _BY_CHANCE
            elif not chain.is_batched and 0 not in (found.birth.rows or [0]):
                return SPREAD
            elif found.birth.source != "input":
                return found
            elif found.born_in is not None:
                wanted = found.born_in
        return None if is_complete else _UNSEEN

    def _replay(self, feed: Feed, wanted: Array, is_random: bool) -> Origin | None:
        """If the maps give the wanted value, where it is born, be that in what went into them."""
        functions, is_batch = feed.chain.functions, not feed.chain.is_batched
        if functions not in self._maps:
            self._maps[functions] = Maps([function.concrete for function in functions])
        maps, recorder, draws = self._maps[functions], Recorder(_VALUES_MOST), dict[Hashable, Any]()
        record = maps.snapshot(feed.element, functions[0].takes, is_batch)

        def rows_of(serial: int) -> Sequence[Any]:
            array = recorder.values.get(serial)
            return list(array) if array is not None and is_batch and array.ndim else [array]

        for harm in maps.replay(record, draws, recorder):
            if harm.role != "output" or harm.dump is None:
                continue
            if not any(_is_alike(made, wanted, is_random) for made in rows_of(harm.dump)):
                continue
            births = [recorder.births[number] for number in recorder.drafts[harm.dump].births]
            roots = [recorder.births[b.parents[0]] if b.parents else b for b in births]
            birth = min(roots, key=lambda root: (0 not in (root.rows or [0]), root.dump))
            run, node = MapsRun(maps, record, draws, harm.dump), recorder.drafts[birth.dump].node
            born_in, operand = rows_of(birth.dump)[0], _operand_at_fault(birth, node.op_type)
            return Origin(run, birth, node.place, recorder.serial, born_in, operand)
        return None


def _operand_at_fault(birth: Birth, op_type: str) -> float | None:
    accepts = facts_of(op_type).accepts
    if accepts is not None and accepts.operand < len(birth.operands):
        return birth.operands[accepts.operand]
    return birth.operands[0] if len(birth.operands) == 1 else None


def _with_first(element: Any, row: int) -> Any:
    """The batch with this row in front, since a birth tells of its first element."""
    grid = Grid.of(element, batch.row_count({"all": element}))
    return grid.with_rows(grid, [row, 0], at=[0, row]).data if 0 < row < grid.size else element


def _is_alike(made: Array | None, wanted: Array, is_random: bool) -> bool:
    """Whether they have as many non-finite elements, where chance has no part in that."""
    if made is None:
        return True  # It was too large to keep.
    holes, others = (~np.isfinite(as_real(np.asarray(array))) for array in (made, wanted))
    return bool(holes.any() and (is_random or holes.sum() == others.sum()))
