"""Complete the trace of a faulty step with what the user's data and pipeline have to do with it."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from tfinspect import guard
from tfinspect.causes import confirm
from tfinspect.execute import batch
from tfinspect.execute.stages import RECORD, WithMaps
from tfinspect.execute.variables import State
from tfinspect.experiment.bench import Bench
from tfinspect.monitor.window import Moment
from tfinspect.record import Array, Birth, Dump, Evidence, Harm, Trace
from tfinspect.samples import evidence, search
from tfinspect.samples.lots import evidence_of
from tfinspect.samples.origins import SPREAD, Origin, Origins, Unknown
from tfinspect.samples.search import Search
from tfinspect.samples.tables import Data
from tfinspect.store.kept import Kept
from tfinspect.store.shelf import Shelf

_ROWS_MOST = 32


def explained(
    kept: Kept, moment: Moment, data: Data | None, seconds: float, shelf: Shelf
) -> tuple[Kept, float]:
    """A faulty step with its samples and experiments, and the seconds spent on searching.

    If the bad value was made in the input pipeline, the step that comes back begins there.
    """
    # Samples are checked by a rerun, and the values make way for its copy of the variables.
    room = shelf.room_for_values()
    kept.thin_values(max(room - kept.size, room // 8))
    parts, (_, epoch, first_row, _) = moment.job.batch().parts, moment.position
    if data is None or not search.is_needed(data):
        _add_evidence(kept, parts, data, first_row, shelf)
        return kept, 0.0
    # With `steps_per_epoch`, a later epoch goes on from where the last one ended.
    looking = Search(data, parts, first_row if epoch in (None, 1) else None, seconds)
    _add_evidence(kept, parts, replace(data, finder=looking.evidence), first_row, shelf)
    return guard.optional(partial(_into_pipeline, kept, parts, looking, shelf), kept), looking.spent


def _add_evidence(
    kept: Kept, parts: dict[str, Any], data: Data | None, first_row: int, shelf: Shelf
) -> None:
    bench = kept.bench(parts)
    attach = partial(evidence.attach, bench.trace, parts, data, first_row, bench)
    kept.amend(guard.optional(attach, bench.trace), kept.birth)
    add_checks(kept, shelf)


def add_checks(kept: Kept, shelf: Shelf) -> None:
    """Test the causes of a step's faults, and the fixes for them."""

    def earlier(number: int) -> State | None:
        sound = shelf.newest_sound(kept.step.owner, number)
        return None if sound is None else sound.snapshot.before_step

    bench = kept.bench()
    with shelf.examining(kept):
        checked = guard.optional(partial(confirm.with_checks, bench, earlier), bench.trace)
    kept.amend(checked, kept.birth)


def arrival(trace: Trace) -> int | None:
    """The number of the first harmful birth, if it is a value with which the batch arrived."""
    first = min(trace.harmful_births, default=None)
    return first if first is not None and trace.births[first].source == "input" else None


def tensor_named(dump_name: str, parts: dict[str, Any]) -> Array | None:
    """The tensor of the batch that a dump stands for, or is a part of."""
    for leaf in batch.leaves(parts):
        if dump_name == leaf.name or dump_name.startswith(f"{leaf.name}/"):
            is_ragged = isinstance(leaf.value, tf.RaggedTensor)
            array = batch.as_arrays(leaf.value.to_tensor() if is_ragged else leaf.value)
            return array if isinstance(array, np.ndarray) else None
    return None


def _into_pipeline(kept: Kept, parts: dict[str, Any], looking: Search, shelf: Shelf) -> Kept:
    """The same step, with the maps that made its bad value in front, if they can be found."""
    trace = kept.trace
    assert trace is not None
    if (number := arrival(trace)) is None:
        return kept
    birth = trace.births[number]
    tensor = tensor_named(trace.dumps[birth.dump].node_name, parts)
    rows = (birth.rows or ())[:_ROWS_MOST]
    if tensor is None or not rows or (places := looking.places(rows)) is None:
        return with_origin(kept, looking.doubt(), shelf)
    origins = Origins()
    each = [
        origins.of(lot.feeds(own), lot.is_complete, tensor[row])
        for row, (lot, own) in zip(rows, places, strict=True)
    ]
    keys = [origin.place if isinstance(origin, Origin) else origin for origin in each]
    lead = next((at for at, origin in enumerate(each) if origin is not SPREAD), 0)
    alike = [at for at, key in enumerate(keys) if key == keys[lead]]
    if len(alike) < len(rows):  # The others have faults of their own, or none.
        named = evidence_of([places[at] for at in alike])
        seen = birth.evidence and replace(birth.evidence, samples=named.samples, given=named.given)
        seen = seen and replace(seen, sources=named.sources)
        own = replace(birth, rows=tuple(rows[at] for at in alike), evidence=seen)
        kept.amend(_with_birth(trace, number, own), kept.birth)
    return with_origin(kept, each[lead], shelf)


def _with_birth(trace: Trace, number: int, birth: Birth) -> Trace:
    return replace(trace, births=(*trace.births[:number], birth, *trace.births[number + 1 :]))


def with_origin(kept: Kept, origin: Origin | Unknown | None, shelf: Shelf) -> Kept:
    """The same step, replayed from the maps in which its bad value was born, if any made it."""
    plain = kept.trace
    assert plain is not None
    if origin is None or (number := arrival(plain)) is None:
        return kept
    known = plain.births[number]
    seen = known.evidence or Evidence()
    if isinstance(origin, Unknown):
        sentences = dict.fromkeys(filter(None, (seen.untraced, origin.sentence)))
        doubted = replace(seen, untraced=" ".join(sentences), may_be_computed=True)
        kept.amend(_with_birth(plain, number, replace(known, evidence=doubted)), kept.birth)
        return kept
    longer = kept.run_by(WithMaps(kept.executable, origin.run, number))
    trace = longer.find_origin(shelf.room_for_values())
    added = sum(birth.dump < origin.dump_count for birth in trace.births)
    if len(trace.births) != added + len(plain.births):
        return kept  # A fresh draw has changed what the step does.

    named = Evidence(seen.samples, sources=seen.sources, given=seen.given, untraced=seen.untraced)
    swapped = tuple(check for check in known.checks or () if check.claim == "sample")
    births = [  # Bad statistics spoil every record, so they name none.
        birth
        if birth.source == "variable"
        else replace(
            birth, rows=known.rows, evidence=named, checks=swapped if birth.trail else None
        )
        for birth in trace.births[:added]
    ]
    births += [
        replace(birth, rows=old.rows, evidence=old.evidence, checks=old.checks)
        for birth, old in zip(trace.births[added:], plain.births, strict=True)
    ]
    strays = zip(trace.index_faults[::-1], plain.index_faults[::-1], strict=False)
    faults = tuple(
        replace(fault, evidence=old.evidence, checks=old.checks) for fault, old in strays
    )[::-1]
    dumps = (*map(_as_input, trace.dumps[: origin.dump_count]), *trace.dumps[origin.dump_count :])
    notes = (*trace.notes, origin.note) if origin.note else trace.notes
    joined = replace(trace, dumps=dumps, births=tuple(births), index_faults=faults, notes=notes)
    longer.amend(joined, kept.birth)
    with shelf.examining(longer):
        checked = guard.optional(partial(_with_checks_in_maps, joined, origin, added), joined)
    longer.amend(checked, kept.birth)
    return longer


def _with_checks_in_maps(joined: Trace, origin: Origin, birth_count: int) -> Trace:
    """The trace with experiments on what was born in the maps, run on the maps alone."""
    maps, record, draws, result = origin.run
    harm = Harm("output", "", joined.dumps[result].summary.nan > 0, result)
    own = Trace(joined.dumps[: origin.dump_count], joined.births[:birth_count], (harm,))
    checked = confirm.with_checks(Bench(maps, record, trace=own, known=draws), lambda number: None)
    return replace(joined, births=(*checked.births, *joined.births[birth_count:]))


def _as_input(dump: Dump) -> Dump:
    """A dump of a map in the phase `input`. Its replay has it as forward, for the trail's sake."""
    node = dump.node
    if node.phase != "input":
        node = replace(node, phase="input", layer_path=None, in_map=True)
    elif node.op_type != "Placeholder":  # A parser gives what the record holds.
        node = replace(node, name=f"{RECORD}/{node.name}")
    return replace(dump, node=node)
