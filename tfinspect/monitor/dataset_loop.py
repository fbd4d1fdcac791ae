"""Find the iteration that went wrong in a step that loops over a dataset.

The loop's body runs on copies of the variables, and reads a copy of the pipeline.
"""

import re
import time
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tfinspect.execute.compiled import loop_body
from tfinspect.execute.executable import Rerun
from tfinspect.execute.job import Job
from tfinspect.execute.snapshot import Snapshot
from tfinspect.execute.variables import Variables, non_finite, worsened
from tfinspect.monitor.window import Fault
from tfinspect.private import data_private
from tfinspect.record import Harm, Symptom
from tfinspect.record.ops import facts_of
from tfinspect.samples.pipeline import stateless

_SECONDS_MOST = 60.0
_HAS_EFFECTS = re.compile("PyFunc|Print|Write|Iterator|LookupTableInsert|Service")
_MAY_DIFFER = re.compile("Shuffle|^(Random|TruncatedNormal|Multinomial|SampleDistorted)")
_IN_ORDER = "The replay is of iteration {}, from 0, of the function's loop over its dataset."
_ALONE = (
    "The loop over the dataset shuffles or draws at random, so which iteration failed is not "
    "known. The replay is of batch {}, from 0, of the unshuffled data, which fails on the weights "
    "that the loop began with."
)


def narrowed(fault: Fault, variables: Variables) -> Fault:
    """The fault of the iteration that does the step's harm, or else the step's own."""
    start = fault.moment.snapshot
    body = loop_body.first_of(fault.moment.job, start)
    if body is None or not body.executable.can_rerun:
        return fault
    dataset = tf.data.experimental.from_variant(body.dataset, body.spec)
    op_types = _op_types(dataset)
    if any(_HAS_EFFECTS.search(kind) or facts_of(kind).variable == "write" for kind in op_types):
        return fault
    # In another order the weights would take a way that they never took, so they stay as they are.
    in_order = not (any(map(_MAY_DIFFER.search, op_types)) or body.executable.draws)
    copy = data_private.edited_copy(dataset, lambda graph: stateless.bypass(graph, in_order))
    state, values, deadline = (
        body.first_state,
        body.first_variables,
        time.monotonic() + _SECONDS_MOST,
    )
    for number, element in enumerate(copy):
        job = body.job(state, element)
        snapshot = job.snapshot(variables, values, {})
        symptom, rerun = _tried(job, snapshot, len(state), fault.symptom, variables)
        if symptom is not None:
            body.executable.note = (_IN_ORDER if in_order else _ALONE).format(number)
            earlier = {p: v for p, v in start.variables.items() if v is not values[p]}
            moment = replace(fault.moment, job=job, snapshot=replace(snapshot, earlier=earlier))
            return replace(fault, moment=moment, symptom=symptom)
        if rerun is None or body.is_last(rerun.outputs) or time.monotonic() > deadline:
            break
        if in_order:
            state, values = list(rerun.outputs[: len(state)]), rerun.state
    return fault


def _op_types(dataset: tf.data.Dataset) -> set[str]:
    graph: Any = data_private.graph_of(dataset)
    inner = (node for function in graph.library.function for node in function.node_def)
    # The graph also sets up its own copies of variables and tables.
    return {node.op for node in inner} | {node.op for node in graph.node if "Dataset" in node.op}


def _tried(
    job: Job, snapshot: Snapshot, state_size: int, real: Symptom, variables: Variables
) -> tuple[Symptom | None, Rerun | None]:
    """Run one iteration. It has a symptom only if that is of the kind that the real step had."""
    try:
        rerun = job.executable.rerun(snapshot)
    except tf.errors.InvalidArgumentError:
        return (real if real.raised else None), None
    written = [path for path, value in rerun.state.items() if value is not snapshot.variables[path]]
    ruined = worsened(
        *(non_finite({p: s[p] for p in written}) for s in (snapshot.variables, rerun.state))
    )
    if weights := {harm.name for harm in real.harms if harm.ruins}:
        return (None if weights.isdisjoint(ruined) else real), rerun
    # Only the function's results were harmed, through the loop's state or a metric.
    results = job.executable.outline.results[:state_size]
    states = (
        {result.name: tensor for result, tensor in zip(results, tensors, strict=False)}
        for tensors in (job.batch().inputs, rerun.outputs)
    )
    harms = [Harm("output", name, nan) for name, nan in worsened(*map(non_finite, states)).items()]
    harms += [Harm(variables[path].use.role, path, nan) for path, nan in ruined.items()]
    return (Symptom(tuple(harms)) if harms and real.harms else None), rerun
