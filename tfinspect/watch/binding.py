"""A program tied to the variables that it runs on."""

from collections import Counter
from collections.abc import Mapping, Sequence

from tfinspect.record import Call
from tfinspect.replay import patterns
from tfinspect.replay.program import Program
from tfinspect.replay.recipe import Named
from tfinspect.replay.tf_private import Tensor
from tfinspect.watch.outline import Outline
from tfinspect.watch.variables import Variable


class Binding:
    """Many steps share one."""

    def __init__(
        self, program: Program, outline: Outline, inputs: Sequence[Tensor], names: Mapping[int, str]
    ) -> None:
        self.program, self.outline = program, outline
        self.variables: dict[int, Variable] = {}
        self.named: dict[int, Named] = {}
        seen: Counter[str] = Counter()
        for position, use in program.uses.items():
            handle = inputs[position]
            name = names.get(id(handle), f"variable {position}")
            seen[name] += 1
            name = name if seen[name] == 1 else f"{name} ({seen[name]})"
            assert use.dtype is not None
            self.variables[id(handle)] = Variable(handle, use.dtype, name, use.role, use.written)
            self.named[position] = Named(use.role, name)
        self.totals = {id(inputs[position]) for position in outline.totals}
        self.changes_state = any(v.written and v.role != "metric" for v in self.variables.values())

    def describe(self, call: Call) -> None:
        """Add to the call's record what can be read off the graph."""
        layers = self.program.layers.items()
        call.layer_ids = call.layer_ids | {path: layer.id for path, layer in layers}
        call.layers = call.layers | {path: layer.class_name for path, layer in layers}
        if call.mode == "graph" and any(place.xla for place in self.program.places):
            call.mode = "xla"
        places = {pattern.node.place for pattern in call.patterns}
        for pattern in patterns.unstable_patterns(self.program):
            if pattern.node.place not in places:
                places.add(pattern.node.place)
                call.patterns.append(pattern)
