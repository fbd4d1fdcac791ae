"""Put an edit into the running program for as long as one trace takes, and take it out again."""

import contextlib
import gc
import itertools
import linecache
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cached_property, partial
from types import CodeType, FunctionType
from typing import Any

from tfinspect.causes.edits.source import Proposal
from tfinspect.graph import sites
from tfinspect.record.edit import NoFixError

_numbers = itertools.count(1)


class Functions:
    """The user's function objects that are alive: methods, closures and lambdas too."""

    @cached_property
    def _by_file(self) -> dict[str, list[FunctionType]]:
        found = defaultdict(list)
        for each in gc.get_objects():
            if type(each) is FunctionType:
                found[each.__code__.co_filename].append(each)
        return found

    def names_in(self, file: str) -> Mapping[str, Any]:
        """The globals of a file's functions."""
        if not self._by_file.get(file):
            unless = ", or gc.freeze() has hidden them" if gc.get_freeze_count() else ""
            raise NoFixError(f"The functions of {file} are not loaded{unless}.")
        return self._by_file[file][-1].__globals__

    @property
    def files(self) -> list[str]:
        return [file for file in self._by_file if sites.is_users(file)]

    @contextlib.contextmanager
    def edited(self, proposal: Proposal) -> Iterator[None]:
        """Within the block, the program runs as if its source had the edit."""
        undo: list[Callable[[], object]] = []
        try:
            settings = proposal.attributes or self._new_code(proposal, undo)
            for owner, name, value in settings:
                undo.append(partial(setattr, owner, name, getattr(owner, name)))
                setattr(owner, name, value)
            yield
        finally:
            _finish(undo)

    def _new_code(
        self, proposal: Proposal, undo: list[Callable[[], object]]
    ) -> list[tuple[Any, str, Any]]:
        """The edited code for each function object that holds the edit, however deep."""
        script = proposal.script
        # AutoGraph caches by equal code. On other lines, this is never taken for the user's own.
        name, text = f"<edit {next(_numbers)} of {script.file}>", f"\n{proposal.text}"
        undo.append(partial(linecache.cache.pop, name, None))
        linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
        old, new = _functions_in(script.text, script.file), _functions_in(text, name)
        changed = {
            _looks(code): new[key]
            for key, code in old.items()
            if key in new and _content(code) != _content(new[key])
        }
        found = [
            (function, "__code__", code)
            for function in self._by_file[script.file]
            if (code := changed.get(_looks(function.__code__))) is not None
            and code.co_freevars == function.__code__.co_freevars
        ]
        if not found:
            raise NoFixError(
                "The function that ran is not the one in the source now. Run the code again first."
            )
        return found


def _finish(undo: list[Callable[[], object]]) -> None:
    """Undo everything, latest first. An interrupt waits until that is done."""
    try:
        while undo:
            undo[-1]()
            undo.pop()
    except KeyboardInterrupt:
        _finish(undo)
        raise


def _functions_in(text: str, file: str) -> dict[tuple[str, int], CodeType]:
    """The code of each function in a script, by its name and its place among its namesakes."""
    counts: dict[str, Iterator[int]] = defaultdict(itertools.count)
    found, pending = {}, [compile(text, file, "exec", dont_inherit=True)]
    for code in pending:
        found[code.co_qualname, next(counts[code.co_qualname])] = code
        pending += (value for value in code.co_consts if isinstance(value, CodeType))
    return found


def _looks(code: CodeType) -> Hashable:
    """Equal for a loaded function and its source. IPython compiles to slightly other bytecode."""
    ends = ((line or 0, column or 0) for _, line, _, column in code.co_positions())
    values = tuple(repr(value) for value in code.co_consts if not isinstance(value, CodeType))
    return code.co_qualname, code.co_firstlineno, max(ends), code.co_names, values


def _content(code: CodeType) -> Hashable:
    """What a function does, wherever in its file it stands."""
    values = (_content(v) if isinstance(v, CodeType) else repr(v) for v in code.co_consts)
    return code.co_code, code.co_names, code.co_varnames, tuple(values)
