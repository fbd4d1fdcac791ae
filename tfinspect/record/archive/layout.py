"""The JSON members of a saved run, and how a record goes into one and comes back."""

import base64
import dataclasses
import math
from array import array
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, TypedDict, TypeVar, cast, get_args, get_origin, get_type_hints

import msgspec
import numpy as np

from tfinspect.record import Dump, Node, Step, Trace
from tfinspect.record.archive.arrays import Nest, Stored

T = TypeVar("T")

RUN = "run.json"
STEP = "steps/{}.json"
_PLAIN, _COLLECTIONS = (int, str), (tuple, list, dict, set, frozenset, array)
# Fields that refer to other records. A file gives them by position, and the reader fills them in.
_LINKS = {Step: ("source", "owner"), Dump: ("step", "index", "node"), Trace: ("dumps",)}


@dataclass(frozen=True)
class RunFile:
    ignored: tuple[str, ...]
    memory: float
    calls: list[Any]
    step_count: int


@dataclass(frozen=True)
class StepFile:
    """`docs/format.md` describes each key. One of type `Any` is decoded later, with its links."""

    call: int
    step: Any
    trace: Any = None
    nodes: list[Node] = field(default_factory=list)
    dumps: list[tuple[int, Any]] = field(default_factory=list)
    values: dict[int, Stored] = field(default_factory=dict)
    batch: Nest | None = None
    variables: dict[str, Stored] = field(default_factory=dict)
    random_draws: list[Stored] = field(default_factory=list)
    start_size: int | None = None


def encode(value: Any) -> Any:
    """A record as strict JSON. msgspec would write NaN as null, and a mapping as an object."""
    if value is None or isinstance(value, _PLAIN):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, _COLLECTIONS):
        # The copy is taken at once, as a call that is still running may add to the original.
        return list(map(encode, list(value.items() if isinstance(value, dict) else value)))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, np.generic):
        return encode(value.item())
    return {
        name: encode(item)
        for name, default in _schema(cast(Any, type(value))).defaults.items()
        if (item := getattr(value, name)) != default
    }


def decode(kind: type[T], data: Any, **links: Any) -> T:
    """Raises `ValueError` or `TypeError` if `data` does not fit the type hints of `kind`."""
    json_type, _, builders = _schema(cast(Any, kind))
    # Only the lax mode reads "nan" and "inf" as floats.
    fields = msgspec.convert(data, json_type, strict=False)
    with suppress(UnicodeEncodeError):  # A file's name need not be valid Unicode.
        msgspec.msgpack.encode(fields)  # This refuses any integer of more than 64 bits.
    built = {name: build(fields[name]) for name, build in builders.items() if name in fields}
    return kind(**fields | built | links)


class _Schema(NamedTuple):
    json_type: Any
    defaults: dict[str, Any]
    builders: dict[str, Any]
    """For the fields that are lists only in JSON, what makes them from the list."""


@cache
def _schema(kind: Any) -> _Schema:
    hints = get_type_hints(kind, localns={"Step": Step, "array": list})
    fields = [f for f in dataclasses.fields(kind) if f.init and f.name not in _LINKS.get(kind, ())]
    types, builders = {each.name: hints[each.name] for each in fields}, dict[str, Any]()
    for each in fields:
        if get_origin(hint := hints[each.name]) is dict:
            types[each.name] = list[tuple[get_args(hint)]]  # type: ignore[misc]
            builders[each.name] = dict
        elif str(each.type).startswith("array["):
            builders[each.name] = lambda values: array("f", values)
    json_type = TypedDict(kind.__name__, types, total=False)  # type: ignore[misc]
    return _Schema(json_type, {each.name: each.default for each in fields}, builders)
