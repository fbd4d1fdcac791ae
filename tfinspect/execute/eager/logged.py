"""The log of an eager step's ops, and the program that it makes."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from tfinspect.execute.executable import Executable
from tfinspect.execute.outline import Outline
from tfinspect.graph.body import Body, Label, Op
from tfinspect.graph.program import Program, Use
from tfinspect.graph.variants import Tap
from tfinspect.private import tf_private
from tfinspect.record import CallKind
from tfinspect.replay import kernels


class Entry(NamedTuple):
    """One op that ran. Tensors go by their serial numbers."""

    op_type: str
    inputs: tuple[int, ...]
    attrs: Sequence[Any]
    outputs: tuple[int, ...]
    label: Label


class Layout(NamedTuple):
    """What is the same for all steps that run the same ops on the same resources."""

    outline: Outline
    uses: Mapping[int, Use]
    tables: Mapping[int, kernels.LookupTable]


class Logged(Executable):
    """One eager step. Its log becomes a program only if that is looked at."""

    def __init__(self, build: Callable[[], Program], layout: Layout, draws: Sequence[Tap]) -> None:
        super().__init__(layout.uses, layout.tables)
        self._build, self.outline, self.draws = build, layout.outline, draws

    @cached_property
    def program(self) -> Program:  # type: ignore[override]
        return self._build()


def ref_of(serial: int) -> str:
    return f"eager_{serial}"


def attributes(flat: Sequence[Any]) -> dict[str, Any]:
    return {k: v for k, v in zip(flat[::2], flat[1::2], strict=True) if v is not None}


def program_of(
    log: list[Entry], arguments: list[int], returns: list[int], kind: CallKind, model: str | None
) -> Program:
    ops, counts = [], Counter[str]()
    for op_type, inputs, flat_attrs, outputs, label in log:
        attrs = attributes(flat_attrs)
        if tf_private.op_def(op_type) is None:
            op_type, attrs = "PartitionedCall", {"f": op_type}
        scope = ["gradient_tape"] if label.phase == "backward" else []
        name = "/".join([*scope, *(layer.name for layer in label.layers), op_type])
        counts[name] += 1
        name = f"{name}_{counts[name] - 1}" if counts[name] > 1 else name
        ops.append(
            Op(name, op_type, tuple(map(ref_of, inputs)), tuple(map(ref_of, outputs)), attrs, label)
        )
    every = frozenset(op.name for op in ops)
    top = Body(tuple(map(ref_of, arguments)), ops, tuple(map(ref_of, returns)), every)
    return Program(top, {}, kind, model)
