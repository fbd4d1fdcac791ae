"""Collect the dumps of one replay, and keep values within a budget."""

import ctypes
import platform
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tfinspect.record import Array, Birth, Dump, Harm, IndexFault, Node, Step, Summary, Trace
from tfinspect.record.ops import facts_of

DUMPS_MOST = 200_000
"""Past this many dumps in a step, a loop keeps only its first, last and faulty iterations."""
_ITERATIONS_KEPT = 8
_FAULTY_ITERATIONS_KEPT = 64
_TRIM_EVERY = 128 << 20
_trim = ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None


class Draft(NamedTuple):
    """A dump while its replay is running. `inputs` are serials."""

    node: Node
    slot: int
    iterations: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str
    summary: Summary
    inputs: tuple[int, ...]
    births: tuple[int, ...]


class Recorder:
    """Collects the dumps, births and notes of one replay.

    Until the replay is over, a dump is known by its serial: its place among all that ran. A long
    loop leaves some out, so that may differ from its index in the trace.
    """

    def __init__(self, budget: int, wanted: int | None = None) -> None:
        """With `wanted`, keep that serial's value and those after it, until the budget is full."""
        self.drafts: dict[int, Draft] = {}
        self.births: list[Birth] = []
        self.index_faults: list[IndexFault] = []
        self.notes: list[str] = []
        self.values: OrderedDict[int, Array] = OrderedDict()
        self.serial = 0
        self.done = False
        self._budget, self._wanted, self._bytes = budget, wanted, 0
        self._origin_seen = False
        self._faulty_kept = 0

    def add(self, draft: Draft, array: Array | None) -> None:
        self.drafts[self.serial] = draft
        if array is not None:
            self._keep(array, draft.summary.nan > 0)
        self.serial += 1

    def _keep(self, array: Array, nan: bool) -> None:
        if self._wanted is not None:
            if self.serial < self._wanted:
                return
            self.done = self.serial > self._wanted and self._bytes + array.nbytes > self._budget
            if self.done:
                return
        elif array.nbytes > self._budget:
            return
        elif self._origin_seen:
            if self._bytes + array.nbytes > self._budget:
                return
        else:
            # Until a NaN shows, the newest values are the ones nearest to it. Half stays free.
            self._origin_seen = nan
            room = self._budget // 2 if nan else self._budget
            while self.values and self._bytes + array.nbytes > room:
                self._bytes -= self.values.popitem(last=False)[1].nbytes
        self.values[self.serial] = array
        self._bytes += array.nbytes

    def non_finite_behind(self, serials: Sequence[int]) -> list[int]:
        """The non-finite dumps that a condition tests, through comparisons and counts."""
        found, seen, pending = [], set(), list(serials)
        while pending:
            if (serial := pending.pop()) in seen or (draft := self.drafts.get(serial)) is None:
                continue
            seen.add(serial)
            facts = facts_of(draft.node.op_type)
            counts = facts.passes == "sum" and facts.flow == "reduce"
            copies = facts.same_values or facts.passes == "copy"
            if draft.births:
                found.append(serial)
            elif counts or copies or (draft.dtype == "bool" and not draft.node.bookkeeping):
                pending.extend(draft.inputs)
        return found

    def settle_births(self, narrowed: Mapping[int, Birth], harms: Iterable[Harm]) -> None:
        """Describe each harmful birth by the elements that did the harm.

        An op in a loop may fail once for each row. The first of those births gets all the rows.
        """
        self.births[:] = [narrowed.get(number, birth) for number, birth in enumerate(self.births)]
        held = (h.births or self.drafts[h.dump].births for h in harms if h.dump in self.drafts)
        reached = {number for births in held for number in births}
        turns = defaultdict(list)
        for number in sorted(reached.union(*(self.births[n].parents for n in reached))):
            birth = self.births[number]
            draft = self.drafts[birth.dump]
            if birth.rows and birth.source == "op" and (draft.iterations or not birth.rows[1:]):
                turns[draft.node.place, draft.node.replica, birth.nan].append(number)
        for first, *later in turns.values():
            rows = {row for number in (first, *later) for row in self.births[number].rows or ()}
            self.births[first] = replace(self.births[first], rows=tuple(sorted(rows)))

    @property
    def crowded(self) -> bool:
        return len(self.drafts) > DUMPS_MOST

    def skip_iteration(self, serials: range, births: range, loop: str) -> None:
        """Forget one iteration of a loop, unless something went wrong in it."""
        faulty = births or any(fault.dump in serials for fault in self.index_faults)
        if faulty and self._faulty_kept < _FAULTY_ITERATIONS_KEPT:
            self._faulty_kept += 1
            return
        born = {self.births[birth].dump for birth in births}
        born.update(fault.dump for fault in self.index_faults)
        for serial in serials:
            draft = self.drafts.get(serial)
            if draft is not None and serial not in born and draft.node.variable is None:
                del self.drafts[serial]
                if serial != self._wanted and (array := self.values.pop(serial, None)) is not None:
                    self._bytes -= array.nbytes
        self.note(
            f"The step has more than {DUMPS_MOST:,} dumps, so loop {loop} keeps only its first "
            "and last iterations and those in which a fault was born."
        )

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def trace(self, step: Step, harms: Iterable[Harm], rewritten: bool) -> Trace:
        """The finished record, with indexes in the place of serials. It uses up the drafts."""
        index = {serial: position for position, serial in enumerate(self.drafts)}

        is_whole = len(index) == self.serial

        def kept(serials: tuple[int, ...]) -> tuple[int, ...]:
            return serials if is_whole else tuple(index[s] for s in serials if s in index)

        # With one object freed for each that is made, the garbage collector stays asleep.
        dumps = tuple(
            Dump(step, position, *draft[:6], kept(draft.inputs), draft.births)
            for position, draft in enumerate(map(self.drafts.pop, index))
        )
        return Trace(
            dumps,
            tuple(replace(birth, dump=index[birth.dump]) for birth in self.births),
            tuple(replace(harm, dump=index[harm.dump]) for harm in harms if harm.dump in index),
            tuple(replace(fault, dump=index[fault.dump]) for fault in self.index_faults),
            rewritten,
            tuple(self.notes),
        )


class LoopRecord:
    """Counts the iterations of one run of a loop, and forgets middle ones if there are too many."""

    def __init__(self, recorder: Recorder, name: str) -> None:
        self._recorder, self._name = recorder, name
        self.count = 0
        self._recent: deque[tuple[range, range]] = deque()
        self._marks = recorder.serial, len(recorder.births), len(recorder.index_faults)

    def end_iteration(self) -> tuple[range, bool]:
        """The serials of the iteration that has just run, and whether a fault was born in it."""
        recorder, before = self._recorder, self._marks
        self._marks = recorder.serial, len(recorder.births), len(recorder.index_faults)
        serials, births, strays = map(range, before, self._marks)
        self.count += 1
        if self.count > _ITERATIONS_KEPT:
            self._recent.append((serials, births))
        while recorder.crowded and len(self._recent) > _ITERATIONS_KEPT:
            recorder.skip_iteration(*self._recent.popleft(), self._name)
        return serials, bool(births or strays)


def trim_heap_for(size: int) -> None:
    """Hand freed memory back to the system, around work on this many bytes.

    For a small piece of work it is not worth the page faults that follow.
    """
    if size > _TRIM_EVERY and _trim is not None:
        _trim(0)


class Heap:
    """Hands freed memory back to the system now and then during a replay.

    glibc keeps what each thread frees for that thread, and a replay runs on another one than the
    real step. Without this, its peak would come on top of the real step's.
    """

    def __init__(self) -> None:
        self._allocated = 0

    def note(self, size: int) -> None:
        self._allocated += size
        trim_heap_for(self._allocated)
        if self._allocated > _TRIM_EVERY:
            self._allocated = 0
