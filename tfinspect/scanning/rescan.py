"""The way from a watched call to a scan of its data, which keeps neither alive."""

import weakref
from collections.abc import Iterator
from typing import Any

import keras

from tfinspect.options import Options
from tfinspect.record import NotKeptError
from tfinspect.record.scan import OnProgress
from tfinspect.run import Run
from tfinspect.samples.tables import Data
from tfinspect.scanning.scan import scan

_ADVICE = "Call tfinspect.scan(model, x, y) yourself."


class Rescan:
    """Refers weakly to a call's model and to each of its arrays, frames or datasets."""

    def __init__(self, model: keras.Model, data: Data, run: Run) -> None:
        self._model, self._run = weakref.ref(model), weakref.ref(run)
        self._is_used_up = isinstance(data.parts["x"], Iterator)
        self._batch_size = data.batch_size
        self._parts = keras.tree.map_structure(_weakly, data.parts)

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

    def __call__(self, on_progress: OnProgress) -> Run:
        model, run = self._model(), self._run()
        parts = keras.tree.map_structure(lambda leaf: leaf and leaf(), self._parts)
        if self.obstacle:
            raise NotKeptError(self.obstacle)
        options = Options.of(ignore=run.ignored if run else ())
        return scan(model, Data(parts, batch_size=self._batch_size), options, on_progress)


def _weakly(leaf: Any) -> Any:
    try:
        return None if leaf is None else weakref.ref(leaf)
    except TypeError:  # A plain number or string, which Keras is about to refuse.
        return lambda: None
