"""The nesting of one step's dumps: phases, then layers, then ops. Built once for each step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from tfinspect.inspector.text import PHASES, op_label
from tfinspect.record import Dump, Phase, Step, layer_name


@dataclass(slots=True, eq=False)
class Item:
    """One row of the tree. An op in a loop is one item, with a dump for each iteration."""

    key: str
    kind: Literal["phase", "layer", "op", "iteration"]
    label: str
    phase: Phase
    parent: Item | None = None
    path: str | None = None
    children: list[Item] = field(default_factory=list)
    dumps: list[Dump] = field(default_factory=list)
    """An op's dumps. For a layer, its output."""
    ops: int = 0
    nan: bool = False
    inf: bool = False
    words: str = ""
    """What the filter searches: an op's name, type, layer and variable, one to a line."""

    def lineage(self) -> Iterator[Item]:
        """This item and those around it, innermost first."""
        item: Item | None = self
        while item is not None:
            yield item
            item = item.parent

    def iterations(self) -> list[Item]:
        """The rows of a folded loop. Most are never unfolded, so they are made on demand."""
        if not self.children and len(self.dumps) > 1:
            self.children = [
                Item(
                    f"iteration {dump.index}",
                    "iteration",
                    "iteration " + (", ".join(map(str, dump.iterations)) or str(position)),
                    self.phase,
                    self,
                    self.path,
                    dumps=[dump],
                    nan=dump.summary.nan > 0,
                    inf=dump.summary.inf > 0,
                )
                for position, dump in enumerate(self.dumps)
            ]
        return self.children


class Outline:
    """Every item of a replayed step, by key and by dump."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.trace = step.trace
        self.groups: dict[tuple[Phase, str | None], Item] = {}
        self.ops: list[Item] = []
        self.item_of: list[Item] = []
        """The op of each dump, by the dump's index."""
        named: dict[tuple[str, int], Item] = {}
        for dump in self.trace.dumps:
            op = named.get((dump.node.name, dump.output_slot))
            if op is None:
                op = named[dump.node.name, dump.output_slot] = self._add_op(dump)
            op.dumps.append(dump)
            summary = dump.summary
            op.nan = op.nan or summary.nan > 0
            op.inf = op.inf or summary.posinf > 0 or summary.neginf > 0
            self.item_of.append(op)
        self.roots = [self.groups[phase, None] for phase in PHASES if (phase, None) in self.groups]
        for root in self.roots:
            _sum_up(root)

    def _add_op(self, dump: Dump) -> Item:
        node = dump.node
        group = self._group(node.phase, node.layer_path)
        label = op_label(dump) + (f":{dump.output_slot}" if dump.output_slot else "")
        op = Item(f"op {dump.index}", "op", label, node.phase, group, node.layer_path)
        op.words = "\n".join(
            filter(None, (node.name, node.op_type, node.layer, node.layer_path, node.variable))
        ).lower()
        group.children.append(op)
        self.ops.append(op)
        return op

    def _group(self, phase: Phase, path: str | None) -> Item:
        if path is not None and "/" not in path and path not in self.step.owner.layers:
            path = None  # The top model is not a layer.
        group = self.groups.get((phase, path))
        if group is None:
            if path is None:
                group = Item(f"phase {phase}", "phase", PHASES[phase], phase)
            else:
                parent = self._group(phase, path.rpartition("/")[0] or None)
                name = layer_name(path) or path
                group = Item(f"layer {phase} {path}", "layer", name, phase, parent, path)
                parent.children.append(group)
            self.groups[phase, path] = group
        return group


def is_value(dump: Dump) -> bool:
    """An activation, weight or gradient, as opposed to a mask, an index or a shape."""
    return not dump.node.bookkeeping and ("float" in dump.dtype or "complex" in dump.dtype)


def _sum_up(group: Item) -> None:
    """Count a group's ops, and order its rows by when their real work begins."""
    latest = []
    for child in group.children:
        if child.kind == "layer":
            _sum_up(child)
            group.ops += child.ops
        elif child.dumps[0].node.bookkeeping:
            continue
        else:
            group.ops += 1
        group.nan = group.nan or child.nan
        group.inf = group.inf or child.inf
        latest += child.dumps[-1:]
    group.dumps = [_output(group, latest)] if latest else []
    group.children.sort(key=_start)


def _output(group: Item, dumps: list[Dump]) -> Dump:
    """The last value that leaves a layer. Its last op may only make a mask, or go unused."""
    if group.kind != "layer" or group.phase != "forward":
        return dumps[-1]
    inside = f"{group.path}/"

    def leaves(dump: Dump) -> bool:
        readers = (d for d in dump.consumers if d.phase != "backward" and is_value(d))
        return any(not f"{reader.layer_path}/".startswith(inside) for reader in readers)

    values = sorted(filter(is_value, dumps), key=lambda dump: -dump.index) or dumps[-1:]
    return next(filter(leaves, values), values[0])


def _start(item: Item) -> int:
    if item.kind == "op":
        return item.dumps[0].index
    working = (c for c in item.children if c.dumps and not c.dumps[0].node.bookkeeping)
    return _start(next(working, item.children[0]))
