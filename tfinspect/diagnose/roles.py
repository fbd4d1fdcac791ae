"""What a tensor or a layer is for. It is read off the graph, and never off the user's names."""

from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

from tfinspect.record import Dump, Step
from tfinspect.record.ops import facts_of

PartRole = Literal["input", "target", "sample_weight"]

_KERAS_ARGUMENTS: dict[str, PartRole] = {
    "x": "input",
    "y": "target",
    "sample_weight": "sample_weight",
}
_LOSS_SCALES = ("dynamic_scale", "current_loss_scale")
"""What Keras 3 and Keras 2 call that variable."""


class LossScale(NamedTuple):
    """The factor of a `LossScaleOptimizer`, on both sides of a step."""

    before: float
    after: float
    dump: Dump


def role_of(part: Dump) -> PartRole:
    """What a tensor of the batch is for.

    Keras's signature tells that for a fit. For the user's own step, a target is a tensor that
    gets to the loss without going through any of the model's weights.
    """
    argument = part.node_name.partition("[")[0].partition("/")[0]
    if part.step.call != "function" and argument in _KERAS_ARGUMENTS:
        return _KERAS_ARGUMENTS[argument]
    later = list(downstream(part, lambda dump: dump.phase in ("input", "forward", "loss")))
    meets_weights = any(map(_reads_a_weight, (dump for dump in later if dump.layer_path)))
    reaches_loss = any(dump.phase == "loss" for dump in later)
    return "target" if reaches_loss and not meets_weights else "input"


def parts_with(step: Step, role: PartRole) -> list[Dump]:
    """The tensors of a step's batch that have this role."""
    return [dump for dump in step.dumps if dump.node.is_given and role_of(dump) == role]


def queries_and_keys(step: Step) -> set[str | None]:
    """The paths of the layers whose outputs are multiplied with each other for attention scores."""
    found: set[str | None] = set()
    for softmax in step.dumps:
        if softmax.op_type == "Softmax" and softmax.phase == "forward":
            for product in _nearest_products(softmax):
                if not _reads_a_weight(product):
                    found.update(earlier.layer_path for earlier in _nearest_products(product))
    return found


def loss_scale(step: Step) -> LossScale | None:
    dumps = [
        dump
        for dump in step.dumps
        if (dump.node.variable or "").endswith(_LOSS_SCALES) and dump.summary.max is not None
    ]
    return LossScale(dumps[0].summary.peak, dumps[-1].summary.peak, dumps[-1]) if dumps else None


def learning_rates(step: Step) -> list[Dump]:
    """The reads of the optimizers' learning rates. A schedule has none."""
    reads = (dump for dump in step.dumps if dump.phase == "update" and not dump.input_indexes)
    return [dump for dump in reads if "learning_rate" in (dump.node.variable or "")]


def downstream(start: Dump, follow: Callable[[Dump], bool]) -> Iterator[Dump]:
    """The dumps that depend on `start` by way of dumps for which `follow` holds."""
    return reachable(start.consumers, lambda dump: dump.consumers, follow)


def upstream(starts: Iterable[Dump], follow: Callable[[Dump], bool] = bool) -> Iterator[Dump]:
    """These dumps and all that they were computed from, by way of those that `follow` accepts."""
    return reachable(starts, lambda dump: dump.inputs, follow)


def reachable(
    starts: Iterable[Dump],
    neighbours: Callable[[Dump], Iterable[Dump]],
    follow: Callable[[Dump], bool] = bool,
) -> Iterator[Dump]:
    """The starts, their neighbours and so on, each once. A dump that `follow` refuses is left
    out, and the search does not go on from it."""
    seen, pending = set[Dump](), [starts]
    while pending:
        for dump in pending.pop():
            if dump not in seen and follow(dump):
                seen.add(dump)
                yield dump
                pending.append(neighbours(dump))


def weights_read_by(dump: Dump) -> list[Dump]:
    """The first reads of the variables that an op takes, as they are or cast or reshaped."""
    found = []
    for operand in dump.inputs:
        while operand.inputs and _only_hands_on(operand):
            operand = operand.inputs[0]
        if operand.node.variable is not None:
            found.append(operand)
    return found


def _reads_a_weight(dump: Dump) -> bool:
    return bool(weights_read_by(dump))


def _only_hands_on(dump: Dump) -> bool:
    facts = facts_of(dump.op_type)
    return facts.passes == "copy" or facts.flow == "move"


def _nearest_products(dump: Dump) -> Iterator[Dump]:
    """The matrix products that an op's operands come from, with no other product in between."""

    def is_product(earlier: Dump) -> bool:
        return facts_of(earlier.op_type).passes == "weighted"

    floats = reachable(
        dump.inputs, lambda d: () if is_product(d) else d.inputs, lambda d: "float" in d.dtype
    )
    return filter(is_product, floats)
