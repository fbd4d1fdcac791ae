"""`tfinspect.compare`: check its arguments, run the search, and make a run of what it found."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tfinspect.comparing.compiled import compare_compiled
from tfinspect.comparing.gradients import compare_gradients
from tfinspect.comparing.reference import non_finite_in
from tfinspect.comparing.search import LayerSearch
from tfinspect.comparing.side import Side
from tfinspect.graph.own_random import own_random_streams
from tfinspect.monitor.recording import Recording
from tfinspect.options import Options
from tfinspect.private import keras_private
from tfinspect.record.comparison import Comparison
from tfinspect.record.printing import number
from tfinspect.run import Run

_POLICIES = ("mixed_float16", "mixed_bfloat16", "float32", "float64")


def run_comparison(model: Any, other: Any, x: Any, y: Any, options: Options) -> Run:
    _require_built(model, "`model`")
    theirs, name = _other_side(model, other)
    if y is not None and not isinstance(theirs, Side):
        raise ValueError("Arrays have no loss or gradients to compare. Leave `y` out.")
    if y is not None and not getattr(model, "loss", None):
        raise ValueError(f'To compare with `y`, compile "{model.name}" with a loss.')
    with own_random_streams(), keras_private.name_counters_kept():
        search = LayerSearch(Side(model), theirs, _as_batch(x, "x"), options.memory)
        culprit = search.culprit()
        summary = _summary(search, agree=culprit is None)
        if culprit is None:
            culprit, agreement = compare_compiled(search, options.memory)
            summary = f"{summary} {agreement}".strip()
        if culprit is not None:
            culprit = replace(culprit, message=f"{summary} {culprit.message}")
        elif y is not None:
            culprit, agreement = compare_gradients(search, _as_batch(y, "y"))
            summary = f"{summary} {agreement}".strip()
        statistics, by_call, _ = search.survey
    # A shared layer keeps its place, and the call in which it differs most.
    worst = {
        layer.path: layer for layer in sorted(by_call.values(), key=lambda d: d.own_difference)
    }
    layers = tuple(worst[path] for path in statistics.paths if path in worst)
    comparison = Comparison(
        name, search.difference, search.tolerance.total, summary, layers, culprit
    )
    recording = Recording(options, quiet=True)
    classes = {call.path: type(call.layer).__name__ for call in search.calls.values()}
    fields = {"layers": {path: classes[path] for path in statistics.paths}, "step_count": 1}
    with recording.call_on_copies("predict", model.name, comparison=comparison, **fields) as call:
        recording.store.add_layer_step(call, 0, statistics)
    return recording.run


def _require_built(model: Any, what: str) -> None:
    if not keras_private.is_model(model):
        raise TypeError(f"{what} must be a Keras model, but it is {model!r:.80}.")
    if not model.built:
        raise ValueError(f'"{model.name}" has no weights yet. Build it, or call it once, first.')


def _other_side(model: Any, other: Any) -> tuple[Side | Mapping[Any, Any], str]:
    """What `other` stands for, and its name in a sentence."""
    if isinstance(other, Mapping):
        if not other:
            raise ValueError("`other` is an empty dict. Give it the output of at least one layer.")
        return other, "the given arrays"
    if not isinstance(other, str):
        _require_built(other, "`other`, unless it is a string or a dict of arrays,")
        return Side(other), "the other model" if other.name == model.name else f'"{other.name}"'
    if other == "xla":
        return Side(model, compiler="XLA"), "itself under XLA"
    if other == "training":
        return Side(model, training=True), "itself in training mode"
    if other not in _POLICIES:
        choices = ", ".join(map(repr, (*_POLICIES, "xla", "training")))
        raise ValueError(
            f"`other` must be a model, a dict of arrays or one of {choices}: {other!r}"
        )
    pinned = keras_private.layers_with_own_policy(model) if other.startswith("mixed") else []
    name = f"itself in {other}"
    if pinned:
        name += " (but for " + ", ".join(f'"{layer.name}"' for layer in pinned[:3])
        name += " and more)" if pinned[3:] else ")"
    inside = (inner for layer in pinned for inner in keras_private.layers_of(layer))
    return Side(model, other, frozenset(map(id, inside))), name


def _as_batch(data: Any, name: str) -> Any:
    """Arrays, frames and lists of numbers as tensors, in the nest that they came in."""
    if isinstance(data, Mapping):
        return {key: _as_batch(part, name) for key, part in data.items()}
    if isinstance(data, tuple | list) and not all(
        isinstance(p, list) or np.isscalar(p) for p in data
    ):
        return type(data)(_as_batch(part, name) for part in data)
    if tf.is_tensor(data):
        return data
    try:
        is_array = hasattr(data, "__array__") or isinstance(data, tuple | list)
        tensor = tf.constant(np.asarray(data)) if is_array else None
    except (ValueError, TypeError):
        tensor = None
    if tensor is None:
        raise TypeError(f"`{name}` must be one batch of arrays, but it holds {data!r:.80}.")
    if tensor.shape[:1] == [0]:
        raise ValueError(f"`{name}` has no rows.")
    return tensor


def _summary(search: LayerSearch, agree: bool) -> str:
    tolerance, size = search.tolerance, search.difference
    depth = f"{tolerance.depth} layer" if tolerance.depth == 1 else f"{tolerance.depth} layers"
    allowed = f"{tolerance.dtype} through {depth} allows {number(tolerance.total, 2)}"
    if math.isinf(size):
        if [array.shape for array in search.result] != [a.shape for a in search.their_result]:
            return "The results have other shapes."
        return "The results are not finite in the same places."
    text = f"The results differ by {number(size)} of their largest value; {allowed}"
    if agree and size > tolerance.total:
        text += f", and {number(tolerance.magnified, 2)} where layers only magnify its rounding"
    if non_finite_in(search.result):
        return f"{text}. Both hold NaNs or infinities, in the same places."
    return f"{text}."
