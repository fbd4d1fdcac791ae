"""An edited file is refused, or it is usable. Either way it stays within about `max_bytes`."""

import contextlib
import copy
import io
import json
import random
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import tfinspect
from tests.record.test_archive_refusals import members, zipped
from tfinspect.inspector import protocol, registry
from tfinspect.record import NotKeptError

SAMPLE = members((Path(__file__).parent / "version_1.tfinspect").read_bytes())
NUMBERS = [
    0,
    1,
    -1,
    3,
    10**6,
    2**63 - 1,
    10**400,
    "9" * 400,
    0.0,
    0.5,
    -1e308,
    1e308,
    "nan",
    "inf",
    "-inf",
]
TEXTS = ["", "/", "{x}", "float", "string", "int32", "Log", "OneHot", "backward", "variable"]
ODD_VALUES = [None, True, [], [0], [-1], [10**6], [0, 0], {}, *NUMBERS, *TEXTS]
EDITS = 250


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def edits(saved, count):
    """Each kind of field is as likely as any other, however many dumps have it."""
    documents = {name: json.loads(data) for name, data in saved.items() if name.endswith("json")}
    kinds, rng = {}, random.Random(0)
    for path in list(places(documents))[1:]:
        kinds.setdefault(tuple(key for key in path if isinstance(key, str)), []).append(path)
    for _ in range(count):
        path = rng.choice(rng.choice(list(kinds.values())))
        parent = edited = {path[0]: copy.deepcopy(documents[path[0]])}
        for key in path[:-1]:
            parent = parent[key]
        alike = [odd for odd in ODD_VALUES if type(odd) is type(parent[path[-1]])]
        value = parent[path[-1]] = rng.choice(rng.choice([alike, alike, ODD_VALUES]))
        if len(path) > 1 and rng.random() < 0.1:
            del parent[path[-1]]
        yield (path, value), zipped(saved | {path[0]: json.dumps(edited[path[0]])})


def ask(method, run, **params):
    request = {"method": method, "params": {"run": registry.inspection_of(run).key, **params}}
    reply, _ = protocol.answer(request)
    assert "Error" not in reply.get("error", "")  # An unforeseen one is named by its class.
    json.dumps(reply, allow_nan=False)


def use(run, path, edited):
    """What people do with a loaded run, with a close look at the dump that was edited."""
    position = edited[2] if edited[2:] and isinstance(edited[2], int) else 0
    for ignored in ((), "hide_padding"):
        run.ignored = ignored
        assert str(run)
        ask("view", run, todo=[], start=0, count=300, jumps=None)
    ask("depth", run)
    for step in run.steps:
        with contextlib.suppress(NotKeptError):
            for dump in step.dumps[position : position + 1]:
                place = {"step": step.order, "dump": dump.index}
                todo = [{"type": "step", "step": step.order}, {"type": "select", **place}]
                if [other.order for other in run.steps].count(step.order) == 1:
                    ask("view", run, todo=todo, start=0, count=9, jumps=None)
                    ask("values", run, **place, bins=True, window={"columns": 4})
    with contextlib.suppress(NotKeptError):
        run.to_frame(run.find(tfinspect.has_inf_or_nan))
    run.save(path)


@pytest.mark.filterwarnings("ignore:.*hide_padding")
def test_a_file_with_one_edited_field_is_refused_or_usable(tmp_path):
    path, outcomes = tmp_path / "run", Counter()
    for (place, value), data in edits(SAMPLE, EDITS):
        path.write_bytes(data)
        try:
            run = tfinspect.load(path)
        except ValueError:
            outcomes["refused"] += 1
            continue
        try:
            use(run, path, place)
        except Exception as error:
            error.add_note(f"After {place} was set to {value!r:.40}")
            raise
        outcomes["used"] += 1
    assert min(outcomes["refused"], outcomes["used"]) > EDITS / 10


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def step(batch=None, **more):
    return {"steps/0.json": json.dumps({"call": 0, "step": {"number": 0}, "batch": batch, **more})}


def strings(members):
    return step({"list": [{"array": {"data": 0, "lengths": n}} for n in members]})


LIMIT = 4 << 20
GREEDY = {
    "empty lists": lambda: step(later=[[]] * 900_000),
    "empty objects": lambda: step(later=[{}] * 900_000),
    "short texts": lambda: step(trace={"notes": ["ab"] * 600_000}),
    "one wide letter": lambda: {"steps/0.json": f'["😀{"a" * 1_900_000}"]'.encode()},
    "small calls": lambda: {
        "run.json": json.dumps(
            json.loads(SAMPLE["run.json"]) | {"calls": [{"kind": "fit", "model": "m"}] * 11_000}
        )
    },
    "many members": lambda: dict.fromkeys(map(str, range(30_000)), b""),
    "many strings": lambda: (
        strings([1])
        | {"arrays/0.npy": npy(np.ones(2_000_000, "u1"))}
        | {"arrays/1.npy": npy(np.full(1_000_000, 2, "u1"))}
    ),
    "one string under many names": lambda: (
        strings(range(1, 60))
        | {"arrays/0.npy": npy(np.ones(10**6, "u1"))}
        | {f"arrays/{n}.npy": npy(np.array([10**6])) for n in range(1, 60)}
    ),
}


@pytest.mark.parametrize("greedy", GREEDY.values(), ids=GREEDY)
def test_a_small_file_cannot_take_much_more_memory_than_the_limit(tmp_path, greedy):
    (tmp_path / "run").write_bytes(zipped(SAMPLE | greedy()))
    tracemalloc.start()
    try:
        with contextlib.suppress(ValueError):
            tfinspect.load(tmp_path / "run", max_bytes=LIMIT)
        assert tracemalloc.get_traced_memory()[1] < 3 * LIMIT
    finally:
        tracemalloc.stop()
