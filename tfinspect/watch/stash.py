"""The tensors that a recorded step needs, in memory or in a temporary file."""

import pickle
import tempfile
import weakref
from collections.abc import Hashable
from typing import IO, Any

import tensorflow as tf

from tfinspect.replay import tf_private
from tfinspect.replay.tf_private import Tensor
from tfinspect.watch import batch, variables


class Stash:
    def __init__(self, tensors: dict[Hashable, Tensor], data: Any) -> None:
        """`data` is the batch, whose tensors are among `tensors`."""
        self._tensors, self._data = tensors, data
        self._file: IO[bytes] | None = None
        self._movable = [k for k, t in tensors.items() if t.dtype not in (tf.resource, tf.variant)]
        self.size = sum(batch.size_of(tensors[key]) for key in self._movable)

    @property
    def spilled(self) -> bool:
        return self._file is not None

    def tensors(self) -> dict[Hashable, Tensor]:
        if self._file is None:
            return dict(self._tensors)
        self._file.seek(0)
        return self._tensors | {key: tf.constant(pickle.load(self._file)) for key in self._movable}

    def batch(self) -> Any:
        if self._file is None:
            return batch.as_arrays(self._data)
        self._file.seek(self._batch_offset)
        return pickle.load(self._file)

    def leave_accelerator(self) -> None:
        for key in self._movable if self._file is None else ():
            if not variables.is_on_host(self._tensors[key]):
                with tf.device("CPU"):
                    self._tensors[key] = tf.identity(self._tensors[key])

    def spill(self) -> None:
        """The file has no name and only this process reads it, so pickle is safe here."""
        if self._file is not None:
            return
        file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the stash)
        weakref.finalize(self, file.close)
        for key in self._movable:
            pickle.dump(tf_private.view(self._tensors[key]), file, protocol=5)
        self._batch_offset = file.tell()
        pickle.dump(batch.as_arrays(self._data), file, protocol=5)
        file.flush()
        self._file, self._data = file, None
        for key in self._movable:
            del self._tensors[key]
