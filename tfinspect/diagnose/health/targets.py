"""Outputs, labels and losses that do not suit each other."""

import math
from collections.abc import Iterator

import numpy as np

from tfinspect.diagnose.health.checkup import Checkup
from tfinspect.diagnose.health.comparisons import Comparison, comparisons, label_source
from tfinspect.diagnose.health.sources import MOVES, ancestry, batch_values, masked_share, source
from tfinspect.diagnose.roles import downstream
from tfinspect.diagnose.words import number
from tfinspect.record import Array, Dump, Finding

TARGET_MARGIN = 0.1
UNREACHABLE_SHARE = 0.1
# Labels are smoothed by hand too, and a GAN's get noise on purpose.
LABEL_MARGIN = 0.25
SUM_MARGIN = 0.15
ROUNDING = 1e-3

_RANGES = {
    **dict.fromkeys(("Sigmoid", "Softmax"), (0.0, 1.0)),
    **dict.fromkeys(("Tanh", "Softsign"), (-1.0, 1.0)),
    **dict.fromkeys(("Relu", "Softplus", "Exp"), (0.0, math.inf)),
    "Relu6": (0.0, 6.0),
    "Elu": (-1.0, math.inf),
    "Selu": (-1.76, math.inf),
}
# The lowest label that each loss takes, and what it asks for. The highest is 1.
_LABELS = {
    "binary": (0, "Binary cross-entropy needs labels from 0 to 1"),
    "divergence": (0, "The KL divergence needs probabilities from 0 to 1"),
    "hinge": (-1, "The hinge loss needs labels of -1 and 1, or of 0 and 1"),
}


def output_mismatch(checkup: Checkup) -> Iterator[Finding]:
    for step in checkup.steps:
        compared = list(comparisons(step))
        # A cross-entropy takes the softmax of its logits itself.
        logits = [c.output for c in compared if c.loss in ("categorical", "sparse")]
        heads = [*filter(_is_last_softmax, step.dumps), *logits]
        if single := next((head for head in heads if head.shape[-1:] == (1,)), None):
            yield checkup.warning(
                "output_mismatch",
                "Softmax over one unit",
                source(single),
                "A softmax over a single unit gives 1 for every sample, whatever the weights.",
                "use a sigmoid with binary_crossentropy, or one unit for each class.",
            )
        for comparison in compared:
            if comparison.loss == "distance" and not single:
                yield from _unreachable_targets(checkup, comparison)


def _is_last_softmax(dump: Dump) -> bool:
    """Attention over a single key also has a softmax of one unit, but further ops read that."""
    if (dump.op_type, dump.phase, dump.shape[-1:]) != ("Softmax", "forward", (1,)):
        return False
    later = downstream(dump, lambda other: other.phase == "forward" and not other.node.bookkeeping)
    return not dump.node.bookkeeping and all(other.op_type in MOVES for other in later)


def _unreachable_targets(checkup: Checkup, comparison: Comparison) -> Iterator[Finding]:
    activation, part = source(comparison.output), source(comparison.labels)
    if activation.op_type not in _RANGES or activation.phase != "forward":
        return
    low, high = _RANGES[activation.op_type]
    margin = TARGET_MARGIN * (1.0 if high < math.inf else part.summary.std or 0.0)
    share = _share_outside(comparison, low - margin, high + margin)
    if share - masked_share(comparison.term) >= UNREACHABLE_SHARE:
        limits = f"between {low:g} and {high:g}" if high < math.inf else f"at or above {low:g}"
        yield checkup.warning(
            "output_mismatch",
            "Targets out of the output's reach",
            activation,
            f"Its output stays {limits}, but {_span(part)}. "
            f"{share:.0%} of the targets in this batch lie well outside.",
            "give the last layer no activation, or scale the targets into its range.",
        )


def label_mismatch(checkup: Checkup) -> Iterator[Finding]:
    for step in checkup.steps:
        for comparison in comparisons(step):
            if (
                fault := _out_of_range(comparison)
                or _bad_rows(comparison)
                or _fractions(comparison)
            ):
                headline = "Labels that do not suit the loss"
                yield checkup.warning("label_mismatch", headline, comparison.term, *fault)


def _out_of_range(comparison: Comparison) -> tuple[str, str] | None:
    if comparison.loss not in _LABELS:
        return None
    low, needs = _LABELS[comparison.loss]
    share = _share_outside(comparison, low - LABEL_MARGIN, 1 + LABEL_MARGIN)
    if not share or share <= masked_share(comparison.term) + ROUNDING:
        return None
    return (
        f"{needs}, but {_span(label_source(comparison.labels))}.",
        "map the labels into that range. For more than two classes use "
        "sparse_categorical_crossentropy, and for amounts mse.",
    )


def _bad_rows(comparison: Comparison) -> tuple[str, str] | None:
    """Rows of labels that no softmax can give."""
    labels, head = comparison.labels, source(comparison.output)
    # Binary cross-entropy reads the logits, and leaves their softmax aside.
    beside = head.consumers if comparison.loss == "binary" else ()
    softmax = any((d.op_type, d.phase) == ("Softmax", "forward") for d in (head, *beside))
    if comparison.loss == "sparse" or not (softmax or comparison.loss == "categorical"):
        return None
    classes = labels.shape[-1] if labels.shape[1:] else 1
    if classes == 1 or abs((labels.summary.mean or 0.0) * classes - 1) < ROUNDING:
        return None
    part = label_source(labels)
    if (values := batch_values(part)) is None:
        return None
    # The record does not say which axis holds the classes, so the labels get the best one.
    axes = [axis for axis in range(1, values.ndim) if values.shape[axis] > 1]
    choices = (values.sum(axis) for axis in axes)
    sums = min(choices, key=lambda sums: _is_off_one(sums).mean(), default=np.ones(1))
    if _is_off_one(sums).mean() <= masked_share(comparison.term) + ROUNDING:
        return None
    wrong = sums[_is_off_one(sums)]
    return (
        f"A softmax needs each row of labels to sum to 1, but {wrong.size:,} of the {sums.size:,} "
        f"rows of {part.node_name} do not. The first sums to {number(float(wrong[0]))}.",
        "if a sample can have several classes, use sigmoids with binary_crossentropy. "
        "Otherwise one-hot encode the labels, or divide each row by its sum.",
    )


def _is_off_one(sums: Array) -> Array:
    """A row of zeros is padding."""
    return np.asarray((sums != 0) & (abs(sums - 1) > SUM_MARGIN))


def _fractions(comparison: Comparison) -> tuple[str, str] | None:
    """Fractions that the loss cuts to whole class numbers."""
    if comparison.loss != "sparse":
        return None
    line = ancestry(comparison.labels, MOVES | {"SelectV2"})
    # A cast on another line than the loss is the user's own way of making classes.
    given = next((dump for dump in line if "float" in dump.dtype), None)
    if given is None or line[-1].phase != "input":
        return None
    if line[line.index(given) - 1].node.site != comparison.term.node.site:
        return None
    lost = abs((given.summary.mean or 0.0) - (comparison.labels.summary.mean or 0.0))
    if lost <= ROUNDING + 1e-5 * given.summary.peak or lost <= masked_share(comparison.term):
        return None
    return (
        f"Sparse cross-entropy needs whole class numbers, but {_span(line[-1])} and holds "
        "fractions. The loss cuts them off.",
        "pass the class numbers unscaled. For soft labels use categorical_crossentropy, "
        "and for amounts mse.",
    )


def _share_outside(comparison: Comparison, low: float, high: float) -> float:
    """The share of the labels that lie outside the range, as given and as the loss gets them."""
    summary = comparison.labels.summary
    if low <= (summary.min or 0.0) and (summary.max or 0.0) <= high:
        return 0.0
    values = batch_values(label_source(comparison.labels))
    return 0.0 if values is None else float(np.mean((values < low) | (values > high)))


def _span(part: Dump) -> str:
    low, high = number(part.summary.min or 0.0), number(part.summary.max or 0.0)
    return f"{part.node_name} runs from {low} to {high}"
