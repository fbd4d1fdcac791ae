"""`python -m tfinspect`: run a script watched, or print a saved run's verdict."""

import argparse
import os
import shlex
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

import wrapt
from IPython.core.error import UsageError

from tfinspect import api, guard
from tfinspect.magic.arguments import parse
from tfinspect.options import Options
from tfinspect.run import Run, load

_OPTIONS = {
    "--ignore": ("NAMES", "layers whose infinities are intended: names, paths or globs"),
    "--on-error": ("WHAT", "stop (the default), continue, raise or skip"),
    "--steps": ("NUMBERS", "further steps to record, such as 10,200"),
    "--memory": ("SIZE", "budget for kept values, such as 512MiB (the default is 256MiB)"),
    "--save-to": ("PATH", "save the run there when a call ends or raises"),
}
_FRAMEWORKS = ("tensorflow", "keras", "tf_keras")


def main() -> int:
    parser = _parser()
    given = parser.parse_args()
    command = given.command[1:] if given.command[:1] == ["--"] else given.command
    if not command:
        parser.error("name a script or a saved run.")
    path = Path(command[0])
    if not path.is_file():
        parser.error(f"there is no file {path}.")
    words = [w for name in _OPTIONS for value in vars(given)[name] for w in (name, value)]
    words += ["--no-stop"] if given.no_stop else []
    try:
        if not _is_saved_run(path):
            options = Options.of(**parse(shlex.join(words)).options)
        elif words or command[1:]:
            parser.error("a saved run takes no options or arguments.")
        else:
            print(load(path))
            return 0
    except (UsageError, ValueError, OSError) as error:
        parser.error(str(error))
    return _run_watched(command, options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m tfinspect",
        usage="%(prog)s [options] train.py [arguments]\n       %(prog)s nan.tfinspect",
        description="Run a script watched, or print a saved run's verdict.",
        epilog="The exit status is the script's, or 1 if that is 0 and there was an error.",
        allow_abbrev=False,
    )
    for name, (value, text) in _OPTIONS.items():
        parser.add_argument(name, dest=name, metavar=value, help=text, action="append", default=[])
    parser.add_argument("--no-stop", action="store_true", help="the same as --on-error continue")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _is_saved_run(path: Path) -> bool:
    """`save_to` takes any name, and what it writes is a zip file."""
    with path.open("rb") as file:
        return path.suffix == ".tfinspect" or file.read(4) == b"PK\x03\x04"


def _run_watched(command: list[str], options: Options) -> int:
    watching = ExitStack()
    runs: list[Run] = []

    def begin() -> None:
        try:
            runs.append(watching.enter_context(api.Session(options)))
        except RuntimeError as refusal:  # Another backend.
            guard.warn(str(refusal))

    _once_imported(begin)
    try:
        with watching:
            _run_script(command)
        status = 0
    except SystemExit as end:
        if not isinstance(end.code, int | None):
            print(end.code, file=sys.stderr)
        status = (end.code or 0) if isinstance(end.code, int | None) else 1
    except (Exception, KeyboardInterrupt) as error:
        error.__traceback__ = _without_own_frames(error.__traceback__)
        sys.excepthook(type(error), error, error.__traceback__)
        status = 130 if isinstance(error, KeyboardInterrupt) else 1
    if not runs:
        print("tfinspect watched nothing: the script used no Keras on TensorFlow.", file=sys.stderr)
        return status
    # Errors were printed as they came.
    has_errors = bool(runs[0].known_errors)
    if not has_errors:
        print(f"tfinspect: {runs[0]}", file=sys.stderr)
    return status or int(has_errors)


def _once_imported(begin: Callable[[], None]) -> None:
    """A script may set `CUDA_VISIBLE_DEVICES` and the like first, so the import is left to it."""
    done: set[str] = set()
    has_begun = False

    def imported(module: ModuleType) -> None:
        nonlocal has_begun
        done.add(module.__name__)
        # They import one another, and the outermost import ends last.
        if not has_begun and done >= sys.modules.keys() & set(_FRAMEWORKS):
            has_begun = True
            begin()

    for name in _FRAMEWORKS:
        wrapt.register_post_import_hook(imported, name)


def _run_script(command: list[str]) -> None:
    """As `python` would. `runpy` changes `sys.argv[0]`, and takes `__main__` away before exit."""
    file = os.path.abspath(command[0])
    script = sys.modules["__main__"] = ModuleType("__main__")
    script.__file__, script.__loader__ = file, SourceFileLoader("__main__", file)
    sys.argv[:] = command
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(file))
    exec(compile(Path(file).read_bytes(), file, "exec"), vars(script))


def _without_own_frames(entries: TracebackType | None) -> TracebackType | None:
    own, kept = os.path.dirname(__file__) + os.sep, []
    while entries is not None:
        if not entries.tb_frame.f_code.co_filename.startswith(own):
            kept.append(entries)
        entries = entries.tb_next
    for each in reversed(kept):
        entries = TracebackType(entries, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return entries


if __name__ == "__main__":
    sys.exit(main())
