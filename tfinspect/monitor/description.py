"""What can be read off a step's graph: its layers, its mode and its unstable formulas."""

from typing import Any

from tfinspect.execute.executable import Executable
from tfinspect.graph import patterns
from tfinspect.record import Call


def of(executable: Executable, call: Call, is_first: bool) -> dict[str, Any]:
    """The fields of a call, once it has run this executable too."""
    program = executable.program
    found = (*patterns.unstable_patterns(program), *call.patterns)
    fields: dict[str, Any] = {
        "layer_ids": call.layer_ids | {path: one.id for path, one in program.layers.items()},
        "layers": call.layers | {path: one.class_name for path, one in program.layers.items()},
        "patterns": list({(one.name, one.node.place): one for one in found}.values()),
    }
    if not executable.is_compiled:
        fields["mode"] = "eager"
    elif call.mode == "graph" and any(place.xla for place in program.places):
        fields["mode"] = "xla"
    if call.kind == "function" and is_first:
        models = (p.label.layers[0].name for p in program.places if p.label.in_model)
        fields["model"] = next(models, call.model)
    return fields
