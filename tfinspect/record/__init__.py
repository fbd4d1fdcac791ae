"""The record of a run. NumPy only: every other part may import it."""

from tfinspect.record.call import Call, CallKind, Interruption, Writer
from tfinspect.record.concern import Concern
from tfinspect.record.faults import Birth, Evidence, Harm, IndexFault, Role, Symptom
from tfinspect.record.finding import Finding, Severity
from tfinspect.record.node import Node, Pattern, PatternName, Phase, Site, layer_name
from tfinspect.record.step import Dump, NotKeptError, Source, Start, Step, Trace, has_inf_or_nan
from tfinspect.record.summary import Array, Summary, as_real, is_numeric, summarise, summarise_each
from tfinspect.record.trail import Cause, Check, Ending, Hop, Trail, Unfit

__all__ = [
    "Array",
    "Birth",
    "Call",
    "CallKind",
    "Cause",
    "Check",
    "Concern",
    "Dump",
    "Ending",
    "Evidence",
    "Finding",
    "Harm",
    "Hop",
    "IndexFault",
    "Interruption",
    "Node",
    "NotKeptError",
    "Pattern",
    "PatternName",
    "Phase",
    "Role",
    "Severity",
    "Site",
    "Source",
    "Start",
    "Step",
    "Summary",
    "Symptom",
    "Trace",
    "Trail",
    "Unfit",
    "Writer",
    "as_real",
    "has_inf_or_nan",
    "is_numeric",
    "layer_name",
    "summarise",
    "summarise_each",
]
