"""The names of ops in the user's module: which op a call is, and how to write another there."""

import ast
from collections.abc import Mapping
from functools import reduce
from types import ModuleType
from typing import Any, NamedTuple

from tfinspect.causes.edits.source import Script

_SYNONYMS = {
    "sum": ("reduce_sum",),
    "mean": ("reduce_mean",),
    "prod": ("reduce_prod",),
    "logsumexp": ("reduce_logsumexp",),
    "std": ("reduce_std",),
    "var": ("reduce_variance",),
    "clip": ("clip_by_value",),
    "where": ("switch",),
    "pow": ("power",),
    "divide": ("truediv", "true_divide", "realdiv"),
    "abs": ("absolute",),
    "norm": ("reduce_euclidean_norm",),
    "acos": ("arccos",),
    "asin": ("arcsin",),
    "acosh": ("arccosh",),
    "atanh": ("arctanh",),
    "atan2": ("arctan2",),
}
_PLAIN = {other: name for name, others in _SYNONYMS.items() for other in others}
_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.Pow: "pow",
}
_OPERAND_KEYWORDS = ("x", "y", "x1", "x2", "input", "input_tensor", "tensor", "logits")


class MissingNameError(LookupError):
    """The user's module has no library that offers this function."""


class Operation(NamedTuple):
    """A call or an operator, under one name for all its spellings, such as `sum` or `divide`."""

    name: str
    operands: tuple[ast.expr, ...] = ()
    options: tuple[ast.keyword, ...] = ()


class Spelling:
    """Reads and writes ops with the libraries that a module has imported, and with no others."""

    def __init__(self, script: Script, names: Mapping[str, Any], near: str = "") -> None:
        """`names` are the module's globals. Libraries that the text `near` uses come first."""
        self.script, self._names = script, names
        libraries: dict[str, Any] = {}
        for name, value in list(names.items()):
            module = value.__name__ if isinstance(value, ModuleType) else ""
            if name.startswith("_") or not module.startswith(("tensorflow", "keras", "tf_keras")):
                continue
            if module == "tensorflow" or module.endswith((".ops", ".backend", ".math")):
                libraries[name] = value
            elif module.endswith("keras"):
                parts = (part for part in ("ops", "backend") if hasattr(value, part))
                libraries.update({f"{name}.{part}": getattr(value, part) for part in parts})
        self._libraries = sorted(
            libraries.items(),
            key=lambda pair: (f"{pair[0]}." not in near, -script.text.count(f"{pair[0]}.")),
        )

    def call(self, function: str, *arguments: str) -> str:
        """The text of a call, such as `tf.math.log(x)` or `ops.log(x)` for `call("log", "x")`."""
        is_activation = function in ("softmax", "log_softmax", "softplus")
        folders = ("", "nn.", "math.") if is_activation else ("", "math.", "linalg.")
        paths = [f + name for name in (function, *_SYNONYMS.get(function, ())) for f in folders]
        for root, library in self._libraries:
            for path in paths:
                found = reduce(lambda at, part: getattr(at, part, None), path.split("."), library)
                if callable(found):
                    return f"{root}.{path}({', '.join(arguments)})"
        raise MissingNameError(function)

    def operation(self, node: ast.expr) -> Operation:
        """What an expression does. Its name is empty if that is no op on tensors."""
        if isinstance(node, ast.BinOp):
            return Operation(_OPERATORS.get(type(node.op), ""), (node.left, node.right))
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return Operation("negative", (node.operand,))
        if not isinstance(node, ast.Call) or any(isinstance(a, ast.Starred) for a in node.args):
            return Operation("")
        parts = ast.unparse(node.func).split(".")
        root, name = self._names.get(parts[0]), parts[-1]
        if parts[0] == "self" or getattr(root, "__name__", None) in ("numpy", "math"):
            return Operation("")
        if len(parts) == 1:  # It was imported by itself, perhaps under another name.
            name = getattr(root, "__name__", name)
        named = [keyword for keyword in node.keywords if keyword.arg in _OPERAND_KEYWORDS]
        operands = (*node.args, *(keyword.value for keyword in named))
        options = tuple(keyword for keyword in node.keywords if keyword not in named)
        return Operation(_PLAIN.get(name, name) if operands else "", operands, options)

    def other_arguments(self, operation: Operation) -> list[str]:
        """The text of all but its first operand, such as an axis."""
        return [self.script.text_of(part) for part in (*operation.operands[1:], *operation.options)]
