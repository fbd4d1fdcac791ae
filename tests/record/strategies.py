"""Random records, and the means to save them and to compare them field by field."""

import dataclasses
import math
from array import array
from typing import get_type_hints

import ml_dtypes
import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from tfinspect.record import (
    Birth,
    Call,
    Dump,
    Harm,
    IndexFault,
    Node,
    NotKeptError,
    Pattern,
    Step,
    Symptom,
    Trace,
    summarise,
)
from tfinspect.record.comparison import Outputs
from tfinspect.record.layers import WIDTH, LayerStep

st.register_type_strategy(int, st.integers(0, 2**63 - 1))
_ROW, _FLOAT = (st.binary(min_size=size, max_size=size) for size in (4 * WIDTH, 4))
st.register_type_strategy(LayerStep, st.builds(LayerStep, st.tuples(st.text()), _ROW))
st.register_type_strategy(Outputs, st.builds(Outputs, st.just((1,)), _FLOAT, _FLOAT))

DTYPES = [
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4),
]


class HeldSource:
    """A `Source` that holds its whole record, and notes which values are asked for."""

    active = False

    def __init__(self, memory=1 << 20):
        self.memory = memory
        self.calls, self.steps, self.fetched = [], [], []
        self.traces, self.batches, self.values = {}, {}, {}

    def add_chain(self, values, *, call=None, layers=None, batch=None, **step_fields):
        """A step in which each op reads the one before it."""
        if call is None:
            call = Call("fit", "net")
        if call not in self.calls:
            self.calls.append(call)
        step = Step(self, call, **{"number": 0, "order": len(self.steps), **step_fields})
        dumps = []
        for index, value in enumerate(values):
            node = Node(f"op_{index}", "Identity", "forward", layers and layers[index])
            dtype = "string" if value.dtype == object else value.dtype.name
            inputs = (index - 1,) if index else ()
            with np.errstate(all="ignore"):
                summary = summarise(value)
            dumps.append(Dump(step, index, node, 0, (), value.shape, dtype, summary, inputs))
        self.steps.append(step)
        self.traces[step], self.batches[step] = Trace(tuple(dumps)), batch
        self.values |= {(step, index): value for index, value in enumerate(values)}
        return step

    def refresh(self):
        pass

    def is_replayed(self, step):
        return step in self.traces

    def trace(self, step):
        if step not in self.traces:
            raise NotKeptError("Another thread is training.")
        return self.traces[step]

    def tensor(self, dump):
        self.fetched.append(dump)
        return self.values[dump.step, dump.index]

    def batch(self, step):
        if self.batches[step] is None:
            raise NotKeptError("There is no batch.")
        return self.batches[step]


@st.composite
def tensors(draw):
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3))
    if draw(st.integers(0, 4)) == 0:
        return draw(hnp.arrays(object, shape, elements=st.binary(max_size=5)))
    dtype = np.dtype(draw(st.sampled_from(DTYPES)))
    if dtype.kind == "b":
        return draw(hnp.arrays(bool, shape))
    size = math.prod(shape) * dtype.itemsize
    return np.frombuffer(draw(st.binary(min_size=size, max_size=size)), dtype).reshape(shape)


batches = st.recursive(
    tensors(),
    lambda parts: (
        st.lists(parts | st.none(), max_size=3).flatmap(lambda p: st.sampled_from([p, tuple(p)]))
        | st.dictionaries(st.text(max_size=3) | st.integers(-9, 9), parts, max_size=2)
    ),
    max_leaves=4,
)


def records(kind, **fixed):
    """Every field is drawn from its type hint, so a field that is added later is covered too."""
    hints = get_type_hints(kind, localns={"array": list})
    drawn = {name: st.from_type(hint) for name, hint in hints.items() if name not in fixed}
    return st.builds(kind, **drawn, **fixed)


op_types = st.sampled_from(["Log", "MatMul"])
nodes = records(Node, op_type=op_types, forward_op=st.none() | op_types)


@st.composite
def sources(draw):
    source = HeldSource()
    losses = st.lists(st.floats(width=32), max_size=4).map(lambda values: array("f", values))
    patterns = st.lists(records(Pattern), max_size=1)
    calls = draw(st.lists(records(Call, losses=losses, patterns=patterns), min_size=1, max_size=2))
    source.calls.extend(calls)
    for _ in range(draw(st.integers(0, 2))):
        step = source.add_chain(
            draw(st.lists(tensors(), min_size=1, max_size=4)),
            call=draw(st.sampled_from(calls)),
            batch=draw(batches),
            number=draw(st.from_type(int)),
            epoch=draw(st.from_type(int | None)),
            symptom=draw(st.none() | records(Symptom)),
        )
        dumps = tuple(
            dataclasses.replace(dump, node=draw(nodes), iterations=(dump.index, 2))
            for dump in step.dumps
        )
        index = st.integers(0, len(dumps) - 1)
        source.traces[step] = Trace(
            dumps,
            births=draw(_some(records(Birth, dump=index, parents=st.just(())))),
            harms=draw(_some(records(Harm, dump=index))),
            index_faults=draw(_some(records(IndexFault, dump=index))),
            rewritten=draw(st.booleans()),
            notes=draw(_some(st.text(max_size=5))),
        )
    return source


def _some(items):
    return st.lists(items, max_size=2).map(tuple)


def content(source):
    """Everything that a source holds, as plain values in which NaN equals NaN."""
    return _plain(source.calls), [
        (
            source.calls.index(step.owner),
            _plain((step, step.trace, _kept(source.batch, step))),
            [_plain(_kept(source.tensor, dump)) for dump in step.dumps],
        )
        for step in source.steps
    ]


def _kept(fetch, item):
    try:
        return fetch(item)
    except NotKeptError:
        return "not kept"


def _plain(value):
    if dataclasses.is_dataclass(value):
        links = {Step: ("source", "owner"), Dump: ("step",)}.get(type(value), ())
        names = [field.name for field in dataclasses.fields(value) if field.name not in links]
        return type(value), {name: _plain(getattr(value, name)) for name in names}
    if isinstance(value, np.ndarray):
        data = list(value.flat) if value.dtype == object else value.tobytes()
        return value.dtype, value.shape, data
    if isinstance(value, dict):
        return dict, [(key, _plain(item)) for key, item in value.items()]
    if isinstance(value, tuple | list | array):
        return type(value), [_plain(item) for item in value]
    return "nan" if value != value else value
