"""The options that every way of watching shares, checked before anything runs."""

import difflib
import operator
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, get_args

from tfinspect.diagnose import WARNING_KINDS, ignore_entries
from tfinspect.record.archive.container import reading

DEFAULT_MEMORY = 256 << 20

OnError = Literal["stop", "continue", "raise", "skip"]


@dataclass(frozen=True)
class Options:
    """The checked arguments of `capture`, which documents them. `Options.of` makes one."""

    ignore: tuple[str, ...]
    on_error: OnError
    steps: frozenset[int]
    memory: int
    save_to: Path | None
    every: int | None
    strict: tuple[str, ...] = ()
    """The kinds of warning that count as errors."""

    @classmethod
    def of(
        cls,
        *,
        ignore: object = (),
        stop: bool | None = None,
        on_error: str | None = None,
        steps: int | Iterable[int] | None = (),
        memory: float = DEFAULT_MEMORY,
        save_to: str | os.PathLike[str] | None = None,
        every: int | None = None,
        strict: object = False,
    ) -> "Options":
        if isinstance(memory, bool) or not isinstance(memory, Real):
            raise TypeError(f"`memory` must be a number of bytes, such as 2**28, not {memory!r}.")
        if not 0 <= float(memory) < float("inf"):
            raise ValueError(f"`memory` must be a finite number of bytes from 0 up, not {memory}.")
        action = _on_error(on_error, stop)
        layers, path = ignore_entries(ignore), _path(save_to)
        return cls(layers, action, _steps(steps), int(memory), path, _every(every), _strict(strict))


def _strict(strict: object) -> tuple[str, ...]:
    if strict is None or isinstance(strict, bool):
        return WARNING_KINDS if strict else ()
    if isinstance(strict, str):
        strict = [kind.strip() for kind in strict.split(",")]
    if not isinstance(strict, Iterable):
        raise TypeError(f"`strict` must be True, False or kinds of warning, not {strict!r}.")
    kinds = tuple(strict)
    for kind in kinds:
        if kind not in WARNING_KINDS:
            close = difflib.get_close_matches(str(kind), WARNING_KINDS, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise ValueError(
                f"`strict` got {kind!r}, which is no kind of warning.{hint} "
                f"The kinds are {', '.join(sorted(WARNING_KINDS))}."
            )
    return kinds


def _on_error(on_error: Any, stop: Any) -> OnError:
    if stop not in (True, False, None):
        raise TypeError(f"`stop` must be True or False, not {stop!r}.")
    implied: OnError = "stop" if stop or stop is None else "continue"
    if on_error is None:
        return implied
    choices: tuple[OnError, ...] = get_args(OnError)
    chosen = next((c for c in choices if c == str(on_error).strip().lower()), None)
    if chosen is None:
        raise ValueError(f"`on_error` must be one of {', '.join(choices)}, not {on_error!r}.")
    if stop is not None and chosen != implied:
        raise ValueError(
            f"`stop={stop}` means {implied!r}, but `on_error` is {chosen!r}. Give one."
        )
    return chosen


def _steps(steps: Any) -> frozenset[int]:
    if steps is None:
        return frozenset()
    try:
        numbers = frozenset(map(operator.index, steps if isinstance(steps, Iterable) else [steps]))
    except TypeError:
        raise TypeError(f"`steps` must be one step number or several, not {steps!r}.") from None
    if min(numbers, default=0) < 0:
        raise ValueError(f"`steps` are counted from 0, so {min(numbers)} is not one.")
    return numbers


def _every(every: Any) -> int | None:
    if every is None:
        return None
    if isinstance(every, bool) or not isinstance(every, Integral):
        raise TypeError(f"`every` must be a whole number of steps, such as 100, not {every!r}.")
    if int(every) < 1:
        raise ValueError(f"`every` must be 1 step or more, not {every}.")
    return int(every)


def _path(save_to: str | os.PathLike[str] | None) -> Path | None:
    """Check `save_to`. It is better refused now than found unfit after hours of training."""
    if save_to is None:
        return None
    if not isinstance(save_to, str | os.PathLike):
        raise TypeError(f"`save_to` must be a path, not {save_to!r}.")
    path = Path(save_to).expanduser().absolute()
    if path.is_dir():
        raise ValueError(f"`save_to` must name a file, but {path} is a folder.")
    if not path.parent.is_dir():
        raise ValueError(f"`save_to` is in a folder that does not exist: {path.parent}.")
    if path.is_file() and path.stat().st_size:
        try:
            with reading(path, sys.maxsize):
                pass
        except ValueError:
            raise ValueError(f"`save_to` would replace {path}, which is no saved run.") from None
    return path


def require_tensorflow_backend() -> None:
    import keras

    if int(keras.__version__.split(".")[0]) < 3:
        raise RuntimeError(f"tfinspect needs Keras 3, but this is Keras {keras.__version__}.")
    if (backend := keras.backend.backend()) != "tensorflow":
        raise RuntimeError(
            f"tfinspect watches Keras on TensorFlow only, but the backend is {backend!r}. "
            "Set KERAS_BACKEND=tensorflow before importing Keras."
        )
