"""An eager step that has no function: it begins at a `GradientTape` and ends after the update."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from tfinspect.execute import batch
from tfinspect.execute.eager.logged import Entry
from tfinspect.execute.eager.steps import Eager, EagerSteps, is_array
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record.ops import facts_of

_NAMED_ITEMS_MOST = 32


class Taped(Eager):
    """An eager step that the user's own code runs, between `start` and `finish`."""

    def __init__(self, steps: EagerSteps, names: Mapping[str, Any], room: int) -> None:
        """`names` are the user's Python variables as the step begins.

        Only an update shows where a step ends, and none may come, as after a saliency map. So
        between the gradients and the update the step holds no more than `room` further bytes.
        """
        super().__init__(steps, lambda: None, None, {})
        self.is_updating = False
        self._room = room
        self._candidates = {n: v for n, v in names.items() if n[:1] != "_" and _may_be_data(v)}
        self._x: Any = None
        self._targets: list[Any] = []
        self._gradients: list[Any] = []
        self._updates = self._awaited = 0

    @property
    def is_cut_off(self) -> bool:
        """Whether its room is used up, so that it writes down no more ops."""
        return self._room < 0

    def _write_down(self, *op: Any) -> None:
        if self._room < 0:
            return
        inputs, drawn = len(self._inputs), len(self._drawn)
        super()._write_down(*op)
        holds_more = len(self._inputs) > inputs or len(self._drawn) > drawn
        if (
            holds_more
            and self._awaited
            and not (self.is_updating or tf_private.tape_is_recording())
        ):
            new = [*self._inputs[inputs:], *itertools.islice(self._drawn.values(), drawn, None)]
            self._room -= sum(batch.size_of(t) for t in new if t.dtype != tf.resource)

    def note_input(self, x: Any) -> None:
        """The first model's input tells how many rows the batch has."""
        if self._x is None:
            self._x = x

    def note_gradients(self, target: Any, gradients: Any, is_inner: bool) -> None:
        """A tape gave gradients. An update is due for them, unless an outer tape records them."""
        if not is_inner:
            self._awaited += 1
        if not is_inner or not self._awaited:
            self._targets.append(batch.tensors_in(target))
            self._gradients.append(gradients)

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        self.is_updating = True
        try:
            yield
        finally:
            self.is_updating = False
        self._updates += 1

    @property
    def is_done(self) -> bool:
        """Whether each gradient has had its update. A GAN's step has two of each."""
        return self._updates >= max(self._awaited, 1)

    def finish(self, is_whole: bool) -> None:
        self._listening.close()
        targets = [target for some in self._targets for target in some]
        target = targets[0] if len(targets) == 1 else targets
        gradients = batch.tensors_in(self._gradients)
        result = {"loss": target} if self._updates else {"target": target, "gradients": gradients}
        if is_whole:
            self._results.append(result)
        # Without an update, the log runs on into whatever the program did next.
        needed = set(map(tf_private.serial_of, (*targets, *gradients)))
        while needed and self._log and not self._is_full and not _matters(self._log[-1], needed):
            self._log.pop()

    def _batch(self) -> tuple[Any, dict[str, Any]]:
        """The model's input, and whatever else with as many rows the step took from a variable."""
        shapes = (getattr(leaf, "shape", ()) for leaf in tf.nest.flatten(self._x))
        rows = next((size for shape in shapes for size in shape), None)
        taken, parts = {id(tensor) for tensor in self._inputs}, {}

        def as_input(leaf: Any) -> Tensor | None:
            if not (is_array(leaf) or isinstance(leaf, tf.Tensor)) or leaf.shape[:1] != (rows,):
                return None
            tensor = self._as_tensor(leaf) if is_array(leaf) else leaf
            if id(tensor) not in taken:
                return None
            taken.remove(id(tensor))
            return tensor

        unnamed = "x" if "x" not in self._candidates else "input"
        # A tensor's own name is better than its place in a tuple.
        named = sorted(self._candidates.items(), key=lambda item: tf.nest.is_nested(item[1]))
        for name, value in (*named, (unnamed, self._x)):
            if batch.tensors_in(part := tf.nest.map_structure(as_input, value)):
                parts[name] = part
        return tuple(parts.values()), parts


def _matters(entry: Entry, results: set[int]) -> bool:
    is_call = tf_private.op_def(entry.op_type) is None
    writes = facts_of(entry.op_type).variable == "write"
    return is_call or writes or not results.isdisjoint(entry.outputs)


def _may_be_data(value: Any) -> bool:
    if type(value) in (dict, tuple) and 0 < len(value) <= _NAMED_ITEMS_MOST:
        if isinstance(value, dict):
            return all(type(key) is str and _may_be_data(item) for key, item in value.items())
        return all(map(_may_be_data, value))
    return is_array(value) or issubclass(type(value), tf.Tensor)
