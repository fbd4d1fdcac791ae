"""One watched call: a fit, an evaluation, a prediction, or the calls of a watched function."""

from array import array
from dataclasses import dataclass, field
from typing import Literal

from tfinspect.record.comparison import Comparison
from tfinspect.record.concern import Concern
from tfinspect.record.layers import LayerStep
from tfinspect.record.node import Pattern, Site
from tfinspect.record.scan import Scan

CallKind = Literal["fit", "evaluate", "predict", "function"]


@dataclass(frozen=True, slots=True)
class Writer:
    """Code outside the steps that wrote a variable."""

    variable: str
    callback: str | None = None
    """The class of the Keras callback that it ran in."""
    site: Site | None = None
    passes_on: bool = False
    """Whether it came after a step had made the weights, or the results it took, non-finite."""


@dataclass(frozen=True, slots=True)
class Interruption:
    """Steps among which one went wrong. The user interrupted the search for it."""

    first: int
    last: int
    ruined: tuple[str, ...]
    """The weights and optimizer variables that were non-finite after them."""
    nan: bool
    """Whether they gave a NaN, and not only infinities."""


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Call:
    """What is known of one call: its model, how far it got, and what was done to it.

    It is filled in while the call runs. A saved run holds these fields, so a new one needs a
    default.
    """

    kind: CallKind
    model: str
    """The model's name, made unique within the run: `net`, `net (2)`, `net (trial 03)`."""
    mode: Literal["graph", "xla", "eager"] = "graph"
    validation: bool = False
    """An `evaluate` that a fit makes at the end of its epochs."""
    is_retry: bool = False
    """Its one step is another run's, tried again on a mended model."""
    nested: bool = False
    """It was made while another call was running, as from a callback."""
    cell: int | None = None
    began: float | None = None
    """In seconds since 1970."""
    step_count: int = 0
    losses: "array[float]" = field(default_factory=lambda: array("f"))
    """The loss of each step's own batch, not Keras's running mean. Empty if there is no loss."""
    validation_losses: dict[int, float] = field(default_factory=dict)
    """For a fit, each validation's loss as Keras reports it, by the training step before it."""
    layers: dict[str, str] = field(default_factory=dict)
    """The class name of each layer, by path, in order of execution."""
    layer_ids: dict[str, int] = field(default_factory=dict)
    """The `id` of each layer, by which a `Layer` in `ignore` is told from its namesakes."""
    patterns: list[Pattern] = field(default_factory=list)
    repeats: dict[int, int] = field(default_factory=dict)
    """For a recorded step's number, how many later steps failed in the same way."""
    optimizer: str | None = None
    learning_rate: float | None = None
    """At the first step."""
    stopped: bool = False
    """Whether tfinspect ended this fit."""
    stop_reason: str | None = None
    """Why, if its weights were not ruined: `32 non-finite losses in a row`."""
    skipped: list[int] = field(default_factory=list)
    """The steps that were undone."""
    last_good: dict[int, int] = field(default_factory=dict)
    """For a faulty step's number, the newest recorded step from which training could go on."""
    spoilt_by: tuple[Writer, ...] = ()
    """What left variables non-finite at the call's end, though no step did."""
    restored: int | None = None
    """The step from before which the weights were last put back."""
    changed_by: str | None = None
    """What has changed the weights since then: a callback's class, or `later code`."""
    loss_scale_reset: float | None = None
    """The value to which a collapsed loss scale was set back when the fit was stopped."""
    interrupted: Interruption | None = None
    trains: bool = False
    """Whether any of its steps writes a variable other than a metric's."""
    unchecked: bool = False
    """Whether steps have run since the last check of all that the call leaves behind."""
    name: str = ""
    """The model's name as Keras has it, which other models may share."""
    raised: str | None = None
    """The name of the exception that ended the call."""
    folded_calls: int = 0
    folded_steps: int = 0
    """Later calls like this one, and their steps, of which a long run keeps only the count."""
    unwatched: str | None = None
    """Why watching ended early, if it did."""
    scan: Scan | None = None
    """What it found, if it is a scan. `kind` is then that of the step that was tried."""
    gaps: tuple[str, ...] = ()
    """A sentence for each other thing that was not watched or not kept."""
    concerns: tuple[Concern, ...] = ()
    """The warnings that experiments have found."""
    trainable: tuple[str, ...] = ()
    """For a fit, the paths of the variables that its model calls trainable."""
    strict: tuple[str, ...] = ()
    """The kinds of warning that count as errors."""
    layer_steps: dict[int, LayerStep] = field(default_factory=dict)
    """Each layer's statistics, by step number: at every Nth step, and at the recorded steps that
    `Run.measure_layers` has been through."""
    comparison: Comparison | None = None
    """What it found, if it is a call of `tfinspect.compare`."""
