"""Hear which variables are written between steps, by callbacks or by anything else."""

import sys
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfinspect import stack
from tfinspect.execute.variables import Variables
from tfinspect.graph import sites
from tfinspect.graph.program import READS, writes_variable
from tfinspect.private import keras_private, tf_private
from tfinspect.record import Writer


class Edits:
    """Listens to the eager ops of one thread. A function that gets a variable may write it."""

    def __init__(self, variables: Variables) -> None:
        self.writers: dict[str, Writer] = {}
        """What last assigned to each variable."""
        self._variables, self._touched, self.is_listening = variables, set[str](), False
        self._listener = _Listener(self)

    @property
    def touched(self) -> frozenset[str]:
        return frozenset(self._touched)

    @property
    def assigned(self) -> frozenset[str]:
        """Those of the touched variables that were surely written."""
        return self.touched.intersection(self.writers)

    def listen(self) -> None:
        """Begin afresh, after a step."""
        self._touched, self.is_listening = set(), True
        self._listener.plug_in()

    def pause(self) -> None:
        self.is_listening = False

    def resume(self) -> None:
        self.is_listening = True

    def close(self) -> None:
        self.pause()
        self._listener.unplug()

    def hear(self, op_type: str, inputs: Sequence[Any]) -> None:
        if op_type in READS:
            return
        for path in filter(None, map(self._variables.path_of, inputs)):
            self._touched.add(path)
            if writes_variable(op_type) and self._variables[path].use.role != "metric":
                self.writers[path] = _writer(path)


class _Listener:
    """TensorFlow's op callback. It holds its `Edits` weakly, since a thread keeps it for good."""

    def __init__(self, edits: Edits) -> None:
        self._edits = weakref.ref(edits)

    def __call__(self, op_type: Any, inputs: Sequence[Any], *details: Any, **more: Any) -> None:
        if (edits := self._edits()) is not None and edits.is_listening:
            edits.hear(tf.compat.as_str(op_type), inputs)

    def plug_in(self) -> None:
        callbacks = tf_private.op_callbacks_of_this_thread()
        if self not in callbacks:
            for other in [c for c in callbacks if isinstance(c, _Listener) and not c._edits()]:
                other.unplug()
            tf_private.add_op_callback(self)

    def unplug(self) -> None:
        tf_private.remove_op_callback(self)


def _writer(path: str) -> Writer:
    """The innermost line of the user's, and the callback whose `on_...` method is running."""
    site = None
    for frame in stack.frames(sys._getframe(1)):
        code = frame.f_code
        if site is None and sites.is_users(code.co_filename):
            site = sites.site_at(code.co_filename, frame.f_lineno)
        if code.co_name.removeprefix("_").startswith("on_"):
            owner = frame.f_locals.get("callback", frame.f_locals.get("self"))
            if isinstance(owner, keras_private.classes().callback):
                return Writer(path, type(owner).__name__, site)
    return Writer(path, None, site)
