"""A step that is a `tf.function`'s trace."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import tensorflow as tf

from tfinspect import guard
from tfinspect.execute import variables
from tfinspect.execute.executable import Executable, Rerun, Tapped, tables_of, uses_of
from tfinspect.execute.outline import decision_taps, index_checks, outline
from tfinspect.execute.snapshot import Snapshot
from tfinspect.execute.variables import Variable
from tfinspect.graph import tracing
from tfinspect.graph.body import parse
from tfinspect.graph.program import Program
from tfinspect.graph.variants import Tap, Variant
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Concrete, Tensor
from tfinspect.record import CallKind
from tfinspect.replay import kernels

_UNCHECKED = "Indices that {} are not checked at every step, so a bad one can pass unseen."
_UNTESTED = (
    "Argmaxes, casts to integers, ReLUs or the like that {} are not checked at every step, "
    "so a NaN can decide a result unseen."
)

_made: "WeakKeyDictionary[Concrete, Compiled]" = WeakKeyDictionary()


def compiled(
    function: Any, concrete: Concrete, inputs: Sequence[Tensor], kind: CallKind, model: str | None
) -> "Compiled":
    """The executable for a trace. There is one for each, for as long as the trace lives."""
    if concrete not in _made:
        labels = tracing.labels_of(function, concrete)
        name = tf_private.function_name(concrete)
        program = Program(parse(tf_private.function_def(name), labels[name]), labels, kind, model)
        _made[concrete] = Compiled(concrete, program, inputs)
    return _made[concrete]


class Compiled(Executable):
    """A traced step that can be run for real, run again on copies, or replayed.

    It holds neither its trace nor a variable, so a recorded step keeps no model alive.
    """

    is_compiled = True

    def __init__(
        self,
        concrete: Concrete,
        program: Program,
        inputs: Sequence[Tensor],
        name: str | None = None,
        results: Any = None,
    ) -> None:
        """`name` and `results` are for a function inside the trace, or for a variant of it."""
        known = variables.described(concrete.variables)
        super().__init__(uses_of(program, inputs, known), tables_of(program, inputs))
        self.program = program
        self.outline = outline(program, results or concrete.structured_outputs)
        self._devices = {position: inputs[position].device for position in self.uses}
        self._name = name or tf_private.function_name(concrete)
        self._names = {key: variable.name for key, variable in known.items()}
        tf_private.results_packer(concrete)  # After a step, it is too late to fail.

        effects = [(place, program.effect(place.op, place.body)) for place in program.places]
        drawing = [place for place, effect in effects if effect == "draw"]
        self._has_effects = any(effect or place.op.peers for place, effect in effects)
        self.seeded = any(place.has_seeded_kernel for place in drawing)
        # A seeded kernel keeps its place in the stream inside itself. Once it has run, the
        # function that holds it cannot be exchanged for one with more outputs.
        self._may_tap = not self.seeded or tracing.was_labelled(concrete)
        self.draws = [Tap(p.path, ref) for p in drawing if p.can_be_tapped for ref in p.op.outputs]
        takers = (p for p in drawing if p.op.facts.takes_batch)
        self.iterator_draws = [Tap(p.path, ref) for p in takers for ref in p.op.outputs]
        untapped = [place for place in drawing if not (place.can_be_tapped and self._may_tap)]
        opaque = any(use.opaque for use in self.uses.values())
        self.can_rerun = not opaque and all("seed2" in place.op.attrs for place in untapped)
        self.reruns_exactly = self.can_rerun and not untapped

        checks, unreachable = index_checks(program)
        self._nan_tests, out_of_reach = decision_taps(program)
        self.gaps = [_UNCHECKED.format("are used inside a loop or a branch")] if unreachable else []
        if out_of_reach:
            self.gaps = [*self.gaps, _UNTESTED.format("are in a loop's condition")]
        self.index_checks = checks
        if not self._may_tap:
            self._stop_checking("stand beside seeded tf.random ops that have run")
        self._tapping: Variant | None = None
        self._tapping_has_run = False
        self._muted: dict[Hashable, Variant] = {}

    @property
    def _checks(self) -> bool:
        return bool(self.index_checks or self._nan_tests)

    def _stop_checking(self, which: str) -> None:
        """Give up the checks that need extra outputs, and note that as a gap."""
        lacking = [(_UNCHECKED, self.index_checks), (_UNTESTED, self._nan_tests)]
        self.gaps = [*self.gaps, *(gap.format(which) for gap, checks in lacking if checks)]
        self.index_checks, self._nan_tests, self._may_tap = [], [], False

    @property
    def needed_taps(self) -> list[Tap]:
        """What every step must give beside its results."""
        indices = [tap for check in self.index_checks for tap in check.taps.values()]
        return [*indices, *self._nan_tests, *self.draws] if self._may_tap else []

    def runs_singly(self, count: int) -> bool:
        """Draws and indices cannot be tapped inside Keras's loop, so such steps run one by one.

        Not with seeded kernels, though: their streams live in the function that Keras runs.
        """
        return bool(self.needed_taps or count == 1) and not self.seeded

    def variables_among(self, inputs: Sequence[Tensor]) -> dict[int, Variable]:
        return {
            i: Variable(inputs[i], self._names.get(id(inputs[i]), f"variable {i}"), use)
            for i, use in self.uses.items()
        }

    def run(
        self, concrete: Concrete, inputs: list[Tensor], with_increments: bool
    ) -> tuple[list[Tensor], Tapped]:
        """The real step. `with_increments` also taps what it adds to each running metric."""
        wanted = self._checks or self.draws or (with_increments and not self.seeded)
        if not (wanted and self._may_tap):
            return self._call(concrete, self._name, inputs, 0), {}
        variant = self._tapping or self._make_tapping(concrete)
        try:
            outputs = self._call(concrete, variant.name, inputs, len(variant.taps))
        except tf.errors.OpError:
            if self._tapping_has_run or not self.program.top.xla:
                raise
            # XLA fails before it writes anything. If the plain step runs, the taps were at fault.
            outputs = self._call(concrete, self._name, inputs, 0)
            self._stop_checking("XLA cannot give out")
            return outputs, {}
        self._tapping_has_run = True
        return self._split(outputs, variant)

    def _call(self, concrete: Concrete, name: str, inputs: list[Tensor], extra: int) -> Any:
        try:
            count = len(self.outline.results) + extra
            return tf_private.call_function(name, inputs, count, concrete)
        except tf.errors.OpError as error:
            guard.let_pass(error)
            raise

    def _split(self, outputs: list[Tensor], variant: Variant) -> tuple[list[Tensor], Tapped]:
        count = len(self.outline.results)
        return outputs[:count], dict(zip(variant.taps, outputs[count:], strict=True))

    def _make_tapping(self, concrete: Concrete) -> Variant:
        """Make the copy of the function that gives the extra outputs."""
        increments = [tap for taps in self.outline.running.values() for tap in taps]
        variant = Variant(self.program, self._name, self.needed_taps + increments)
        if self.seeded:  # The stream now lives in the variant, so later calls must use it too.
            count = len(self.outline.results)
            total = count + len(variant.taps)
            complete = self._completion()
            tf_private.redirect(
                concrete,
                lambda flat: tf_private.run_function(variant.name, total, complete(flat))[:count],
            )
        self._tapping = variant
        return variant

    def _completion(self) -> Callable[[list[Tensor]], list[Tensor]]:
        """What makes this step's inputs from those of its trace."""
        return list

    def rerun(self, snapshot: Snapshot, taps: Sequence[Tap] = ()) -> Rerun:
        inputs = [self.stand_in(snapshot, position) for position in range(len(snapshot.inputs))]
        outputs, tapped = self.run_muted(inputs, snapshot.draws, taps)
        written = {
            str(snapshot.inputs[position]): (inputs[position], use.dtype)
            for position, use in self.uses.items()
            if use.written
        }
        return Rerun(snapshot.variables | kernels.read_all(written), outputs, tapped)

    def run_muted(
        self, inputs: list[Tensor], draws: Mapping[Tap, Any], taps: Sequence[Tap] = ()
    ) -> tuple[list[Tensor], Tapped]:
        """Run it without its side effects, on the real step's draws if they are all known.

        Without `taps`, it gives the extra outputs that a real step gives.
        """
        count = len(self.outline.results)
        if not (self._has_effects or self._checks or taps):  # This needs no second compilation.
            return tf_private.run_function(self._name, count, inputs), {}
        feeds = self.draws if all(tap in draws for tap in self.draws) else ()
        key = bool(feeds), *(taps or self.needed_taps)
        if key not in self._muted:
            self._muted[key] = Variant(
                self.program, self._name, taps or self.needed_taps, feeds, muted=True
            )
        variant = self._muted[key]
        fed = inputs + [draws[tap] for tap in variant.feeds]
        flat = tf_private.run_function(variant.name, count + len(variant.taps), fed)
        return self._split(flat, variant)
