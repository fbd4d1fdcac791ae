"""What each form of the magic does."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import (
    Magics,
    line_cell_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
)

from tfinspect import history, inspector, stack
from tfinspect.magic.arguments import Arguments, parse
from tfinspect.magic.cell import CompiledCell, compile_code, keep_cell_numbers
from tfinspect.magic.runs import CellRuns
from tfinspect.options import Options
from tfinspect.run import Run


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext tfinspect` calls. Magics that are loaded stay, and so does their `--on`."""
    if _loaded(shell) is None:
        keep_cell_numbers(shell)
        shell.register_magics(TfinspectMagics)
    inspector.connect_sidebar()


def unload_ipython_extension(shell: Any) -> None:
    """What `%unload_ext tfinspect` calls: it ends `--on`. `%reload_ext` does not."""
    # IPython reloads by unloading and loading, and only the stack tells the two apart.
    callers = (frame.f_code.co_name for frame in stack.frames(inspect.currentframe()))
    if "reload_extension" not in callers and (magics := _loaded(shell)) and magics.is_on:
        magics.switch_off()
        print("tfinspect is off.")


def _loaded(shell: Any) -> TfinspectMagics | None:
    magics: TfinspectMagics | None = shell.magics_manager.registry.get(TfinspectMagics.__name__)
    return magics


@magics_class
class TfinspectMagics(Magics):
    shell: Any

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._switched_on: ExitStack | None = None
        """While `--on` lasts, all that has to be undone to end it."""
        self._shown_by_on = CellRuns()

    @property
    def is_on(self) -> bool:
        return self._switched_on is not None

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def tfinspect(self, line: str, cell: str | None = None, local_ns: Any = None) -> Any:
        """Run code with its Keras calls watched, and show where a NaN was born.

        Usage::

            %%tfinspect [options]            watch the cell
            %tfinspect [options] STATEMENT   watch one statement
            %tfinspect                       show the latest run again
            %tfinspect --on [options]        watch every Keras call; show only errors
            %tfinspect --off                 stop doing so

        Options::

            --ignore NAMES   layers whose infinities are intended: names, paths or globs
            --on-error WHAT  stop (the default), continue, raise or skip
            --no-stop        the same as --on-error continue
            --steps NUMBERS  further steps to record, such as 10,200
            --every N        keep each layer's statistics at every Nth training step
            --memory SIZE    budget for kept values, such as 512MiB (the default is 256MiB)
            --strict [KINDS] count warnings, or these kinds, as errors
            --save-to PATH   save the run there when a call ends or raises
        """
        __tracebackhide__ = True
        arguments = parse(line)
        _check_form(arguments, cell)
        if arguments.on:
            self._switch_on(_options(arguments))
        elif arguments.off:
            print("tfinspect is off." if self.is_on else "tfinspect was not on.")
            self.switch_off()
        elif cell is not None or arguments.code:
            code = compile_code(self.shell, cell or arguments.code, below_magic=cell is not None)
            return self._watch(code, _options(arguments), local_ns)
        elif latest := history.last():
            inspector.show(latest)
        else:
            print("There is no run yet. Put %%tfinspect at the top of a cell that fits a model.")
        return None

    def switch_off(self) -> None:
        if self._switched_on is not None:
            undo, self._switched_on = self._switched_on, None
            undo.close()

    def _switch_on(self, options: Options) -> None:
        self.switch_off()
        runs = self._shown_by_on
        runs.begin()
        with _as_usage_error(RuntimeError):
            from tfinspect.api import Standing

            standing = Standing(options)
            standing.start()

        def end_cell(result: object) -> None:
            standing.end_cell()
            for run, failed in runs.continued().items():
                if failed:
                    runs.show(run)
            runs.begin()
            inspector.refresh()

        self.shell.events.register("post_run_cell", end_cell)
        undo = self._switched_on = ExitStack()
        undo.callback(self.shell.events.unregister, "post_run_cell", end_cell)
        undo.enter_context(history.showing_errors(runs.show))
        undo.callback(standing.stop)
        print("tfinspect is watching every Keras call in this kernel, until %tfinspect --off.")

    def _watch(self, code: CompiledCell, options: Options, local_ns: Any) -> Any:
        """Run the code in a session of its own, and show its runs even if it raises."""
        __tracebackhide__ = True
        watching, runs = ExitStack(), CellRuns()
        with _as_usage_error(RuntimeError):
            from tfinspect.api import Session

            run = watching.enter_context(Session(options, quiet=True))
        try:
            with history.showing_errors(runs.take), watching:
                return code.run(self.shell.user_global_ns, local_ns)
        finally:
            for shown in _to_show(run, runs):
                if self.is_on:
                    self._shown_by_on.taken.append(shown)
                inspector.show(shown)


def _to_show(own: Run, runs: CellRuns) -> list[Run]:
    """The runs to display under a magic: its own, and any other that had an error meanwhile.

    If a `Callback` or a watched function took every call, the magic's own run is empty. That
    watcher's run is then shown in its place, and becomes the latest.
    """
    with history.showing_errors(runs.take):
        continued = runs.continued()
    for run, failed in continued.items():
        if failed:
            runs.take(run)
    if own.calls:
        return [own, *runs.taken]
    latest = history.last() or own
    healthy = [latest] if latest is not own else [own, *continued][-1:]
    shown = runs.taken or healthy
    if own not in shown:
        history.forget(own)
        history.add(shown[-1])
    return shown


def _check_form(arguments: Arguments, cell: str | None) -> None:
    """Refuse options that do not go together, or that do not go with the code."""
    has_code = cell is not None or bool(arguments.code)
    if arguments.off and (arguments.on or arguments.options):
        raise UsageError("--off takes no other options.")
    if (arguments.on or arguments.off) and has_code:
        raise UsageError("--on and --off take no code. Put them on a %tfinspect line of their own.")
    if cell is not None and arguments.code:
        raise UsageError(
            f"{arguments.code!r} is not an option of %%tfinspect. Code goes on the lines below, "
            "and commas separate several values: --ignore first,second"
        )
    if arguments.options and not (has_code or arguments.on):
        raise UsageError(
            "These options need code to watch: add a statement, use %%tfinspect, or add --on. "
            "To change what the latest run ignores, assign to tfinspect.last().ignored."
        )


def _options(arguments: Arguments) -> Options:
    with _as_usage_error(TypeError, ValueError):
        return Options.of(**arguments.options)


@contextmanager
def _as_usage_error(*kinds: type[Exception]) -> Iterator[None]:
    """Turn these exceptions into a `UsageError`, which IPython prints with no traceback."""
    try:
        yield
    except kinds as refusal:
        raise UsageError(str(refusal)) from None
