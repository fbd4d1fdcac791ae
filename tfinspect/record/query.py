"""Searching dumps with a predicate, and listing them as a table."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any, cast

from tfinspect.record.dump import Dump
from tfinspect.record.lazy import LazyTensor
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
    """Reads no more of `dumps` than it needs, since reaching a step may replay it."""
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
