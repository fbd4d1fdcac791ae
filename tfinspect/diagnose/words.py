"""Small phrases that many messages share."""

import math
from collections.abc import Sequence

from tfinspect.record import Dump, Evidence, Harm, Phase, Step
from tfinspect.record.ops import facts_of, spoken

_PHASES: dict[Phase, str] = {
    "input": "in the input",
    "weights": "in the weights",
    "forward": "forward pass",
    "loss": "in the loss",
    "backward": "backward pass",
    "update": "weight update",
    "metric": "in a metric",
}
_LISTED_MOST = 4


def number(value: float) -> str:
    """A number as a verdict prints it, with four digits unless it needs more."""
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "+inf" if value > 0 else "-inf"
    if 0 < abs(abs(value) - 1) < 1e-4:  # Just outside a range such as that of acos.
        return f"{value:.8g}"
    return f"{value + 0.0:.4g}" if abs(value) >= 1e6 or value % 1 else str(int(value))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(noun: str, items: Sequence[object]) -> str:
    """A short list in words: `row 5`, `rows 3 and 6`, `rows 0, 1, 2 and 9 more`."""
    words = [str(item) for item in items[:_LISTED_MOST]]
    if len(items) > _LISTED_MOST:
        words[-1] = f"{len(items) - _LISTED_MOST + 1:,} more"
    joined = words[0] if len(words) == 1 else f"{', '.join(words[:-1])} and {words[-1]}"
    if not noun:
        return joined
    return f"{noun}s {joined}" if len(items) > 1 else f"{noun} {joined}"


def sentence(*clauses: str | None) -> str:
    text = "; ".join(clause for clause in clauses if clause)
    return text and f"{text[0].upper()}{text[1:]}."


def title(what: str, step: Step, phase: Phase | None) -> str:
    call: str = "validation" if step.owner.validation else step.call
    call = "scan" if step.owner.scan else call
    call = f"function {step.owner.model}" if call == "function" else call
    epoch = "" if step.epoch is None else f" (epoch {step.epoch})"
    return f"{what} in {call}, step {step.number}{epoch}" + (f", {_PHASES[phase]}" if phase else "")


def samples(evidence: Evidence) -> str:
    if evidence.samples is None:
        return ""
    labels = f", {listed('index label', evidence.labels)}" if evidence.labels else ""
    return listed("sample", evidence.samples) + labels


def in_rows(rows: Sequence[int] | None, evidence: Evidence | None, replica: int | None) -> str:
    """Where in the batch a fault is, as ` in row 5 of the batch (sample 21)`, or empty."""
    where = f" in {listed('row', rows)} of the batch" if rows else ""
    if rows and evidence and evidence.samples:
        where += f" ({samples(evidence)})"
    return where + ("" if replica is None else f" on replica {replica}")


def in_columns(evidence: Evidence) -> str:
    """Where in the data a fault is, as `column "age" of x`."""
    columns = [f'"{c}"' if isinstance(c, str) else c for c in evidence.columns or ()]
    if not columns or (len(columns) == 1 and f"[{columns[0]}]" in (evidence.part or "")):
        return evidence.part or "the input"
    return f"{listed('channel' if evidence.of_image else 'column', columns)} of {evidence.part}"


def op_of(dump: Dump) -> str:
    """An op as a verdict names it: `Log`, `the gradient of Log`."""
    if dump.node.forward_op == "IdentityN":
        return "a custom gradient"
    forward = dump.node.forward_op
    return f"the gradient of {spoken(forward)}" if forward else spoken(dump.op_type)


def in_layer(dump: Dump) -> str:
    """Where an op is, as ` in layer "dense"` or ` in the loss`, or empty."""
    if dump.layer:
        return f' in layer "{dump.layer_label}"'
    return f" in the {dump.phase}" if dump.phase in ("loss", "update", "metric") else ""


def place_of(dump: Dump) -> str:
    """The same, followed by the user's line in brackets."""
    return in_layer(dump) + (f" ({dump.node.site})" if dump.node.site else "")


def is_optimizer_state(read: Dump) -> bool:
    return read.layer_path is None and any(d.phase == "update" for d in read.consumers)


def variable(read: Dump) -> str:
    noun = "the optimizer's state" if is_optimizer_state(read) else "the weight"
    return f'{noun} "{read.node.variable}"'


def index_noun(dump: Dump, of_segments: bool = False) -> str:
    indexing = facts_of(dump.op_type).indexing
    kind = indexing and indexing.kind
    if of_segments or kind == "segments":
        return "segment id"
    return "label" if kind == "classes" else "index"


def extent(evidence: Evidence) -> str | None:
    """How much of the data is affected, as `3 of 500 samples (0.6%) have a 0`."""
    if not evidence.affected or not evidence.total:
        return None
    share = (
        f" ({evidence.affected / evidence.total:.1%})"
        if evidence.total < 2000 * evidence.affected
        else ""
    )
    verb = "has" if evidence.affected == 1 else "have"
    return f"{evidence.affected:,} of {evidence.total:,} samples{share} {verb} {evidence.condition}"


def deciding_op(op_type: str) -> str:
    """What users call an op that makes a number of a NaN: `argmax`, `a ReLU`."""
    return facts_of(op_type).makes_number_of_nan or op_type


def harmed(harms: Sequence[Harm]) -> str:
    """What a value reached, as `the loss and 4 weights`."""
    parts = []
    for harm in harms:
        if harm.role == "metric":
            parts.append(f'the metric "{harm.name}"')
        elif harm.role == "decision":
            parts.append(deciding_op(harm.name))
        elif harm.role == "check":
            parts.append(facts_of(harm.name).check or harm.name)
        elif not harm.ruins:
            parts.append({"output": "the result"}.get(harm.role, f"the {harm.role}"))
    for role, noun in (("weight", "weight"), ("optimizer", "optimizer variable")):
        names = [harm.name for harm in harms if harm.role == role]
        if names:
            parts.append(
                f'the {noun} "{names[0]}"' if len(names) == 1 else counted(len(names), noun)
            )
    return listed("", list(dict.fromkeys(parts)))


def limit(dtype: str) -> str:
    if not dtype.startswith(("float", "bfloat")):
        return f"the range of {dtype}"
    import ml_dtypes  # It takes a second to load.

    largest = ml_dtypes.finfo(dtype).max  # type: ignore[no-untyped-call]
    return f"the {dtype} limit of {number(float(largest))}"
