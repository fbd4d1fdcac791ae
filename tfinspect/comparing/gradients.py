"""Compare two sides' loss and gradients, once their outputs are known to agree."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfinspect.comparing.cause import paired_weights
from tfinspect.comparing.reference import HeldOutput, arrays_in, difference, non_finite_in
from tfinspect.comparing.search import LayerSearch
from tfinspect.comparing.side import Arguments, LayerCall, Side, tensors_in
from tfinspect.private import keras_private
from tfinspect.record import as_real, layer_name
from tfinspect.record.comparison import Culprit
from tfinspect.record.printing import number

_ALLOWANCE = 10
"""Times the outputs' tolerance. A value that is rounded across a ReLU's kink changes a slope."""


class _Backward(NamedTuple):
    """One side's loss and its gradients. One that does not exist is 0."""

    loss: Any
    gradients: dict[str | int, HeldOutput]
    """Of each call's first output by its key, and of each trainable weight by its id."""


def compare_gradients(search: LayerSearch, y: Any) -> tuple[Culprit | None, str]:
    """What makes the loss or the gradients differ, and otherwise a sentence on how they agree."""
    assert search.other is not None
    model, other, tolerance = search.side.model, search.other.model, search.tolerance
    ours = _backward(search, search.side, model, y)
    compiled = other if getattr(other, "loss", None) else model
    theirs = _backward(search, search.other, compiled, y)
    allowed = min(_ALLOWANCE * max(tolerance.total, search.difference), 0.5)
    if (loss := difference(arrays_in(ours.loss), arrays_in(theirs.loss))) > allowed:
        return _of_loss(search, y, ours, theirs, allowed), ""
    allowed, largest, own, their = max(allowed, 1e-3), 0.0, ours.gradients, theirs.gradients
    for key, link in reversed(search.links.items()):
        call, partner = link.call, link.other.call
        if link.gap > tolerance.rounding or search.pairs.get(key) != partner.key:
            continue
        if key in own and partner.key in their:
            size = _apart([own[key]], [their[partner.key]])
            if size > allowed:
                readers = (each for each in reversed(search.calls.values()) if key in each.sources)
                reader = next((each for each in readers if each.is_leaf), None)
                what = f'the gradient that goes back to "{layer_name(call.path)}"'
                return _of_gradient(search, reader or search.parent_of(call), what, size), ""
            largest = max(largest, size)
        pairs = paired_weights(call.layer, partner.layer) if call.is_leaf else []
        pairs = [(a, b) for a, b in pairs if id(a) in own or id(b) in their]
        if pairs and all(np.allclose(a.numpy(), b.numpy(), 1e-3) for a, b in pairs):
            if any((id(a) in own) != (id(b) in their) for a, b in pairs):
                message = "The outputs and the loss agree, but only one side trains this layer."
                why = (
                    f"trainable is {call.layer.trainable} here and {partner.layer.trainable} there."
                )
                return Culprit(call.path, message, "setting", why, phase="backward"), ""
            size = _apart([own[id(a)] for a, _ in pairs], [their[id(b)] for _, b in pairs])
            if size > allowed and not _is_shared(call, search):
                return _of_gradient(search, call, "the gradient of its weights", size), ""
            largest = max(largest, size)
    agreed = f"The losses differ by {number(loss)}, and the gradients by up to {number(largest)}"
    return None, f"{agreed}; {number(allowed)} is allowed."


def _is_shared(call: LayerCall, search: LayerSearch) -> bool:
    """Whether an earlier call of the layer adds to its weights' gradient, and is still to come."""
    return call.key != call.path and call.path in search.links


def _backward(search: LayerSearch, side: Side, compiled: Any, y: Any) -> _Backward:
    """The outputs' gradients take one pass for each group of them that fits into memory."""
    function, weights = keras_private.new_loss(compiled), side.model.trainable_weights
    variables = {id(own): own if isinstance(own, tf.Variable) else own.value for own in weights}
    calls = search.calls if side is search.side else search.their_calls

    def run(keys: Sequence[str | int], x: Any, y: Any) -> tuple[Any, list[Any]]:
        sources: dict[str | int, Any] = {
            key: variables[key] for key in keys if isinstance(key, int)
        }

        def watch(call: LayerCall, arguments: Arguments, output: Any) -> Any:
            floats = [tensor for tensor in tensors_in(output) if tensor.dtype.is_floating]
            # A loss may take the logits from behind an activation, which then gets no gradient.
            if call.key in keys and floats and not keras_private.has_logits(floats[0]):
                tape.watch(floats[0])
                sources[call.key] = floats[0]
            return output

        with tf.GradientTape() as tape:
            loss = side.loss(function, x, y, watch)
        found = tape.gradient(loss, [*sources.values()], unconnected_gradients="zero")
        reached[:] = sources
        return loss, [*map(tf.convert_to_tensor, found)]

    shapes: dict[str | int, Any] = {key: call.shapes[:1] for key, call in calls.items()}
    shapes |= {key: [variable.shape] for key, variable in variables.items()}
    reached: list[str | int] = []
    gradients: dict[str | int, HeldOutput] = {}
    for keys in search.reference.groups(shapes):
        try:
            loss, found = side.compiled(partial(run, keys), search.x, y)(search.x, y)
        except (ValueError, TypeError, tf.errors.OpError) as error:
            message = f'The loss of "{compiled.name}" cannot take this y: {error}'
            raise ValueError(message) from error
        gradients.update(zip(reached, map(search.reference.keep, found), strict=True))
        del found
    return _Backward(loss, gradients)


def _loss_alone(search: LayerSearch, side: Side, compiled: Any, y: Any) -> Any:
    """One side's loss, by the loss function that the model `compiled` has."""
    function = keras_private.new_loss(compiled)

    def run(x: Any, y: Any) -> Any:
        return side.loss(function, x, y, lambda call, arguments, output: output)

    return side.compiled(run, search.x, y)(search.x, y)


def _apart(ours: Sequence[HeldOutput], theirs: Sequence[HeldOutput]) -> float:
    """The norm of the difference of two gradients, over the larger of their norms."""
    squares = np.zeros(3)
    for pair in zip(ours, theirs, strict=True):
        a, b = (as_real(held.read()).ravel() for held in pair)
        if non_finite_in([a, b]):
            return difference([a], [b])
        squares += [np.einsum("i,i->", each, each, dtype=np.float64) for each in (a - b, a, b)]
    return float(np.sqrt(squares[0] / squares[1:].max())) if squares[0] else 0.0


def _of_loss(
    search: LayerSearch, y: Any, ours: _Backward, theirs: _Backward, allowed: float
) -> Culprit:
    assert search.other is not None
    losses = f"{number(float(ours.loss), 5)} here and {number(float(theirs.loss), 5)}"
    message = f"The outputs agree, but the loss is {losses} on the other side."
    model, other = search.side.model, search.other.model
    if other is not model and getattr(other, "loss", None):
        with_ours = _loss_alone(search, search.other, model, y)
        if difference(arrays_in(ours.loss), arrays_in(with_ours)) <= allowed:
            own, their = (_described(each.loss) for each in (model, other))
            entries = [key for key in own if key in their and own[key] != their[key]]
            told = "; ".join(
                f"{key} is {own[key]!r} here and {their[key]!r} there" for key in entries
            )
            why = f"{told or 'they are compiled with other losses'}. With one loss, the two agree."
            return Culprit(None, message, "setting", why, phase="loss")
    for key, partner in search.pairs.items():
        layer, their_layer = search.calls[key].layer, search.their_calls[partner].layer
        for name in (name for name in vars(layer) if name.endswith("regularizer")):
            own, their = (_described(getattr(each, name, None)) for each in (layer, their_layer))
            if own != their:
                why = f"{name.lstrip('_')} is {own or None} here and {their or None} there."
                return Culprit(search.calls[key].path, message, "setting", why, phase="loss")
    why = "not known. Look at the losses that the layers add, and at the dtype of the outputs."
    return Culprit(None, message, why=why, phase="loss")


def _described(setting: Any) -> dict[str, Any]:
    """A loss or a regulariser as its settings, alike in Keras 2 and Keras 3."""
    if not hasattr(setting, "get_config"):
        return {} if setting is None else {"name": getattr(setting, "__name__", str(setting))}
    entries = ((k, v) for k, v in setting.get_config().items() if k not in ("fn", "dtype"))
    return {key: float(f"{v:.6g}") if isinstance(v, float) else v for key, v in entries}


def _of_gradient(search: LayerSearch, call: LayerCall, what: str, size: float) -> Culprit:
    assert search.other is not None
    message = (
        f"The outputs and the loss agree, and so do the gradients after this layer, but {what} "
    )
    message += f"differs by {number(size)} of its norm."
    if search.other.policy or search.other.compiler:
        why = "the weights and the code are the same, so the backward pass rounds or underflows."
        return Culprit(call.path, message, "precision", why, phase="backward")
    why = "the same outputs come with another backward pass, as from a stop_gradient or a custom "
    return Culprit(call.path, message, "code", why + "gradient.", phase="backward")
