"""`python -m tfinspect`: run a script watched, or print a saved run's verdict."""

import argparse
import os
import re
import runpy
import shlex
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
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
    "--every": ("N", "keep each layer's statistics at every Nth training step"),
    "--memory": ("SIZE", "budget for kept values, such as 512MiB (the default is 256MiB)"),
    "--save-to": ("PATH", "save the run there when a call ends or raises"),
}
_FRAMEWORKS = ("tensorflow", "keras", "tf_keras")


def main() -> int:
    parser = _parser()
    strict, arguments = _without_strict(sys.argv[1:])
    given = parser.parse_args(arguments)
    if given.module is not None:
        command = ["-m", *given.module, *given.command]
    else:
        command = given.command[1:] if given.command[:1] == ["--"] else given.command
    if command in ([], ["-m"]):
        parser.error("name a script, a module after -m, or a saved run.")
    path = Path(command[0])
    if given.module is None and not path.is_file():
        parser.error(f"there is no file {path}.")
    words = [w for name in _OPTIONS for value in vars(given)[name] for w in (name, value)]
    words += ["--no-stop"] if given.no_stop else []
    words += strict
    try:
        if given.module is not None or not _is_saved_run(path):
            options = Options.of(**parse(shlex.join(words)).options)
        elif words or given.find_fix or command[1:]:
            parser.error("a saved run takes no options or arguments.")
        else:
            print(load(path))
            return 0
    except (UsageError, ValueError, OSError) as error:
        parser.error(str(error))
    status = _run_watched(command, options, given.find_fix)
    if status < 0:  # Whoever sent the signal sees the process end by it.
        sys.stdout.flush()
        signal.raise_signal(-status)
    return status


def _without_strict(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The words of the option `--strict [KINDS]`, and all the others.

    argparse would take the script's name for the kinds.
    """
    strict, others, rest = list[str](), list[str](), list(arguments)
    while rest and rest[0].startswith("--") and rest[0] != "--":
        word = rest.pop(0)
        if word.partition("=")[0] == "--strict":
            strict += word.split("=", 1)
            are_kinds = rest and re.fullmatch(r"[\w,]+", rest[0]) and not os.path.isfile(rest[0])
            if word == "--strict" and are_kinds:
                strict.append(rest.pop(0))
        else:
            others += [word, rest.pop(0)] if word in _OPTIONS and rest else [word]
    return strict, others + rest


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m tfinspect",
        usage="%(prog)s [options] train.py [arguments]\n"
        "       %(prog)s [options] -m package.train [arguments]\n"
        "       %(prog)s nan.tfinspect",
        description="Run a script watched, or print a saved run's verdict.",
        epilog="The exit status is the script's, or 1 if that is 0 and there was an error.",
        allow_abbrev=False,
    )
    for name, (value, text) in _OPTIONS.items():
        parser.add_argument(name, dest=name, metavar=value, help=text, action="append", default=[])
    parser.add_argument("--no-stop", action="store_true", help="the same as --on-error continue")
    parser.add_argument(
        "--strict", nargs="?", metavar="KINDS", help="count warnings, or these kinds, as errors"
    )
    parser.add_argument(
        "--find-fix", action="store_true", help="after a NaN, try edits to the code"
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _is_saved_run(path: Path) -> bool:
    """`save_to` takes any name, and what it writes is a zip file."""
    with path.open("rb") as file:
        return path.suffix == ".tfinspect" or file.read(4) == b"PK\x03\x04"


def _run_watched(command: list[str], options: Options, finds_fix: bool) -> int:
    watching = ExitStack()
    runs: list[Run] = []

    def begin() -> None:
        try:
            runs.append(watching.enter_context(api.Session(options)))
        except RuntimeError as refusal:  # Another backend.
            guard.warn(str(refusal))
        if finds_fix and runs:  # The script may let go of its model before it ends.
            import_module("tfinspect.api.fixes").keep_failed_models(runs[0])

    _once_imported(begin)
    _end_by_exception_at_sigterm()
    try:
        with watching:
            try:
                _run_script(command)
            except SystemExit as end:
                if end.code:
                    raise
        status = 0
    except Termination:
        status = -signal.SIGTERM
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
    run = runs[0]
    if all(finding.severity == "notice" for finding in run.known_findings):
        # Errors and warnings were printed as they came. A job that is told to end gets no replay.
        print(f"tfinspect: {run if status >= 0 else repr(run)}", file=sys.stderr)
    is_told_to_end = status < 0 or status == 130
    if finds_fix and not is_told_to_end and run.origin and (edit := run.find_fix()):
        print(f"\ntfinspect found a fix, in {edit}", file=sys.stderr)
    return status or int(bool(run.known_errors))


class Termination(SystemExit):
    """SIGTERM has come. As an exception it ends the open calls, which then report and save."""


def _end_by_exception_at_sigterm() -> None:
    """A handler that the script sets takes this one's place."""
    own_process = os.getpid()

    def end(number: int, frame: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if os.getpid() != own_process:  # A forked worker has inherited the handler.
            signal.raise_signal(signal.SIGTERM)
        raise Termination(128 + number)

    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, end)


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
    """Run a file, or `-m` and a module, as `python` would.

    The public functions of `runpy` change `sys.argv[0]`, and take `__main__` away before exit.
    """
    script = sys.modules["__main__"] = ModuleType("__main__")
    if command[0] == "-m":
        sys.argv[:] = ["-m", *command[2:]]
        runpy._run_module_as_main(command[1])  # type: ignore[attr-defined]
        return
    file = os.path.abspath(command[0])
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
