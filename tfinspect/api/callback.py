"""Watch the Keras calls that a callback is passed to."""

import atexit
import functools
import os
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

import keras

from tfinspect import guard, history, stack
from tfinspect.calls.keras_call import KerasCall
from tfinspect.execute.job import refuse_tpu
from tfinspect.hooks import keras_calls
from tfinspect.monitor.recording import Recording
from tfinspect.options import DEFAULT_MEMORY, OnError, Options, require_tensorflow_backend
from tfinspect.private import keras_private
from tfinspect.record import CallKind
from tfinspect.run import Run

# Keras tells no callback that its call has raised, and a script may end right there.
atexit.register(keras_calls.clear_abandoned)


class Callback(keras_private.FitsKeras2, keras.callbacks.Callback):  # type: ignore[misc]
    """A Keras callback that watches the calls it is passed to. The options are `capture`'s.

    It never sees the arrays of a call, so its findings have `rows` but no `samples`.
    """

    def __init__(
        self,
        *,
        ignore: object = (),
        stop: bool | None = None,
        on_error: OnError | None = None,
        steps: int | Iterable[int] = (),
        memory: int = DEFAULT_MEMORY,
        save_to: str | os.PathLike[str] | None = None,
        every: int | None = None,
        strict: bool | str | Iterable[str] = False,
    ) -> None:
        super().__init__()
        require_tensorflow_backend()
        self._options = Options.of(
            ignore=ignore,
            stop=stop,
            on_error=on_error,
            steps=steps,
            memory=memory,
            save_to=save_to,
            every=every,
            strict=strict,
        )
        self._open: list[KerasCall] = []

    @property
    def run(self) -> Run:
        """All the calls that this callback has watched."""
        return self._recording.run

    @functools.cached_property
    def _recording(self) -> Recording:
        return Recording(self._options)

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as KerasTuner makes for each trial, has the options and a run of its own."""
        own = {name: value for name, value in vars(self).items() if name != "_recording"}
        return own | {"_open": [], "_model": None}

    def set_model(self, model: Any) -> None:
        if not keras_private.is_model(model):
            kind = f"{type(model).__module__}.{type(model).__name__}"
            raise RuntimeError(f"tfinspect needs a Keras model, but this is a {kind}.")
        refuse_tpu(model)
        super().set_model(model)

    def on_train_begin(self, logs: Any = None) -> None:
        self._begin("fit")

    def on_test_begin(self, logs: Any = None) -> None:
        self._begin("evaluate")

    def on_predict_begin(self, logs: Any = None) -> None:
        self._begin("predict")

    def on_train_end(self, logs: Any = None) -> None:
        self._end("fit")

    def on_test_end(self, logs: Any = None) -> None:
        self._end("evaluate")

    def on_predict_end(self, logs: Any = None) -> None:
        self._end("predict")

    def _begin(self, kind: CallKind) -> None:
        keras_calls.clear_abandoned()
        frames = (frame for frame in stack.frames(sys._getframe(1)) if self._is_call(frame, kind))
        if (frame := next(frames, None)) is None:
            guard.warn(f"tfinspect.Callback was not called from Keras's {kind}, so it is idle.")
            return
        self._open = [call for call in self._open if call.running]
        outer = keras_calls.innermost(self.model, kind)
        fit = self._open[-1] if self._open else None
        if fit and (fit.call.kind, kind) == ("fit", "evaluate") and fit.subject() is self.model:
            call = fit.validation()
        else:
            if outer is not None and not outer.call.step_count:
                outer.withdraw()  # The innermost watcher wins.
            history.come_forward(self.run)
            nested = keras_calls.innermost() is not None
            call = KerasCall(self._recording, self.model, kind, nested=nested)
        self._open.append(call)
        keras_calls.attach(call, frame)

    def _end(self, kind: CallKind) -> None:
        if self._open and self._open[-1].call.kind == kind:
            call = self._open.pop()
            call.detach()
            if call.fit is None:
                call.recording.reporter.finish()

    def _is_call(self, frame: FrameType, kind: CallKind) -> bool:
        return frame.f_code.co_name == kind and frame.f_locals.get("self") is self.model
