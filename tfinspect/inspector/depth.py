"""The largest activation and gradient of each layer, in order, to show a blow-up at a glance."""

from collections import Counter
from collections.abc import Callable

from tfinspect.inspector.outline import Item, Outline, is_value
from tfinspect.inspector.text import Json, badges
from tfinspect.record import Dump, layer_name
from tfinspect.record.printing import number


def depth(outline: Outline, is_ignored: Callable[[str | None], bool]) -> Json:
    layers = [layer for root in outline.roots if root.phase == "forward" for layer in _leaves(root)]
    gradients = [outline.groups.get(("backward", layer.path)) for layer in layers]
    names = Counter(map(layer_name, outline.step.owner.layers))
    ruined = {
        harm.name: outline.trace.dumps[harm.dump]
        for harm in outline.trace.harms
        if harm.role == "weight" and harm.dump is not None
    }
    return {
        "layers": [layer.label for layer in layers],
        "unique": [layer.path if names[layer.label] > 1 else layer.label for layer in layers],
        "ruined": [_point(_weights_of(layer, ruined)) for layer in layers],
        "activations": [_point(layer.dumps, is_ignored(layer.path)) for layer in layers],
        "gradients": [_point(_dumps_in(group)) if group else None for group in gradients],
    }


def _leaves(group: Item) -> list[Item]:
    """The innermost layers that do any work."""
    inner = [leaf for child in group.children if child.kind == "layer" for leaf in _leaves(child)]
    return inner or ([group] if group.kind == "layer" and group.dumps else [])


def _dumps_in(group: Item) -> list[Dump]:
    """What a layer's gradient ops hand on to other layers, or else all that they compute."""
    dumps = [d for op in group.children if op.kind == "op" for d in op.dumps if is_value(d)]
    if not dumps:
        return []
    trace = dumps[0].step.trace
    inside = {dump.index for dump in dumps}
    leaving = [d for d in dumps if not inside.issuperset(trace.consumers.get(d.index, ()))]
    return leaving or dumps


def _weights_of(layer: Item, weights: dict[str, Dump]) -> list[Dump]:
    """Those of the weights that the layer's own ops read."""
    read = (op.dumps[0].node.variable for op in layer.children if op.kind == "op")
    return [weights[name] for name in read if name in weights]


def _point(dumps: list[Dump], intended: bool = False) -> Json | None:
    if not dumps:
        return None
    worst = max(dumps, key=_severity)
    bad = [] if intended and not worst.summary.nan else badges([worst])
    peak = worst.summary.peak
    label = ", ".join(bad) or number(peak)
    return {"dump": worst.index, "peak": peak, "bad": bool(bad), "label": label}


def _severity(dump: Dump) -> tuple[bool, bool, float]:
    return dump.summary.nan > 0, dump.summary.inf > 0, dump.summary.peak
