"""Rewrite formulas into forms that give the same numbers without underflow or overflow.

Most are logs, which are pushed inwards until they cancel an `exp`, a `softmax` or a `sigmoid`.
Local names are followed back to their assignments, so a formula may be spread over several lines.
"""

import ast
import contextlib
import itertools
import re
from collections.abc import Iterable, Mapping

from tfinspect.causes.edits.source import number_in, term, tight
from tfinspect.causes.edits.spelling import MissingNameError, Operation, Spelling

_TINY = 1e-5
"""A literal up to this size that is added to a value is an epsilon."""


def stable_forms(spelling: Spelling, nodes: Iterable[ast.AST]) -> dict[ast.expr, str]:
    """New text for those of the expressions that have a stable form."""
    found: dict[ast.expr, str] = {}
    for node in nodes:
        if isinstance(node, ast.Call | ast.BinOp):
            with contextlib.suppress(MissingNameError):
                if text := _Rewriter(spelling, node).stable_form():
                    found[node] = text
                else:
                    _take_log_earlier(spelling, node, found)
    return found


def _take_log_earlier(spelling: Spelling, node: ast.expr, found: dict[ast.expr, str]) -> None:
    """After `x = softmax(x)` the logits are gone, so `log(x)` is computed on a line before that."""
    script, (function, operands, _) = spelling.script, spelling.operation(node)
    bare = without_epsilon(spelling, operands[0]) if function == "log" else None
    names = [name for name in ast.walk(bare) if isinstance(name, ast.Name)] if bare else []
    given = script.assignment_of(names[0]) if len(names) == 1 else None
    if bare is None or given is None:
        return
    indent, target = script.lines[given.lineno - 1][: given.col_offset], given.targets[0]
    log = _Rewriter(spelling, given.value, {names[0]: given.value}).log(bare)
    if log and indent.isspace():
        stem = f"log_{names[0].id}" if bare is names[0] else f"log_not_{names[0].id}"
        taken = set(re.findall(r"\w+", " ".join([script.text, *found.values()])))
        name = next(name for n in itertools.count() if (name := stem + "_" * n) not in taken)
        found[target] = f"{name} = {log}\n{indent}{found.get(target, script.text_of(target))}"
        found[node] = name


def without_epsilon(spelling: Spelling, node: ast.expr) -> ast.expr:
    """`x` for `x + 1e-8` or `x + K.epsilon()`, and any other expression as it is."""
    added = spelling.operation(node)
    if added.name == "add" and len(added.operands) == 2:
        for kept, other in (added.operands, added.operands[::-1]):
            value = number_in(spelling.script.resolved(other))
            is_call = isinstance(other, ast.Call) and ast.unparse(other).endswith("epsilon()")
            if is_call or (value is not None and 0 <= value <= _TINY):
                return kept
    return node


class _Rewriter:
    """Rewrites one expression. Each method gives `None` where it knows no better form."""

    def __init__(
        self, spelling: Spelling, use: ast.expr, values: Mapping[ast.expr, ast.expr] | None = None
    ) -> None:
        """The new text must be valid at `use`. `values` stand in for some names."""
        self._spelling, self._use, self._values = spelling, use, values or {}
        self._call, self._text = spelling.call, spelling.script.text_of

    def stable_form(self) -> str | None:
        match self._spelling.operation(self._use):
            case Operation("log", (x,)):
                return self.log(x)
            case Operation("log1p", (x,)):
                return self._log_of_one_plus(x)
            case Operation("divide" | "divide_no_nan", (above, below)):
                return self._quotient(above, below)
        return None

    def _resolved(self, node: ast.expr) -> ast.expr:
        return self._spelling.script.resolved(self._values.get(node, node), self._use)

    def _look(self, node: ast.expr) -> Operation:
        return self._spelling.operation(self._resolved(node))

    def _inside(self, node: ast.expr, name: str) -> ast.expr | None:
        """The operand of a node, if it is an op of this name."""
        operation = self._look(node)
        return operation.operands[0] if operation.name == name else None

    def _same(self, one: ast.expr, other: ast.expr) -> bool:
        return ast.dump(self._resolved(one)) == ast.dump(self._resolved(other))

    def _minus(self, node: ast.expr) -> str:
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return self._text(node.operand)
        return f"-{tight(self._text(node))}"

    def _beside_one(self, node: ast.expr) -> ast.expr | None:
        """`x`, if the node is `1 + x` or `x + 1`."""
        match self._look(node):
            case Operation("add", (one, x)) if number_in(one) == 1:
                return x
            case Operation("add", (x, one)) if number_in(one) == 1:
                return x
        return None

    def log(self, node: ast.expr) -> str | None:
        """The log of an expression."""
        node = self._resolved(node)
        operation = self._look(without_epsilon(self._spelling, node))
        if not operation.name:
            return None
        x, others = operation.operands[0], self._spelling.other_arguments(operation)
        if (beside := self._beside_one(node)) is not None:
            return self._log_of_one_plus(beside)
        match operation:
            case Operation("exp"):
                return tight(self._text(x)) if "\n" in self._text(x) else self._text(x)
            case Operation("softmax"):
                return self._log_softmax(self._text(x), others)
            case Operation("sigmoid"):
                return self._log_sigmoid(self._text(x))
            case Operation("subtract", (left, right)):
                return self._log_of_difference(left, right)
            case Operation("expm1"):
                return self._log_expm1(x)
            case Operation("multiply" | "divide" | "add", (left, right)):
                return self._log_of_pair(operation.name, left, right)
            case Operation("pow", (_, power)) if log := self.log(x):
                return f"{term(self._text(power))} * {tight(log)}"
            case Operation("sqrt" | "square") if log := self.log(x):
                return f"{0.5 if operation.name == 'sqrt' else 2.0} * {tight(log)}"
            case Operation("prod"):
                return self._call("sum", self._any_log(x), *others)
            case Operation("sum") if log := self.log(x):
                return self._logsumexp(log, others)
            case Operation("mean") if log := self.log(x):
                count = self._call("sum", self._call("ones_like", log), *others)
                return f"{self._logsumexp(log, others)} - {self._call('log', count)}"
            case Operation("cosh"):
                z = tight(self._text(x))
                return f"{z} + {self._call('softplus', f'-2.0 * {z}')} - 0.6931472"
            case Operation("det"):
                return f"{self._call('slogdet', self._text(x))}[1]"
        return None

    def _any_log(self, node: ast.expr) -> str:
        return self.log(node) or self._call("log", self._text(node))

    def _log_softmax(self, x: str, others: list[str]) -> str:
        try:
            return self._call("log_softmax", x, *others)
        except MissingNameError:  # The backend of Keras 2 has none.
            total = self._logsumexp(x, [*(others or ["axis=-1"]), "keepdims=True"])
            return f"{tight(x)} - {term(total)}"

    def _logsumexp(self, x: str, others: list[str]) -> str:
        try:
            return self._call("logsumexp", x, *others)
        except MissingNameError:
            axis = [other for other in others if not other.startswith("keepdims")][:1]
            shifted = f"{term(x)} - {self._call('max', x, *axis, 'keepdims=True')}"
            total = self._call("sum", self._call("exp", shifted), *others)
            return f"{self._call('max', x, *others)} + {self._call('log', total)}"

    def _log_sigmoid(self, x: str) -> str:
        try:
            return self._call("log_sigmoid", x)
        except MissingNameError:
            return f"-{self._call('softplus', f'-{tight(x)}')}"

    def _log_expm1(self, x: ast.expr) -> str:
        rest = self._call("log", f"-{self._call('expm1', self._minus(x))}")
        return f"{term(self._text(x))} + {rest}"

    def _log_of_one_plus(self, node: ast.expr) -> str | None:
        if (negated := self._inside(node, "negative")) is not None:
            return self._log_of_one_minus(negated)
        log = self.log(node) if self._look(node).name == "exp" else None
        return log and self._call("softplus", log)

    def _log_of_difference(self, left: ast.expr, right: ast.expr) -> str | None:
        if number_in(left) == 1:
            return self._log_of_one_minus(right)
        x = self._inside(left, "exp")
        return self._log_expm1(x) if x is not None and number_in(right) == 1 else None

    def _log_of_one_minus(self, node: ast.expr) -> str | None:
        match self._look(node):
            case Operation("sigmoid", (x,)):
                return self._log_sigmoid(self._minus(x))
            case Operation("exp", (x,)):
                return self._call("log", f"-{self._call('expm1', self._text(x))}")
            case Operation("divide", (one, below)) if number_in(one) == 1:
                beside = self._beside_one(below)
                exponent = beside and self._inside(beside, "exp")
                return self._log_sigmoid(self._text(exponent)) if exponent else None
            case Operation("square", (base,)):
                return self._log_of_tanh_slope(base)
            case Operation("pow", (base, two)) if number_in(two) == 2:
                return self._log_of_tanh_slope(base)
        return None

    def _log_of_tanh_slope(self, base: ast.expr) -> str | None:
        """`log(1 - tanh(x) ** 2)`, as in a policy whose actions are squashed."""
        if (x := self._inside(base, "tanh")) is None:
            return None
        z = tight(self._text(x))
        return f"2.0 * (0.6931472 - {z} - {self._call('softplus', f'-2.0 * {z}')})"

    def _log_of_pair(self, name: str, left: ast.expr, right: ast.expr) -> str | None:
        if not (self.log(left) or self.log(right)):
            return None
        one, other = self._any_log(left), self._any_log(right)
        if name == "multiply":
            return f"{one} + {other}"
        if name == "divide":
            return f"-{tight(other)}" if number_in(left) == 1 else f"{one} - {term(other)}"
        try:
            return self._call("logaddexp", one, other)
        except MissingNameError:
            return f"{one} + {self._call('softplus', f'{other} - {term(one)}')}"

    def _quotient(self, above: ast.expr, below: ast.expr) -> str | None:
        """A sigmoid, a softmax or a tanh that is written out, or another quotient of exps."""
        beside, x = self._beside_one(below), self._inside(above, "exp")
        if beside is not None and (exponent := self._inside(beside, "exp")) is not None:
            if x is not None and self._same(x, exponent):
                return self._call("sigmoid", self._text(x))
            sigmoid = self._call("sigmoid", self._minus(exponent))
            return sigmoid if number_in(above) == 1 else f"{term(self._text(above))} * {sigmoid}"
        match self._look(above), self._look(below):
            case Operation("subtract", (a, b)), Operation("add", (c, d)):
                x = self._inside(a, "exp")
                if x is not None and self._same(a, c) and self._same(b, d):
                    return self._call("tanh", self._text(x))
            case _, Operation("sum", (summed, *axes), options) if x and self._same(above, summed):
                axes += (option.value for option in options if option.arg == "axis")
                if axes:
                    return self._call("softmax", self._text(x), f"axis={self._text(axes[0])}")
        top, bottom = self.log(above), self.log(below)
        return self._call("exp", f"{top} - {term(bottom)}") if top and bottom else None
