"""Read a file or a notebook cell as a syntax tree, and write changed expressions into its text."""

import ast
import itertools
import linecache
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tfinspect.graph import sites
from tfinspect.record import Dump, Site
from tfinspect.record.edit import Edit, NoFixError

Function = ast.FunctionDef | ast.Lambda
Replacements = Mapping[ast.expr, str]
"""New text for some expressions of a script."""

_TIGHT = ast.Name | ast.Call | ast.Attribute | ast.Subscript | ast.Constant | ast.List
"""Expressions that never need parentheses."""


class Script:
    """The source of one module or cell, as Python last read it."""

    def __init__(self, file: str) -> None:
        self.file, self.text = file, "".join(linecache.getlines(file))
        if not self.text:
            raise NoFixError(f"The source of {file} cannot be read.")
        try:
            self.tree = ast.parse(self.text)
        except (SyntaxError, ValueError) as error:
            raise NoFixError(f"The source of {file} is no longer valid Python.") from error
        self.lines = self.text.split("\n")
        self.parents = _parents(self.tree)

    @classmethod
    def at(cls, site: Site) -> "Script":
        """The script in which a recorded line stands. It must still read as it did."""
        linecache.checkcache(site.file)
        script = cls(site.file)
        if [line.strip() for line in script.lines[site.line - 1 : site.line]] != [site.text]:
            raise NoFixError(f"{site} has changed since the run. Run the code again first.")
        return script

    def text_of(self, node: ast.AST) -> str:
        return ast.get_source_segment(self.text, node) or ""

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def function_of(self, node: ast.AST) -> Function | None:
        return next((outer for outer in self.ancestors(node) if isinstance(outer, Function)), None)

    def expressions_at(self, line: int) -> list[ast.expr]:
        """Those of the statement in which a line stands, outermost first."""
        covering = [
            node
            for node in ast.walk(self.tree)
            if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
        ]
        parts = ast.iter_child_nodes(covering[-1]) if covering else iter(())
        inside = (ast.walk(part) for part in parts if not isinstance(part, ast.stmt))
        found = [node for node in itertools.chain(*inside) if isinstance(node, ast.expr)]
        match covering:
            case [*_, ast.AugAssign(op=ast.Div()) as last]:  # The tree has no division for `/=`.
                division = ast.copy_location(ast.BinOp(last.target, last.op, last.value), last)
                self.parents[division] = last
                found.insert(0, division)
        return found

    def resolved(self, node: ast.expr, use: ast.expr | None = None) -> ast.expr:
        """For a local name, the expression that it was given, if that could stand at `use` too."""
        use = use or node
        while isinstance(node, ast.Name) and (given := self.assignment_of(node)) is not None:
            names = {name.id for name in ast.walk(given.value) if isinstance(name, ast.Name)}
            if any(_start(store) >= _start(given) for store in self._stores(names, use)):
                break
            node = given.value
        return node

    def assignment_of(self, name: ast.Name) -> ast.Assign | None:
        """The plain `name = ...` that is sure to have run last when a name is read."""
        store = max(self._stores({name.id}, name), key=_start, default=None)
        given = self.parents[store] if store else None
        if isinstance(given, ast.Assign) and self.parents[given] in self.ancestors(name):
            return given
        if isinstance(given, ast.Assign) and isinstance(self.parents[given], ast.With):
            return given
        return None

    def _stores(self, names: set[str], use: ast.expr) -> Iterator[ast.Name]:
        """The writes to these names that may have run before `use`, in its function."""
        function, outer = self.function_of(use), set(self.ancestors(use))
        skipped: set[ast.AST] = set()
        for branch in outer:
            if isinstance(branch, ast.If) and not outer.isdisjoint(branch.orelse):
                skipped.update(node for part in branch.body for node in ast.walk(part))
        for node in ast.walk(function) if function else ():
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id in names:
                is_own_target = self.parents[node] in outer and not isinstance(
                    self.parents[node], ast.For
                )
                if _start(node) < _start(use) and node not in skipped and not is_own_target:
                    yield node

    def changed(self, replacements: Replacements) -> str:
        """The whole text with these expressions replaced. Of nested ones, the outermost counts."""
        data = self.text.encode()  # The tree counts columns in bytes.
        starts = [0, *itertools.accumulate(len(line) + 1 for line in data.split(b"\n"))]
        outermost = (n for n in replacements if replacements.keys().isdisjoint(self.ancestors(n)))
        for node in sorted(outermost, key=_start, reverse=True):
            new, parent = replacements[node], self.parents[node]
            if isinstance(parent, ast.AugAssign) and node is not parent.value:
                new = f"{self.text_of(parent.target)} = {new}"
            if isinstance(parent, ast.BinOp | ast.UnaryOp | ast.Attribute | ast.Subscript):
                new = new if _binds_as_tightly(new, node) else tight(new)
            begin = starts[node.lineno - 1] + node.col_offset
            end = starts[(node.end_lineno or 0) - 1] + (node.end_col_offset or 0)
            data = data[:begin] + new.encode() + data[end:]
        return _without_orphans(data.decode(), _unread_names(self.tree))

    def edit_to(self, text: str, checked: str) -> Edit:
        """The shortest run of whole lines that turns this script into `text`."""
        old, new = self.lines, text.split("\n")
        first = next(at for at, pair in enumerate(zip(old, new, strict=False)) if len({*pair}) > 1)
        old, new = old[first:], new[first:]
        while len(old) > 1 and len(new) > 1 and old[-1] == new[-1]:
            old, new = old[:-1], new[:-1]
        cell = sites.site_at(self.file, first + 1).cell
        return Edit(self.file, first + 1, "\n".join(old), "\n".join(new), checked, cell)


@dataclass(frozen=True)
class Proposal:
    """An edit that has not been tried yet."""

    script: Script
    text: str
    """The whole script with the edit in it."""
    caveat: str = ""
    """A sentence on what the edit gives up, or on which values it is meant for."""
    guarded: Dump | None = None
    """The op of the failed step whose operand the edit keeps in range."""
    is_stable_form: bool = False
    attributes: tuple[tuple[Any, str, Any], ...] = ()
    """For a keyword of a constructor: each object, its attribute, and the value to try."""


def tight(text: str) -> str:
    """An expression, in parentheses if an operator beside it could tear it apart."""
    return text if isinstance(_parsed(text), _TIGHT) else f"({text})"


def term(text: str) -> str:
    """An expression that can follow a minus sign."""
    node = _parsed(text)
    is_product = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult | ast.Div | ast.Pow)
    return text if is_product and "\n" not in text else tight(text)


def number_in(node: ast.AST) -> float | None:
    """The value of a literal number, with its sign."""
    try:
        value = ast.literal_eval(node)
    except (ValueError, TypeError):
        return None
    return float(value) if type(value) in (int, float) else None


def _parsed(text: str) -> ast.expr:
    return ast.parse(f"({text})", mode="eval").body


def _binds_as_tightly(new: str, old: ast.expr) -> bool:
    node = _parsed(new)
    both = isinstance(node, ast.BinOp) and isinstance(old, ast.BinOp)
    return both and type(getattr(node, "op", None)) is type(getattr(old, "op", None))


def _start(node: ast.expr | ast.stmt) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _parents(tree: ast.AST) -> dict[ast.AST, ast.AST]:
    return {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}


def _unread_names(tree: ast.AST) -> dict[tuple[int, str], list[ast.Assign]]:
    """The local names that are assigned and never read, by the number of their function."""
    found: dict[tuple[int, str], list[ast.Assign]] = {}
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    for number, function in enumerate(functions):
        nodes = list(ast.walk(function))
        read = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
        read.update(*(n.names for n in nodes if isinstance(n, ast.Global | ast.Nonlocal)))
        for node in function.body + [s for n in nodes if isinstance(n, ast.With) for s in n.body]:
            match node:
                case ast.Assign(targets=[ast.Name(id=name)]) if name not in read:
                    found.setdefault((number, name), []).append(node)
    return found


def _without_orphans(text: str, unread_before: Mapping[tuple[int, str], object]) -> str:
    """Take out the assignments whose values an edit has folded into another line."""
    tree, lines = ast.parse(text), text.split("\n")
    for key, (orphan, *others) in _unread_names(tree).items():
        own = "\n".join(lines[orphan.lineno - 1 : orphan.end_lineno]).strip()
        is_alone = own == ast.get_source_segment(text, orphan)
        block = getattr(_parents(tree)[orphan], "body", ())
        if key not in unread_before and is_alone and not others and len(block) > 1:
            del lines[orphan.lineno - 1 : orphan.end_lineno]
            return _without_orphans("\n".join(lines), unread_before)
    return text
