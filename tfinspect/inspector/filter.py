"""Which ops the filter box and its chips let through."""

import math
import time
from dataclasses import dataclass

from tfinspect.inspector.outline import Item, Outline

_SECONDS = 0.5
_MOST_REPEATS = 20_000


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
    ops = outline.ops
    if wanted.phases:
        ops = [op for op in ops if op.phase in wanted.phases]
    if wanted.non_finite:
        ops = [op for op in ops if op.nan or op.inf]
    text, error = wanted.text.strip(), None
    if len(text) > 2 and text.startswith("/") and text.endswith("/"):
        ops, error = _search(text[1:-1], ops)
    elif text:
        ops = [op for op in ops if text.lower() in op.words]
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
    deadline = time.monotonic() + _SECONDS
    try:
        pattern = regex.compile(expression, regex.IGNORECASE | regex.MULTILINE)
        return [op for op in ops if pattern.search(op.words, timeout=_left(deadline))], None
    except TimeoutError:
        return ops, "This regular expression takes too long. Avoid a repeat inside a repeat."
    except (regex.error, OverflowError, RecursionError, ValueError) as problem:
        return ops, f"Not a valid regular expression: {problem}."


def _left(deadline: float) -> float:
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        raise TimeoutError
    return seconds
