"""The tree of one step as a list of rows: what is filtered, unfolded, selected and marked.

`outline.py` builds the nesting once for each step. This module holds what the user has done to it.
"""

import math
import time
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass

from tfinspect.diagnose.words import counted
from tfinspect.inspector import text
from tfinspect.inspector.outline import Item, Outline
from tfinspect.inspector.text import Json
from tfinspect.record import Dump, Finding

_REGEX_SECONDS = 0.5
_MOST_REPEATS = 20_000


@dataclass(frozen=True, slots=True)
class Filter:
    """What the filter box and its chips say."""

    text: str = ""
    non_finite: bool = False
    phases: tuple[str, ...] = ()
    bookkeeping: bool = False

    @property
    def unfolds(self) -> bool:
        """Whether it searches for ops, so that every match should be in sight."""
        return bool(self.text.strip()) or self.non_finite


@dataclass(frozen=True, slots=True)
class Matches:
    """What a filter lets through."""

    items: set[Item]
    """The matching ops, and the groups around them."""
    count: int
    hidden: int
    """Further matches that are bookkeeping."""
    error: str | None
    """Why the regular expression could not be used."""


class Tree:
    """One step's outline as the user sees it: the cursor, the folds, the filter and the marks.

    The cursor is a row, and `selected` is the dump in the tensor pane. They differ on a layer's
    row, which stands for its output, and on a loop's, which stands for one iteration.
    """

    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        self.cursor: Item | None = None
        self.selected: Dump | None = None
        self._filter = Filter()
        self._origin: Dump | None = None
        self.carriers: frozenset[int] = frozenset()
        """The indexes of the dumps that carried the value from the origin to the harm."""
        self.trail: dict[int, tuple[int, ...]] = {}
        """The unfit element of each dump on the trail, from the source to the origin."""
        self._carrying: set[Item] = set()
        self._on_trail: set[Item] = set()
        # Folds made during a search are kept apart, so that clearing it brings the old ones back.
        self._open: set[Item] = set()
        self._flipped_in_search: set[Item] = set()
        self._pinned: set[Item] = set()
        """A bookkeeping op that a link has led to, which is shown although the others are not."""
        self._matches: Matches | None = None
        self._rows: list[Item] | None = None

    @property
    def matches(self) -> Matches:
        if self._matches is None:
            self._matches = _apply_filter(
                self._filter, self.outline, self._carrying | self._on_trail | self._pinned
            )
        return self._matches

    @property
    def rows(self) -> list[Item]:
        """The rows that are neither filtered out nor folded away, from top to bottom."""
        if self._rows is None:
            self._rows = []
            self._flatten(self.outline.roots, self._rows)
        return self._rows

    def set_filter(self, wanted: Filter) -> None:
        if wanted != self._filter:
            self._filter, self._matches, self._rows = wanted, None, None
            self._flipped_in_search = set()
            self._open.update(r for r in self.outline.roots if r.phase in wanted.phases)
            if self.cursor is not None:
                self._open.update(list(self.cursor.lineage())[1:])

    def mark(self, finding: Finding | None) -> None:
        """Highlight a finding's origin, the trail that led there, and the way on to the harm."""
        origin, carriers = (finding.dump, finding.carriers) if finding else (None, frozenset[int]())
        hops = zip(finding.trail, finding.elements, strict=True) if finding else ()
        trail = {dump.index: element for dump, element in hops}
        if origin is self._origin and (carriers, trail) == (self.carriers, self.trail):
            return
        self._origin, self.carriers, self.trail = origin, carriers, trail
        own = {origin.index} if origin else set()
        self._carrying = self._rows_around(carriers | own)
        self._on_trail = self._rows_around(trail.keys() - own)
        self._matches = self._rows = None

    def fold(self, item: Item, opened: bool) -> None:
        if self._is_open(item) != opened:
            flipped = self._flipped_in_search if self._filter.unfolds else self._open
            flipped ^= {item}
            self._rows = None

    def choose(self, item: Item) -> None:
        """Move the cursor to a row, and select the dump that stands for it."""
        self.cursor = item
        if item.kind != "phase" and item.dumps:
            self.selected = self._representative(item)

    def reveal(self, dump: Dump) -> bool:
        """Select a dump and unfold the way to it. False if the filter hides it."""
        op = self.outline.item_of[dump.index]
        self.selected = dump
        self.cursor = op.iterations()[op.dumps.index(dump)] if self._shows_loop(op) else op
        if dump.node.bookkeeping:
            self._pinned, self._matches, self._rows = {op}, None, None
        for group in list(op.lineage())[1:]:
            self.fold(group, True)
        return op in self.matches.items

    def return_to(self, group: Item) -> None:
        """Put the cursor on a layer's row, which may have been that of another step's tree."""
        if item := self.outline.groups.get((group.phase, group.path)):
            self.choose(item)
            for around in list(item.lineage())[1:]:
                self.fold(around, True)

    def position(self) -> int | None:
        """The cursor's row, or that of the group it is folded into."""
        for item in self.cursor.lineage() if self.cursor else ():
            if item in self.rows:
                return self.rows.index(item)
        return None

    def find(self, key: str) -> Item | None:
        return next((item for item in self.rows if item.key == key), None)

    def describe(self, start: int, stop: int, is_ignored: Callable[[str], bool]) -> list[Json]:
        """The rows from `start` to `stop`, as the view draws them."""
        places: dict[Item | None, dict[Item, int]] = {}
        described = []
        for item in self.rows[start:stop]:
            if item.parent not in places:
                siblings = self._children(item.parent) if item.parent else self._roots()
                places[item.parent] = {sibling: n for n, sibling in enumerate(siblings, 1)}
            place = places[item.parent]
            origin = self._origin is not None and self._origin in item.dumps
            described.append(
                {
                    "key": item.key,
                    "kind": item.kind,
                    "label": item.label,
                    "detail": self._detail(item),
                    "name": item.dumps[0].tensor_name if item.kind == "op" else item.path,
                    "level": len(list(item.lineage())),
                    "position": place[item],
                    "siblings": len(place),
                    "open": self._is_open(item) if self._can_open(item) else None,
                    "badges": _badges(item),
                    "origin": origin and item.kind in ("op", "iteration"),
                    "carrier": _is_marked(item, self._carrying, self.carriers),
                    "trail": self._part_in_trail(item),
                    "ignored": item.path is not None and is_ignored(item.path),
                }
            )
        return described

    def _flatten(self, items: list[Item], rows: list[Item]) -> None:
        shown = self.matches.items
        for item in items:
            if item in shown:
                rows.append(item)
                if item.kind != "op":
                    if self._is_open(item):
                        self._flatten(item.children, rows)
                elif len(item.dumps) > 1 and self._is_open(item):
                    rows.extend(self._children(item))

    def _roots(self) -> list[Item]:
        return [root for root in self.outline.roots if root in self.matches.items]

    def _children(self, item: Item) -> list[Item]:
        if item.kind == "op":
            return [i for i in item.iterations() if i.nan or i.inf or not self._filter.non_finite]
        shown = self.matches.items
        return [child for child in item.children if child in shown]

    def _can_open(self, item: Item) -> bool:
        if item.kind == "op":
            return len(item.dumps) > 1
        return any(child in self.matches.items for child in item.children)

    def _is_open(self, item: Item) -> bool:
        if self._filter.unfolds:
            return (item.kind != "op") != (item in self._flipped_in_search)
        return item in self._open

    def _shows_loop(self, op: Item) -> bool:
        return len(op.dumps) > 1 and self._is_open(op)

    def _rows_around(self, dumps: Iterable[int]) -> set[Item]:
        return {item for index in dumps for item in self.outline.item_of[index].lineage()}

    def _part_in_trail(self, item: Item) -> str | None:
        if not self._on_trail or not _is_marked(item, self._on_trail, self.trail):
            return None
        source = next(iter(self.trail))
        is_source = item.kind in ("op", "iteration") and any(d.index == source for d in item.dumps)
        return "source" if is_source else "trail"

    def _representative(self, item: Item) -> Dump:
        """The dump that a row selects. A folded loop has many, and the first of these wins: the
        selected one, a marked one, that of the iteration in view, the first non-finite one."""
        now = self.selected
        tests: tuple[Callable[[Dump], bool], ...] = (
            lambda d: d is now,
            lambda d: d is self._origin,
            lambda d: d.index in self.trail,
            lambda d: bool(now and (d.node.loop, d.iterations) == (now.node.loop, now.iterations)),
            lambda d: d.summary.non_finite > 0,
        )
        return next((dump for test in tests for dump in item.dumps if test(dump)), item.dumps[0])

    def _detail(self, item: Item) -> str:
        """The grey text after a row's label: its shape and dtype, or what it holds."""
        if item.kind == "phase":
            ruined = sum(harm.role == "weight" for harm in self.outline.trace.harms)
            if item.phase == "update" and ruined:
                return f"{counted(ruined, 'weight')} ruined"
            return counted(item.ops, "tensor" if item.phase in ("input", "weights") else "op")
        if item.kind == "layer":
            forward = item.phase == "forward" and item.dumps
            size = text.shape(item.dumps[0].shape) if forward else counted(item.ops, "op")
            return " · ".join(
                filter(None, (self.outline.step.owner.layers.get(item.path or ""), size))
            )
        dump = item.dumps[0]
        parts = [f"{text.shape(dump.shape)} {text.short_type(dump.dtype)}"]
        if item.kind == "op":
            node = dump.node
            parts += [
                counted(len(item.dumps), "iteration") if len(item.dumps) > 1 else "",
                node.variable if node.variable and node.variable != item.label else "",
                f"gradient of {node.forward_op}" if node.forward_op else "",
                "" if node.replica is None else f"replica {node.replica}",
            ]
        return " · ".join(filter(None, parts))


def _is_marked(item: Item, rows: set[Item], dumps: Container[int]) -> bool:
    return item.dumps[0].index in dumps if item.kind == "iteration" else item in rows


def _badges(item: Item) -> list[str]:
    """An op has its counts and a layer those of its output. Other groups say what is inside."""
    counted = item.kind in ("op", "iteration") or (item.kind, item.phase) == ("layer", "forward")
    badges = text.badges(item.dumps) if counted else []
    if item.nan and not (badges and badges[0].startswith("NaN")):
        return ["NaN", *badges]
    return badges or (["∞"] if item.inf else [])


def _apply_filter(wanted: Filter, outline: Outline, at_fault: set[Item]) -> Matches:
    """The rows that a filter lets through. Bookkeeping ops that are `at_fault` count as others."""
    ops = outline.ops
    if wanted.phases:
        ops = [op for op in ops if op.phase in wanted.phases]
    if wanted.non_finite:
        ops = [op for op in ops if op.nan or op.inf]
    text, error = wanted.text.strip(), None
    if len(text) > 2 and text.startswith("/") and text.endswith("/"):
        ops, error = _search(text[1:-1], ops)
    elif text:
        for word in text.lower().split():
            ops = [op for op in ops if word in op.words]
    matched = len(ops)
    if not wanted.bookkeeping:
        ops = [op for op in ops if not op.dumps[0].node.bookkeeping or op in at_fault]
    items = set(ops)
    for parent in {op.parent for op in ops}:
        items.update(parent.lineage() if parent else ())
    if not wanted.unfolds:
        # A layer that only reshapes constants still has a switch to offer.
        groups = outline.groups.values()
        items.update(g for g in groups if not wanted.phases or g.phase in wanted.phases)
    return Matches(items, len(ops), matched - len(ops), error)


def _search(expression: str, ops: list[Item]) -> tuple[list[Item], str | None]:
    """The ops that match a regular expression, or all of them and why it could not be used."""
    import regex  # Unlike `re`, it has a time limit, and lets other threads run.

    # Compiling has no time limit, and writes out each counted repeat.
    counts = regex.findall(r"\{\s*(\d+)", expression)
    if math.prod(max(1.0, float(count)) for count in counts) > _MOST_REPEATS:
        return ops, "This regular expression repeats too much. Use + or * in place of {n}."
    deadline = time.monotonic() + _REGEX_SECONDS
    try:
        pattern = regex.compile(expression, regex.IGNORECASE | regex.MULTILINE)
        return [op for op in ops if pattern.search(op.words, timeout=_seconds_left(deadline))], None
    except TimeoutError:
        return ops, "This regular expression takes too long. Avoid a repeat inside a repeat."
    except (regex.error, OverflowError, RecursionError, ValueError) as problem:
        return ops, f"Not a valid regular expression: {problem}."


def _seconds_left(deadline: float) -> float:
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        raise TimeoutError
    return seconds
