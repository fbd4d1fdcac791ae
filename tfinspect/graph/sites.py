"""Tell the user's own lines from those of installed packages."""

import functools
import linecache
import os
import re
import sys
import sysconfig
from importlib import metadata
from pathlib import Path, PurePath
from typing import Any

from tfinspect import stack
from tfinspect.private import tf_private
from tfinspect.record import Site

_OURS_AND_PYTHONS = tuple(
    str(folder) + os.sep for folder in (Path(stack.__file__).parent, sysconfig.get_path("stdlib"))
)
_FRAMEWORKS = ("keras", "tf_keras", "tensorflow", "keras_hub")


@functools.lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    """Whether a source file is the user's own, and not Python's, tfinspect's or a package's."""
    if file.startswith((*_OURS_AND_PYTHONS, "<frozen")):
        return False
    path = PurePath(file)
    if not {"site-packages", "dist-packages"}.isdisjoint(path.parts):
        return False
    # A framework may run from a checkout or a link, where no installer has left a record.
    modules = (getattr(sys.modules.get(name), "__file__", None) for name in _FRAMEWORKS)
    if any(path.is_relative_to(PurePath(module).parent) for module in modules if module):
        return False
    folders = (os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
    return not any(
        path.relative_to(folder).parts[0] in _installed_in(folder)
        for folder in folders
        if PurePath(folder) in path.parents
    )


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    """The packages and modules that an installer put in a folder, as `pip --target` does."""
    records = (each.read_text("RECORD") for each in metadata.distributions(path=[folder]))
    lines = (line for record in records if record for line in record.splitlines())
    return frozenset(re.split("[/,]", line, maxsplit=1)[0] for line in lines)


def is_generated(file: str) -> bool:
    """Whether it is AutoGraph's conversion of a function, whose lines are not the user's."""
    return "__autograph_generated_file" in file


def site_at(file: str, line: int) -> Site:
    return Site(file, line, linecache.getline(file, line).strip(), _cell_number(file))


def site_of(op: Any) -> Site | None:
    """The user's line that made a graph op. Its traceback is slow, but sees through AutoGraph."""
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
