"""Why two layers give other outputs for the same input: a variable, a setting, a dtype or an op."""

import copy
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import keras
import ml_dtypes
import numpy as np
import tensorflow as tf

from tfinspect import guard
from tfinspect.comparing.ops import first_apart, first_non_finite_op, ops_of
from tfinspect.comparing.reference import arrays_in, difference, non_finite_in
from tfinspect.comparing.side import TENSOR, Arguments, LayerCall, Side, Values
from tfinspect.diagnose.words import listed
from tfinspect.graph.own_random import own_random_streams
from tfinspect.private import keras_private
from tfinspect.record import Array, Check
from tfinspect.record.comparison import Culprit
from tfinspect.record.ops import spoken
from tfinspect.record.printing import number

_TRIED_MOST = 8
_NO_SETTINGS = ("name", "trainable", "dtype", "seed", "function", "module", "registered_name")
_FOR_TRAINING = ("initializer", "regularizer", "constraint", "build_config", "shared_object_id")
_RENAMED = {"negative_slope": "alpha", "alpha": "negative_slope"}
"""Settings that have one name in Keras 3 and another in Keras 2."""


@dataclass(frozen=True)
class Suspect:
    """A layer of ours with its counterpart, and the input on which they differ."""

    side: Side
    call: LayerCall
    arguments: Arguments
    other_side: Side
    other_call: LayerCall
    distance: Callable[[Any], float]
    """How far an output of our layer leaves us from the other side."""
    rounding: float

    @property
    def layer(self) -> Any:
        return self.call.layer

    @property
    def other(self) -> Any:
        return self.other_call.layer

    def agrees(self, run: Callable[[], Any]) -> bool | None:
        """Whether our layer, changed in some way, gives their output. `None` if it cannot run."""
        try:
            return self.distance(run()) <= self.rounding
        except Exception:
            guard.logger.info("An experiment on a layer could not be run.", exc_info=True)
            return None


def with_cause(culprit: Culprit, suspect: Suspect) -> Culprit:
    """The culprit with the first explanation that an experiment bears out."""
    if suspect.other_side.training:
        return _statistics(culprit, suspect) or _code(culprit, suspect)
    if suspect.other_side.policy or suspect.other_side.compiler:
        return _precision(culprit, suspect)
    variables, settings = _differing_variables(suspect), _differing_settings(suspect)
    settings += _differing_keywords(suspect) + _differing_attributes(suspect, settings)
    mends = [_Mend([v], []) for v in variables[:_TRIED_MOST]]
    mends += [_Mend([], [s]) for s in settings[:_TRIED_MOST]]
    for whole in _Mend(variables, []), _Mend([], settings), _Mend(variables, settings):
        if len(whole.variables) + len(whole.settings) > 1:
            mends.append(whole)
    untried: list[_Setting] = []
    for mend in mends:
        agrees = suspect.agrees(partial(_run_mended, suspect, mend))
        if agrees:
            return _mended(culprit, suspect, mend)
        if agrees is None and len(mend.settings) == 1:
            untried += mend.settings
    policy = suspect.other.dtype_policy.name
    if policy != suspect.layer.dtype_policy.name:
        like_theirs = replace(suspect.side, policy=policy)
        if suspect.agrees(lambda: like_theirs.call(suspect.layer, suspect.arguments)):
            return _precision(culprit, suspect)
    if variables:
        names = listed("", [variable.name for variable in variables])
        why = f"the two differ in {names}, but taking the other side's does not make them agree."
        return replace(culprit, why=why)
    if untried:
        why = f"{'; '.join(map(str, untried))}. The layer could not be run with that changed."
        return replace(culprit, cause="setting", why=why)
    return _code(culprit, suspect)


# Variables and settings.


class _Variable(NamedTuple):
    """One of our layer's variables that differs from its counterpart."""

    name: str
    variable: Any
    ours: Array
    theirs: Array


class _Setting(NamedTuple):
    """An entry in which the layers' configurations, calls or attributes differ."""

    keys: tuple[str, ...]
    """The way to it through a nested configuration."""
    ours: Any
    theirs: Any
    place: Literal["config", "call", "attribute"] = "config"

    def __str__(self) -> str:
        ours, theirs = (
            value.get("config", value) if isinstance(value, dict) else value for value in self[1:3]
        )
        name = f"the call's {self.keys[-1]}" if self.place == "call" else self.keys[-1]
        return f"{name} is {ours!r:.60} here and {theirs!r:.60} on the other side"


class _Mend(NamedTuple):
    """What our layer takes over from the other in one experiment."""

    variables: Sequence[_Variable]
    settings: Sequence[_Setting]


def _short_name(variable: Any) -> str:
    return str(variable.name).rpartition("/")[2].removesuffix(":0")


def paired_weights(ours: Any, theirs: Any) -> list[tuple[Any, Any]]:
    """By name and shape, in order. Those that are left are paired by shape."""
    left, pairs = list(theirs.weights), {}
    for by_name in (True, False):
        for own in ours.weights:
            alike = (w for w in left if tuple(w.shape) == tuple(own.shape))
            named = (w for w in alike if not by_name or _short_name(w) == _short_name(own))
            if id(own) not in pairs and (other := next(named, None)) is not None:
                pairs[id(own)], left = (own, other), [w for w in left if w is not other]
    return list(pairs.values())


def _differing_variables(suspect: Suspect) -> list[_Variable]:
    """Those that differ most come first."""
    found, names = [], [_short_name(weight) for weight in suspect.layer.weights]
    # The sublayers of a block are known to agree by now.
    inner = [] if suspect.call.is_leaf else keras_private.layers_of(suspect.layer)[1:]
    agreeing = {id(weight) for layer in inner for weight in layer.weights}
    for own, other in paired_weights(suspect.layer, suspect.other):
        if id(own) in agreeing:
            continue
        ours, theirs, name = np.asarray(own.numpy()), np.asarray(other.numpy()), _short_name(own)
        if (size := difference([ours], [theirs])) > 1e-6:
            path = "/".join(getattr(own, "path", own.name).split("/")[-2:]).removesuffix(":0")
            label = name if names.count(name) == 1 else path
            found.append((size, _Variable(label, own, ours, theirs)))
    return [variable for _, variable in sorted(found, key=lambda pair: -pair[0])]


def _differing_settings(suspect: Suspect) -> list[_Setting]:
    def walk(keys: tuple[str, ...], ours: Mapping[str, Any], theirs: Any) -> Iterator[_Setting]:
        for key, own in ours.items():
            known_as = key if key in theirs else _RENAMED.get(key)
            if known_as not in theirs or key in _NO_SETTINGS or key.endswith(_FOR_TRAINING):
                continue
            other = theirs[known_as]
            if "__lambda__" in repr([own, other])[:200]:  # That is code, and its ops say more.
                continue
            if isinstance(own, dict) and isinstance(other, dict) and "activation" not in key:
                yield from walk((*keys, key), own, other)
            elif repr(tf.nest.flatten(own)) != repr(tf.nest.flatten(other)):
                yield _Setting((*keys, key), own, other)

    layer, other = suspect.layer, suspect.other
    if type(layer).__name__ != type(other).__name__:
        return []
    try:
        found = walk((), layer.get_config(), other.get_config())
        return [setting for setting in found if "layers" not in setting.keys[-1]]
    except Exception:  # A layer of the user's need not have a configuration.
        return []


def _differing_keywords(suspect: Suspect) -> list[_Setting]:
    """Such as `use_causal_mask`. A tensor that one side passes by position does not count."""
    ours, theirs = suspect.call.keywords, suspect.other_call.keywords
    found = []
    for name, parameter in inspect.signature(suspect.layer.call).parameters.items():
        own, other = (given.get(name, parameter.default) for given in (ours, theirs))
        is_mode = name == "training" and not (own or other)
        if name in {*ours, *theirs} and own != other and not is_mode:
            is_optional = parameter.default is not parameter.empty
            found += [_Setting((name,), own, other, "call")] if is_optional else []
    return found


def _differing_attributes(suspect: Suspect, known: Sequence[_Setting]) -> list[_Setting]:
    """Numbers and flags that a layer of the user's keeps, but leaves out of its configuration."""
    if keras_private.is_stock(suspect.layer):
        return []
    theirs, told = vars(suspect.other), {*_NO_SETTINGS, *(setting.keys[-1] for setting in known)}
    return [
        _Setting((name,), own, theirs[name], "attribute")
        for name, own in vars(suspect.layer).items()
        if name not in told and not name.startswith("_")
        if np.isscalar(own) and np.isscalar(theirs.get(name)) and own != theirs[name]
    ]


def _run_mended(suspect: Suspect, mend: _Mend) -> Any:
    layer, (args, kwargs) = suspect.layer, suspect.arguments
    values: Values = [(each.variable, each.theirs) for each in mend.variables]
    keywords, attributes = (
        {each.keys[-1]: each.theirs for each in mend.settings if each.place == place}
        for place in ("call", "attribute")
    )
    if any(value is TENSOR for value in keywords.values()):
        raise ValueError("Only the other side has that tensor.")
    if entries := [setting for setting in mend.settings if setting.place == "config"]:
        layer, values = _rebuilt(suspect, entries, values), ()
    if attributes:
        layer = keras_private.twin_of(layer, None, values)
        vars(layer).update(attributes)
    return suspect.side.call(layer, (args, kwargs | keywords), values)


def _rebuilt(suspect: Suspect, settings: Sequence[_Setting], values: Values) -> Any:
    layer = suspect.layer
    config = copy.deepcopy(layer.get_config())
    for setting in settings:
        entry = config
        for key in setting.keys[:-1]:
            entry = entry[key]
        entry[setting.keys[-1]] = setting.theirs
    with own_random_streams(), keras_private.name_counters_kept():
        rebuilt = type(layer).from_config(config)
        rebuilt(*suspect.arguments[0], **suspect.arguments[1])
    # A setting may add a variable, as use_bias does. That one comes from the other side.
    for source in (suspect.other, layer):
        for new, old in paired_weights(rebuilt, source):
            new.assign(next((value for own, value in values if own is old), old.numpy()))
    return rebuilt


def _mended(culprit: Culprit, suspect: Suspect, mend: _Mend) -> Culprit:
    names = [*(v.name for v in mend.variables), *(setting.keys[-1] for setting in mend.settings)]
    taken = listed("", names)
    facts = [*(_describe(v, suspect) for v in mend.variables[:4]), *map(str, mend.settings)]
    check = Check("cause", f"with the other side's {taken}", cured=True)
    given = ", ".join(f"{setting.keys[-1]}={setting.theirs!r:.60}" for setting in mend.settings)
    fix = f"give the layer the other side's {taken}" if mend.variables else f"pass {given}"
    if any(setting.place == "attribute" for setting in mend.settings):
        fix += ". get_config() does not show this difference, so a saved model may lose it"
    return replace(
        culprit,
        cause="weight" if mend.variables else "setting",
        why=f"{'; '.join(facts)}. With the other side's {taken}, the two layers agree.",
        fix=f"if the other side is right, {fix}.",
        checks=(*culprit.checks, check),
    )


def _describe(differing: _Variable, suspect: Suspect) -> str:
    name, variable, ours, theirs = differing

    def equals(array: Any) -> bool:
        return difference([ours], [np.asarray(array)]) <= 1e-6

    if non_finite_in([ours]) != non_finite_in([theirs]):
        return f"{name} is not finite {'here' if non_finite_in([ours]) else 'on the other side'}"
    if ours.ndim > 1:
        orders = itertools.islice(itertools.permutations(range(ours.ndim)), 1, 120)
        moved = [np.transpose(theirs, order) for order in orders]
        if any(map(equals, moved)):
            return f"{name} is the other side's, transposed"
        if any(equals(each.reshape(ours.shape)) for each in moved):
            return f"{name} is the other side's in another layout: reshaped, and not transposed"
        if ours.ndim > 2 and equals(np.flip(theirs, tuple(range(ours.ndim - 2)))):
            return f"{name} is the other side's, flipped"
    # Ones and zeros are the same in many variables, so they say nothing of a swap.
    others = suspect.other_side.model.weights if ours.min() < ours.max() else suspect.other.weights
    if _is_as_initialised(suspect.layer, variable, ours) and not (
        any(difference([theirs], [np.asarray(w.numpy())]) <= 1e-6 for w in suspect.layer.weights)
    ):
        return f"{name} is still as it was initialised"
    for other in others:
        if tuple(other.shape) == ours.shape and equals(other.numpy()):
            path = getattr(other, "path", other.name)
            return f"{name} is swapped: it holds the values of the other side's {path}"
    if difference([np.sort(ours, None)], [np.sort(theirs, None)]) <= 1e-6:
        return f"{name} has the other side's values in another order"
    size = number(difference([ours], [theirs]))
    return f"{name} differs by up to {size} of its largest value"


def _is_as_initialised(model: Any, variable: Any, value: Array) -> bool:
    """An initializer of Keras 3 keeps its seed, and so gives the same numbers again."""
    for layer in keras_private.layers_of(model):
        name = _short_name(variable)
        initializer = getattr(layer, f"{name}_initializer", None)
        is_repeatable = isinstance(initializer, keras.Initializer) and not isinstance(
            getattr(initializer, "seed", None), keras.random.SeedGenerator
        )
        if initializer and is_repeatable and any(variable is own for own in layer.weights):
            with keras.StatelessScope():
                if np.array_equal(initializer(value.shape, dtype=variable.dtype), value):
                    return True
    return False


def _statistics(culprit: Culprit, suspect: Suspect) -> Culprit | None:
    layer = suspect.layer
    if not (hasattr(layer, "moving_mean") and hasattr(layer, "moving_variance")):
        return None
    batch = arrays_in(suspect.arguments)[0].astype(np.float64)
    kept = np.atleast_1d(getattr(layer, "axis", -1)) % batch.ndim
    axes = tuple(axis for axis in range(batch.ndim) if axis not in kept)
    pairs = (layer.moving_mean, batch.mean(axes)), (layer.moving_variance, batch.var(axes))
    values = [(variable, value.astype(variable.numpy().dtype)) for variable, value in pairs]
    if not suspect.agrees(lambda: suspect.side.call(layer, suspect.arguments, values)):
        return None
    means, variances = (np.stack([np.ravel(v.numpy()), np.ravel(own)]) for v, own in pairs)
    spreads = np.sqrt(variances + 1e-12)
    channel = int(np.argmax((np.ptp(means, axis=0) + np.ptp(spreads, axis=0)) / spreads.sum(0)))
    moving, own = (
        f"{number(means[row, channel])} and {number(variances[row, channel])}" for row in (0, 1)
    )
    return replace(
        culprit,
        cause="statistics",
        why=f"its moving statistics do not fit this batch. In channel {channel}, the moving mean "
        f"and variance are {moving}, and the batch's are {own}. With the batch's, the modes agree.",
        fix="if the batch is large and typical, train for more steps or lower its momentum.",
        checks=(*culprit.checks, Check("cause", "with the batch's own statistics", cured=True)),
    )


# Dtypes and ops.


def _precision(culprit: Culprit, suspect: Suspect) -> Culprit:
    other_side, layer, other = suspect.other_side, suspect.layer, suspect.other
    if other_side.compiler:
        why = f"the weights and the code are the same, and {other_side.compiler} computes it "
        fix = "jit_compile=False" if other_side.compiler == "XLA" else "run_eagerly=True"
        why, fix = why + "differently.", f"compile the model with {fix}, or rewrite this code."
        return replace(culprit, cause="precision", why=why, fix=fix)
    theirs = (other_side.policy or other.dtype_policy.name).removeprefix("mixed_")
    sides = [(layer.compute_dtype, suspect.side, layer), (theirs, other_side, other)]
    (narrow, side, own), (wide, *_) = sorted(sides, key=lambda each: tf.as_dtype(each[0]).size)
    why, fix = f"{narrow} rounds too much there.", f'give this layer dtype="{wide}".'
    if op := first_non_finite_op(side, own, suspect.arguments):
        why = f"{spoken(op.op_type)} is not finite in {narrow}, which holds magnitudes "
        limits = ml_dtypes.finfo(tf.as_dtype(narrow).as_numpy_dtype)  # type: ignore[no-untyped-call]
        why += f"from {number(float(limits.smallest_subnormal))} to {number(float(limits.max))}."
        culprit = replace(culprit, op_type=op.op_type, site=op.site)
    why += f" Apart from the dtype, {wide} against {narrow}, the two layers are the same."
    return replace(culprit, cause="precision", why=why, fix=fix)


def _code(culprit: Culprit, suspect: Suspect) -> Culprit:
    """Name our first op whose values the other layer never has, and that the output comes from."""
    ours, draws = ops_of(suspect.side, suspect.layer, suspect.arguments)
    if draws:
        why = "it draws random numbers in inference mode too, so no two runs of it agree."
        return replace(culprit, why=why)
    try:
        theirs, _ = ops_of(suspect.other_side, suspect.other, suspect.arguments)
    except Exception:
        guard.logger.info("The other layer does not take our layer's arguments.", exc_info=True)
        theirs = []
    own = first_apart(ours, theirs, suspect.arguments, suspect.rounding)
    other = first_apart(theirs, ours, suspect.arguments, suspect.rounding)
    why = "no variable and no setting explains it, and the two compute other things."
    if own and theirs:
        why += f" {spoken(own.op_type)} is the first op here whose values the other side never has."
    if other:
        line = f" ({other.site}:  {other.site.text})" if other.site else ""
        why += f" On the other side, they part at {spoken(other.op_type)}{line}."
    if keras_private.is_keras_2(suspect.layer) != keras_private.is_keras_2(suspect.other):
        why += " One side is Keras 2, and the other Keras 3."
    op = own or next(reversed(ours), None)
    if op is None or not theirs or not (own or other):
        return replace(culprit, cause="code", why=why)
    return replace(culprit, cause="code", why=why, op_type=op.op_type, site=op.site)
