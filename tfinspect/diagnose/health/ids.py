"""Ids and class numbers that silently pick the wrong row, or none."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tfinspect.diagnose import words
from tfinspect.diagnose.health.checkup import Checkup
from tfinspect.diagnose.health.sources import (
    CLIPS,
    MOVES,
    PICKS,
    ancestry,
    batch_values,
    masked_fraction,
)
from tfinspect.record import Dump, Finding, summarise
from tfinspect.record.ops import facts_of

# Up to here, each dtype holds every whole number.
_EXACT = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24}


def rounded_ids(checkup: Checkup) -> Iterator[Finding]:
    """Ids pass through a float dtype that is too coarse to hold the largest of them."""
    for lookup in checkup.latest.dumps:
        if (found := _ids_and_rows(lookup)) is None:
            continue
        ids, rows = found
        line = ancestry(ids, MOVES | PICKS | CLIPS | {"Round"})
        narrow = [dump for dump in line if _EXACT.get(dump.dtype, rows) < rows - 1]
        # A position that was computed in floats, as in resampling, is no id.
        given = line[-1].phase == "input" or line[-1].op_type in ("ConcatV2", "Pack")
        if narrow and (given or "int" in line[-1].dtype):
            first = min(reversed(narrow), key=lambda dump: _EXACT[dump.dtype])
            where = f'in layer "{first.layer_label}"' if first.layer else f"in {first.node_name}"
            yield checkup.warning(
                "rounded_ids",
                "Rounded ids",
                lookup,
                f"The ids pass through {first.dtype} {where}, which holds every whole number only "
                f"up to {_EXACT[first.dtype]:,}, but there are {rows:,} to choose from. "
                "Larger ids are rounded, and pick a neighbour's row.",
                'give the ids an input of their own with dtype="int32", and keep them integers.',
            )


def _ids_and_rows(dump: Dump) -> tuple[Dump, int] | None:
    """For an op that looks ids up, those ids and how many different ones it takes."""
    if dump.phase not in ("forward", "loss") or len(dump.input_indexes) < 2:
        return None
    if dump.op_type == "OneHot":
        return dump.inputs[0], int(dump.inputs[1].summary.peak)
    facts = facts_of(dump.op_type)
    kind = facts.indexing and facts.indexing.kind
    if kind not in ("axis", "classes") and (kind, facts.variable) != ("rows", "read"):
        return None
    table, ids, *given_axis = dump.inputs
    axis = int(given_axis[0].summary.max or 0) if given_axis else -(kind == "classes")
    return (ids, table.shape[axis]) if -len(table.shape) <= axis < len(table.shape) else None


def one_hot_out_of_range(checkup: Checkup) -> Iterator[Finding]:
    """`one_hot` gets a class number from the batch for which it has no column."""
    for dump in (dump for step in checkup.steps for dump in step.dumps):
        if dump.op_type != "OneHot" or (found := _ids_and_rows(dump)) is None:
            continue
        ids, depth = found
        low, high = ids.summary.min or 0.0, ids.summary.max or 0.0
        line = ancestry(ids, MOVES | PICKS | {"AddV2", "Sub"})
        # Computed indices, such as an expert's slots, may be meant to fall off the end.
        if (low >= -1 and high < depth) or line[-1].phase != "input":
            continue
        readers = (reader for each in line for reader in each.consumers)
        if any(
            facts_of(d.op_type).passes == "test" and d.phase in ("forward", "loss") for d in readers
        ):
            continue  # The program tests the values, and so knows of its marker.

        if dump.phase == "loss" and masked_fraction(dump):
            continue
        rows = _stray_rows(ids, line[-1], depth)
        warning = checkup.warning(
            "index_out_of_range",
            "Index out of range",
            dump,
            f"one_hot of depth {depth} takes 0 to {depth - 1}, but gets "
            f"{int(high if high >= depth else low)}{words.in_rows(rows, None, dump.node.replica)}. "
            "An index outside that range silently becomes a row of zeros.",
            f"number the classes from 0, or make the depth at least {int(high) + 1}."
            if high >= depth
            else "number the classes from 0, and mark a missing one with -1.",
        )
        yield replace(warning, rows=rows)


def _stray_rows(ids: Dump, part: Dump, depth: int) -> tuple[int, ...] | None:
    """The rows of the batch at fault, if the ids are a part of it, or one column of that."""
    values = batch_values(part)
    if values is None:
        return None
    table = np.trunc(values.reshape(len(values), -1).astype(np.float64))
    columns = table.T[:, :, None] if ids.summary.size == len(table) else ()
    for candidate in (table, *columns):
        shifted = candidate + ((ids.summary.max or 0.0) - candidate.max())
        if summarise(shifted) == ids.summary:
            stray = (shifted < -1) | (shifted >= depth)
            return tuple(np.flatnonzero(stray.any(axis=1)).tolist())
    return None
