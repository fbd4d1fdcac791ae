"""The nesting of one step's dumps: phases, then layers, then ops. Built once for each step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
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
    """How many ops a phase or a layer holds, bookkeeping aside."""
    nan: bool = False
    """Whether any dump in or under this row holds a NaN. `inf` is the same for infinities."""
    inf: bool = False
    words: str = ""
    """What the filter searches, one to a line: the names of an op and of its tensor, its type,
    layer and variable, and the classes of the layers around it."""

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
        """The rows of the layers, by phase and path. A phase's own row has the path `None`."""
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
        from_data = _made_from_data(self.trace.dumps)
        for root in self.roots:
            _sum_up(root)
            _put_in_order(root, from_data)

    def _add_op(self, dump: Dump) -> Item:
        node = dump.node
        group = self._group(node.phase, node.layer_path)
        label = op_label(dump) + (f":{dump.output_slot}" if dump.output_slot else "")
        op = Item(f"op {dump.index}", "op", label, node.phase, group, node.layer_path)
        own = (
            node.name,
            dump.tensor_name,
            node.op_type,
            node.layer,
            node.layer_path,
            node.variable,
        )
        op.words = "\n".join(filter(None, (*own, group.words))).lower()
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
                group.words = f"{parent.words}\n{self.step.owner.layers.get(path, '')}".strip()
                parent.children.append(group)
            self.groups[phase, path] = group
        return group


def is_value(dump: Dump) -> bool:
    """An activation, weight or gradient, as opposed to a mask, an index or a shape."""
    return not dump.node.bookkeeping and ("float" in dump.dtype or "complex" in dump.dtype)


def _sum_up(group: Item) -> None:
    """Count a group's ops, note its non-finite values, and find its output."""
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


def _made_from_data(dumps: Sequence[Dump]) -> set[int]:
    """The indexes of the dumps that do not follow from weights and constants alone."""
    from_data: set[int] = set()
    for dump in dumps:
        is_data = not (dump.input_indexes or dump.node.variable or dump.node.bookkeeping)
        if is_data or not from_data.isdisjoint(dump.input_indexes):
            from_data.add(dump.index)
    return from_data


def _put_in_order(item: Item, from_data: set[int]) -> tuple[bool, bool, int]:
    """Sort the rows under `item` in the order in which the data passes them. Gives its sort key.

    A layer stands where it first hands data on to another, or else where it first touches any.
    Its first op will not do: TensorFlow may read its weights or its mask long before.
    """
    if item.kind == "op":
        dump = item.dumps[0]
        flows = dump.index in from_data
        return not (flows and _is_handed_on(dump)), not flows, dump.index
    places = {child: _put_in_order(child, from_data) for child in item.children}
    item.children.sort(key=lambda child: places[child][-1])
    return min(places.values())


def _is_handed_on(dump: Dump) -> bool:
    """Whether it is a float tensor that is read outside its layer, other than by a gradient."""
    return "float" in dump.dtype and any(
        reader.layer_path != dump.layer_path
        for reader in dump.consumers
        if reader.phase != "backward" or dump.phase == "backward"
    )
