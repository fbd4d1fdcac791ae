"""Compiles and runs a magic's code so that its lines are those of the user's cell."""

import ast
import inspect
import itertools
import re
from dataclasses import dataclass
from types import CodeType
from typing import Any


@dataclass(frozen=True)
class CompiledCell:
    """A magic's code. Its last expression is kept apart, since that gives the cell's value."""

    statements: CodeType
    last_expression: CodeType | None
    silenced: bool
    """Whether it ends in a semicolon, which hides the value."""

    def run(self, global_ns: dict[str, Any], local_ns: Any) -> Any:
        """Run the code, and give its last value as a cell does."""
        __tracebackhide__ = True
        exec(self.statements, global_ns, local_ns)
        if self.last_expression is None:
            return None
        value = eval(self.last_expression, global_ns, local_ns)
        return None if self.silenced else value


def compile_code(shell: Any, code: str, *, below_magic: bool) -> CompiledCell:
    """Compile a cell's body, if `below_magic`, or a statement on the magic's own line."""
    __tracebackhide__ = True
    cell, line = _caller(shell)
    # IPython drops leading blank lines, which the user still sees and counts.
    blank = len(list(itertools.takewhile(lambda text: not text.strip(), code.splitlines())))
    source = "\n" * (line - 1 + below_magic + blank) + shell.transform_cell(code)
    # The cache gives tracebacks, AutoGraph and findings the text and the cell's number.
    file = shell.compile.cache(source, cell)
    tree = shell.compile.ast_parse(source, filename=file)
    silenced = _ends_in_semicolon(tree, source)
    tree = shell.transform_ast(tree)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    return CompiledCell(
        shell.compile(tree, file, "exec"),
        last and shell.compile(ast.Expression(last.value), file, "eval"),
        silenced,
    )


def _ends_in_semicolon(tree: ast.Module, source: str) -> bool:
    if not tree.body:
        return False
    last = tree.body[-1]
    line = source.encode().splitlines()[(last.end_lineno or 1) - 1]
    return line[last.end_col_offset :].lstrip().startswith(b";")


def _caller(shell: Any) -> tuple[int, int]:
    """The execution count of the cell that holds the magic, and the magic's line in it.

    `shell.execution_count` will not do: IPython's releases differ in when they advance it.
    """
    frame = inspect.currentframe()
    while frame is not None:
        label = shell.compile.format_code_name(frame.f_code.co_filename)
        if label and (count := re.search(r"\d+", label[1])):
            return int(count[0]), frame.f_lineno
        frame = frame.f_back
    return shell.execution_count, 1


def keep_cell_numbers(shell: Any) -> None:
    """Make Colab's IPython 7 remember each cell's execution count, as later releases do."""
    compiler, history = shell.compile, shell.history_manager
    if hasattr(compiler, "format_code_name"):
        return
    earlier = enumerate(zip(history.input_hist_raw, history.input_hist_parsed, strict=False))
    counts = {compiler.get_code_name(raw, parsed, count): count for count, (raw, parsed) in earlier}
    plain_cache = compiler.cache

    def cache(transformed_code: str, number: int = 0, raw_code: str | None = None) -> str:
        file: str = plain_cache(transformed_code, number, raw_code)
        counts[file] = number
        return file

    def format_code_name(file: str) -> tuple[str, str] | None:
        return ("Cell", f"In[{counts[file]}]") if file in counts else None

    compiler.cache, compiler.format_code_name = cache, format_code_name
