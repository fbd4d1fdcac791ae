"""Follow values into and out of tensor lists and optionals, which loops and branches use.

A container's entries are values without their tensors, so each of their marks has a mask.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from tfinspect.graph.body import Op
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import Array, Birth
from tfinspect.replay import lineage, portions, rows
from tfinspect.replay.value import RowLayout, Value

Key = TypeVar("Key")
Items = Mapping[int, Value]
Piece = tuple[int | slice, Value]
"""An entry, and where it lies along the first axis of a tensor."""

ANY = -1
"""The one key of a container whose structure is not known, such as an encoded ragged tensor."""
FRESH = frozenset({"TensorListReserve", "EmptyTensorList", "ZerosLike", "OptionalNone"})
"""The ops that give a container with nothing in it."""
WRITES = ("TensorListSetItem", "TensorListPushBack")
"""The ops that put their last input into a list."""
READS = {"TensorListGetItem": 0, "TensorListPopBack": 1}
"""The ops that take one entry out of a list, and which of their outputs it is."""
BY_INDEX = ("TensorListSetItem", "TensorListGetItem")
"""Those of them whose second input says which entry. The others work at the list's end."""


def contents(op: Op, inputs: Sequence[Value], slot: int, births: Sequence[Birth]) -> Items:
    """The entries of the container that an op gives."""
    if op.type in FRESH or not inputs:
        return {}
    items = inputs[0].items or {}
    if (key := _key_read(op, inputs, slot)) is not None:  # A list in a list, as nested loops make.
        return items.get(key, Value(None)).items or _blanket([items[ANY]] if ANY in items else [])
    if op.type in WRITES:
        return {**items, position(op, inputs): as_entry(inputs[-1], births)}
    if op.type == "TensorListPopBack":
        return without(items, position(op, inputs))
    if op.type == "TensorListResize":
        return {key: entry for key, entry in items.items() if key < int(inputs[1].tensor)}
    if op.type == "OptionalFromValue":
        return {key: as_entry(value, births) for key, value in enumerate(inputs)}
    if op.type == "AddN":
        return added([value.items or {} for value in inputs])
    if op.type == "TensorListScatterIntoExistingList":
        return {**items, **_unstacked(op, inputs[1:], births)}
    if op.type.startswith(("TensorListFromTensor", "TensorListScatter", "TensorListSplit")):
        return _unstacked(op, inputs, births)
    return _blanket(inputs)


def rows_of(
    op: Op, inputs: Sequence[Value], outputs: Sequence[Tensor], slot: int
) -> RowLayout | None:
    """Where the rows lie in a container: in the entries of a list, or an encoded ragged tensor."""
    if (key := _key_read(op, inputs, slot)) is not None:
        return (inputs[0].items or {}).get(key, Value(None)).rows
    shape = tf_private.shape_of(outputs[slot])
    if shape and (pieces := _pieces(op, inputs, slot, shape)):
        return rows.of_joined([(index, entry.rows) for index, entry in pieces], shape[0])
    return rows.rows_of(op, inputs, outputs, slot) if "Ragged" in op.type else None


def taken_out(
    op: Op, inputs: Sequence[Value], outputs: Sequence[Tensor], slot: int
) -> Value | None:
    """What an op's output was while it lay in the container. `None` if it is not from an entry."""
    items, shape = inputs[0].items or {}, tf_private.shape_of(outputs[slot])
    if op.type in ("TensorListLength", "TensorListElementShape", "OptionalHasValue"):
        return None
    if (key := _key_read(op, inputs, slot)) is not None and ANY not in items:
        entry = items.get(key)
    elif ANY not in items and (pieces := _pieces(op, inputs, slot, shape)) is not None:
        entry = _joined(pieces, shape)
    elif entry := _blanket(inputs).get(ANY):
        decided = dict.fromkeys(entry.decided, np.broadcast_to(True, shape))
        layout = rows.rows_of(op, inputs, outputs, slot) if "Ragged" in op.type else None
        entry = replace(entry, rows=layout, decided=decided)
    return entry and replace(entry, tensor=outputs[slot], shape=shape, items=None)


def _key_read(op: Op, inputs: Sequence[Value], slot: int) -> int | None:
    """Which entry an output is, if it is one whole."""
    if READS.get(op.type) == slot:
        return position(op, inputs)
    return slot if op.type == "OptionalGetValue" else None


def position(op: Op, inputs: Sequence[Value]) -> int:
    """Which entry of a list one of `READS` or `WRITES` reads or writes."""
    if op.type in BY_INDEX:
        return int(inputs[1].tensor)
    length = int(tf_private.run_op("TensorListLength", 1, [inputs[0].tensor], ())[0])
    return length - 1 if op.type in READS else length


def without(items: Items, key: int) -> Items:
    rest = dict(items)
    rest.pop(key, None)
    return rest


def added(terms: Sequence[Items]) -> Items:
    """The entries of the sum of some lists."""
    total: dict[int, Value] = {}
    shared = set[int]()
    for term in sorted(terms, key=len, reverse=True):
        shared |= total.keys() & term.keys()
        total.update(term)
    return total | {key: _sum([term[key] for term in terms if key in term]) for key in shared}


def as_entry(value: Value, births: Sequence[Birth]) -> Value:
    """A value as a container holds it."""
    taint = {birth: lineage.mask_of(value, birth, births[birth].nan) for birth in value.taint}
    return replace(value, tensor=None, summary=None, taint=dict(taint))


def _unstacked(op: Op, inputs: Sequence[Value], births: Sequence[Birth]) -> Items:
    """The entries that an op cuts a tensor into."""
    whole, count = as_entry(inputs[0], births), tf_private.shape_of(inputs[0].tensor)[0]
    if op.type == "TensorListSplit":
        lengths = tf_private.view(inputs[2].tensor).tolist()
        ends = enumerate(np.cumsum(lengths).tolist())
        return {key: _part(whole, slice(end - lengths[key], end)) for key, end in ends}
    keys = tf_private.view(inputs[1].tensor).tolist() if "Scatter" in op.type else range(count)
    return {key: _part(whole, index) for index, key in enumerate(keys)}


def _part(whole: Value, index: int | slice) -> Value:
    def cut(masks: Mapping[Key, Array | None]) -> dict[Key, Array]:
        parts = {key: np.asarray(mask[index]) for key, mask in masks.items() if mask is not None}
        return {key: part for key, part in parts.items() if part.any()}

    layout = rows.of_part(whole.rows, index)
    if whole.items is not None:
        return replace(whole, rows=layout)
    return replace(
        whole,
        shape=np.broadcast_to(0, whole.shape)[index].shape,
        taint=dict(cut(whole.taint)),
        decided=cut(whole.decided),
        rows=layout,
        cells=tuple(np.asarray(cells[index]) for cells in whole.cells),
        portions={birth: portion.part(index) for birth, portion in whole.portions.items()},
    )


def _pieces(
    op: Op, inputs: Sequence[Value], slot: int, shape: tuple[int, ...]
) -> list[Piece] | None:
    """The entries that an op joins into one tensor."""
    items = inputs[0].items or {}
    if op.type in ("TensorListStack", "TensorListGather"):
        keys = tf_private.view(inputs[1].tensor).tolist() if "Gather" in op.type else None
        placed = enumerate(range(shape[0]) if keys is None else keys)
        return [(index, items[key]) for index, key in placed if key in items]
    if op.type.startswith("TensorListConcat") and slot == 0:
        entries = [items[key] for key in sorted(items)]
        ends = np.cumsum([0, *(entry.shape[0] for entry in entries)]).tolist()
        if ends[-1] == shape[0]:
            return list(zip(map(slice, ends, ends[1:]), entries, strict=True))
    return None


def _joined(pieces: Sequence[Piece], shape: tuple[int, ...]) -> Value | None:
    """The value that some entries make up together."""

    def join(masks_of: Callable[[Value], Mapping[Key, Array | None]]) -> dict[Key, Array]:
        joined: dict[Key, Array] = {}
        for index, entry in pieces:
            for key, mask in masks_of(entry).items():
                if key not in joined:
                    joined[key] = np.zeros(shape, bool)
                joined[key][index] = True if mask is None else mask
        return joined

    if not pieces:
        return None
    return replace(
        _merged([entry for _, entry in pieces]),
        taint=dict(join(lambda entry: entry.taint)),
        decided=join(lambda entry: entry.decided),
        rows=rows.of_joined([(index, entry.rows) for index, entry in pieces], shape[0]),
    )


def _sum(entries: Sequence[Value]) -> Value:
    """The sum of some entries. Gradients that reach a list by several ways are added up so."""
    if any(entry.items is not None for entry in entries):
        return replace(entries[0], items=added([entry.items or {} for entry in entries]))
    total = _merged(entries)
    for birth in total.taint:
        masks = [entry.taint[birth] for entry in entries if birth in entry.taint]
        if all(mask is not None for mask in masks):
            total.taint[birth] = np.logical_or.reduce(np.array(masks))
    return replace(total, rows=next((entry.rows for entry in entries if entry.rows), None))


def _blanket(values: Iterable[Value]) -> Items:
    """One entry that stands for all that these values hold, wherever in them it lies."""
    entries = [
        entry
        for value in values
        for entry in ([value] if value.items is None else _blanket(value.items.values()).values())
        if entry.data or entry.taint
    ]
    return {ANY: _merged(entries)} if entries else {}


def _merged(entries: Sequence[Value]) -> Value:
    """One value for several, without masks: each birth may account for any element of its kind."""
    return Value(
        None,
        tuple(dict.fromkeys(serial for entry in entries for serial in entry.serials)),
        shape=entries[0].shape,
        taint={birth: None for entry in entries for birth in entry.taint},
        data=any(entry.data for entry in entries),
        decided={key: np.asarray(True) for entry in entries for key in entry.decided},
        portions=portions.pooled(entries),
    )
