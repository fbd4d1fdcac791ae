"""Dataclasses to JSON and back, led by their type hints.

Decoding checks every value against its hint, and builds only the classes that the hints name.
"""

import dataclasses
import math
import types
from array import array
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, NamedTuple, TypeVar, Union, cast, get_args, get_origin
from typing import get_type_hints as hints_of

import numpy as np

from tfinspect.record.step import Step

T = TypeVar("T")


class _Codec(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def encode(record: Any, without: tuple[str, ...] = ()) -> dict[str, Any]:
    """The fields of a dataclass, apart from those named and those that are empty by default."""
    encoded = {}
    for name, codec, default in _fields(cast(Any, type(record)), without):
        value = getattr(record, name)
        if not (value is default or (type(value) is type(default) and value == default)):
            encoded[name] = codec.encode(value)
    return encoded


def decode(kind: type[T], data: Any, **given: Any) -> T:
    """Raises `TypeError` or `ValueError` if `data` does not fit. Unknown keys are skipped."""
    _expect(data, dict)
    fields = _fields(cast(Any, kind), tuple(given))
    values = {name: codec.decode(data[name]) for name, codec, _ in fields if name in data}
    return kind(**values, **given)


@cache
def _fields(kind: Any, without: tuple[str, ...]) -> list[tuple[str, _Codec, Any]]:
    # `Dump` names `Step` without importing it.
    hints = hints_of(kind, localns={"Step": Step, "array": list})
    return [
        (field.name, _LOSSES if _is_array(field) else _codec(hints[field.name]), field.default)
        for field in dataclasses.fields(kind)
        if field.init and field.name not in without
    ]


def _is_array(field: "dataclasses.Field[Any]") -> bool:
    return str(field.type).startswith("array[")


def _codec(hint: Any) -> _Codec:
    origin, arguments = get_origin(hint), get_args(hint)
    if hint is Any:
        return _Codec(lambda value: value, lambda data: data)
    if hint is float:
        return _FLOAT
    if hint in (bool, int, str):
        return _Codec(hint, lambda data: _expect(data, hint))
    if origin is Literal:
        return _Codec(lambda value: value, lambda data: _one_of(data, arguments))
    if origin in (Union, types.UnionType):
        return _union([argument for argument in arguments if argument is not type(None)], hint)
    if origin is dict:
        return _sequence(_record(*map(_codec, arguments)), dict, dict.items)
    if origin is tuple and arguments[-1] is not Ellipsis:
        return _record(*map(_codec, arguments))
    if origin in (tuple, list, set, frozenset):
        return _sequence(_codec(arguments[0]), origin)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return _Codec(encode, lambda data: decode(hint, data))
    raise TypeError(f"A saved run cannot hold a field of type {hint}.")


def _sequence(item: _Codec, build: Callable[[Any], Any], items: Any = iter) -> _Codec:
    return _Codec(
        # The copy is taken at once, as a call that is still running may add to the original.
        lambda values: [item.encode(value) for value in list(items(values))],
        lambda data: build(map(item.decode, _expect(data, list))),
    )


def _record(*parts: _Codec) -> _Codec:
    return _Codec(
        lambda values: [part.encode(value) for part, value in zip(parts, values, strict=True)],
        lambda data: tuple(
            part.decode(value) for part, value in zip(parts, _expect(data, list), strict=True)
        ),
    )


def _union(choices: list[Any], hint: Any) -> _Codec:
    if len(choices) == 1:
        inner = _codec(choices[0])
    elif set(choices) <= {bool, int, str}:
        inner = _Codec(
            lambda value: value.item() if isinstance(value, np.generic) else value,
            lambda data: _expect(data, *choices),
        )
    else:
        raise TypeError(f"A saved run cannot hold a field of type {hint}.")
    if type(None) not in get_args(hint):
        return inner
    return _Codec(
        lambda value: None if value is None else inner.encode(value),
        lambda data: None if data is None else inner.decode(data),
    )


def _encode_float(value: float) -> float | str:
    # JSON has no NaN and no infinities.
    return float(value) if math.isfinite(value) else str(float(value))


def _decode_float(data: Any) -> float:
    if isinstance(data, str):
        return float(_one_of(data, ("nan", "inf", "-inf")))
    return float(_expect(data, float, int))


def _expect(data: Any, *kinds: type) -> Any:
    if type(data) not in kinds:
        raise TypeError(f"found {data!r:.40} in place of {kinds[0].__name__}")
    return data


def _one_of(data: Any, choices: tuple[Any, ...]) -> Any:
    if data not in choices:
        raise ValueError(f"found {data!r:.40} in place of one of {choices}")
    return data


_FLOAT = _Codec(_encode_float, _decode_float)
_LOSSES = _sequence(_FLOAT, lambda values: array("f", values))
