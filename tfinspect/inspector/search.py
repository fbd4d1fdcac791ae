"""The search for all bad samples: a scan of the data of a run's faulty call."""

from tfinspect import diagnose, history
from tfinspect.diagnose.samples import bad_samples
from tfinspect.inspector import kernel
from tfinspect.inspector.text import Json, plural
from tfinspect.inspector.verdict import describe, may_blame_samples, place
from tfinspect.record import Finding, Step
from tfinspect.record.printing import number
from tfinspect.record.scan import BadSample, ScanProgress
from tfinspect.run import Run

_MOST_ROWS = 500


class Search:
    """One thread scans, while others read how far it has got, or cancel it."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.progress: ScanProgress | None = None
        """`None` unless a scan is running."""
        self.scans = 0
        """How many have given a table."""
        self._table: Json | None = None
        self._cancelled = False

    def describe(self) -> Json:
        own, progress = is_scan(self._run), self.progress
        return {
            "possible": self._faulty_step() is not None,
            "progress": progress
            and {"batches": progress.batches, "total": progress.total, "bad": progress.bad_samples},
            # It changes whenever the table does.
            "table": f"{self._run.ignored}" if own and not self._run.source.active else self.scans,
        }

    def table(self) -> Json | None:
        """A run that is a scan has its own."""
        return _table(self._run) if is_scan(self._run) else self._table

    def scan(self) -> None:
        step, latest = self._faulty_step(), history.last()
        if step is None:
            raise RuntimeError(
                "The model or its data is no longer at hand. Call tfinspect.scan(model, x, y)."
            )
        self._cancelled, self.progress = False, ScanProgress(0, None, 0)
        try:
            self._table = _table(self._run.source.scan(step, self._note))
            self.scans += 1
        finally:
            # The scan is a run too, but a click must not change what `last()` means.
            if latest is not None and latest is not history.last():
                history.add(latest)
            self.progress = None

    def cancel(self) -> None:
        self._cancelled = True

    def _note(self, progress: ScanProgress) -> bool:
        self.progress = progress
        return not self._cancelled

    def _faulty_step(self) -> Step | None:
        """The step whose call's data can be scanned, if a sample may be to blame."""
        source, lead = self._run.source, self._run.lead
        if lead is None or lead.recorded is None or source.active:
            return None
        return lead.recorded if may_blame_samples(lead) and source.can_scan(lead.recorded) else None


def is_scan(run: Run) -> bool:
    return any(call.scan for call in run.calls)


def _table(scan: Run) -> Json:
    errors = scan.known_errors
    found = [(one, error) for error in errors for one in bad_samples(error)]
    found.sort(key=lambda pair: pair[0].sample or 0)
    key = history.number_of(scan)
    places = {id(error): _place(error, scan) for error in errors}
    return {
        "summary": _summary(scan, len({(one.sample, one.source) for one, _ in found})),
        "unwatched": " ".join(scan.unwatched),
        "rows": [_row(one, places[id(error)]) for one, error in found[:_MOST_ROWS]],
        "more": max(0, len(found) - _MOST_ROWS),
        "python": key and f"{kernel.package_name()}.history.recent()[{key}].bad_samples()",
    }


def _summary(scan: Run, bad: int) -> str:
    results = [call.scan for call in scan.calls if call.scan]
    rows = sum(result.rows for result in results)
    count = plural(bad, "bad sample") if bad else "No bad sample"
    sentences = [f"{count} among {rows:,}, on the weights that the model had at the scan."]
    if whole := sum(tally.whole_batches for result in results for tally in result.tallies):
        batches = "1 batch" if whole == 1 else f"{whole:,} batches"
        sentences.append(f"{batches} failed with no single sample to blame.")
    return " ".join(filter(None, [*sentences, *map(diagnose.outcome, scan.calls)]))


def _place(error: Finding, scan: Run) -> str:
    """Not its title, which is that of the first sample only."""
    otherwise = "Arrives with the batch" if error.phase == "input" else "Origin unknown"
    return place(describe(error, scan)) or otherwise


def _row(one: BadSample, error: str) -> Json:
    return {
        "sample": one.sample,
        "source": one.source,
        "column": ", ".join(map(str, one.columns)) or None,
        "value": None if one.value is None else number(one.value),
        "error": error,
    }
