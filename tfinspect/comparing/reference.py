"""What the other side's layers gave, and how far a tensor is from that."""

import difflib
import math
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import IO, Any, TypeVar

import numpy as np
import tensorflow as tf

from tfinspect.comparing.side import Arguments, LayerCall, Side, Visit, tensors_in, with_tensors
from tfinspect.private import keras_private, tf_private
from tfinspect.record import Array, as_real, is_numeric, layer_name

_SAMPLED = 256
_CHUNK = 1 << 16
_SMALLEST_GROUP = 16 << 20
"""Each group of tensors costs a run, and perhaps a compilation."""

Key = TypeVar("Key")


def arrays_in(nest: Any) -> list[Array]:
    return [tf_private.view(tf.convert_to_tensor(tensor)) for tensor in tensors_in(nest)]


def difference(ours: Sequence[Array], theirs: Sequence[Array]) -> float:
    """The largest distance between two elements, over the largest magnitude in their arrays.

    It is infinite if the shapes differ, or if the two are not non-finite in the same way.
    """
    if [array.shape for array in ours] != [array.shape for array in theirs]:
        return math.inf
    with np.errstate(all="ignore"):
        return max(map(_difference, ours, theirs), default=0.0)


def _difference(ours: Array, theirs: Array) -> float:
    if not (is_numeric(ours) and is_numeric(theirs)):
        return float(not np.array_equal(ours, theirs))
    distance = size = 0.0
    ours, theirs = ours.reshape(-1), theirs.reshape(-1)
    for start in range(0, ours.size, _CHUNK):
        a, b = (as_real(array[start : start + _CHUNK]) for array in (ours, theirs))
        if not math.isfinite(largest := float(np.abs(a - b).max())):
            finite = np.isfinite(a) & np.isfinite(b)
            if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
                return math.inf
            a, b = np.where(finite, a, 0), np.where(finite, b, 0)
            largest = float(np.abs(a - b).max())
        distance = max(distance, largest)
        size = max(size, *map(float, (a.max(), -a.min(), b.max(), -b.min())))
    return distance / size if distance else 0.0


def are_alike(ours: Sequence[tuple[int, ...]], theirs: Sequence[tuple[int, ...]]) -> bool:
    """Whether outputs have the same ranks, rows and channels."""
    own, other = ([(len(s), s[:1], s[-1:]) for s in shapes] for shapes in (ours, theirs))
    return own == other


def sample_of(array: Array) -> Array:
    """A few elements from all over an array, which tell cheaply that another is not the same."""
    return np.array(array.reshape(-1)[:: array.size // _SAMPLED | 1])


def non_finite_in(arrays: Sequence[Array]) -> bool:
    return any(is_numeric(array) and not np.isfinite(as_real(array)).all() for array in arrays)


class HeldOutput:
    """An array in memory or, beyond the budget, in a temporary file."""

    def __init__(self, array: Array, file: IO[bytes] | None = None) -> None:
        self.shape, self.dtype, self.sample = array.shape, array.dtype, sample_of(array)
        self._array, self._file = array if file is None else None, file
        if file is not None:
            self._offset = file.seek(0, 2)
            np.ascontiguousarray(array).reshape(-1).view(np.uint8).tofile(file)

    def read(self) -> Array:
        if self._file is None:
            assert self._array is not None
            return self._array
        self._file.seek(self._offset)
        data = np.fromfile(self._file, np.uint8, math.prod(self.shape) * self.dtype.itemsize)
        return data.view(self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Recorded:
    """One call of a layer on the other side."""

    call: LayerCall
    outputs: Sequence[HeldOutput]
    inputs: Sequence[HeldOutput] = ()
    """Empty for arrays from elsewhere."""
    masks: Sequence[Any] | None = None
    """Keras's mask on each output, or `None` if they are not known."""

    @property
    def name(self) -> str:
        return str(layer_name(self.call.path))

    def output_arrays(self) -> list[Array]:
        return [kept.read() for kept in self.outputs]

    def fed_to(self, arguments: Arguments, any_size: bool = False) -> Arguments | None:
        """Another call's arguments with this one's inputs in them, if they fit."""
        ours = [tuple(tensor.shape) for tensor in tensors_in(arguments)]
        theirs = [kept.shape for kept in self.inputs]
        if not (theirs and (are_alike(ours, theirs) if any_size else ours == theirs)):
            return None
        fed: Arguments = with_tensors(arguments, [kept.read() for kept in self.inputs])
        return fed

    def in_place_of(self, output: Any) -> Any:
        output = with_tensors(output, self.output_arrays())
        for tensor, mask in zip(tensors_in(output), self.masks or (), strict=False):
            keras_private.set_mask(tensor, mask)
        return output

    def distance_to(self, output: Any) -> float:
        """The difference to an output. Another mask on it counts as a whole difference."""
        masks = zip(map(keras_private.mask_of, tensors_in(output)), self.masks or (), strict=False)
        agree = all(_same_mask(ours, theirs) for ours, theirs in masks)
        return max(difference(arrays_in(output), self.output_arrays()), float(not agree))


def _same_mask(ours: Any, theirs: Any) -> bool:
    """No mask is the same as one that hides nothing."""
    if ours is None or theirs is None:
        return all(mask is None or np.all(mask) for mask in (ours, theirs))
    return np.array_equal(ours, theirs)


class Reference:
    """The other side's calls, by key, in the order in which they ended."""

    def __init__(self, memory: int) -> None:
        self.calls: dict[str, Recorded] = {}
        self._room, self._group_room = memory // 4, max(memory // 2, _SMALLEST_GROUP)
        self._kept: dict[int, tuple[Any, HeldOutput]] = {}

    def record(self, side: Side, x: Any) -> None:
        """Run a side. Its last call is the whole model's."""
        if side.compiler is None:
            side.run(x, self._add)
            return
        calls: dict[str, tuple[LayerCall, list[int], list[int]]] = {}

        def with_layers(x: Any) -> dict[int, Any]:
            found: dict[int, Any] = {}

            def note(call: LayerCall, arguments: Arguments, output: Any) -> Any:
                outputs, inputs = tensors_in(output), tensors_in(arguments)
                found.update((id(tensor), tensor) for tensor in (*outputs, *inputs))
                calls[call.key] = call, [*map(id, outputs)], [*map(id, inputs)]
                return output

            side.run(x, note)
            return found

        def of_group(keys: Sequence[int], x: Any) -> list[Any]:
            found = traced(x)
            return [found[key] for key in keys]

        held: dict[int, HeldOutput] = {}
        traced = side.compiled(with_layers, x)
        specs = traced.structured_outputs
        for keys in self.groups({key: [spec.shape] for key, spec in specs.items()}):
            run = side.compiled(partial(of_group, keys), x)
            held.update(zip(keys, map(self.keep, run(x)), strict=True))
        for call, outputs, inputs in calls.values():
            kept = [held[key] for key in outputs]
            if call.layer is side.model:
                kept = [*map(self.keep, side.result(x))]
            call = replace(call, shapes=tuple(each.shape for each in kept))
            self.calls[call.key] = Recorded(call, kept, [held[key] for key in inputs])

    def groups(self, shapes: Mapping[Key, Sequence[Any]]) -> list[list[Key]]:
        """Split tensors of these shapes into groups, of which each can be in memory at once."""
        groups, size = list[list[Key]]([[]]), 0
        for key, own in shapes.items():
            added = 4 * sum(tf.TensorShape(shape).num_elements() or 0 for shape in own)
            if groups[-1] and size + added > self._group_room:
                groups, size = [*groups, []], 0
            groups[-1].append(key)
            size += added
        return groups

    def take(
        self, given: Mapping[Any, Any], ours: Sequence[LayerCall], run: Callable[[Visit], Any]
    ) -> None:
        """Take arrays from elsewhere. `run` runs our side, whose outputs tell their layout."""
        choices = {}
        for name, value in given.items():
            call = _call_named(name, ours)
            is_several = isinstance(value, tuple | list) and len(call.shapes) > 1
            arrays = [_as_array(name, part) for part in (value if is_several else [value])]
            layouts = [[*_layouts(a, shape)] for a, shape in zip(arrays, call.shapes, strict=False)]
            if len(arrays) != len(call.shapes) or not all(layouts):
                theirs, own = ([*map(str, s)] for s in ([a.shape for a in arrays], call.shapes))
                raise ValueError(
                    f'The array for layer "{name}" has the shape {" and ".join(theirs)}, but the '
                    f"layer gives {' and '.join(own)}. Channels may come first or last."
                )
            choices[call.key] = layouts

        def choose(call: LayerCall, arguments: Arguments, output: Any) -> Any:
            if call.key in choices:
                pairs = zip(arrays_in(output), choices[call.key], strict=True)
                kept = [HeldOutput(_nearest(own, layouts)) for own, layouts in pairs]
                self.calls[call.key] = Recorded(replace(call, layer=None), kept)
            return output

        run(choose)

    def _add(self, call: LayerCall, arguments: Arguments, output: Any) -> Any:
        outputs, inputs = tensors_in(output), tensors_in(arguments)
        masks = [keras_private.mask_of(tensor) for tensor in outputs]
        kept = [*map(self.keep, outputs)], [*map(self.keep, inputs)]
        self.calls.pop(call.key, None)  # It has run again, without its noise.
        self.calls[call.key] = Recorded(call, *kept, masks)
        return output

    def keep(self, tensor: Any) -> HeldOutput:
        """Hold a tensor's values. One layer's output is the next one's input, and is held once."""
        known = self._kept.get(id(tensor))
        if known is None or known[0]() is not tensor:
            (array,) = arrays_in(tensor)
            fits = array.nbytes <= self._room or array.dtype.hasobject
            self._room -= array.nbytes if fits else 0
            known = weakref.ref(tensor), HeldOutput(array, None if fits else self._file)
            self._kept[id(tensor)] = known
        return known[1]

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it lives as long as this does)
        weakref.finalize(self, file.close)
        return file


def _call_named(name: object, calls: Sequence[LayerCall]) -> LayerCall:
    """A layer that is called twice goes by its last call, which is what a hook leaves."""
    named = {call.path: call for call in calls if f"/{call.path}".endswith(f"/{name}")}
    if len(named) > 1:
        raise ValueError(f'Several layers are named "{name}". Use a path: {", ".join(named)}.')
    if not named:
        names = list(dict.fromkeys(str(layer_name(call.path)) for call in calls[:-1]))
        near = difflib.get_close_matches(str(name), names, n=8, cutoff=0)
        raise ValueError(f'The model calls no layer "{name}". The nearest: {", ".join(near)}.')
    return named.popitem()[1]


def _as_array(name: object, value: Any) -> Array:
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    if not is_numeric(array):
        raise TypeError(f'The entry for layer "{name}" must be an array of numbers: {value!r:.80}')
    return array


def _layouts(array: Array, shape: tuple[int, ...]) -> list[Array]:
    """The array as it is, and with its channels moved last, as far as these have the shape."""
    moved = [np.moveaxis(array, 1, -1)] if array.ndim > 2 else []
    return [each for each in (array, *moved) if each.shape == shape]


def _nearest(own: Array, layouts: Sequence[Array]) -> Array:
    if len(layouts) == 1:
        return layouts[0]
    return min(layouts, key=lambda layout: float(np.nansum(np.abs(as_real(own) - layout))))
