"""Phases for the ops of a custom step that the Python stack says nothing about."""

from dataclasses import replace

from tfinspect.graph.body import Body
from tfinspect.record import CallKind


def settle_phases(body: Body, kind: CallKind) -> None:
    """Give a phase to what a custom step computes outside any layer, loss, optimizer or metric."""
    before_layer: set[str] = set()
    for op in reversed(body.ops):
        in_layer = op.label.layers and op.label.phase is None
        if op.label.phase != "backward" and (in_layer or not before_layer.isdisjoint(op.outputs)):
            before_layer.update(op.inputs)
    trains = any(op.label.phase == "backward" for op in body.ops)
    has_loss = trains or kind in ("fit", "evaluate")
    after_layer: set[str] = set()
    after_gradient: set[str] = set()
    after_metric: set[str] = set()
    for op in body.ops:
        label = op.label
        if label.phase is None and not label.layers and before_layer.isdisjoint(op.outputs):
            if not after_gradient.isdisjoint(op.inputs):
                op.label = label = replace(label, phase="update")
            elif not after_metric.isdisjoint(op.inputs):
                op.label = label = replace(label, phase="metric")
            elif has_loss and not after_layer.isdisjoint(op.inputs):
                op.label = label = replace(label, phase="loss")
        if label.phase in ("backward", "update"):
            if label.phase == "backward" or not after_gradient.isdisjoint(op.inputs):
                after_gradient.update(op.outputs)
        elif label.phase == "metric":
            after_metric.update(op.outputs)
        elif label.layers or label.phase == "loss" or not after_layer.isdisjoint(op.inputs):
            after_layer.update(op.outputs)
