"""A run of many calls keeps only counts of the old ones."""

from collections.abc import Sequence

from tfinspect.record import Call
from tfinspect.store.shelf import Shelf

CALLS_WITH_HEALTHY_STEPS = 16
"""Apart from a run's first call, only so many of its latest keep their healthy steps and losses."""


def fold(old: Call, earlier: Sequence[Call], shelf: Shelf) -> bool:
    """Merge a call into an earlier one like it, unless it has a fault of its own.

    Gives whether nothing is left of it.
    """
    alike = [call for call in earlier if _kind_of(call) == _kind_of(old)]
    first = {kept.birth: kept.step for call in alike for kept in shelf.of(call) if kept.birth}
    own = shelf.of(old)
    if old.spoilt_by or old.skipped or any(kept.birth and kept.birth not in first for kept in own):
        return False
    for kept in own:
        shelf.remove(kept)
        if kept.birth:
            twin, count = first[kept.birth], 1 + old.repeats.get(kept.step.number, 0)
            twin.owner.repeats[twin.number] = twin.owner.repeats.get(twin.number, 0) + count
    if not alike or old.unwatched:
        return False
    alike[-1].folded_calls += 1 + old.folded_calls
    alike[-1].folded_steps += old.step_count + old.folded_steps
    return True


def _kind_of(call: Call) -> tuple[object, ...]:
    return call.kind, call.model, call.mode, call.validation, call.nested, call.gaps
