"""Tell the user's own lines from those of installed packages."""

import functools
import linecache
import os
import sys
import sysconfig
from pathlib import Path, PurePath
from typing import Any

from tfinspect.record import Site
from tfinspect.replay import tf_private

_OURS_AND_PYTHONS = tuple(
    str(folder) + os.sep for folder in (Path(__file__).parent.parent, sysconfig.get_path("stdlib"))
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
        if frame.name == tf_private.TRACING.co_name:
            break
        if is_users(frame.filename) and not is_generated(frame.filename):
            return site_at(frame.filename, frame.lineno)
    return None


def _cell_number(file: str) -> int | None:
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    named = shell.compile.format_code_name(file) if shell else None
    digits = "".join(filter(str.isdigit, named[1])) if named else ""
    return int(digits) if digits else None
