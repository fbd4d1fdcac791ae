"""One output of one execution of an op."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tfinspect.record.histogram import figure
from tfinspect.record.node import Node, Phase, layer_name
from tfinspect.record.summary import Array, Summary, as_real, is_numeric

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from tfinspect.record.step import Step


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Dump:
    """One output of one execution of an op. The summary is at hand; the value is fetched."""

    step: Step
    index: int
    """The position in `step.dumps`, which is the order of execution."""
    node: Node
    output_slot: int
    iterations: tuple[int, ...]
    """One count for each loop around the op, outermost first."""
    shape: tuple[int, ...]
    dtype: str
    summary: Summary
    input_indexes: tuple[int, ...] = ()
    births: tuple[int, ...] = ()
    """Positions in `Trace.births` of the non-finite values that this tensor holds."""

    @property
    def node_name(self) -> str:
        return self.node.name

    @property
    def tensor_name(self) -> str:
        return f"{self.node.name}:{self.output_slot}"

    @property
    def op_type(self) -> str:
        return self.node.op_type

    @property
    def layer(self) -> str | None:
        return self.node.layer

    @property
    def layer_path(self) -> str | None:
        return self.node.layer_path

    @property
    def layer_label(self) -> str | None:
        """The layer as a message names it: by its path, if another layer has the same name."""
        namesakes = sum(layer_name(path) == self.layer for path in self.step.owner.layers)
        return self.layer_path if namesakes > 1 else self.layer

    @property
    def phase(self) -> Phase:
        return self.node.phase

    @property
    def iteration(self) -> int | None:
        """The count of the innermost loop, from 0, or `None` outside loops."""
        return self.iterations[-1] if self.iterations else None

    @property
    def file(self) -> str | None:
        return self.node.site.file if self.node.site else None

    @property
    def line(self) -> int | None:
        return self.node.site.line if self.node.site else None

    @property
    def inputs(self) -> tuple[Dump, ...]:
        """The dumps that the op read."""
        dumps = self.step.dumps
        return tuple(dumps[index] for index in self.input_indexes)

    @property
    def consumers(self) -> tuple[Dump, ...]:
        """The dumps of the ops that read this one."""
        trace = self.step.trace
        return tuple(trace.dumps[index] for index in trace.consumers.get(self.index, ()))

    def get_tensor(self) -> Array:
        """The value as a read-only NumPy array, recomputed if it was not kept."""
        return self.step.source.tensor(self)

    def histogram(self) -> Figure:
        """The inspector's histogram of the value, as a Plotly figure."""
        return figure(self.get_tensor(), self.summary, self.tensor_name)

    def __repr__(self) -> str:
        loop = "" if self.iteration is None else f" iteration {self.iteration}"
        return f"<Dump {self.tensor_name}{loop} {self.op_type} {self.dtype}{list(self.shape)}>"


def has_inf_or_nan(dump: Dump | None, tensor: Array) -> bool:
    """A predicate for `Run.find`: whether the tensor holds a NaN or an infinity."""
    if dump is not None:
        return dump.summary.non_finite > 0
    array = np.asarray(tensor)
    return is_numeric(array) and not np.isfinite(as_real(array)).all()
