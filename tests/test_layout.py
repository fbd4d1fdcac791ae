"""Imports follow the arrows of docs/architecture.md."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "tfinspect"
RUN = {"errors", "run", "history", "diagnose"}
FRAMEWORKS = {"tensorflow", "keras"}
ANYWHERE = {"record", "guard", "progress", "stack"}
# Each part of the engine may import those after it.
ENGINE = [
    "api",
    "comparing",
    "hooks",
    "calls",
    "scanning",
    "learning",
    "monitor",
    "samples",
    "store",
    "causes",
    "experiment",
    "execute",
    "replay",
    "graph",
    "private",
]
ALLOWED = {
    **{part: {*ENGINE[place:], *FRAMEWORKS} for place, part in enumerate(ENGINE)},
    **{part: set() for part in (*ANYWHERE, "diagnose")},
    "run": RUN | {"inspector", "api"},
    "history": RUN,
    "errors": RUN,
    "options": {"diagnose", "keras"},
    "inspector": RUN,
    "__main__": {"api", "magic", "options", "run"},
    "magic": {"api", "options", "inspector", "run", "history"},
}
for part in ("comparing", "learning", "causes"):
    ALLOWED[part].add("diagnose")
for part in ("api", "hooks", "calls", "scanning", "learning", "monitor"):
    ALLOWED[part] |= {"errors", "run", "history", "options"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", sorted(ALLOWED))
def test_a_part_imports_only_what_it_may(part):
    paths = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    names = [name.split(".") for path in paths for name in imports(path)]
    used = {name[1] for name in names if name[0] == "tfinspect" and name[1:]}
    used |= FRAMEWORKS.intersection(name[0] for name in names)
    assert paths
    assert used - ANYWHERE - {part} <= ALLOWED[part]


def test_only_three_files_name_the_private_modules_of_the_frameworks():
    private = re.compile(r"python\.eager|tensorflow\.(python|core)|keras\.src")
    users = {p.name for p in PACKAGE.rglob("*.py") if private.search(p.read_text("utf-8"))}
    assert users == {"tf_private.py", "keras_private.py", "data_private.py"}


def test_no_modules_import_each_other_in_a_ring():
    """Only `Run` reaches upwards, inside the methods by which users display, retry and load."""
    modules = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in PACKAGE.rglob("*.py")
    }
    upwards = ("tfinspect.api", "tfinspect.inspector", "tfinspect.history")
    graph = {}
    for module, path in modules.items():
        named = (name if name in modules else name.rpartition(".")[0] for name in imports(path))
        graph[module] = {
            name
            for name in named
            if name in modules and name != module
            if not (module == "tfinspect.run" and name.startswith(upwards))
        }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(modules)
