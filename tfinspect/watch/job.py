"""One step that is about to run: a compiled function and its inputs."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

from tfinspect.record import CallKind
from tfinspect.replay import tf_private
from tfinspect.replay.recipe import Recipe
from tfinspect.replay.rewrite import Variant
from tfinspect.replay.tf_private import Concrete, Tensor
from tfinspect.watch import batch
from tfinspect.watch.binding import Binding
from tfinspect.watch.plan import Plan, Tapped, plan_of
from tfinspect.watch.variables import State, Variable


class Job(Protocol):
    rows: int
    size: int
    """The bytes that holding the job keeps alive."""
    binding: Binding
    plan: Plan | None
    """`None` if the step cannot be run again on the side."""
    outputs: Sequence[Tensor] | None
    tapped: dict[Any, Tensor]

    @property
    def batch(self) -> Any: ...

    @property
    def parts(self) -> dict[str, Any]: ...

    @property
    def inputs(self) -> list[Tensor]: ...

    def variables_before(self) -> Mapping[int, Variable]:
        """The variables that it is known to touch."""

    def met(self) -> State:
        """After it ran, the earlier values of the variables that were not known."""

    def prepare(self, stuck: bool) -> None:
        """`stuck` says that a running metric is non-finite already."""

    def execute(self) -> Any:
        """Raises only what the user's own step raises."""

    def recipe(self) -> Callable[[], Recipe]:
        """Gives the recipe when called. It holds no tensor."""


class Route:
    """How batches of one signature become the inputs of their trace."""

    def __init__(
        self,
        function: Any,
        concrete: Concrete,
        arguments: list[Tensor],
        parts: dict[str, Any],
        kind: CallKind,
        model: str | None,
    ) -> None:
        self.concrete = concrete
        self.plan = plan_of(function, concrete, kind, model)
        self.captures = None if tf_private.has_late_captures(concrete) else concrete.captured_inputs
        inputs = arguments + concrete.captured_inputs
        plan = self.plan
        self.binding = Binding(plan.program, plan.outline, inputs, plan.variable_names)
        feeds = batch.feeds(parts, arguments)
        self.recipe = Recipe(plan.program, feeds, self.binding.named, plan.outline.results)
        self.rows = batch.row_count(parts)
        self.size = sum(batch.size_of(arguments[position]) for position in feeds)


class GraphJob:
    def __init__(self, route: Route, arguments: list[Tensor], data: Any, parts: dict[str, Any]):
        self.route, self.batch, self.parts = route, data, parts
        self.binding, self.rows, self.size = route.binding, route.rows, route.size
        self.plan: Plan | None = route.plan
        captures = route.concrete.captured_inputs if route.captures is None else route.captures
        self.arguments = arguments
        self.inputs: list[Tensor] = arguments + captures
        self.outputs: Sequence[Tensor] | None = None
        self.tapped: Tapped = {}
        self._variant: Variant | None = None

    def variables_before(self) -> Mapping[int, Variable]:
        return self.binding.variables

    def met(self) -> State:
        return {}

    def prepare(self, stuck: bool) -> None:
        self._variant = self.route.plan.prepare(self.route.concrete, stuck)

    def execute(self) -> Any:
        route = self.route
        self.outputs, self.tapped = route.plan.run(route.concrete, self.inputs, self._variant)
        if self.tapped:
            self.size += sum(map(batch.size_of, self.tapped.values()))
        return tf_private.pack_results(route.concrete, self.outputs)

    def recipe(self) -> Callable[[], Recipe]:
        recipe = self.route.recipe
        return lambda: recipe


class HeldJob:
    """A step that runs inside Keras's compiled loop. Its batch is unpacked only if it is needed."""

    def __init__(self, like: GraphJob, rows: int, unpack: Callable[[], GraphJob | None]) -> None:
        self.rows, self.size = rows, like.size
        self.binding, self.plan = like.binding, like.plan
        self.outputs: Sequence[Tensor] | None = None
        self.tapped: Tapped = {}
        self._unpack = unpack

    @cached_property
    def _job(self) -> GraphJob:
        if (job := self._unpack()) is None:
            raise RuntimeError("A held batch could not be unpacked.")
        return job

    @property
    def batch(self) -> Any:
        return self._job.batch

    @property
    def parts(self) -> dict[str, Any]:
        return self._job.parts

    @property
    def inputs(self) -> list[Tensor]:
        return self._job.inputs

    def variables_before(self) -> Mapping[int, Variable]:
        return self.binding.variables

    def met(self) -> State:
        return {}

    def prepare(self, stuck: bool) -> None:
        self._job.prepare(stuck)

    def execute(self) -> Any:
        return self._job.execute()

    def recipe(self) -> Callable[[], Recipe]:
        return self._job.recipe()
