"""Edits to a keyword of a layer's or an optimizer's constructor, such as `epsilon=`.

The constructor cannot be run again, so a trial sets the attribute that the keyword stands for.
"""

import ast
import inspect
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from tfinspect.causes.edits.source import Proposal, Script, number_in
from tfinspect.diagnose.case import Case
from tfinspect.private import keras_private
from tfinspect.record import Dump
from tfinspect.record.edit import NoFixError

EPSILON_KEYWORDS = ("epsilon", "eps")
_EPSILONS = ("1e-7", "1e-4")


def keyword_proposals(case: Case, model: Any, files: Sequence[str]) -> Iterator[Proposal]:
    """`files` are those that may have built the model, the likeliest first."""
    if model is None:
        return
    failing = case.failing
    optimizer = getattr(model, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    owner = optimizer if failing.phase == "update" else _layer_of(failing, model)
    for name in EPSILON_KEYWORDS:
        now = getattr(owner, name, None)
        for new in _EPSILONS:
            if isinstance(now, int | float) and now < float(new):
                yield from _proposal(owner, model, files, name, new, name, float(new))
    if case.suspect == "precision" and failing.dtype == "float16":
        for layer in dict.fromkeys(_layer_of(dump, model) for dump in (failing, case.source)):
            if layer is not None and not keras_private.is_keras_2(layer):
                args = "dtype", '"float32"', "dtype_policy", "float32"
                yield from _proposal(layer, model, files, *args)
    advice = case.proof("fix")
    layer = _layer_of(case.source, model)
    named = re.search(r'activation=("(\w+)")', advice.change) if advice else None
    if named and hasattr(layer, "activation"):
        package = sys.modules["tf_keras" if keras_private.is_keras_2(layer) else "keras"]
        function = package.activations.get(named[2])
        yield from _proposal(layer, model, files, "activation", named[1], "activation", function)


def _layer_of(dump: Dump, model: Any) -> Any:
    layers = keras_private.layers_of(model)
    identity = dump.step.owner.layer_ids.get(dump.layer_path or "")
    found = [layer for layer in layers if id(layer) == identity]
    found = found or [layer for layer in layers if layer.name == dump.layer]
    return found[0] if len(found) == 1 else None


def _proposal(
    owner: Any, model: Any, files: Sequence[str], keyword: str, text: str, attribute: str, new: Any
) -> Iterator[Proposal]:
    """The edit, if the source shows which objects it would change. They all get the new value."""
    peers = [each for each in keras_private.layers_of(model) if type(each) is type(owner)]
    peers = peers if any(each is owner for each in peers) else [owner]
    for file in files:
        try:
            script = Script(file)
        except NoFixError:
            continue
        calls = [n for n in ast.walk(script.tree) if isinstance(n, ast.Call) and _makes(n, owner)]
        calls = [call for call in calls if "name" in _arguments(call, owner)] or calls
        if not calls:
            continue
        made = [each for each in peers if any(_makes(call, each) for call in calls)]
        # An epsilon that is too small for one layer is so for all that were given the same.
        is_shared = attribute == keyword != "activation" and all(
            keyword in _arguments(call, owner) for call in calls
        )
        if len(calls) == 1 or is_shared:
            changes = dict(_with_keyword(script, call, owner, keyword, text) for call in calls)
            attributes = tuple((each, attribute, new) for each in made)
            yield Proposal(script, script.changed(changes), attributes=attributes)
        return


def _arguments(call: ast.Call, made: Any) -> dict[str, ast.expr]:
    """The arguments of a constructor's call, by the names of its parameters."""
    names = list(inspect.signature(type(made).__init__).parameters)[1:]
    given = dict(zip(names, call.args, strict=False))
    return given | {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}


def _makes(call: ast.Call, made: Any) -> bool:
    """Whether a call is of this object's class, with literal arguments that agree with it."""
    if ast.unparse(call.func).rpartition(".")[2] != type(made).__name__:
        return False
    for name, node in _arguments(call, made).items():
        now = getattr(made, name, None)
        now = getattr(now, "__name__", now) if name == "activation" else now
        given = node.value if isinstance(node, ast.Constant) else None
        given = given if isinstance(given, str | bool) else number_in(node)
        # A dtype is kept in another form, and fine-tuning changes `trainable` later.
        is_comparable = name not in ("dtype", "trainable") and isinstance(now, str | int | float)
        if given is not None and is_comparable and given != now:
            return False
    return True


def _with_keyword(
    script: Script, call: ast.Call, made: Any, keyword: str, text: str
) -> tuple[ast.expr, str]:
    if (given := _arguments(call, made).get(keyword)) is not None:
        return given, text
    if call.keywords and call.keywords[-1].arg:
        last = call.keywords[-1].value
        return last, f"{script.text_of(last)}, {keyword}={text}"
    opening = script.text_of(call)[:-1].rstrip().rstrip(",")
    return call, f"{opening}{', ' if call.args or call.keywords else ''}{keyword}={text})"
