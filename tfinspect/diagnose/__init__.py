"""Record in, findings out. NumPy only, so a switch is instant and works on a saved run."""

from tfinspect.diagnose.collect import findings
from tfinspect.diagnose.faults import errors
from tfinspect.diagnose.given import given_row
from tfinspect.diagnose.health import WARNING_KINDS
from tfinspect.diagnose.ignoring import (
    ignore_entries,
    ignored_paths,
    resolved,
    warn_of_unmatched,
    with_switch,
)
from tfinspect.diagnose.report import (
    Coverage,
    Headline,
    headline,
    lead,
    outcome,
    outcomes,
    report,
    skips_too_many,
    watched,
)

__all__ = [
    "WARNING_KINDS",
    "Coverage",
    "Headline",
    "errors",
    "findings",
    "given_row",
    "headline",
    "ignore_entries",
    "ignored_paths",
    "lead",
    "outcome",
    "outcomes",
    "report",
    "resolved",
    "skips_too_many",
    "warn_of_unmatched",
    "watched",
    "with_switch",
]
