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
import wrapt

from tfinspect.private import keras_private
from tfinspect.record import Call, CallKind

_MISSING = object()

Wrappers = Mapping[tuple[type, str], Callable[[Any], Any]]
"""For a class and an attribute's name, what makes the replacement from the original."""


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
    """Attributes of classes that are replaced while anybody needs them."""

    def __init__(self, wrappers: Callable[[], Wrappers]) -> None:
        self.users: list[Any] = []
        self._wrappers = wrappers
        self._hidden: dict[tuple[type, str], Any] = {}
        self._lock = threading.RLock()
        wrapt.register_post_import_hook(lambda module: self._apply(), "tf_keras")

    def add(self, user: Any, first: bool = False) -> None:
        with self._lock:
            others = [other for other in self.users if other is not user]
            self.users = [user, *others] if first else [*others, user]
            self._apply()

    def _apply(self) -> None:
        with self._lock:
            for (owner, name), wrap in self._wrappers().items() if self.users else ():
                if (owner, name) not in self._hidden:
                    self._hidden[owner, name] = vars(owner).get(name, _MISSING)
                    setattr(owner, name, wrap(getattr(owner, name, None)))

    def remove(self, user: Any) -> None:
        with self._lock:
            self.users = [other for other in self.users if other is not user]
            if self.users:
                return
            for (owner, name), before in self._hidden.items():
                if before is not _MISSING:
                    setattr(owner, name, before)
                elif name in vars(owner):
                    delattr(owner, name)
            self._hidden = {}

    def user_of_this_thread(self) -> Any:
        """The latest that was added on this thread, or else the latest of all."""
        own = [user for user in self.users if user.thread == threading.get_ident()]
        return next(reversed(own or self.users), None)


class _StandIn:
    """A model's step function, as an attached call sees it."""

    def __init__(self, function: Any, call: Attachable) -> None:
        self.function, self._call = function, call

    def __call__(self, source: Any) -> Any:
        __tracebackhide__ = True
        return self._call.run_function(
            self.function, source, keras_private.call_frame(sys._getframe(1))
        )


def _step_function(kind: CallKind, original: object) -> property:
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


def _after(
    prepare: Callable[[Attachable], None], name: str, method: Callable[..., Any]
) -> Callable[..., Any]:
    """A method of a model that first lets an attached fit prepare for it."""

    @functools.wraps(method)
    def prepared(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        # A checkpoint may be of a part of the model that is training.
        fit = innermost(None if name.startswith("save") else model, "fit")
        if fit is not None and (name.startswith("save") or fit is innermost()):
            prepare(fit)
        return method(model, *args, **kwargs)

    return prepared


def _wrappers() -> Wrappers:
    wrappers: dict[tuple[type, str], Callable[[Any], Any]] = {}
    for model in keras_private.classes().model:
        for kind, name in keras_private.NAMES.items():
            wrappers[model, f"{name}_function"] = functools.partial(_step_function, kind)
        # A finite loss can hide ruined weights, so they are checked before they are saved.
        for name in ("save", "save_weights"):
            wrappers[model, name] = functools.partial(_after, lambda fit: fit.check(), name)
        last = keras_private.after_last_batch(model)
        getattr(model, last)  # If it is gone, that must show now, under the guard.
        wrappers[model, last] = functools.partial(_after, lambda fit: fit.end_epoch(), last)
    return wrappers


_attached = ClassPatch(_wrappers)
attach: Callable[[Attachable], None] = _attached.add
detach: Callable[[Attachable], None] = _attached.remove


def innermost(model: keras.Model | None = None, kind: CallKind | None = None) -> Any:
    """The call that was last attached on this thread, of that model and kind if they are given."""
    thread = threading.get_ident()
    calls = (call for call in reversed(_attached.users) if call.thread == thread)
    calls = (call for call in calls if kind in (None, call.call.kind))
    return next((call for call in calls if model is None or call.model() is model), None)


def is_attached_on(thread: int) -> bool:
    return any(call.thread == thread for call in _attached.users)


def clear_abandoned() -> None:
    """Close this thread's calls that ended in an exception of which they were never told."""
    for call in _attached.users:
        call.refresh()
