"""Scan the data of a watched call later, for the view's "Find all bad samples".

A run must keep neither the model nor the data alive, so this refers to both weakly.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfinspect.execute.variables import State
from tfinspect.options import Options
from tfinspect.private.data_private import Stage
from tfinspect.record import NotKeptError
from tfinspect.record.scan import OnProgress
from tfinspect.run import Run
from tfinspect.samples.tables import Data
from tfinspect.scanning.scan import scan

_ADVICE = "Call tfinspect.scan(model, x, y) yourself."
_PIPELINES = "_tfinspect_failed_pipelines"


class Rescan:
    """Refers weakly to a call's model and to each of its arrays, frames or datasets."""

    def __init__(self, model: keras.Model, data: Data, run: Run) -> None:
        self._model, self._run = weakref.ref(model), weakref.ref(run)
        self._is_used_up = isinstance(data.parts["x"], Iterator)
        self._batch_size = data.batch_size
        self._parts = keras.tree.map_structure(_weakly, data.parts)

    def keep_pipeline(self) -> None:
        """Let a pipeline that failed live for as long as its source does, and this object.

        No variable holds one that is written in the call, as in `fit(base.batch(32))`. So its
        source is made to hold it, which keeps no data alive that the user has let go of.
        """
        x = self._parts["x"]
        if isinstance(x, weakref.ref) and isinstance(pipeline := x(), tf.data.Dataset):
            stage = Stage(pipeline)
            while stage.inputs:
                stage = stage.inputs[0]
            if stage.dataset is not pipeline:
                held = vars(stage.dataset).setdefault(_PIPELINES, weakref.WeakKeyDictionary())
                held[self] = pipeline

    @property
    def obstacle(self) -> str | None:
        """Why a scan is not possible now, if it is not."""
        if self._is_used_up:
            return f"A generator cannot be read twice. {_ADVICE}"
        if self._model() is None:
            return f"The model no longer exists. {_ADVICE}"
        if any(leaf and leaf() is None for leaf in keras.tree.flatten(self._parts)):
            return f"The data no longer exists, as no variable holds it. {_ADVICE}"
        return None

    def __call__(self, on_progress: OnProgress, start: State | None) -> Run:
        """Scan on the weights in `start`, or else on those that the model has now."""
        model, run = self._model(), self._run()
        parts = keras.tree.map_structure(lambda leaf: leaf and leaf(), self._parts)
        if self.obstacle:
            raise NotKeptError(self.obstacle)
        options = Options.of(ignore=run.ignored if run else ())
        return scan(model, Data(parts, batch_size=self._batch_size), options, on_progress, start)


def _weakly(leaf: Any) -> Callable[[], Any] | None:
    """A function that gives a part of the data, or `None` once the user has let go of it."""
    if type(leaf) is np.ndarray and type(leaf.base) is np.ndarray and leaf.base.flags.forc:
        return _slice_weakly(leaf, leaf.base)
    try:
        return None if leaf is None else weakref.ref(leaf)
    except TypeError:  # A plain number or string, which Keras is about to refuse.
        return lambda: None


def _slice_weakly(part: Any, whole: Any) -> Callable[[], Any]:
    """A slice such as `x[:800]` is gone when the call returns, but can be cut from `x` again."""
    if whole.dtype.hasobject:
        return weakref.ref(part)
    source, shape, dtype, strides = weakref.ref(whole), part.shape, part.dtype, part.strides
    offset = part.ctypes.data - whole.ctypes.data

    def cut() -> Any:
        array = source()
        return None if array is None else np.ndarray(shape, dtype, array, offset, strides)

    return cut
