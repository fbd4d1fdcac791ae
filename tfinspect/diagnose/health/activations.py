"""Activations that no longer pass a signal on."""

from collections.abc import Iterator
from statistics import fmean

from tfinspect.diagnose.health.checkup import (
    Checkup,
    forward_ops_by_layer,
    root_mean_square,
)
from tfinspect.diagnose.roles import downstream
from tfinspect.record import Dump, Finding
from tfinspect.record.ops import facts_of

FEWEST_VALUES = 32
SATURATED_SLOPE = 0.05
SATURATING_INPUT = 8.0


def dead_relu(checkup: Checkup) -> Iterator[Finding]:
    """A layer's ReLU gives 0 for every unit and every sample."""
    for dumps in forward_ops_by_layer(checkup.latest, ("Relu", "Relu6")):
        size = sum(dump.summary.size for dump in dumps)
        if size < FEWEST_VALUES or any(d.summary.zero < d.summary.size for d in dumps):
            continue
        inputs = [operand.summary for dump in dumps for operand in dump.inputs]
        # An input of zeros is the work of a dead layer further up, or of a blank batch.
        if any(summary.peak > 0 for summary in inputs):
            highest = max(summary.max for summary in inputs if summary.max is not None)
            yield checkup.warning(
                "dead_relu",
                "Dead ReLU",
                dumps[0],
                f"All {size:,} of its outputs are 0, because no input is above {highest:.3g}. "
                "No signal and no gradient gets through.",
                "lower the learning rate, scale the inputs, check the bias initializer, "
                "or use leaky_relu.",
            )


def saturated_activation(checkup: Checkup) -> Iterator[Finding]:
    """A hidden sigmoid or tanh gets inputs so large that it is flat there."""
    if not any(dump.phase == "backward" for dump in checkup.latest.dumps):
        return  # A flat slope only hinders learning.
    for dumps in forward_ops_by_layer(checkup.latest, ("Sigmoid", "Tanh")):
        if sum(d.summary.size for d in dumps) < FEWEST_VALUES or not all(map(_is_finite, dumps)):
            continue
        slope = fmean(map(_relative_slope, dumps))
        scale = fmean(root_mean_square(dump.inputs[0].summary) for dump in dumps)
        if slope < SATURATED_SLOPE and scale >= SATURATING_INPUT and _is_hidden(dumps[-1]):
            yield checkup.warning(
                "saturated_activation",
                "Saturated activation",
                dumps[0],
                f"Its inputs are about {scale:.3g} in size, so the outputs sit at their limits. "
                f"The mean slope is {slope:.1%} of the steepest, and little gradient gets through.",
                "scale the inputs (keras.layers.Normalization), start from smaller weights, "
                "or use relu.",
            )


def _is_finite(dump: Dump) -> bool:
    return len(dump.inputs) == 1 and not dump.inputs[0].summary.non_finite


def _relative_slope(dump: Dump) -> float:
    """The mean slope of a tanh or a sigmoid, as a fraction of its steepest.

    The derivatives are 1 - y² and y - y², so their means follow from the summary of the output y.
    """
    square = root_mean_square(dump.summary) ** 2
    slope = 1 - square if dump.op_type == "Tanh" else 4 * ((dump.summary.mean or 0.0) - square)
    return max(slope, 0.0)


def _is_hidden(dump: Dump) -> bool:
    """Whether an activation is neither a gate nor the model's output.

    A confident output is meant to saturate, and so is a gate, as in an LSTM, swish or GELU.
    """
    near = [*dump.consumers, *(second for first in dump.consumers for second in first.consumers)]
    if any((d.op_type, d.phase, d.layer_path) == ("Mul", "forward", dump.layer_path) for d in near):
        return False
    later = downstream(dump, lambda other: other.phase == "forward")
    return any(facts_of(other.op_type).passes == "weighted" for other in later)
