"""Watch every Keras call, in a block or until further notice."""

import functools
import inspect
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any

import keras

from tfinspect import history
from tfinspect.record import CallKind
from tfinspect.run import Run
from tfinspect.watch import hooks, keras_private
from tfinspect.watch.batch import KERAS_PARTS, keras_parts
from tfinspect.watch.hooks import Hooked
from tfinspect.watch.keras_private import Model
from tfinspect.watch.options import Options
from tfinspect.watch.recording import Recording
from tfinspect.watch.samples import Data

_METHODS: dict[str, CallKind] = {
    "fit": "fit",
    "evaluate": "evaluate",
    "predict": "predict",
    "train_on_batch": "fit",
    "test_on_batch": "evaluate",
    "predict_on_batch": "predict",
}


class Watcher:
    """The innermost one that is on gets each Keras call."""

    def __init__(self) -> None:
        self._loops: dict[tuple[int, CallKind], Hooked] = {}

    def recording(self, on_batch: bool) -> Recording:
        raise NotImplementedError

    def loop(self, model: Model, kind: CallKind) -> Hooked:
        """The `..._on_batch` calls of one model are the steps of one call."""
        key = id(model), kind
        if key not in self._loops or self._loops[key].closed:
            self._loops[key] = Hooked(self.recording(on_batch=True), model, kind)
        return self._loops[key]

    def end_loops(self) -> None:
        loops, self._loops = self._loops.values(), {}
        for hooked in loops:
            hooked.close()
        for recording in {hooked.recording for hooked in loops}:
            recording.report()


class Session(Watcher):
    """A `with` block, all of whose calls make one run."""

    def __init__(self, options: Options, quiet: bool = False) -> None:
        super().__init__()
        self._options, self._quiet = options, quiet

    def recording(self, on_batch: bool) -> Recording:
        return self._recording

    def __enter__(self) -> Run:
        self._recording = Recording(self._options, (lambda run: None) if self._quiet else None)
        _switch_on(self)
        return self._recording.run

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        _switch_off(self)
        hooks.clear_abandoned()
        self.end_loops()
        self._recording.finish()


class Standing(Watcher):
    """Makes a run of each call, for as long as it is on."""

    def __init__(self, options: Options, on_error: Callable[[Run], None]) -> None:
        super().__init__()
        self._options, self._on_error = options, on_error
        self._latest: Recording | None = None

    def recording(self, on_batch: bool) -> Recording:
        if on_batch and self._loops:
            return next(iter(self._loops.values())).recording
        # A loop of healthy predictions must not push the runs that matter out of the history.
        latest = self._latest
        store = latest and latest.store
        idle = store and not store.live and all(call.kind != "fit" for call in store.calls)
        if latest and idle and not latest.run.known_errors:
            history.forget(latest.run)
        self._latest = Recording(self._options, self._on_error)
        return self._latest

    def start(self) -> None:
        _switch_on(self, outermost=True)

    def end_cell(self) -> None:
        hooks.clear_abandoned()
        self.end_loops()

    def stop(self) -> None:
        _switch_off(self)
        self.end_loops()


_lock = threading.Lock()
_watchers: list[Watcher] = []
_hidden: dict[str, Any] = {}


def _switch_on(watcher: Watcher, outermost: bool = False) -> None:
    with _lock:
        if not _watchers:
            for name in _METHODS:
                _hidden[name] = vars(keras.Model).get(name)
                setattr(keras.Model, name, _watched(name, getattr(keras.Model, name)))
        _watchers.insert(0 if outermost else len(_watchers), watcher)


def _switch_off(watcher: Watcher) -> None:
    with _lock:
        if watcher not in _watchers:
            return
        _watchers.remove(watcher)
        for name in () if _watchers else _METHODS:
            if (before := _hidden.pop(name)) is None:
                delattr(keras.Model, name)
            else:
                setattr(keras.Model, name, before)


def _watched(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    kind, on_batch = _METHODS[name], name.endswith("_on_batch")
    parameters = list(inspect.signature(method).parameters)[1:]

    @functools.wraps(method)
    def watched(model: Model, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        hooks.clear_abandoned()
        hooked = _hook(model, kind, on_batch, dict(zip(parameters, args, strict=False)) | kwargs)
        if hooked is None:
            return method(model, *args, **kwargs)
        errors, failure = hooked.monitor.casebook.errors, None
        try:
            hooked.attach(whole_call=not on_batch)
            return method(model, *args, **kwargs)
        except BaseException as error:
            failure = error
            raise
        finally:
            if (on_batch or hooked.parent) and failure is None:
                hooked.detach()
                if hooked.parent:
                    hooked.monitor.settle()
                elif hooked.monitor.casebook.errors > errors:
                    hooked.recording.report()
            elif not hooked.closed:
                hooked.close(failure)
                if hooked.parent is None:
                    hooked.recording.report()
            hooked.monitor.casebook.data = failure = None

    return watched


def _hook(model: Model, kind: CallKind, on_batch: bool, given: dict[str, Any]) -> Hooked | None:
    watcher = next(reversed(_watchers), None)
    if watcher is None or hooks.attached_to(model, kind):
        return None
    parts = {part: given.get(part) for part in KERAS_PARTS}
    if given.get(keras_private.VALIDATION_FLAG):
        fit = hooks.attached_to(model, "fit")
        if fit is None or fit.frame is not None:  # A callback watches that fit, and so this too.
            return None
        hooked = fit.validating()
        hooked.monitor.casebook.data = fit.validation_data
        return hooked
    if on_batch:
        hooked = watcher.loop(model, kind)
    else:
        hooked = Hooked(watcher.recording(on_batch), model, kind)
        hooked.validation_data = hooked.monitor.guard.optional(lambda: _held_out(parts, given))
    hooked.monitor.casebook.data = Data(parts)
    return hooked


def _held_out(parts: dict[str, Any], given: dict[str, Any]) -> Data | None:
    if given.get("validation_data") is not None:
        return Data(keras_parts(given["validation_data"]))
    if not given.get("validation_split"):
        return None
    samples = keras.tree.flatten(parts["x"])[0].shape[0]
    return Data(parts, offset=int(samples * (1.0 - given["validation_split"])))
