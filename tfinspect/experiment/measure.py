"""Measure each layer at one step, by running that step again on copies.

Extra outputs on the real step could change how TensorFlow rewrites it, and so its numbers.
"""

import math
import re
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf

from tfinspect.execute.executable import Executable, Tapped
from tfinspect.execute.snapshot import Snapshot
from tfinspect.execute.variables import State
from tfinspect.experiment.altered import Altered, Skim
from tfinspect.experiment.changes import Setup
from tfinspect.experiment.layer_taps import Gradient, LayerTaps, find_layer_taps
from tfinspect.experiment.summaries import Summariser, output_summary
from tfinspect.graph.body import Op
from tfinspect.graph.variants import Tap
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record.layers import STATISTICS, WIDTH, LayerStep
from tfinspect.replay import kernels
from tfinspect.replay.observer import Frame
from tfinspect.replay.value import Value

_NORMS = slice(STATISTICS.index("weight_norm"), len(STATISTICS))
_LOSS_SCALES = ("dynamic_scale", "current_loss_scale")
"""What Keras 3 and Keras 2 call the variable by which they multiply the loss."""
_FURTHER_REPLICA = re.compile(r"/replica_\d+$")

_meters: "WeakKeyDictionary[Executable, _Meter]" = WeakKeyDictionary()


def measure_layers(executable: Executable, snapshot: Snapshot, often: bool = False) -> LayerStep:
    """`often` says that more steps like this one will follow, so that compiling pays."""
    if executable not in _meters:
        _meters[executable] = _Meter(executable)
    meter = _meters[executable]
    if not meter.layers:
        return LayerStep((), b"")
    has_draws = all(tf.is_tensor(snapshot.draws.get(tap)) for tap in executable.draws)
    with tf.init_scope():
        if executable.reruns_exactly and has_draws and (often or meter.has_loops):
            try:
                after, _, tapped = executable.rerun(snapshot, meter.taps)
            except tf.errors.InvalidArgumentError:  # Op by op, it gets as far as the real step did.
                tapped, after = _replayed(executable, snapshot, meter.taps)
        else:
            tapped, after = _replayed(executable, snapshot, meter.taps)
        return meter.summarise(tapped, snapshot, after, often)


def summarise_output(output: Tensor) -> Any:
    """A row of a `LayerStep` for a layer of which only the output is known."""
    return _rows(output_summary(output)[None])[0]


class _Meter:
    """Turns the tapped tensors of one step into a few numbers for each layer, on their device."""

    def __init__(self, executable: Executable) -> None:
        self.layers, self._uses = find_layer_taps(executable.program), executable.uses
        self.has_loops = any(
            place.op.facts.control == "loop" for place in executable.program.places
        )
        taps: list[Tap | None] = []
        for layer in self.layers.values():
            taps += [output.tap for output in layer.outputs]
            taps += [tap for own in layer.gradients.values() for pair in own for tap in pair]
        self.taps = [tap for tap in dict.fromkeys(taps) if tap is not None]
        self._summariser = Summariser()

    def summarise(self, tapped: Tapped, snapshot: Snapshot, after: State, often: bool) -> LayerStep:
        before = snapshot.variables
        layers = {
            path: (output, self._weights(layer, snapshot), _gradients(layer, tapped))
            for path, layer in self.layers.items()
            if (output := _output(layer, tapped)) is not None
        }
        if not layers:
            return LayerStep((), b"")
        # A weight belongs to the layers around its own too, and is measured once.
        weights = list(dict.fromkeys(path for _, own, _ in layers.values() for path in own))
        trained = [path for path in weights if after.get(path, before[path]) is not before[path]]
        gradients = list(dict.fromkeys(each for *_, own in layers.values() for each in own))
        summaries, squares = self._summariser.run(
            [output for output, *_ in layers.values()],
            [*(before[path] for path in weights), *(_whole(g, tapped) for g in gradients)],
            [[before[path], after[path]] for path in trained],
            often,
        )
        keys = [*weights, *gradients, *(("update", path) for path in trained)]
        square = dict(zip(keys, squares, strict=True))
        scale = next((v for path, v in before.items() if path.endswith(_LOSS_SCALES)), 1.0)

        def norm(parts: Collection[object]) -> float:
            known = [square[part] for part in parts if part in square]
            if not known:
                return math.nan
            # NaN stands for what a layer does not have, so a NaN among the values counts as inf.
            return math.inf if math.isnan(total := sum(known)) else math.sqrt(total)

        rows = _rows(summaries)
        with np.errstate(all="ignore"):
            for row, (_, own, own_gradients) in zip(rows, layers.values(), strict=True):
                update = norm([("update", path) for path in own])
                ratio = update if math.isinf(update) else np.divide(update, norm(own))
                row[_NORMS] = norm(own), np.divide(norm(own_gradients), float(scale)), ratio
        return LayerStep.of(list(layers), rows)

    def _weights(self, layer: LayerTaps, snapshot: Snapshot) -> list[str]:
        """A layer's variables without its own state, such as moving statistics and seeds."""
        uses = {
            str(snapshot.inputs[at]): self._uses[at] for at in layer.weights if at in self._uses
        }
        return [
            path
            for path, use in uses.items()
            if snapshot.variables[path].dtype.is_floating
            and not _FURTHER_REPLICA.search(path)
            and (use.by_optimizer or not (use.written or "/moving_" in path))
        ]


def _output(layer: LayerTaps, tapped: Tapped) -> Tensor | None:
    """The largest of the layer's outputs; of several as large, the last."""
    known = [output for output in reversed(layer.outputs) if output.tap in tapped]
    if not known:
        return None
    tap, activation = max(known, key=lambda each: math.prod(tf_private.shape_of(tapped[each.tap])))
    return tapped[tap] if activation is None else kernels.run(activation, [tapped[tap]])[0]


def _gradients(layer: LayerTaps, tapped: Tapped) -> list[tuple[Gradient, ...]]:
    """For each weight, the replicas' parts of its gradient."""
    parts = zip(*layer.gradients.values(), strict=False)
    return [each for each in parts if all(part.values in tapped for part in each)]


def _whole(parts: Sequence[Gradient], tapped: Tapped) -> Tensor:
    """The sum of a gradient's parts. A sparse one may name a row several times."""
    values = [tapped[part.values] for part in parts]
    indices = [tapped[part.indices] for part in parts if part.indices in tapped]
    if [own.shape for own in indices] != [own.shape[:1] for own in values]:
        return tf.add_n(values) if values[1:] else values[0]
    rows, positions = tf.unique(tf.concat(indices, 0))
    return tf.math.unsorted_segment_sum(tf.concat(values, 0), positions, tf.size(rows))


def _rows(summaries: Any) -> Any:
    """Rows of a `LayerStep`, with NaN for the norms."""
    rows = np.full((len(summaries), WIDTH), math.nan)
    rows[:, : _NORMS.start], rows[:, _NORMS.stop :] = np.split(summaries, [_NORMS.start], axis=1)
    return rows


def _replayed(
    executable: Executable, snapshot: Snapshot, taps: Collection[Tap]
) -> tuple[Tapped, State]:
    """Run a step op by op, for these tensors and for the variables that it leaves."""
    wanted, tapped, after = set(taps), Tapped(), State()

    class Tapping(Altered):
        def _run_op(self, op: Op, frame: Frame, values: dict[str, Value]) -> list[Value]:
            results = super()._run_op(op, frame, values)
            for ref, result in zip(op.outputs, results, strict=True):
                if (tap := Tap(frame.path, ref)) in wanted and result.tensor is not None:
                    tapped[tap] = result.tensor
            if op.facts.variable == "write":
                slots = (values[ref].slot for ref in op.inputs)
                after.update((slot.name, slot.tensor) for slot in slots if slot)
            return results

    known: dict[Any, Any] = dict(snapshot.draws)
    executable.replay(snapshot, known, _Unending(), partial(Tapping, Setup(snapshot)))
    return tapped, after


class _Unending(Skim):
    """Keeps nothing, and goes on after a NaN."""

    def look(self, name: str, slot: int, frame: Frame | None, tensor: Tensor) -> None:
        pass
