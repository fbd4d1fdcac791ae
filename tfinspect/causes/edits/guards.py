"""Ways to write one op so that it takes the value on which it failed."""

import ast
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from tfinspect.causes.edits.formulas import without_epsilon
from tfinspect.causes.edits.source import tight
from tfinspect.causes.edits.spelling import Operation, Spelling
from tfinspect.causes.suspects import constants_of
from tfinspect.diagnose.case import Case
from tfinspect.record import Dump

WRITTEN_AS = {
    "Log": ("log",),
    "Log1p": ("log1p",),
    "Sqrt": ("sqrt", "norm", "std", "pow"),
    "Rsqrt": ("rsqrt",),
    "Pow": ("pow",),
    "RealDiv": ("divide", "mean"),
    "Reciprocal": ("reciprocal",),
    "Mean": ("mean",),
    "Exp": ("exp",),
    "Expm1": ("expm1",),
    "Acos": ("acos",),
    "Asin": ("asin",),
    "Atanh": ("atanh",),
    "Acosh": ("acosh",),
    "Angle": ("angle",),
    "Atan2": ("atan2",),
    "Cholesky": ("cholesky",),
}
"""For each op type, the calls and operators in the user's source that can have made it."""


class GuardedForm(NamedTuple):
    """One way to guard an op, wherever the source has it."""

    write: Callable[[ast.expr, Operation], dict[ast.expr, str]]
    """Gives the replacements for one call or operator."""
    effect: str = ""
    """A sentence on what then becomes of the values that failed."""


class Guards:
    """The guards for one op of a failed step."""

    def __init__(self, spelling: Spelling, case: Case, op: Dump) -> None:
        self._spelling, self._case, self._op = spelling, case, op
        self._call, self._text = spelling.call, spelling.script.text_of

    def __iter__(self) -> Iterator[GuardedForm]:
        """The one that changes least comes first."""
        case, op_type = self._case, self._op.op_type
        tiny, near_one, _ = constants_of(case)
        is_half = self._op.dtype == "float16"
        if case.trail.ending == "counter":
            yield self._floor("1.0")
        elif op_type == "Log1p" and case.suspect == "data":
            yield GuardedForm(self._signed_log, "A negative value keeps its sign.")
        elif op_type == "Log1p":
            yield self._floor(f"-{near_one}")
        elif op_type == "Log":
            yield from map(self._floor, [tiny] if is_half else [tiny, "1e-36"])
        elif op_type == "Pow" and case.operand == 0 and (self._op.inputs[0].summary.min or 0) < 0:
            yield GuardedForm(partial(self._off_zero, tiny), f"An exact 0 is taken as {tiny}.")
        elif op_type in ("Sqrt", "Rsqrt", "Pow"):
            yield from map(self._floor, [tiny] if is_half else ["1e-12", tiny])
        elif op_type in ("RealDiv", "Mean", "Reciprocal"):
            yield GuardedForm(self._safe_quotient, "A division by 0 gives 0.")
            least = "1.0" if case.suspect == "empty" else tiny
            yield GuardedForm(
                partial(self._divisor_floor, least), f"The divisor is at least {least}."
            )
        elif op_type in ("Acos", "Asin", "Atanh"):
            effect = f"Values beyond ±{near_one} count as that, and get no gradient."
            yield GuardedForm(partial(self._clipped, near_one), effect)
        elif op_type == "Acosh":
            yield self._floor(f"{2 - float(near_one):.7g}")
        elif op_type in ("Angle", "Atan2"):
            yield GuardedForm(self._angle_of_zero, "The angle of 0 stays 0, and gets no gradient.")
        elif op_type == "Cholesky":
            yield GuardedForm(self._jitter, "The diagonal is larger by 1e-5.")

    def _floor(self, least: str) -> GuardedForm:
        def write(node: ast.expr, operation: Operation) -> dict[ast.expr, str]:
            x, others = operation.operands[0], self._spelling.other_arguments(operation)
            if operation.name == "norm":
                others = [other for other in others if not other.startswith("ord")]
                squares = self._call("sum", self._call("square", self._text(x)), *others)
            elif operation.name == "std":
                squares = self._call("var", self._text(x), *others)
            else:
                bare = self._text(without_epsilon(self._spelling, x))
                return {x: self._call("maximum", bare, least)}
            return {node: self._call("sqrt", self._call("maximum", squares, least))}

        return GuardedForm(write, f"Values below {least} count as that, and get no gradient.")

    def _clipped(self, limit: str, node: ast.expr, operation: Operation) -> dict[ast.expr, str]:
        x = operation.operands[0]
        return {x: self._call("clip", self._text(x), f"-{limit}", limit)}

    def _off_zero(self, tiny: str, node: ast.expr, operation: Operation) -> dict[ast.expr, str]:
        x = self._text(operation.operands[0])
        moved = self._call("where", self._call("equal", x, "0.0"), f"{tight(x)} + {tiny}", x)
        return {operation.operands[0]: moved}

    def _signed_log(self, node: ast.expr, operation: Operation) -> dict[ast.expr, str]:
        x = self._text(operation.operands[0])
        return {node: f"{self._call('sign', x)} * {self._call('log1p', self._call('abs', x))}"}

    def _fraction(self, operation: Operation) -> tuple[str, str]:
        """What a division, a mean or a reciprocal divides, and by what."""
        x, others = self._text(operation.operands[0]), self._spelling.other_arguments(operation)
        if operation.name == "mean":
            ones = self._call("ones_like", x)
            return self._call("sum", x, *others), self._call("sum", ones, *others)
        return ("1.0", x) if operation.name == "reciprocal" else (x, others[0])

    def _safe_quotient(self, node: ast.expr, operation: Operation) -> dict[ast.expr, str]:
        return {node: self._call("divide_no_nan", *self._fraction(operation))}

    def _divisor_floor(self, least: str, node: ast.expr, op: Operation) -> dict[ast.expr, str]:
        above, below = self._fraction(op)
        if op.name == "divide":
            return {op.operands[1]: self._call("maximum", below, least)}
        return {node: f"{above} / {self._call('maximum', below, least)}"}

    def _angle_of_zero(self, node: ast.expr, operation: Operation) -> dict[ast.expr, str]:
        x = self._text(operation.operands[-1])
        size = " + ".join(self._call("abs", self._text(part)) for part in operation.operands)
        safe = self._call("where", f"{size} > 0", x, self._call("ones_like", x))
        return {operation.operands[-1]: safe}

    def _jitter(self, node: ast.expr, operation: Operation) -> dict[ast.expr, str]:
        x = self._text(operation.operands[0])
        identity = self._call("eye", f"{self._call('shape', x)}[-1]", f"dtype={tight(x)}.dtype")
        return {operation.operands[0]: f"{x} + 1e-5 * {identity}"}


def safe_branches(spelling: Spelling, node: ast.expr) -> Iterator[dict[ast.expr, str]]:
    """For an op in a branch of a `where`: a harmless operand wherever the other is picked.

    The gradient goes through both branches, so the op must be finite for all elements.
    """
    script, operation = spelling.script, spelling.operation(node)
    operand = operation.operands[1 if operation.name == "divide" else 0]
    harmless = {"exp": "0.0", "expm1": "0.0", "acos": "0.0", "asin": "0.0", "atanh": "0.0"}
    x, safe = script.text_of(operand), (harmless | {"acosh": "2.0"}).get(operation.name, "1.0")

    def leads_to_node(part: ast.AST) -> bool:
        names = (name for name in ast.walk(part) if isinstance(name, ast.Name))
        given = filter(None, map(script.assignment_of, names))
        return node in ast.walk(part) or any(leads_to_node(each.value) for each in given)

    for other in ast.walk(script.function_of(node) or node):
        picking = spelling.operation(other) if isinstance(other, ast.Call) else Operation("")
        if picking.name == "where" and len(picking.operands) == 3:
            test, first, second = picking.operands
            given = script.assignment_of(test) if isinstance(test, ast.Name) else None
            is_later = given is not None and given.lineno > node.lineno
            condition = script.text_of(given.value if given and is_later else test)
            if leads_to_node(first):
                yield {operand: spelling.call("where", condition, x, safe)}
            elif leads_to_node(second):
                yield {operand: spelling.call("where", condition, safe, x)}
