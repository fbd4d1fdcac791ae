"""Which ops the filter box and its chips let through."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from tfinspect.inspector.outline import Item, Outline


@dataclass(frozen=True, slots=True)
class Filter:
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
    items: set[Item]
    """The matching ops, and the groups around them."""
    count: int
    hidden: int
    """Further matches that are bookkeeping."""
    error: str | None


def apply(wanted: Filter, outline: Outline, at_fault: set[Item]) -> Matches:
    error = None
    try:
        search = _search(wanted.text.strip())
    except (re.error, OverflowError, RecursionError) as problem:
        search, error = None, f"Not a valid regular expression: {problem}."
    ops = outline.ops
    if wanted.phases:
        ops = [op for op in ops if op.phase in wanted.phases]
    if wanted.non_finite:
        ops = [op for op in ops if op.nan or op.inf]
    if search is not None:
        ops = [op for op in ops if search(op.words)]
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


def _search(text: str) -> Callable[[str], object] | None:
    if len(text) > 2 and text.startswith("/") and text.endswith("/"):
        return re.compile(text[1:-1], re.IGNORECASE | re.MULTILINE).search
    lowered = text.lower()
    return (lambda words: lowered in words) if text else None
