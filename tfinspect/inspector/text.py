"""Shapes, types and counts as the view prints them."""

from typing import Any

from tfinspect.record import Dump, Phase
from tfinspect.record.printing import number

Json = dict[str, Any]

PHASES: dict[Phase, str] = {
    "input": "Inputs",
    "weights": "Weights",
    "forward": "Forward",
    "loss": "Loss",
    "backward": "Backward",
    "update": "Update",
    "metric": "Metrics",
}
_SHORT_TYPES = (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c"))


def shape(dimensions: tuple[int, ...]) -> str:
    return "×".join(map(str, dimensions)) or "scalar"


def short_type(dtype: str) -> str:
    for long, short in _SHORT_TYPES:
        if dtype.startswith(long):
            return short + dtype.removeprefix(long)
    return dtype


def badges(dumps: list[Dump]) -> list[str]:
    """How many of each non-finite value the dumps hold between them."""
    counts = (
        ("NaN", sum(dump.summary.nan for dump in dumps)),
        ("+∞", sum(dump.summary.posinf for dump in dumps)),
        ("−∞", sum(dump.summary.neginf for dump in dumps)),
    )
    return [f"{label} {_count(count)}" for label, count in counts if count]


def op_label(dump: Dump) -> str:
    """Batch tensors and ruined weights go by their own names, and ops by their type."""
    is_fed = dump.op_type == "Placeholder"  # It has an input if a map of the pipeline made it.
    if dump.phase in ("input", "weights") and (is_fed or not dump.input_indexes):
        return dump.node.variable or dump.node_name
    return dump.op_type


def link_label(dump: Dump, beside: Dump | None) -> str:
    """A dump's short name, with its layer or phase where that is not the same as `beside`'s."""
    node = dump.node
    if node.variable:
        return node.variable
    if node.bookkeeping and dump.summary.size == 1 and dump.summary.min is not None:
        return f"{node.op_type} {number(dump.summary.min)}"
    label = op_label(dump)
    if node.layer and not (beside and beside.layer_path == node.layer_path):
        label = f"{dump.layer_label}/{label}"
    label += f":{dump.output_slot}" if dump.output_slot else ""
    if node.forward_op:
        return f"{label} (∇{node.forward_op})"
    is_plain = node.layer or (beside.phase == node.phase if beside else node.is_given)
    return label if is_plain else f"{label} ({node.phase})"


def _count(count: int) -> str:
    if count >= 1_000_000:
        return f"{count / 1e6:.1f}M"
    return f"{count // 1000}k" if count >= 10_000 else str(count)
