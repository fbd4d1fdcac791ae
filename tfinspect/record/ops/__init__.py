"""The table of ops: all that tfinspect knows about each of TensorFlow's op types.

Other code asks `facts_of(op_type)` and does not keep lists of op names. `facts.py` says what each
fact means, `table.py` has the rows, and `tests/record/test_ops.py` checks them against the kernels.
"""

import re
from dataclasses import replace
from functools import lru_cache

from tfinspect.record.ops.facts import Accepts, Failure, Flow, Indexing, OpFacts, Passes
from tfinspect.record.ops.table import FAMILIES, OPS

__all__ = [
    "OPS",
    "Accepts",
    "Failure",
    "Flow",
    "Indexing",
    "OpFacts",
    "Passes",
    "facts_of",
    "spoken",
]


@lru_cache(maxsize=4096)
def facts_of(op_type: str) -> OpFacts:
    """An op's own row, with the facts of each family that it belongs to."""
    facts = OPS.get(op_type, OpFacts())
    for pattern, shared in FAMILIES.items():
        if re.search(pattern, op_type):
            facts = replace(facts, **shared)
    return facts


def spoken(op_type: str) -> str:
    """An op's type or, if users would not know that, what they wrote to get the op."""
    return facts_of(op_type).python_api or op_type
