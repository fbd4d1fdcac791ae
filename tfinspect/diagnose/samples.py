"""The samples behind the errors: those of one step, or all that a scan found."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from tfinspect.diagnose import faults, words
from tfinspect.diagnose.origin import IsIgnored
from tfinspect.record import Evidence, Finding, NotKeptError, Step
from tfinspect.record.scan import BadSample, Tally

if TYPE_CHECKING:
    import pandas as pd


def scan_errors(steps: Sequence[Step], is_ignored: IsIgnored) -> list[Finding]:
    """An error for each place at which the steps of a scan failed, with all its samples."""
    first: dict[Hashable, Finding] = {}
    tallies: dict[Hashable, dict[int, Tally]] = defaultdict(dict)
    for step in steps:
        own = (
            [t for t in step.owner.scan.tallies if t.order == step.order] if step.owner.scan else []
        )
        for tally in own:
            for finding, blame in faults.errors(step, is_ignored):
                birth = blame and step.trace.births[blame.birth]
                is_missing_value = bool(birth and birth.source == "input" and birth.nan)
                where = finding.dump and finding.dump.node.place
                place = finding.kind, where, finding.cause is None, is_missing_value
                first.setdefault(place, with_sources(finding))
                tallies[place][tally.order] = tally
    return [_with_tallies(first[place], list(tallies[place].values())) for place in first]


def _with_tallies(finding: Finding, tallies: Sequence[Tally]) -> Finding:
    """The same error, with all the samples and batches that the scan found it in."""
    assert finding.recorded is not None
    call = finding.recorded.owner
    rows = call.scan.rows if call.scan else 0
    found = {(one.sample, one.source): one for tally in tallies for one in tally.samples}
    # Bad weights fail with any sample, so those of the same batch have an error of their own.
    bad = (
        []
        if finding.phase == "weights"
        else sorted(found.values(), key=lambda one: one.sample or 0)
    )
    numbers = tuple(one.sample for one in bad if one.sample is not None)
    sources = tuple(one.source for one in bad if one.source is not None)
    columns = tuple(dict.fromkeys(column for one in bad for column in one.columns))
    sentences = [finding.message]
    if bad:
        which = words.listed("", numbers or sources)
        sentences.append(f"The scan found this in {len(bad):,} of {rows:,} samples: {which}.")
    if whole := sum(tally.whole_batches for tally in tallies):
        sentences.append(
            f"In {whole:,} of {call.step_count:,} batches it could be put down to no single sample."
        )
    return replace(
        finding,
        message=" ".join(sentences),
        count=sum(tally.batches for tally in tallies),
        samples=numbers or None,
        sources=sources if sources and len(sources) == len(bad) else None,
        columns=columns or None,
        bad_samples=tuple(bad),
    )


def evidence_of(finding: Finding) -> Evidence | None:
    """What the user's data says about the rows of an error."""
    if finding.recorded is None or finding.dump is None:
        return None
    trace, index = finding.recorded.trace, finding.dump.index
    own = [fault.evidence for fault in trace.index_faults if fault.dump == index]
    own += [birth.evidence for birth in trace.births if birth.dump == index]
    known = [evidence for evidence in own if evidence is not None]
    return next((one for one in known if one.samples == finding.samples), next(iter(known), None))


def with_sources(finding: Finding) -> Finding:
    """The same error, with the names that the owner knows its samples by, or why none are known."""
    evidence = evidence_of(finding)
    if evidence is None:
        return finding
    is_named = bool(finding.rows) and finding.samples == evidence.samples
    sources = (evidence.sources or evidence.labels) if is_named else None
    sentences = [finding.message, evidence.untraced]
    if sources and evidence.sources:
        more = f", and {len(sources) - 1:,} more" if sources[1:] else ""
        sentences.insert(1, f"Source: {sources[0]}{more}.")
    finding = replace(finding, sources=sources, message=" ".join(filter(None, sentences)))
    if not evidence.may_be_computed:
        return finding
    why = "not known: the value was either in a record or made by a map of the pipeline."
    fix = "look at the records that tfinspect.scan lists, and at what each map gives for them."
    return replace(finding, cause=None, why=why, fix=fix)


def in_order(errors: Iterable[Finding]) -> list[tuple[BadSample, Finding]]:
    """Each bad sample with its error, by the sample's number."""
    found = ((one, error) for error in errors for one in _bad_samples(error))
    return sorted(found, key=lambda pair: pair[0].sample or 0)


def to_frame(errors: Iterable[Finding]) -> pd.DataFrame:
    try:
        import pandas as pd
    except ImportError as error:
        raise ImportError("bad_samples() needs pandas: pip install pandas") from error

    found = in_order(errors)
    numbers = [one.sample for one, _ in found]
    return pd.DataFrame(
        {
            "sample": pd.Series(numbers, dtype="Int64" if None in numbers else "int64"),
            "source": pd.Series([one.source for one, _ in found], dtype=object),
            "column": pd.Series([next(iter(one.columns), None) for one, _ in found], dtype=object),
            # An object column can tell a value that is NaN from none at all.
            "value": pd.Series(
                values := [one.value for one, _ in found],
                dtype=object if None in values else "float64",
            ),
            "finding": pd.Series([error for _, error in found], dtype=object),
        }
    )


def _bad_samples(error: Finding) -> tuple[BadSample, ...]:
    """The samples of an error, each with its source, its columns and its value."""
    if error.bad_samples or not error.samples:
        return error.bad_samples
    sources = error.sources or (None,) * len(error.samples)
    cells = _cells(error) or [((), None)] * len(error.samples)
    return tuple(
        BadSample(sample, source, *cell)
        for sample, source, cell in zip(error.samples, sources, cells, strict=False)
    )


def _cells(error: Finding) -> list[tuple[tuple[int | str, ...], float | None]] | None:
    """Each faulty row's columns and value, read from the batch, since rows may differ in it."""
    evidence = evidence_of(error)
    if evidence is None or evidence.value is None or not (error.recorded and error.rows):
        return None
    columns = evidence.columns or ()
    if len(error.rows) == 1:
        return [(columns, evidence.value)]
    values: list[float | None] = [None] * len(error.rows)
    parts = (d for d in error.recorded.dumps if d.phase == "input" and d.node_name == evidence.part)
    with contextlib.suppress(NotKeptError, StopIteration):
        rows = next(parts).get_tensor()[list(error.rows)].reshape(len(error.rows), -1)
        holds_it = np.isclose(rows.astype(np.float64), evidence.value, atol=0, equal_nan=True)
        if len(columns) <= 1 and holds_it.any():
            values = rows[:, holds_it.sum(axis=0).argmax()].astype(np.float64).tolist()
    return [(columns if len(columns) == 1 else (), value) for value in values]
