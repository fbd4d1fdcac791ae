"""One side of a comparison: a model that runs eagerly, with a look at each call of a layer.

No layer of the user's runs itself. A shallow copy runs in its place, and what that writes to its
variables is thrown away. So nothing is traced or compiled, and a pass costs one eager call.
"""

import inspect
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from tfinspect.hooks.patching import Patch
from tfinspect.private import keras_private, tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record.ops import facts_of

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Values = Sequence[tuple[Any, Any]]
"""Variables, each with a value to use in its place."""
TENSOR = "a tensor"


@dataclass(frozen=True)
class LayerCall:
    """One call of a layer. The whole model is one too."""

    key: str
    """The layer's path, with ` (2)` after it for its second call, and so on."""
    path: str
    layer: Any = None
    shapes: tuple[tuple[int, ...], ...] = ()
    sources: tuple[str, ...] = ()
    """The keys of the calls that gave its inputs."""
    is_leaf: bool = True
    """False if it called layers of its own. Those inside a stock layer are not looked at."""
    keywords: Mapping[str, Any] = field(default_factory=dict)
    """Its keyword arguments that are numbers, flags or strings, and `TENSOR` for the others."""


Visit = Callable[[LayerCall, Arguments, Any], Any]
"""Gets each call once it has ended, with its output, and gives the output to go on with."""


@dataclass(frozen=True)
class Side:
    """A model, and the way in which it is run."""

    model: Any
    policy: str | None = None
    pinned: frozenset[int] = frozenset()
    """The ids of the layers that keep their own dtype policy."""
    training: bool = False
    compiler: Literal["XLA", "Grappler"] | None = None
    """What rewrites the model when its layers are recorded. Otherwise it runs eagerly."""

    def compiled(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The function as this side runs it on such arguments.

        Calling a `tf.function` would make TensorFlow warn of retracing after a few comparisons.
        """
        if self.compiler is None:
            return function
        traced = tf.function(function, jit_compile=self.compiler == "XLA", autograph=False)
        return traced.get_concrete_function(*arguments)

    def result(self, x: Any) -> list[Tensor]:
        """The model's output with no look at a layer, which would keep ops from being fused."""
        return tensors_in(self.compiled(lambda x: self.run(x, None), x)(x))

    def run(self, x: Any, visit: Visit | None) -> Any:
        with _Pass(self, visit, ()).open():
            return self.model(x, **self._mode(self.model))

    def call(self, layer: Any, arguments: Arguments, values: Values = ()) -> Any:
        """Run one layer by itself."""
        with _Pass(self, None, values).open():
            return layer(*arguments[0], **arguments[1] | self._mode(layer, arguments))

    def loss(self, function: Any, x: Any, y: Any, visit: Visit) -> Tensor:
        """The batch's loss, with what the layers add to it."""
        with _Pass(self, visit, ()).open():
            loss = function(y, self.model(x, **self._mode(self.model)))
            return sum((tf.cast(tf.reduce_sum(own), loss.dtype) for own in self.model.losses), loss)

    def _mode(self, layer: Any, arguments: Arguments = ((), {})) -> dict[str, bool]:
        is_told = layer is self.model and keras_private.is_keras_2(layer)
        if "training" not in arguments[1] and (is_told or _takes_training(layer, arguments)):
            return {"training": self.training}
        return {"training": True} if self.training and layer is self.model else {}


def tensors_in(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tf.nest.flatten(nest, expand_composites=True) if tf.is_tensor(leaf)]


def with_tensors(nest: Any, tensors: Sequence[Any]) -> Any:
    """The same nest with other values in its tensors. They keep their dtypes and their masks."""
    pending = iter(tensors)

    def exchanged(old: Any) -> Any:
        if not tf.is_tensor(old):
            return old
        new = tf.identity(tf.cast(tf.convert_to_tensor(next(pending)), old.dtype))
        keras_private.set_mask(new, keras_private.mask_of(old))
        return new

    return tf.nest.map_structure(exchanged, nest, expand_composites=True)


def is_draw(op_type: str) -> bool:
    return facts_of(op_type).random or facts_of(op_type).passes == "draw"


@contextmanager
def listening(on_op: Callable[[str, Any, Any], None]) -> Iterator[None]:
    """Call `on_op(op_type, inputs, outputs)` after each eager op of this thread."""

    def callback(op_type: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> None:
        on_op(tf.compat.as_str(op_type), inputs, outputs)

    tf_private.add_op_callback(callback)
    try:
        yield
    finally:
        tf_private.remove_op_callback(callback)


@dataclass
class _Open:
    """A layer that is being called."""

    path: str
    hides_sublayers: bool
    is_leaf: bool = True
    trains: bool = True
    """On the side in training mode, false inside a layer that was given `training=False`."""
    has_drawn: bool = False
    is_muted: bool = False
    """It drew random numbers in training mode, and now runs again in inference mode."""


@dataclass(eq=False)
class _Pass:
    """One run of a side, during which every call of a layer on this thread comes to `call`."""

    side: Side
    visit: Visit | None
    values: Values
    thread: int = field(default_factory=threading.get_ident)
    stack: list[_Open] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    makers: dict[int, tuple[Callable[[], Any], str]] = field(default_factory=dict)
    """By a tensor's id, a weak reference to it and the key of the call that gave it."""
    twins: dict[int, Any] = field(default_factory=dict)
    graph: Any = field(default_factory=tf.compat.v1.get_default_graph)

    @contextmanager
    def open(self) -> Iterator[None]:
        own = [pair for pair in self.values if isinstance(pair[0], keras.Variable)]
        _calls.add(self)
        try:
            noise = listening(self._note_draw) if self.side.training else nullcontext()
            with noise, keras.StatelessScope(own, collect_losses=True):
                yield
        finally:
            _calls.remove(self)

    def call(self, plain: Any, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer = self.stack[-1] if self.stack else None
        is_seen = not (
            self.visit is None
            or (outer and outer.hides_sublayers)
            or tf.compat.v1.get_default_graph() is not self.graph  # In a loop or a tf.function.
            or keras_private.is_op_layer(layer)
        )
        path = f"{outer.path}/{layer.name}" if outer else layer.name
        frame, counts = (
            _Open(path, keras_private.is_stock(layer) or not is_seen),
            self.counts.copy(),
        )
        can_be_told = _takes_training(layer, (args, kwargs))
        if outer and self.side.training:
            # Keras 3 would hand the mode of a layer that ran without its noise on to later ones.
            is_overruled = outer.is_muted and not outer.hides_sublayers
            told = None if is_overruled else kwargs.get("training")
            frame.trains = outer.trains if told is None else told
            kwargs = kwargs | {"training": frame.trains} if can_be_told else kwargs
        run = partial(plain, self._twin(layer), *args)
        self.stack.append(frame)
        try:
            output = run(**kwargs)
            if frame.has_drawn and can_be_told:
                frame.is_muted, self.counts = True, counts
                frame.trains = frame.trains and not frame.hides_sublayers
                output = run(**kwargs | {"training": False})
        finally:
            self.stack.pop()
        if not is_seen or self.visit is None:
            return output
        if outer:
            outer.is_leaf = False
        self.counts[path] += 1
        key = path if self.counts[path] == 1 else f"{path} ({self.counts[path]})"
        known = ((t, self.makers.get(id(t))) for t in tensors_in((args, kwargs)))
        sources = tuple(maker[1] for tensor, maker in known if maker and maker[0]() is tensor)
        shapes = tuple(tuple(tensor.shape) for tensor in tensors_in(output))
        call = LayerCall(key, path, layer, shapes, sources, frame.is_leaf, _keywords(kwargs))
        output = self.visit(call, (args, kwargs), output)
        for tensor in tensors_in(output):
            maker = self.makers.get(id(tensor))
            if frame.is_leaf or not (maker and maker[0]() is tensor):
                self.makers[id(tensor)] = weakref.ref(tensor), key
        return output

    def _twin(self, layer: Any) -> Any:
        if id(layer) not in self.twins:
            policy = None if id(layer) in self.side.pinned else self.side.policy
            self.twins[id(layer)] = keras_private.twin_of(layer, policy, self.values)
        return self.twins[id(layer)]

    def _note_draw(self, op_type: str, inputs: Any, outputs: Any) -> None:
        if self.stack and is_draw(op_type):
            self.stack[-1].has_drawn = True


def _keywords(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that Keras passes by itself: a mask, and inference mode."""
    return {
        name: TENSOR if tensors_in(value) else value
        for name, value in kwargs.items()
        if value is not None and name != "mask" and (name != "training" or value is True)
        if tensors_in(value) or np.isscalar(value)
    }


def _takes_training(layer: Any, arguments: Arguments) -> bool:
    """Whether `training=` can be passed to the layer beside these arguments."""
    names = list(inspect.signature(layer.call).parameters)
    return "training" in names[max(len(arguments[0]), 1) :]


def _wrappers() -> Mapping[tuple[Any, str], Callable[[Any], Any]]:
    """A model goes straight to its base class, so that no `capture` takes this for a step."""

    def wrapper(base: Any, original: Any) -> Any:
        @wraps(original)
        def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:  # noqa: N807
            running = _calls.user_of_this_thread()
            if running is None or running.thread != threading.get_ident():
                return original(self, *args, **kwargs)
            if base is not None:
                return base.__call__(self, *args, **kwargs)
            return running.call(original, self, args, kwargs)

        return __call__

    classes = keras_private.classes()
    owners = [*zip(classes.model, classes.layer, strict=True), *((c, None) for c in classes.layer)]
    return {(owner, "__call__"): partial(wrapper, base) for owner, base in owners}


_calls = Patch(_wrappers)
