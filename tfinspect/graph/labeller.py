"""Read an op's layer, phase and line off the Python stack that makes it.

Name scopes cannot do this: a layer named `scale` called twice looks like one named `scale_1`.
"""

from dataclasses import replace
from types import CodeType, FrameType
from typing import Any
from weakref import WeakKeyDictionary

from tfinspect.graph import sites
from tfinspect.graph.body import NO_LABEL, Label, Layer
from tfinspect.private import keras_private, tf_private
from tfinspect.record import Phase, Site

_LAYER_CALLS = frozenset({"__call__", "call", "tf__call"})
# For a method's name, the field of `keras_private.Classes` that its owner is of, and its phase.
_PHASES: dict[str, tuple[str, Phase]] = {
    "compute_loss": ("layer", "loss"),
    "compute_metrics": ("layer", "metric"),
    "update_state": ("metric", "metric"),
    "result": ("metric", "metric"),
    **dict.fromkeys(
        ("apply", "apply_gradients", "update_step", "_handle_cross_replica"),
        ("optimizer", "update"),
    ),
}
# Flags for a function: the user's code, a method that marks a layer or a phase, a part of
# TensorFlow's differentiation, or the point at which the step begins.
_PLAIN, _USERS, _METHOD, _GRADIENT, _TRACING = 0, 1, 2, 4, 8

# The labels of traced ops, by graph and op name.
made: WeakKeyDictionary[Any, dict[str, Label]] = WeakKeyDictionary()


def label_of(op: Any) -> Label:
    """A graph op's label. For one that was traced unwatched, it has only the line."""
    label = made.get(op.graph, {}).get(op.name)
    return label or Label(site=sites.site_of(op), adapted=sites.is_in_normalization(op))


class Labeller:
    """Labels the ops of one trace, or those of one call's eager steps."""

    def __init__(self, outermost: CodeType | None = None) -> None:
        """The step begins inside `outermost`, or else where tracing does."""
        self._kinds: dict[int, tuple[int, CodeType]] = {}
        self._sites: dict[tuple[str, int], Site] = {}
        self._taped: dict[int, tuple[Any, str, Label]] = {}
        self._method: tuple[FrameType, Label] | None = None
        """The innermost layer's, optimizer's or metric's method at the latest op."""
        self._outermost, self._landmarks = outermost, tf_private.landmarks()

    def remember(self, attrs: Any, op_type: str, label: Label) -> None:
        """Keep a forward op's label for its gradient, which a tape hands this attribute tuple."""
        self._taped[id(attrs)] = (attrs, op_type, label)

    def forget_step(self) -> None:
        self._taped.clear()
        self._method = None

    def label(self, innermost: FrameType | None, op: Any = None) -> Label:
        """The label of the op that the stack from `innermost` is making.

        The frames outside a layer's method do not change while it runs, so they are read only once.
        """
        frame, site, kinds = innermost, None, self._kinds
        while frame is not None:
            if kind := (kinds.get(id(frame.f_code)) or self._classify(frame.f_code))[0]:
                if kind & (_TRACING | _GRADIENT):
                    break
                if kind & _USERS and site is None:
                    site = self._site(frame, op)
                if kind & _METHOD:
                    if self._method is None or self._method[0] is not frame:
                        self._method = frame, self._read_stack(frame, op, None)
                    label = self._method[1]
                    return label if site in (None, label.site) else replace(label, site=site)
            frame = frame.f_back
        return self._read_stack(frame, op, site)

    def _read_stack(self, frame: FrameType | None, op: Any, site: Site | None) -> Label:
        """Read a label off all the frames from `frame` outwards.

        `site` is the user's line further in, if there is one.
        """
        layers: list[Any] = []
        phase: Phase | None = None
        forward: tuple[str | None, Label] | None = None
        kinds = self._kinds
        while frame is not None:
            if kind := (kinds.get(id(frame.f_code)) or self._classify(frame.f_code))[0]:
                if kind & _TRACING:
                    break
                if kind & _GRADIENT and (forward := self._forward_op(frame, op)):
                    break
                if kind & _USERS and site is None:
                    site = self._site(frame, op)
                if kind & _METHOD:
                    phase = _note_method(frame, layers, phase) or phase
            frame = frame.f_back
        named = tuple(Layer(each.name, type(each).__name__, id(each)) for each in reversed(layers))
        replica = tf_private.replica_of_this_thread()
        in_model = bool(layers) and keras_private.is_model(layers[-1])
        if forward is None:
            adapted = bool(layers) and hasattr(layers[0], "adapt")
            return Label(named, in_model, phase, site, None, replica, adapted)
        op_type, base = forward
        return Label(
            base.layers + named,
            base.in_model if base.layers else in_model,
            "backward",
            site or base.site,
            base.forward_op or op_type,
            replica,
        )

    def _classify(self, code: CodeType) -> tuple[int, CodeType]:
        """What a function's frames can tell, as a set of the flags above. It is cached."""
        kind = _USERS if sites.is_users(code.co_filename) else _PLAIN
        marks = self._landmarks
        if code is marks.tracing or code is self._outermost:
            kind = _TRACING
        elif code in (marks.tape, marks.tape_gradient_of_op, *marks.graph_gradient_of_op):
            kind = _GRADIENT
        elif code.co_name in _LAYER_CALLS or code.co_name.removeprefix("tf__") in _PHASES:
            kind |= _METHOD
        self._kinds[id(code)] = kind, code  # Holding the code keeps its id from being reused.
        return kind, code

    def _site(self, frame: FrameType, op: Any) -> Site | None:
        where = frame.f_code.co_filename, frame.f_lineno
        if sites.is_generated(where[0]):
            return None if op is None else sites.site_of(op)
        if where not in self._sites:
            self._sites[where] = sites.site_at(*where)
        return self._sites[where]

    def _forward_op(self, frame: FrameType, new: Any) -> tuple[str | None, Label] | None:
        """The type and label of the op that a gradient function's frame differentiates."""
        if frame.f_code is self._landmarks.tape:
            return None, NO_LABEL
        names = frame.f_locals
        if frame.f_code is self._landmarks.tape_gradient_of_op:
            taped = self._taped.get(id(names["attr_tuple"]))
            return taped[1:] if taped else (names["op_name"], NO_LABEL)
        op = names.get("op")
        if op is None or not hasattr(op, "graph"):
            return None, NO_LABEL
        if new is not None and new.graph is getattr(op.graph, "outer_graph", None):
            return None  # It was put outside the loop, so it belongs to the loop as a whole.
        return op.type, label_of(op)


def _note_method(frame: FrameType, layers: list[Any], inner: Phase | None) -> Phase | None:
    """Add the frame's layer to `layers`, or give the phase that the frame marks."""
    name, owner, classes = frame.f_code.co_name, frame.f_locals.get("self"), keras_private.classes()
    if name not in _LAYER_CALLS:
        if inner == "metric" and keras_private.is_keras_2(owner):
            return None  # Its `compute_loss` also updates the running loss.
        kind, phase = _PHASES[name.removeprefix("tf__")]
        return phase if isinstance(owner, getattr(classes, kind)) else None
    if isinstance(owner, classes.layer) and not isinstance(owner, classes.metric):
        if layers and keras_private.is_inner_model(layers[-1], owner):
            layers.pop()
        if not layers or layers[-1] is not owner:
            layers.append(owner)
        return None
    return "loss" if isinstance(owner, classes.loss) else None
