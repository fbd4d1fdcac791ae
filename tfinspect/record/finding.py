"""One thing that a run has to tell its user."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tfinspect.record.call import Call, CallKind
from tfinspect.record.node import Phase, Site, layer_name
from tfinspect.record.ops import spoken
from tfinspect.record.printing import printable
from tfinspect.record.scan import BadSample
from tfinspect.record.step import Dump, Step
from tfinspect.record.trail import Cause, Check

Severity = Literal["error", "warning", "notice"]


@dataclass(frozen=True, kw_only=True)
class Finding:
    """What happened, where, why, and what to do about it."""

    kind: str
    severity: Severity
    title: str
    """One line: `NaN in fit, step 212 (epoch 3), forward pass`."""
    message: str
    fix: str
    model: str
    call: CallKind
    step: int | None = None
    epoch: int | None = None
    phase: Phase | None = None
    layer_path: str | None = None
    op_type: str | None = None
    site: Site | None = None
    rows: tuple[int, ...] | None = None
    samples: tuple[int, ...] | None = None
    sources: tuple[str, ...] | None = None
    """For each sample, the name by which its owner knows it."""
    bad_samples: tuple[BadSample, ...] = field(default=(), repr=False, compare=False)
    """After a scan, each sample with its columns and its value."""
    columns: tuple[int | str, ...] | None = None
    replica: int | None = None
    count: int = 1
    """In how many steps the fault was seen."""
    recorded: Step | None = field(default=None, repr=False, compare=False)
    dump: Dump | None = field(default=None, repr=False, compare=False)
    """The tensor at fault, one of `recorded.dumps`."""
    cause: Cause | None = None
    why: str = ""
    """Where the operand at fault came from or, without a cause, how far it could be followed."""
    trail: tuple[Dump, ...] = field(default=(), repr=False, compare=False)
    """The dumps that the operand passed through, in order of execution, ending with `dump`."""
    elements: tuple[tuple[int, ...], ...] = field(default=(), repr=False, compare=False)
    """For each dump of the trail, the index of the unfit element in it."""
    checks: tuple[Check, ...] = field(default=(), repr=False, compare=False)
    """The experiments behind its samples, its cause and its fix, also those that cured nothing."""
    carriers: frozenset[int] = field(default=frozenset(), repr=False, compare=False)
    """The indexes of the dumps that carried the value from `dump` to the harm."""
    diverged_at: int | None = None
    """The step at which the loss began to climb, if divergence is the cause."""

    @property
    def layer(self) -> str | None:
        return layer_name(self.layer_path)

    @property
    def file(self) -> str | None:
        return self.site.file if self.site else None

    @property
    def line(self) -> int | None:
        return self.site.line if self.site else None

    @property
    def op_label(self) -> str | None:
        """The op as a verdict names it."""
        if self.op_type == "IdentityN" and self.phase == "backward":
            return "Custom gradient"
        op = self.op_type and spoken(self.op_type)
        return f"Gradient of {op}" if op and self.phase == "backward" else op

    def __str__(self) -> str:
        calls = self.recorded.source.calls if self.recorded else ()
        op, name = self.op_label, layer_label(self, calls)
        layer = name and f'{"in layer" if op else "Layer"} "{name}"'
        place = " ".join(filter(None, (op, layer)))
        source = f"{self.site}:  {self.site.text}" if self.site else None
        repeats = f" ({self.count} times)" if self.count > 1 else ""
        lines = (
            headline(self, calls) + repeats,
            ", ".join(filter(None, (place, source))),
            self.message,
            self.why and f"Why: {self.why}",
            self.fix and f"Fix: {self.fix}",
        )
        return printable("\n".join(filter(None, lines)))


def headline(finding: Finding, calls: Sequence[Call]) -> str:
    """The finding's title, and its model if the run's calls are of more than one."""
    titled_by_name = finding.call == "function"
    if titled_by_name or all(call.model == finding.model for call in calls):
        return finding.title
    return f'{finding.title}, model "{finding.model}"'


def layer_label(finding: Finding, calls: Sequence[Call]) -> str | None:
    """The name of the finding's layer, or its path if the model has another of that name."""
    paths = {path for call in calls if call.model == finding.model for path in call.layers}
    namesakes = sum(layer_name(path) == finding.layer for path in paths)
    return finding.layer_path if namesakes > 1 else finding.layer
