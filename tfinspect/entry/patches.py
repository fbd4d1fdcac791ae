"""Put tfinspect between Keras and a model's step functions, for as long as a call is attached.

The patches are on `keras.Model`, not on any model, and each thread sees only its own calls. So
nothing is left on a model, a recompile needs no care, and other threads run plainly.
"""

import functools
import sys
import threading
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, Protocol

import keras

from tfinspect.private import keras_private
from tfinspect.record import Call, CallKind

_MISSING = object()


class Attachable(Protocol):
    """A watched Keras call."""

    call: Call
    thread: int

    def model(self) -> keras.Model | None: ...

    def run_function(self, function: Any, source: Any, caller: FrameType) -> Any: ...

    def end_epoch(self) -> None: ...

    def check(self) -> None: ...

    def refresh(self) -> None: ...


class ClassPatch:
    """Attributes of `keras.Model` that are replaced while anybody needs them."""

    def __init__(self, replacements: Callable[[], Mapping[str, Any]]) -> None:
        self.users: list[Any] = []
        self._replacements = replacements
        self._hidden: dict[str, Any] = {}
        self._lock = threading.RLock()

    def add(self, user: Any, first: bool = False) -> None:
        with self._lock:
            if not self._hidden:
                replacements = self._replacements()
                self._hidden = {
                    name: vars(keras.Model).get(name, _MISSING) for name in replacements
                }
                for name, replacement in replacements.items():
                    setattr(keras.Model, name, replacement)
            others = [other for other in self.users if other is not user]
            self.users = [user, *others] if first else [*others, user]

    def remove(self, user: Any) -> None:
        with self._lock:
            self.users = [other for other in self.users if other is not user]
            if self.users:
                return
            for name, before in self._hidden.items():
                if before is not _MISSING:
                    setattr(keras.Model, name, before)
                elif name in vars(keras.Model):
                    delattr(keras.Model, name)
            self._hidden = {}


class _StandIn:
    """A model's step function, as an attached call sees it."""

    def __init__(self, function: Any, call: Attachable) -> None:
        self.function, self._call = function, call

    def __call__(self, source: Any) -> Any:
        __tracebackhide__ = True
        return self._call.run_function(self.function, source, sys._getframe(1))


def _step_function(kind: CallKind) -> property:
    name = f"{keras_private.NAMES[kind]}_function"

    def get(model: keras.Model) -> Any:
        if name not in vars(model):
            raise AttributeError(name)
        function, call = vars(model)[name], innermost(model, kind)
        return function if function is None or call is None else _StandIn(function, call)

    def put(model: keras.Model, function: Any) -> None:
        # Saving a model takes the function off and puts it back.
        vars(model)[name] = function.function if isinstance(function, _StandIn) else function

    return property(get, put)


def _after(prepare: Callable[[Attachable], None], name: str) -> Callable[..., Any]:
    """A method of `keras.Model` that first lets an attached fit prepare for it."""
    method = getattr(keras.Model, name)

    @functools.wraps(method)
    def prepared(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        # A checkpoint may be of a part of the model that is training.
        fit = innermost(None if name.startswith("save") else model, "fit")
        if fit is not None and (name.startswith("save") or fit is innermost()):
            prepare(fit)
        return method(model, *args, **kwargs)

    return prepared


def _replacements() -> dict[str, Any]:
    functions = {f"{name}_function": _step_function(k) for k, name in keras_private.NAMES.items()}
    last = keras_private.AFTER_LAST_BATCH
    # A finite loss can hide ruined weights, so they are checked before they are saved.
    saves = {name: _after(lambda fit: fit.check(), name) for name in ("save", "save_weights")}
    return {**functions, **saves, last: _after(lambda fit: fit.end_epoch(), last)}


_attached = ClassPatch(_replacements)
attach: Callable[[Attachable], None] = _attached.add
detach: Callable[[Attachable], None] = _attached.remove


def innermost(model: keras.Model | None = None, kind: CallKind | None = None) -> Any:
    """The call that was last attached on this thread, of that model and kind if they are given."""
    thread = threading.get_ident()
    calls = (call for call in reversed(_attached.users) if call.thread == thread)
    calls = (call for call in calls if kind in (None, call.call.kind))
    return next((call for call in calls if model is None or call.model() is model), None)


def clear_abandoned() -> None:
    """Close this thread's calls that ended in an exception of which they were never told."""
    for call in _attached.users:
        call.refresh()
