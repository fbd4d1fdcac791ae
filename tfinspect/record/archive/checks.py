"""What a record must hold to, beyond its types. Breaking it would fail far from the file."""

import math
import re
from collections.abc import Sequence
from typing import TypeVar

from tfinspect.record import Birth, Harm, IndexFault, Trace

T = TypeVar("T")

_DTYPE = re.compile(r"b?float16|float32|float64|float[468]_e\w+|(?!b?float)\w+")


def at(items: Sequence[T], position: int | None) -> T:
    if position is None or not 0 <= position < len(items):
        raise ValueError(f"it refers to entry {position} of a list of {len(items)}")
    return items[position]


def check_trace(trace: Trace) -> None:
    for dump in trace.dumps:
        summary, node = dump.summary, dump.node
        counts = (summary.nan, summary.posinf, summary.neginf, summary.zero)
        fits = min(counts + dump.shape) >= 0 and sum(counts) <= summary.size
        if not fits or summary.size != math.prod(dump.shape) or not _DTYPE.fullmatch(dump.dtype):
            raise ValueError(f"{dump!r} does not fit its summary")
        if not math.isfinite(summary.min or 0) or not math.isfinite(summary.max or 0):
            raise ValueError(f"the finite values of {dump!r} have no finite range")
        if re.search("[{}]", f"{node.op_type}{node.forward_op}"):  # They go into format strings.
            raise ValueError(f"{dump!r} has no op's name")
        for index in dump.input_indexes:
            at(range(dump.index), index)
        for birth in dump.births:
            at(trace.births, birth)
    for number, born in enumerate(trace.births):
        for parent in born.parents:
            at(range(number), parent)
    faults: list[Birth | Harm | IndexFault] = [*trace.births, *trace.harms, *trace.index_faults]
    for fault in faults:
        at(trace.dumps, fault.dump)
