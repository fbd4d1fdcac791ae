"""Outputs, labels and losses that do not suit each other."""

import math
from collections.abc import Iterator

import numpy as np

from tfinspect.diagnose.health.checkup import Checkup
from tfinspect.diagnose.health.comparisons import LossTerm, comparisons, label_source
from tfinspect.diagnose.health.sources import MOVES, ancestry, batch_values, masked_fraction, source
from tfinspect.diagnose.roles import downstream
from tfinspect.diagnose.words import number
from tfinspect.record import Array, Dump, Finding
from tfinspect.record.ops import facts_of

TARGET_MARGIN = 0.1
UNREACHABLE_FRACTION = 0.1
# Labels are smoothed by hand too, and a GAN's get noise on purpose.
LABEL_MARGIN = 0.25
SUM_MARGIN = 0.15
ROUNDING = 1e-3

# The lowest label that each loss takes, and what it asks for. The highest is 1.
_LABELS = {
    "binary": (0, "Binary cross-entropy needs labels from 0 to 1"),
    "divergence": (0, "The KL divergence needs probabilities from 0 to 1"),
    "hinge": (-1, "The hinge loss needs labels of -1 and 1, or of 0 and 1"),
}


def unfit_activation(checkup: Checkup) -> Iterator[Finding]:
    """The last activation cannot give the targets: a softmax over one unit, or too narrow a
    range."""
    for step in checkup.steps:
        compared = list(comparisons(step))
        # A cross-entropy takes the softmax of its logits itself.
        logits = [c.output for c in compared if c.loss in ("categorical", "sparse")]
        heads = [*filter(_is_last_softmax, step.dumps), *logits]
        if single := next((head for head in heads if head.shape[-1:] == (1,)), None):
            is_own = single.op_type == "Softmax"
            yield checkup.warning(
                "output_mismatch",
                "Softmax over one unit" if is_own else "One unit for a categorical loss",
                source(single),
                "A softmax over a single unit gives 1 for every sample, whatever the weights."
                if is_own
                else "The loss makes each sample's outputs add up to 1, so a single unit counts "
                "as 1 for every sample, whatever the weights.",
                "use a sigmoid with binary_crossentropy, or one unit for each class.",
            )
        for comparison in compared:
            if comparison.loss == "distance" and not single:
                yield from _unreachable_targets(checkup, comparison)


def _is_last_softmax(dump: Dump) -> bool:
    """Whether the model ends in this softmax over one unit.

    Attention over a single key has such a softmax too, but further ops read that one.
    """
    if (dump.op_type, dump.phase, dump.shape[-1:]) != ("Softmax", "forward", (1,)):
        return False
    later = downstream(dump, lambda other: other.phase == "forward" and not other.node.bookkeeping)
    return not dump.node.bookkeeping and all(other.op_type in MOVES for other in later)


def _unreachable_targets(checkup: Checkup, comparison: LossTerm) -> Iterator[Finding]:
    activation, part = source(comparison.output), source(comparison.labels)
    if (reach := facts_of(activation.op_type).gives) is None or activation.phase != "forward":
        return
    low, high = reach
    margin = TARGET_MARGIN * (1.0 if high < math.inf else part.summary.std or 0.0)
    fraction = _fraction_outside(comparison, low - margin, high + margin)
    if fraction - masked_fraction(comparison.term) >= UNREACHABLE_FRACTION:
        limits = f"between {low:g} and {high:g}" if high < math.inf else f"at or above {low:g}"
        yield checkup.warning(
            "output_mismatch",
            "Targets out of the output's reach",
            activation,
            f"Its output stays {limits}, but {_span(part)}. "
            f"{fraction:.0%} of the targets in this batch lie well outside.",
            "give the last layer no activation, or scale the targets into its range.",
        )


def negative_cross_entropy(checkup: Checkup) -> Iterator[Finding]:
    """The loss has gone below 0, which a cross-entropy does only for labels that are no
    probabilities."""
    losses = checkup.call.losses[-10:]
    if not (checkup.call.trains and losses and sum(losses) < 0):
        return
    for each in comparisons(checkup.latest):
        low, high = each.labels.summary.min or 0.0, each.labels.summary.max or 0.0
        is_unfit = low < 0 or (each.loss == "binary" and high > 1)
        if each.loss in ("binary", "categorical") and is_unfit:
            yield checkup.warning(
                "not_learning",
                "Cross-entropy below 0",
                each.term,
                f"The loss has fallen to {losses[-1]:.3g}, though a perfect cross-entropy is 0.",
                "look at the labels: this loss needs them from 0 to 1.",
                why=f"{_span(label_source(each.labels))}, so ever larger outputs lower the loss "
                "without end.",
            )


def label_mismatch(checkup: Checkup) -> Iterator[Finding]:
    """The labels are not of the kind that the loss is defined for."""
    for step in checkup.steps:
        for comparison in comparisons(step):
            if (
                fault := _out_of_range(comparison)
                or _bad_rows(comparison)
                or _fractions(comparison)
            ):
                headline = "Labels that do not suit the loss"
                yield checkup.warning("label_mismatch", headline, comparison.term, *fault)


def _out_of_range(comparison: LossTerm) -> tuple[str, str] | None:
    """The message and the fix for labels outside the range that the loss takes."""
    if comparison.loss not in _LABELS:
        return None
    low, needs = _LABELS[comparison.loss]
    fraction = _fraction_outside(comparison, low - LABEL_MARGIN, 1 + LABEL_MARGIN)
    if not fraction or fraction <= masked_fraction(comparison.term) + ROUNDING:
        return None
    return (
        f"{needs}, but {_span(label_source(comparison.labels))}.",
        "map the labels into that range. For more than two classes use "
        "sparse_categorical_crossentropy, and for amounts mse.",
    )


def _bad_rows(comparison: LossTerm) -> tuple[str, str] | None:
    """The message and the fix for rows of labels that no softmax can give."""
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
    if _is_off_one(sums).mean() <= masked_fraction(comparison.term) + ROUNDING:
        return None
    wrong = sums[_is_off_one(sums)]
    return (
        f"A softmax needs each row of labels to sum to 1, but {wrong.size:,} of the {sums.size:,} "
        f"rows of {part.node_name} do not. The first sums to {number(float(wrong[0]))}.",
        "if a sample can have several classes, use sigmoids with binary_crossentropy. "
        "Otherwise one-hot encode the labels, or divide each row by its sum.",
    )


def _is_off_one(sums: Array) -> Array:
    """Which sums of a row are far from 1. A sum of 0 is padding, and does not count."""
    return np.asarray((sums != 0) & (abs(sums - 1) > SUM_MARGIN))


def _fractions(comparison: LossTerm) -> tuple[str, str] | None:
    """The message and the fix for fractions that the loss cuts to whole class numbers."""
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
    if lost <= ROUNDING + 1e-5 * given.summary.peak or lost <= masked_fraction(comparison.term):
        return None
    return (
        f"Sparse cross-entropy needs whole class numbers, but {_span(line[-1])} and holds "
        "fractions. The loss cuts them off.",
        "pass the class numbers unscaled. For soft labels use categorical_crossentropy, "
        "and for amounts mse.",
    )


def _fraction_outside(comparison: LossTerm, low: float, high: float) -> float:
    """The fraction of the labels that lie outside the range, as given and as the loss gets them."""
    summary = comparison.labels.summary
    if low <= (summary.min or 0.0) and (summary.max or 0.0) <= high:
        return 0.0
    values = batch_values(label_source(comparison.labels))
    return 0.0 if values is None else float(np.mean((values < low) | (values > high)))


def _span(part: Dump) -> str:
    low, high = number(part.summary.min or 0.0), number(part.summary.max or 0.0)
    return f"{part.node_name} runs from {low} to {high}"
