"""A change to the user's source that was tried on the step that failed."""

from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import NamedTuple

from tfinspect.record.node import Site
from tfinspect.record.printing import printable


@dataclass(frozen=True, repr=False)
class Edit:
    """Whole lines of one file or notebook cell, and what to write in their place."""

    file: str
    line: int
    """The first line that changes, from 1."""
    before: str
    after: str
    checked: str
    """What was tried with the edit in place, and what the edit gives up, if anything."""
    cell: int | None = None
    """The execution count of the notebook cell, if `file` is one."""

    @property
    def diff(self) -> list[tuple[str, str]]:
        """Each line with its sign: `-` if it goes, `+` if it comes, and a space if it stays."""
        old, new = self.before.split("\n"), self.after.split("\n")
        lines: list[tuple[str, str]] = []
        for tag, i, i_end, j, j_end in SequenceMatcher(None, old, new, False).get_opcodes():
            if tag == "equal":
                lines += ((" ", line) for line in old[i:i_end])
            else:
                lines += (("-", line) for line in old[i:i_end])
                lines += (("+", line) for line in new[j:j_end])
        return lines

    def __str__(self) -> str:
        place = f"{Site(self.file, self.line, '', self.cell)}:"
        return printable("\n".join([place, *map("".join, self.diff), self.checked]))

    __repr__ = __str__


class FixSearch(NamedTuple):
    """What a search for a fix came to: an edit, or the reason why there is none."""

    edit: Edit | None = None
    reason: str | None = None


class NoFixError(Exception):
    """Ends a search for a fix. The message is the reason, as the user reads it."""
