"""Tell the user's own lines from those of installed packages."""

import functools
import linecache
import os
import sys
import sysconfig
from pathlib import Path, PurePath
from typing import Any

import tfinspect
from tfinspect import stack
from tfinspect.private import tf_private
from tfinspect.record import Site

_OURS_AND_PYTHONS = tuple(
    str(folder) + os.sep
    for folder in (Path(tfinspect.__file__).parent, sysconfig.get_path("stdlib"))
)


@functools.lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    installed = not {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)
    return not (installed or file.startswith((*_OURS_AND_PYTHONS, "<frozen")))


def is_generated(file: str) -> bool:
    return "__autograph_generated_file" in file


def site_at(file: str, line: int) -> Site:
    return Site(file, line, linecache.getline(file, line).strip(), _cell_number(file))


def site_of(op: Any) -> Site | None:
    """From the op's own traceback, which is slow to read but undoes AutoGraph's conversion."""
    for frame in reversed(list(op.traceback or ())):
        if frame.name == tf_private.landmarks().tracing.co_name:
            break
        if is_users(frame.filename) and not is_generated(frame.filename):
            return site_at(frame.filename, frame.lineno)
    return None


def is_in_normalization(op: Any) -> bool:
    """Whether it is arithmetic of Keras's `Normalization`, whose constants come from `adapt`."""
    if op.type not in ("Sub", "Sqrt", "RealDiv"):
        return False
    module = ("preprocessing", "normalization.py")
    return any(PurePath(frame.filename).parts[-2:] == module for frame in op.traceback or ())


def running_cell() -> int | None:
    """The execution count of the notebook cell whose code is running."""
    if "IPython" not in sys.modules:
        return None
    numbers = (_cell_number(frame.f_code.co_filename) for frame in stack.frames(sys._getframe()))
    return next(filter(None, reversed(list(numbers))), None)


def _cell_number(file: str) -> int | None:
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    # Before version 8, IPython has this method only once the magic has been loaded.
    name_of = getattr(shell.compile, "format_code_name", None) if shell else None
    named = name_of(file) if name_of else None
    digits = "".join(filter(str.isdigit, named[1])) if named else ""
    return int(digits) if digits else None
