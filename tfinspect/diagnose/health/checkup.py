"""What every health rule is given, and what several of them need."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from tfinspect.record import Call, Dump, Finding, Step, Summary


@dataclass(frozen=True)
class Checkup:
    """One call and its healthy steps, for the rules to look at."""

    call: Call
    steps: Sequence[Step]
    """Replayed steps that did no harm, in order. There is at least one."""
    harmed: bool
    """Whether another step of the call did harm."""
    is_ignored: Callable[[str | None], bool]

    @property
    def latest(self) -> Step:
        return self.steps[-1]

    def warning(
        self, kind: str, headline: str, at: Dump, message: str, fix: str, why: str = ""
    ) -> Finding:
        """A warning whose step, layer, op and line are those of the dump `at`."""
        step = at.step
        epoch = f" (epoch {step.epoch})" if step.epoch else ""
        return Finding(
            kind=kind,
            severity="warning",
            title=f"{headline} in {step.call}, step {step.number}{epoch}",
            message=message,
            why=why,
            fix=fix,
            model=self.call.model,
            call=step.call,
            step=step.number,
            epoch=step.epoch,
            phase=at.phase,
            layer_path=at.layer_path,
            op_type=at.node.forward_op or at.op_type,
            site=at.node.site,
            replica=at.node.replica,
            recorded=step,
            dump=at,
        )


def forward_ops_by_layer(step: Step, op_types: Collection[str]) -> list[list[Dump]]:
    """The forward pass's ops of these types, in one list for each layer."""
    layers = defaultdict(list)
    for dump in step.dumps:
        if dump.op_type in op_types and dump.phase == "forward" and not dump.node.bookkeeping:
            # Outside any layer, as in a plain tf.function, each op stands for itself.
            layers[dump.layer_path or (dump.node_name,)].append(dump)
    return list(layers.values())


def root_mean_square(summary: Summary) -> float:
    return math.hypot(summary.mean or 0.0, summary.std or 0.0)
