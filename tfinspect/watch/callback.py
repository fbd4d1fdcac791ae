"""Watch the Keras calls that a callback is passed to."""

import functools
import os
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

import keras

from tfinspect.record import CallKind
from tfinspect.run import Run
from tfinspect.watch import hooks
from tfinspect.watch.guard import warn
from tfinspect.watch.hooks import Hooked
from tfinspect.watch.options import DEFAULT_MEMORY, Options, require_keras_3_on_tensorflow
from tfinspect.watch.recording import Recording


class Callback(keras.callbacks.Callback):  # type: ignore[misc]
    """A Keras callback that watches the calls it is passed to. The options are `capture`'s.

    It never sees the arrays of a call, so its findings have `rows` but no `samples`.
    """

    def __init__(
        self,
        *,
        ignore: object = (),
        stop: bool = True,
        steps: int | Iterable[int] = (),
        memory: int = DEFAULT_MEMORY,
        save_to: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        require_keras_3_on_tensorflow()
        self._options = Options.of(
            ignore=ignore, stop=stop, steps=steps, memory=memory, save_to=save_to
        )
        self._open: list[Hooked] = []

    @property
    def run(self) -> Run:
        """All the calls that this callback has watched."""
        return self._recording.run

    @functools.cached_property
    def _recording(self) -> Recording:
        return Recording(self._options, None)

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as KerasTuner makes for each trial, has the options and a run of its own."""
        own = {name: value for name, value in vars(self).items() if name != "_recording"}
        return own | {"_open": [], "_model": None}

    def set_model(self, model: Any) -> None:
        if not isinstance(model, keras.Model):
            kind = f"{type(model).__module__}.{type(model).__name__}"
            raise RuntimeError(f"tfinspect needs a Keras 3 model, but this is a {kind}.")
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
        hooks.clear_abandoned()
        self._open = [hooked for hooked in self._open if not hooked.closed]
        frame = self._frame_of_call(kind)
        if frame is None:
            warn(f"tfinspect.Callback was not called from Keras's {kind}, so it watches nothing.")
            return
        fit = self._open[-1] if self._open else None
        if kind == "evaluate" and fit and fit.call.kind == "fit" and fit.model is self.model:
            hooked = fit.validating()
        else:
            hooked = Hooked(self._recording, self.model, kind)
        hooked.frame = frame
        self._open.append(hooked)
        hooked.attach(whole_call=True)

    def _end(self, kind: CallKind) -> None:
        if not self._open or self._open[-1].call.kind != kind:
            return
        hooked = self._open.pop()
        if hooked.parent is not None:
            hooked.detach()
            hooked.monitor.settle()
        elif not hooked.closed:
            hooked.close()
            hooked.recording.report()
            hooked.recording.finish()

    def _frame_of_call(self, kind: CallKind) -> FrameType | None:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if frame.f_code.co_name == kind and frame.f_locals.get("self") is self.model:
                return frame
            frame = frame.f_back
        return None
