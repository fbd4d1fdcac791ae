"""Imports follow the arrows of docs/architecture.md."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "tfinspect"
RUN = {"run", "history", "progress", "diagnose"}
FRAMEWORKS = {"tensorflow", "keras"}
ALLOWED = {
    "record": set(),
    "diagnose": set(),
    "run": RUN | {"inspector"},
    "history": RUN,
    "progress": set(),
    "replay": {"tensorflow"},
    "watch": {"replay", "run", "history", "progress"} | FRAMEWORKS,
    "inspector": RUN,
    "magic": {"watch", "inspector", "run", "history"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", ALLOWED)
def test_a_part_imports_only_what_it_may(part):
    paths = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    names = [name.split(".") for path in paths for name in imports(path)]
    used = {name[1] for name in names if name[0] == "tfinspect"}
    used |= FRAMEWORKS.intersection(name[0] for name in names)
    assert paths
    assert used - {"record", part} <= ALLOWED[part]


def test_private_modules_of_the_frameworks_are_imported_in_one_place_each():
    private = ("tensorflow.python", "tensorflow.core", "keras.src")
    users = {
        p.name for p in PACKAGE.rglob("*.py") if any(n.startswith(private) for n in imports(p))
    }
    assert users == {"tf_private.py", "keras_private.py"}
