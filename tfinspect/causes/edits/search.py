"""Try edits for a run's origin, the best first, until one is proved."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Protocol

import tensorflow as tf

from tfinspect import diagnose
from tfinspect.causes.edits import proposals
from tfinspect.causes.edits.keywords import keyword_proposals
from tfinspect.causes.edits.patching import Functions
from tfinspect.causes.edits.proof import Prover, RejectedError, Traced
from tfinspect.causes.edits.source import Proposal
from tfinspect.diagnose.case import Case, case_of
from tfinspect.diagnose.origin import IsIgnored
from tfinspect.experiment.bench import Result
from tfinspect.record import Array, Finding, Step
from tfinspect.record.edit import Edit, NoFixError

_TRIALS_MOST = 8


class Steps(Protocol):
    """The failed step's code, which can be traced again as it is at any moment."""

    model: Any
    """`None` for a function of the user's."""
    draws: Sequence[Array]
    ignored: Collection[str]

    def files(self, functions: Functions) -> list[str]:
        """The user's sources in which the model may have been built, the likeliest first."""

    def traced_unchanged(self) -> Traced:
        """Raises `NoFixError` if that is not possible."""

    def traced_with_edit(self) -> Traced:
        """Raises `RejectedError` if that is not possible."""

    def findings_of(self, traced: Traced, number: int, result: Result) -> list[Finding]:
        """The errors and warnings of one run of a batch."""


def find_edit(
    origin: Finding,
    is_ignored: IsIgnored,
    steps_of: Callable[[Step], Steps],
    on_progress: Callable[[str], None],
) -> Edit:
    """Raises `NoFixError`, with the reason, if there is none."""
    case = _case_of(origin, is_ignored)
    proposals.require_fault_in_code(origin, case)
    steps, functions = steps_of(case.failing.step), Functions()
    prover: Prover | None = None
    rejections: list[str] = []
    candidates = _proposals(case, steps, functions, rejections)
    for count, proposal in enumerate(itertools.islice(candidates, _TRIALS_MOST), 1):

        def tick(count: int = count) -> None:
            on_progress(f"trying edit {count} on step {origin.step}")

        tick()
        prover = prover or Prover(
            case, steps.traced_unchanged(), steps.draws, steps.ignored, steps.findings_of
        )
        try:
            with functions.edited(proposal):
                edited = steps.traced_with_edit()
            return proposal.script.edit_to(proposal.text, prover.prove(proposal, edited, tick))
        except (RejectedError, tf.errors.OpError) as error:
            is_rejection = isinstance(error, RejectedError)
            rejection = error if is_rejection else f"the step raises {type(error).__name__}"
            edit = proposal.script.edit_to(proposal.text, "")
            changed = (line for line in edit.after.split("\n") if line not in edit.before)
            new = " ".join(line.strip() for line in changed)
            rejections.append(f"With `{new}`, {rejection}.")
    if rejections:
        raise NoFixError("\n".join(["No edit passed the checks.", *rejections]))
    if hidden := proposals.why_a_guard_would_hide(case):
        raise NoFixError(hidden)
    where = f"on {origin.site}" if origin.site else "that is not on a line of yours"
    raise NoFixError(f"No edit is known for this fault of the {origin.op_label} {where}.")


def _case_of(origin: Finding, is_ignored: IsIgnored) -> Case:
    if origin.cause in ("divergence", "callback") or origin.recorded is None or not origin.dump:
        raise NoFixError(proposals.why_no_op_is_at_fault(origin))
    trace = origin.recorded.trace
    for error, blame in diagnose.errors(origin.recorded, is_ignored):
        if error.dump is origin.dump and blame is not None:
            return case_of(trace, trace.births[blame.birth], blame)
    raise NoFixError(proposals.why_no_op_is_at_fault(origin))


def _proposals(
    case: Case, steps: Steps, functions: Functions, rejections: list[str]
) -> Iterator[Proposal]:
    """Each edit once. `rejections` are the reasons for which those so far were turned down."""
    proposer, seen = proposals.Proposer(case, functions.names_in), set[str]()

    def unseen(candidates: Iterator[Proposal]) -> Iterator[Proposal]:
        for proposal in candidates:
            if proposal.text not in seen and proposal.text != proposal.script.text:
                seen.add(proposal.text)
                yield proposal

    has_stable_form = False
    for proposal in unseen(proposer.exact()):
        yield proposal
        # One that leaves the step as it was is of another formula than the one that failed.
        has_stable_form |= proposal.is_stable_form and "still fails" not in rejections[-1]
    yield from unseen(keyword_proposals(case, steps.model, steps.files(functions)))
    if not (has_stable_form or proposals.why_a_guard_would_hide(case)):
        yield from unseen(proposer.guards())
