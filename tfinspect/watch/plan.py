"""How one trace is run while it is watched, and how it is run again on the side."""

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import tensorflow as tf

from tfinspect.record import CallKind
from tfinspect.replay import graph, tf_private
from tfinspect.replay.program import Place, Program
from tfinspect.replay.rewrite import Tap, Variant
from tfinspect.replay.tf_private import Concrete, Tensor
from tfinspect.watch import tracing, variables
from tfinspect.watch.outline import index_sites, outline

Tapped = dict[Tap, Tensor]

_plans: "WeakKeyDictionary[Concrete, Plan]" = WeakKeyDictionary()


def plan_of(function: Any, concrete: Concrete, kind: CallKind, model: str | None) -> "Plan":
    if concrete not in _plans:
        _plans[concrete] = Plan(function, concrete, kind, model)
    return _plans[concrete]


class Plan:
    """It does not hold its trace, so that it can go when the model does."""

    def __init__(self, function: Any, concrete: Concrete, kind: CallKind, model: str | None):
        self.name = tf_private.function_name(concrete)
        labels = tracing.labels_of(function, concrete)
        top = graph.parse(tf_private.function_def(self.name), labels[self.name])
        self.program = program = Program(top, labels, kind, model)
        self.outline = outline(program, concrete.structured_outputs)
        self.variable_names = variables.names_by_handle(concrete.variables)
        effects = [(p, program.effect(p.op, p.body)) for p in program.places]
        draws = [place for place, effect in effects if effect == "draw"]
        self.seeded = any(has_seeded_kernel(place) for place in draws)
        # A seeded kernel keeps its place in the stream inside itself. Once it has run, the
        # function that holds it cannot be exchanged for one with more outputs.
        self._tappable = not self.seeded or tracing.was_labelled(concrete)
        self.sites = index_sites(program) if self._tappable else []
        self.draws = [Tap(p.path, ref) for p in draws if p.direct for ref in p.op.outputs]
        untapped = [place for place in draws if not (place.direct and self._tappable)]
        self.exact = not untapped
        """Whether a step can be run again with the very same result."""
        self.can_shadow = all("seed2" in place.op.attrs for place in untapped)
        self._has_effects = any(effect for _, effect in effects)
        self._increments = [tap for taps in self.outline.running.values() for tap in taps]
        self._always = [tap for site in self.sites for tap in site.taps.values()]
        self._always += self.draws if self._tappable else []
        self._variant: Variant | None = None
        self._proven = False
        self._shadows: dict[bool, Variant] = {}

    @property
    def needs_taps(self) -> bool:
        return bool(self._always)

    def prepare(self, concrete: Concrete, stuck: bool) -> Variant | None:
        """`stuck` asks for what a step adds to metrics that are already non-finite."""
        if not (self._always or (stuck and not self.seeded and self._tappable)):
            return None
        return self._variant or self._install(concrete)

    def run(
        self, concrete: Concrete, inputs: list[Tensor], variant: Variant | None
    ) -> tuple[list[Tensor], Tapped]:
        """The real step."""
        count = len(self.outline.results)
        if variant is None:
            return tf_private.call_function(self.name, inputs, count, concrete), {}
        try:
            outputs = tf_private.call_function(
                variant.name, inputs, count + len(variant.taps), concrete
            )
        except tf.errors.OpError:
            if self._proven or not self.program.top.xla:
                raise
            # XLA fails before it writes anything, and it may be the extra outputs that it refuses.
            self._always, self.sites, self.draws, self._tappable = [], [], [], False
            return self.run(concrete, inputs, None)
        self._proven = True
        return outputs[:count], dict(zip(variant.taps, outputs[count:], strict=True))

    def _install(self, concrete: Concrete) -> Variant:
        self._variant = variant = Variant(self.program, self.name, self._always + self._increments)
        if self.seeded:  # The stream now lives in the variant, so later calls must use it too.
            count = len(self.outline.results)
            total = count + len(variant.taps)
            tf_private.redirect(
                concrete, lambda flat: tf_private.run_function(variant.name, total, flat)[:count]
            )
        return variant

    def shadow(
        self, inputs: list[Tensor], drawn: Mapping[Any, Tensor], taps: Sequence[Tap] = ()
    ) -> tuple[list[Tensor], Tapped]:
        """Run the step with other variable handles among `inputs`, and touch nothing else."""
        count = len(self.outline.results)
        if not (self._has_effects or self._always or taps):
            return tf_private.run_function(self.name, count, inputs), {}
        fed = all(tap in drawn for tap in self.draws)
        if taps or fed not in self._shadows:
            variant = Variant(self.program, self.name, taps, self.draws if fed else (), muted=True)
            if not taps:
                self._shadows[fed] = variant
        else:
            variant = self._shadows[fed]
        inputs = inputs + [drawn[feed] for feed in variant.feeds]
        outputs = tf_private.run_function(variant.name, count + len(variant.taps), inputs)
        return outputs[:count], dict(zip(variant.taps, outputs[count:], strict=True))


def has_seeded_kernel(place: Place) -> bool:
    """XLA pays no heed to the seeds of stateful ops."""
    return not place.xla and bool(place.op.attrs.get("seed") or place.op.attrs.get("seed2"))
