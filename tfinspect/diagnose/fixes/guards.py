"""Remedies at the failing op itself, which several causes share."""

from tfinspect.diagnose import words
from tfinspect.diagnose.case import Case
from tfinspect.record import IndexFault


def guard(case: Case) -> str:
    """How to make the failing op take the value."""
    how = case.accepts.guard
    if case.operand == 0 and any(dump.op_type == "Sqrt" for dump in case.dumps[:-1]):
        # A guard after the root would leave its infinite slope in the gradient.
        return "add a small constant under the root, as in sqrt(x + {tiny})"
    if "divide" in how:
        return f"divide with {how}"
    return f"bound the operand with {how}" if how else "clip the operand"


def index(case: Case) -> str:
    """How to bring an index or a label into range."""
    of_segments = isinstance(case.fault, IndexFault) and case.fault.of_segments
    noun = words.index_noun(case.failing, of_segments)
    if noun == "label" and _is_marker(case):
        return (
            f"if {words.number(case.operand)} marks a missing label, give the loss "
            f"ignore_class={words.number(case.operand)}. Otherwise number the classes from 0"
        )
    if case.operand < 0:
        return f"replace negative values, such as a marker for a missing {noun}, first"
    size = {"segment id": "num_segments", "label": "the output layer"}.get(noun, "the table")
    least = words.number(case.operand + 1)
    plural = "indices" if noun == "index" else f"{noun}s"
    return (
        f"number the {plural} from 0 and map strays into range, "
        f"or make {size} at least {least} in size"
    )


def _is_marker(case: Case) -> bool:
    """Whether a label is one of the usual stand-ins for none, such as -1, -100 or 255."""
    fault = case.fault
    classes = fault.bound if isinstance(fault, IndexFault) else case.failing.inputs[0].shape[-1]
    return case.operand < 0 or (case.operand == 255 and classes < 255)
