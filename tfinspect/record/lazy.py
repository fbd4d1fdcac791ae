"""A dump's value that is fetched only if it is used."""

import math
import operator
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tfinspect.record.dump import Dump
from tfinspect.record.summary import Array


def _forward(function: Callable[..., Any]) -> Any:
    return lambda self, *arguments: function(self._value, *_unwrap(arguments))


class LazyTensor(NDArrayOperatorsMixin):
    """Stands in for the NumPy array in a predicate. Fetching one may take a replay."""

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
