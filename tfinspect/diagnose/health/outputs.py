"""A model's output in a form or a shape that its loss does not expect."""

from collections.abc import Iterator

from tfinspect.diagnose import words
from tfinspect.diagnose.health.checkup import Checkup
from tfinspect.diagnose.health.comparisons import comparisons
from tfinspect.diagnose.health.sources import CLIPS, MOVES, PICKS, ancestry, source
from tfinspect.diagnose.roles import upstream
from tfinspect.record import Dump, Finding, Step
from tfinspect.record.ops import facts_of

PROBABILITY_MARGIN = 0.05
"""How far outside 0 to 1 an output must lie to count as a logit."""

_TAKE_LOGITS = frozenset(
    {"Softmax", "LogSoftmax", "SoftmaxCrossEntropyWithLogits"}
    | {"SparseSoftmaxCrossEntropyWithLogits"}
)
_KEEP_AXES = MOVES - {"Transpose"}


def logits_as_probabilities(checkup: Checkup) -> Iterator[Finding]:
    """A loss clips the output to between 0 and 1 and takes its log, but the output is no
    probability."""
    for step in checkup.steps:
        for log in step.dumps:
            if (log.op_type, log.phase) != ("Log", "loss"):
                continue
            if (output := _clipped_output(log)) is None:
                continue
            low, high = output.summary.min or 0.0, output.summary.max or 0.0
            if low < -PROBABILITY_MARGIN or high > 1 + PROBABILITY_MARGIN:
                has_activation = facts_of(output.op_type).gives is not None
                yield checkup.warning(
                    "output_mismatch",
                    "Logits into a loss for probabilities",
                    output,
                    f"The loss takes this output for probabilities, but it runs from {low:.3g} to "
                    f"{high:.3g}.",
                    "look at the last activation: make it a softmax or a sigmoid, or have none "
                    "and give the loss from_logits=True."
                    if has_activation
                    else "look at the loss: it needs from_logits=True, or else this layer needs a "
                    "softmax or a sigmoid.",
                    why="the loss clips the values to between 0 and 1 before it takes their log, "
                    "and a clipped value gets no gradient.",
                )


def _clipped_output(log: Dump) -> Dump | None:
    """The model's output behind a logarithm, if the loss clips it at 1 on the way."""
    line = ancestry(log, MOVES | CLIPS | {"Log", "AddV2"})
    limits = (
        dump.inputs[-1].summary.max or 0.0
        for dump in line
        if dump.op_type in ("Minimum", "ClipByValue") and dump.phase == "loss"
    )
    if not any(0.99 < limit <= 1 for limit in limits):
        return None
    first_clip = [dump for dump in line if dump.op_type in CLIPS and dump.phase == "loss"][-1]
    output = source(first_clip.inputs[0])
    if output.op_type == "RealDiv" and output.phase == "loss":  # p / sum(p)
        above, below = output.inputs
        output = source(above) if below.op_type == "Sum" else output
    return output if output.phase == "forward" and output.layer_path else None


def probabilities_as_logits(checkup: Checkup) -> Iterator[Finding]:
    """The result of a softmax or a sigmoid goes into an op that applies one itself."""
    step = checkup.latest
    for reader, given in _readers_of_logits(step):
        first = source(given, _KEEP_AXES)
        is_squashed = first.op_type == "Softmax" or (
            first.op_type == "Sigmoid" and reader.phase == "loss"
        )
        if not is_squashed or first.phase != "forward" or first.shape[-1:] != given.shape[-1:]:
            continue
        name = first.op_type.lower()
        # Keras's loss skips a last softmax and reads what went into it.
        again = [d for d in first.consumers if (d.op_type, d.phase) == ("Softmax", "forward")]
        second = again[0] if again else reader
        if second.phase == "loss":
            headline = "Probabilities into a loss for logits"
            message = f"The loss takes the output of this {name} for logits."
            fix = "look at this layer's activation: the loss needs the output without it."
        else:
            headline = "Softmax of a softmax"
            message = f"The output of this {name} goes into a second one{words.place_of(second)}."
            fix = "look at these two activations: only the last is needed."
        yield checkup.warning(
            "output_mismatch",
            headline,
            first,
            message,
            fix,
            why="logits that all lie between 0 and 1 make no outcome more than 2.72 times as "
            "likely as another, so the model can never be sure and the loss stays high.",
        )


def _readers_of_logits(step: Step) -> Iterator[tuple[Dump, Dump]]:
    """Each op that takes logits, with the tensor that it takes for them."""
    for dump in step.dumps:
        is_reader = dump.op_type in _TAKE_LOGITS and dump.phase in ("forward", "loss")
        if is_reader and dump.input_indexes and not dump.output_slot:
            yield dump, dump.inputs[0]
    for each in comparisons(step):
        takes_log = any(operand.op_type == "Log" for operand in each.term.inputs)
        if each.loss == "binary" and not takes_log:
            yield each.term, each.output


def broadcast(checkup: Checkup) -> Iterator[Finding]:
    """An op meets `(n, 1)` and `(n,)`, one from the batch and one from the model."""
    for step in checkup.steps:
        for dump in step.dumps:
            if dump.phase in ("loss", "metric") and (given := _paired_with_all(dump)):
                first, second = (operand.shape for operand in dump.inputs)
                what = "loss" if dump.phase == "loss" else "metric"
                yield checkup.warning(
                    "broadcast",
                    "Every row paired with every other",
                    dump,
                    f"In the {what}, shapes {first} and {second} give {dump.shape}. So each of "
                    f"the {dump.shape[0]} outputs meets every row of {given.node_name}, and not "
                    "only its own.",
                    f"look at the shape of {given.node_name}, which is {given.shape}: both sides "
                    "need the same number of axes here.",
                    why="broadcasting lines shapes up from their last axis, so the rows of one "
                    "side become columns.",
                )
                return  # Later ops on the same line only repeat it.


def _paired_with_all(dump: Dump) -> Dump | None:
    """The tensor of the batch whose rows this op pairs with all of the model's, if it does."""
    if len(dump.input_indexes) != 2 or len(dump.shape) < 2 or dump.shape[0] != dump.shape[1]:
        return None
    short, long = sorted(dump.inputs, key=lambda operand: len(operand.shape))
    rows = dump.shape[0]
    if facts_of(dump.op_type).flow != "each" or rows < 2 or long.shape[:2] != (rows, 1):
        return None
    if len(short.shape) != len(long.shape) - 1 or short.shape[0] != rows:
        return None
    # An axis that the loss adds itself, as in `a[:, None] - b`, asks for all the pairs.
    steps = ancestry(long, MOVES | PICKS)
    if any(
        step.phase == dump.phase and len(step.shape) > len(step.inputs[0].shape)
        for step in steps[:-1]
    ):
        return None
    through = MOVES | PICKS | {"Mul", "RealDiv", "AddV2", "Sub", "Log", "Log1p"}
    ends = [source(operand, through) for operand in (short, long)]
    given = [end for end in ends if end.node.is_given and end.shape[:1] == (rows,)]
    if len(given) != 1:
        return None
    other = long if given[0] is ends[0] else short
    return given[0] if any(d.phase == "forward" and d.layer for d in upstream([other])) else None
