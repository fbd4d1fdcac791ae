"""Find where a loss compares the model's output with the labels.

A loss is known by its ops and not by its name, which is the user's to choose and is missing from
an eager step.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from tfinspect.diagnose.health.sources import CLIPS, MOVES, source
from tfinspect.record import Dump, Step

Loss = Literal["distance", "binary", "categorical", "sparse", "divergence", "hinge"]

_CLIPPED = MOVES | CLIPS
_SIZES = frozenset({"Square", "Abs", "Pow", "Mul", "RealDiv"})


class LossTerm(NamedTuple):
    """One place at which a loss of a known kind brings labels and output together."""

    loss: Loss
    term: Dump
    """The result of the op in which the two meet."""
    labels: Dump
    output: Dump
    """For a cross-entropy, the logits if Keras has them."""


def comparisons(step: Step) -> Iterator[LossTerm]:
    """All such places in a step."""
    for term in step.dumps:
        if term.phase != "loss" or term.output_slot or len(term.input_indexes) != 2:
            continue
        first, second = term.inputs
        if term.op_type == "SoftmaxCrossEntropyWithLogits":
            yield LossTerm("categorical", term, second, first)
        elif term.op_type == "SparseSoftmaxCrossEntropyWithLogits":
            yield LossTerm("sparse", term, second, first)
        elif term.op_type == "Mul":
            yield from _products(term, first, second)
            yield from _products(term, second, first)
        elif term.op_type == "SquaredDifference" or (term.op_type == "Sub" and _is_error(term)):
            if first.op_type == second.op_type == "Log":  # The mean squared logarithmic error.
                first, second = (source(d, _CLIPPED | {"Log", "AddV2"}) for d in term.inputs)
            for labels, output in ((first, second), (second, first)):
                if source(labels).phase == "input":
                    yield LossTerm("distance", term, labels, output)


def label_source(labels: Dump) -> Dump:
    """Where the labels come from, before any smoothing."""
    return source(labels, MOVES | {"Mul", "AddV2"})


def _is_error(difference: Dump) -> bool:
    """Whether the loss goes on to take the size of this difference, as by squaring it."""
    return any(d.phase == "loss" and d.op_type in _SIZES for d in difference.consumers)


def _products(term: Dump, factor: Dump, other: Dump) -> Iterator[LossTerm]:
    """The losses in which `factor` is made from the labels, and `other` from the output."""
    if other.op_type == "Log":
        inner = source(other, _CLIPPED | {"Log"})
        labels = source(factor, _CLIPPED | {"Neg"})
        if labels.op_type == inner.op_type == "Sub":  # (1 - y) * log(1 - p)
            if _is_complement(labels) and _is_complement(inner):
                yield LossTerm("binary", term, labels.inputs[1], source(inner.inputs[1], _CLIPPED))
        elif inner.op_type == "RealDiv" and len(inner.inputs) == 2:
            above, below = inner.inputs
            if below.op_type == "Sum" and above in below.inputs:  # y * log(p / sum(p))
                yield LossTerm("categorical", term, labels, above)
            elif above is factor:  # y * log(y / p)
                yield LossTerm("divergence", term, labels, source(below, _CLIPPED))
    elif source(other, MOVES | {"Neg"}).op_type == "Softplus":  # (1 - y) * log_sigmoid(-z)
        labels = source(factor, MOVES | {"Neg"})
        if labels.op_type == "Sub" and _is_complement(labels):
            logits = source(other, MOVES | {"Neg", "Softplus"})
            yield LossTerm("binary", term, labels.inputs[1], logits)
    elif label_source(factor).phase == "input":
        for difference in (d for d in term.consumers if d.op_type == "Sub"):
            for later in difference.consumers:
                if any(d.op_type == "Log1p" for d in later.inputs):  # ... - x * y + log1p(...)
                    yield LossTerm("binary", later, factor, other)
                elif later.op_type == "Maximum" and _is_complement(difference):  # 1 - y * p
                    yield LossTerm("hinge", later, factor, other)


def _is_complement(difference: Dump) -> bool:
    """Whether it is `1 - x`."""
    inputs = difference.inputs
    return len(inputs) == 2 and inputs[0].summary.min == inputs[0].summary.max == 1
