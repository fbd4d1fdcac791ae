"""Searching dumps with a predicate, and listing them as a table."""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tfinspect.record.step import Dump
from tfinspect.record.summary import Array, Summary

if TYPE_CHECKING:
    import pandas as pd

Predicate = Callable[[Dump, Array], object]
NodeNames = str | re.Pattern[str] | Iterable[str | re.Pattern[str]]

_COLUMNS = (
    "tensor_name",
    "node_name",
    "output_slot",
    "op_type",
    "layer",
    "layer_path",
    "phase",
    "iteration",
    "shape",
    "dtype",
    "file",
    "line",
)


def find(
    dumps: Iterable[Dump], predicate: Predicate, first_n: int | None, exclude: NodeNames | None
) -> list[Dump]:
    """The dumps that a predicate accepts. It reads no more than it needs, as that may replay."""
    if not callable(predicate):
        raise TypeError(
            f"find() takes a function of (dump, tensor), but received {predicate!r}. "
            'To search by name: run.find(lambda dump, tensor: "softmax" in dump.node_name)'
        )
    try:
        limit = 0 if first_n is None else operator.index(first_n)
    except TypeError:
        raise TypeError(f"first_n must be a whole number or None, not {first_n!r}.") from None
    patterns = _patterns(exclude)
    found = (
        dump
        for dump in dumps
        if not any(pattern.match(dump.node_name) for pattern in patterns)
        and predicate(dump, cast(Array, LazyTensor(dump)))
    )
    return list(itertools.islice(found, limit if limit > 0 else None))


def to_frame(dumps: Iterable[Dump]) -> pd.DataFrame:
    try:
        import pandas as pd
    except ImportError as error:
        raise ImportError("to_frame() needs pandas: pip install pandas") from error

    columns = ["call", "step", *_COLUMNS, *(field.name for field in fields(Summary)), "dump"]
    frame = pd.DataFrame([_row(dump) for dump in dumps], columns=columns)
    # Left to itself, pandas makes floats of whole numbers with gaps, and objects of all gaps.
    statistics = dict.fromkeys(("min", "max", "mean", "std"), "float64")
    return frame.astype({"iteration": "Int64", "line": "Int64", **statistics})


def _row(dump: Dump) -> dict[str, Any]:
    place = {name: getattr(dump, name) for name in _COLUMNS}
    step = {"call": dump.step.call, "step": dump.step.number}
    return {**step, **place, **asdict(dump.summary), "dump": dump}


def _patterns(names: NodeNames | None) -> list[re.Pattern[str]]:
    if not names:
        return []
    try:
        entries = [names] if isinstance(names, str | re.Pattern) else names
        return [re.compile(entry) for entry in entries]
    except (re.error, TypeError) as error:
        raise ValueError(
            f"exclude_node_names must be a regular expression, but {names!r} is not: {error}."
        ) from None


def _forward(function: Callable[..., Any]) -> Any:
    """A method that applies `function` to the fetched array."""
    return lambda self, *arguments: function(self._value, *_unwrap(arguments))


class LazyTensor(NDArrayOperatorsMixin):
    """What a predicate gets as its tensor: it acts as the array, and fetches that only if used.

    Most predicates look only at the dump, and fetching a value may take a replay.
    """

    def __init__(self, dump: Dump) -> None:
        self._dump = dump
        self.shape = dump.shape
        self.ndim = len(dump.shape)
        self.size = math.prod(dump.shape)

    @cached_property
    def _value(self) -> Array:
        return self._dump.get_tensor()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # A predicate that begins with `isinstance(tensor, np.ndarray)` would silently find nothing.
        return np.ndarray

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._value, name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._value, dtype) if copy else np.asarray(self._value, dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*_unwrap(inputs), **_unwrap(options))

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        return function(*_unwrap(inputs), **_unwrap(options))

    # Python looks these up on the class, where `__getattr__` does not reach. An array's own `==`
    # answers for unlike dtypes, where the mixin's ufunc raises.
    __eq__ = _forward(operator.eq)
    __ne__ = _forward(operator.ne)
    __getitem__ = _forward(operator.getitem)
    __contains__ = _forward(operator.contains)
    __index__ = _forward(operator.index)
    __reduce_ex__ = _forward(np.ndarray.__reduce_ex__)
    __len__ = _forward(len)
    __iter__ = _forward(iter)
    __bool__ = _forward(bool)
    __int__ = _forward(int)
    __float__ = _forward(float)
    __complex__ = _forward(complex)
    __format__ = _forward(format)
    __str__ = _forward(str)
    __repr__ = _forward(repr)


def _unwrap(value: Any) -> Any:
    if type(value) is LazyTensor:
        return value._value
    if type(value) in (tuple, list):
        return type(value)(map(_unwrap, value))
    if type(value) is dict:
        return {key: _unwrap(item) for key, item in value.items()}
    return value
