"""Which edits to try for a fault, and for which faults any edit would only hide the trouble."""

import ast
import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

from tfinspect.causes import suspects
from tfinspect.causes.edits.formulas import stable_forms
from tfinspect.causes.edits.guards import WRITTEN_AS, Guards, safe_branches
from tfinspect.causes.edits.source import Proposal, Script, number_in
from tfinspect.causes.edits.spelling import MissingNameError, Spelling
from tfinspect.diagnose.case import Case
from tfinspect.record import Birth, Dump, Finding, Site
from tfinspect.record.edit import NoFixError
from tfinspect.record.ops import facts_of

_FOR_VALID_DATA = "The edit is for values that are valid; if these are not, correct the data."
_ONLY_A_GUARD = "This is only a guard, since no stable form was found for this function."


def why_no_op_is_at_fault(origin: Finding) -> str:
    if origin.cause == "divergence":
        return "The loss diverged over many steps, which no edit to one formula cures."
    if origin.cause == "callback":
        return "The bad value was written between steps, and not by the step's code."
    return "No op of a step was found to be at fault, so there is nothing to edit."


def require_fault_in_code(origin: Finding, case: Case) -> None:
    """Raise `NoFixError` for a fault that no edit of a formula should be offered for."""
    if isinstance(case.fault, Birth) and case.fault.source == "input":
        raise NoFixError("The data is not finite. An edit to the model would only hide that.")
    if isinstance(case.fault, Birth) and case.fault.source == "variable":
        raise NoFixError("A variable was not finite before the step began.")
    if origin.phase == "input":
        raise NoFixError("The value is born in the input pipeline, where edits cannot be tried.")


def why_a_guard_would_hide(case: Case) -> str | None:
    """The reason not to offer a guard, which would make the step finite and leave it wrong."""
    cause, ending, source = case.suspect, case.trail.ending, case.source
    op = suspects.forward_op(case) or case.failing
    if case.proof("cause") is None:  # A stable form may still do, where even float64 fails.
        return "No cause was confirmed, so a guard might only hide the fault."
    if cause == "weight":
        return "A guard would leave the weight out of range, and without a gradient."
    if cause == "data" and case.operand != 0 and op.op_type not in ("Log1p", "Cholesky"):
        return "The value in the data is out of range, and a guard would only hide it."
    if cause == "range" and facts_of(op.op_type).is_log and case.operand != 0:
        return "A guard would leave the outputs that are out of range without a gradient."
    if ending == "no_elements" and source.node.is_given:
        return f"{case.part} is empty. A guard would drop its part of the result in silence."
    if ending == "counter" and case.value != 0:
        return "The step count has passed the end of the formula, and only you know the right end."
    operand = suspects.operand_of(op)
    if cause == "constant" and ending != "counter" and operand and operand.node.bookkeeping:
        return "The operand is a constant, and only you know its right value."
    if cause == "precision" and any(facts_of(d.op_type).is_long_product for d in case.dumps):
        return "A long product has underflowed, and a guard would give a wrong result."
    if cause == "precision" and any(d.node.variable and d.phase == "metric" for d in case.dumps):
        return "The metric's stored total has lost its value, and a guard would give a wrong one."
    return None


class Proposer:
    """Proposes edits to the user's functions through which the bad value passed."""

    def __init__(self, case: Case, names_in: Callable[[str], Mapping[str, Any]]) -> None:
        """`names_in` gives the globals of a file's functions."""
        self._case, self._names_in = case, names_in
        self._op = suspects.forward_op(case) or case.failing
        self._scripts: dict[str, Script] = {}
        self._spelling = cache(self._spelling_at)

    def _spelling_at(self, site: Site) -> Spelling:
        script = self._scripts.setdefault(site.file, Script.at(site))
        return Spelling(script, self._names_in(site.file), site.text)

    def _sites(self) -> list[Site]:
        """The user's lines on the trail, from the failing op back."""
        dumps = (self._op, *self._case.dumps[::-1])
        return list(dict.fromkeys(dump.node.site for dump in dumps if dump.node.site))

    def exact(self) -> Iterator[Proposal]:
        """The edits that leave every result as it is in exact arithmetic."""
        for propose in (self._safe_branches, self._stable_forms, self._masks, self._wider):
            with contextlib.suppress(MissingNameError):
                yield from propose()

    def guards(self) -> Iterator[Proposal]:
        """For the op alone, then for all like it in its function, such as both logs of a loss."""
        case, cause = self._case, self._case.suspect
        # A guard behind a root would leave the root's infinite slope in the gradient.
        roots = [d for d in case.dumps if d.op_type == "Sqrt" and case.operand == 0][-1:]
        for op in dict.fromkeys([*roots, self._op]):
            if op.node.site is None:
                continue
            spelling, nodes = self._spelling(op.node.site), self._nodes_of(op)
            groups = [nodes, *([node] for node in nodes)]
            if nodes and op.op_type == "Log":
                groups.insert(1, _unguarded_logs(spelling, nodes[0]))
            for guard in Guards(spelling, case, op):
                opening = {"data": _FOR_VALID_DATA, "precision": _ONLY_A_GUARD}.get(cause or "")
                caveat = f"{opening} {guard.effect}" if opening else guard.effect
                for group in filter(None, groups):
                    with contextlib.suppress(MissingNameError):
                        each = (guard.write(node, spelling.operation(node)) for node in group)
                        text = spelling.script.changed({k: v for e in each for k, v in e.items()})
                        yield Proposal(spelling.script, text, caveat, op)

    def _nodes_of(self, op: Dump) -> list[ast.expr]:
        """The calls and operators on an op's line that can have made it."""
        if (site := op.node.site) is None:
            return []
        spelling, names = self._spelling(site), WRITTEN_AS.get(op.op_type, ())
        found = []
        for node in spelling.script.expressions_at(site.line):
            name, operands, _ = spelling.operation(node)
            if name in names and spelling.script.function_of(node):
                fixed = number_in(operands[-1]) if operands[1:] else None
                is_safe = fixed and (name == "divide" or (name == "pow" and fixed % 1 == 0 < fixed))
                found += [] if is_safe else [node]
        # A line that has a division of its own has not failed inside a mean.
        plain = [node for node in found if spelling.operation(node).name == names[0]]
        return plain or found

    def _safe_branches(self) -> Iterator[Proposal]:
        if self._case.dropper is not None and (site := self._op.node.site) is not None:
            spelling = self._spelling(site)
            for node in self._nodes_of(self._op):
                for changes in safe_branches(spelling, node):
                    yield Proposal(spelling.script, spelling.script.changed(changes), "", self._op)

    def _stable_forms(self) -> Iterator[Proposal]:
        """All those of a function at once, since the next to fail is the one beside it."""
        for site in self._sites()[:3]:
            spelling = self._spelling(site)
            script = spelling.script
            own = script.expressions_at(site.line)
            functions = dict.fromkeys(filter(None, map(script.function_of, own)))
            everywhere = [node for function in functions for node in ast.walk(function)]
            for nodes in (everywhere, [node for node in own if node in everywhere]):
                if changes := stable_forms(spelling, nodes):
                    yield Proposal(script, script.changed(changes), is_stable_form=True)

    def _masks(self) -> Iterator[Proposal]:
        """A finite number in the place of a mask's infinity, or of one that float16 cannot hold."""
        case = self._case
        if not (math.isinf(case.value) or abs(case.value) > 65504 or case.trail.unfit == "masked"):
            return
        if not (case.source.node.bookkeeping or case.trail.ending == "all_masked"):
            return
        large = suspects.constants_of(case).large
        caveat = "A row in which everything is masked gets equal weights."
        for site in self._sites():
            script = self._spelling(site).script
            for node in script.expressions_at(site.line):
                given = script.resolved(node)
                if _is_huge(given) and float(large) < abs(number_in(given) or math.inf):
                    new = f"-{large}" if "-" in ast.unparse(given) else large
                    yield Proposal(script, script.changed({given: new}), caveat)
            # The number may come from elsewhere, as an attribute or a global.
            for node in script.expressions_at(site.line):
                if _may_be_a_setting(self._spelling(site), node):
                    limit = f"max({{}}, -{large})" if case.value < 0 else f"min({{}}, {large})"
                    new = limit.format(script.text_of(node))
                    yield Proposal(script, script.changed({node: new}), caveat)

    def _wider(self) -> Iterator[Proposal]:
        """The failing op in float32, for a value that half precision cannot hold."""
        op, proof = self._op, self._case.proof("cause")
        if op.node.site is None or proof is None or proof.change != "in float32":
            return
        spelling = self._spelling(op.node.site)
        script, parts = spelling.script, spelling.script.expressions_at(op.node.site.line)
        for node in parts:
            name, operands, _ = spelling.operation(node)
            if name.replace("_", "") == op.op_type.lower() or node in self._nodes_of(op):
                is_binary = isinstance(node, ast.BinOp) or name == "matmul"
                tensors = [x for x in operands[: 1 + is_binary] if number_in(x) is None]
                casts = {x: spelling.call("cast", script.text_of(x), '"float32"') for x in tensors}
                if casts:
                    yield Proposal(script, script.changed(casts), is_stable_form=True)


def _unguarded_logs(spelling: Spelling, beside: ast.expr) -> list[ast.expr]:
    function = spelling.script.function_of(beside)
    calls = (node for node in ast.walk(function or beside) if isinstance(node, ast.Call))
    found: list[ast.expr] = []
    for call in calls:
        name, operands, _ = spelling.operation(call)
        if name == "log" and number_in(operands[0]) is None:
            inner = spelling.operation(spelling.script.resolved(operands[0]))
            found += [] if inner.name in ("maximum", "clip") else [call]
    return found


def _is_huge(node: ast.expr) -> bool:
    """Whether it is a literal beyond float16, or one of the ways to write an infinity."""
    text = ast.unparse(node).lstrip("-").lower()
    is_infinity = text.endswith((".inf", ".ninf")) or text in ("float('inf')", "float('-inf')")
    return is_infinity or abs(number_in(node) or 0) > 65504


def _may_be_a_setting(spelling: Spelling, node: ast.expr) -> bool:
    """Whether it is an attribute or a global that is a factor, or a branch of a `where`."""
    script = spelling.script
    parent, function = script.parents[node], script.function_of(node)
    if function is None or not isinstance(parent, ast.expr) or _is_huge(node):
        return False
    local = {n.arg for n in ast.walk(function) if isinstance(n, ast.arg)}
    local |= {n.id for n in ast.walk(function) if isinstance(n, ast.Name) and _is_stored(n)}
    is_outer = isinstance(node, ast.Attribute) or getattr(node, "id", None) not in {None, *local}
    name, operands, _ = spelling.operation(parent)
    return is_outer and name in ("multiply", "where") and node in operands


def _is_stored(name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Store)
