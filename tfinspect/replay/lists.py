"""Follow values into and out of tensor lists and optionals, which loops and branches use."""

from collections.abc import Sequence
from dataclasses import replace

from tfinspect.graph.body import Op
from tfinspect.replay.value import Value

_ANY = -1


def contents(op: Op, inputs: Sequence[Value]) -> dict[int, Value]:
    """The entries of the container that an op gives.

    A list is used once and then replaced by its successor, so its entries are updated in place.
    """
    items = inputs[0].items if inputs else None
    if items is not None:
        if op.type == "TensorListSetItem":
            items[int(inputs[1].tensor)] = _entry(inputs[2])
            return items
        if op.type == "TensorListPushBack":
            items[len(items) - (_ANY in items)] = _entry(inputs[1])
            return items
        if op.type == "TensorListPopBack":
            return items
    if op.type == "TensorListFromTensor":
        return {_ANY: _one_of(inputs[0])}
    entries = [entry for value in inputs for entry in _entries(value) if entry.data or entry.taint]
    if op.type in ("TensorListReserve", "EmptyTensorList", "ZerosLike") or not entries:
        return {}
    return {_ANY: _merged(entries)}


def taken_out(op: Op, inputs: Sequence[Value]) -> list[Value]:
    """What an op reads from a container, to stand as its inputs."""
    items = inputs[0].items
    assert items is not None
    entry = None
    if op.type == "TensorListGetItem":
        entry = items.get(int(inputs[1].tensor), items.get(_ANY))
    elif op.type == "TensorListPopBack":
        entry = items.pop(len(items) - (_ANY in items) - 1, None) if items else None
    if entry is None and op.type in ("TensorListLength", "TensorListElementShape"):
        return []
    entry = entry or (_merged(list(items.values())) if items else None)
    if entry is None:
        return []
    if op.type == "TensorListStack" and entry.rows and entry.rows.axis is not None:
        rows = entry.rows._replace(axis=entry.rows.axis + 1)
        return [replace(entry, rows=rows, shape=(0, *entry.shape))]
    return [entry]


def _entries(value: Value) -> list[Value]:
    return [_entry(value)] if value.items is None else list(value.items.values())


def _entry(value: Value) -> Value:
    if value.items is not None:  # A list inside a list, as nested loops make.
        return _merged(list(value.items.values())) if value.items else Value(None)
    return replace(value, tensor=None, cells=(), decided={})


def _one_of(stacked: Value) -> Value:
    rows = stacked.rows
    if rows is not None:
        rows = rows._replace(axis=rows.axis - 1) if rows.axis else None
    taint = dict.fromkeys(stacked.taint)
    return Value(None, stacked.serials, None, stacked.shape[1:], taint, rows, data=stacked.data)


def _merged(entries: list[Value]) -> Value:
    return Value(
        None,
        tuple(serial for entry in entries for serial in entry.serials),
        shape=entries[0].shape,
        taint={birth: None for entry in entries for birth in entry.taint},
        rows=entries[0].rows,
        data=any(entry.data for entry in entries),
    )
