"""Who wrote which variable: a step, a callback, or other code between the steps."""

import sys
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import tensorflow as tf

from tfinspect import stack
from tfinspect.execute.variables import Variables, Weights, non_finite
from tfinspect.graph import sites
from tfinspect.private import keras_private, tf_private
from tfinspect.record import Harm, Writer
from tfinspect.record.ops import facts_of

_STEPS_REMEMBERED = 1024


class _Write(NamedTuple):
    """The latest assignment to a variable from outside the steps."""

    writer: Writer
    after: int
    """The number of the step before it."""


class Ledger:
    """Accounts for what happens to one call's variables.

    Between steps it listens to the thread's eager ops, so that only the variables which something
    touched need to be read again. It is also told what each faulty step did. From both it can say,
    of a variable that is non-finite, whether code outside the steps is to blame.
    """

    def __init__(self, variables: Variables) -> None:
        self.is_listening = False
        self._variables, self._listener = variables, _Listener(self)
        self._last_step = -1
        self._touched: set[str] = set()
        self._wrote_other_array = False
        """Whether a variable that the steps do not use has got an array since the last one."""
        self._writes: dict[str, _Write] = {}
        self._bad_at_first: set[str] = set()
        self._ruined_at: dict[str, int] = {}
        """For each variable that a step made non-finite, the number of that step."""
        self._weights_ruined_at: int | None = None
        """The first step that did so to a trained variable."""
        self._gave_bad_results: deque[int] = deque(maxlen=_STEPS_REMEMBERED)

    # Listening.

    def listen(self, last_step: int) -> None:
        """Begin afresh, after a step."""
        self._touched, self._wrote_other_array = set(), False
        self._last_step, self.is_listening = last_step, True
        self._listener.plug_in()

    def pause(self) -> None:
        self.is_listening = False

    def resume(self) -> None:
        self.is_listening = True

    def close(self) -> None:
        self.pause()
        tf_private.remove_op_callback(self._listener)

    def hear(self, op_type: str, inputs: Sequence[Any]) -> None:
        """Take note of an eager op. A function that is handed a variable may write it."""
        if (access := facts_of(op_type).variable) == "read":
            return
        is_write = access == "write"
        for path in filter(None, map(self._variables.path_of, inputs)):
            self._touched.add(path)
            if is_write and self._variables[path].use.role != "metric":
                self._writes[path] = _Write(_writer(path), self._last_step)
        if is_write and self._variables.path_of(inputs[0]) is None:
            self._wrote_other_array |= bool(getattr(inputs[-1], "ndim", 0))

    # What the steps did.

    def note_bad_at_first(self, paths: Iterable[str]) -> None:
        """These were non-finite before the call first used them."""
        self._bad_at_first.update(paths)

    def note_harms(self, step: int, harms: Sequence[Harm]) -> None:
        for harm in harms:
            if harm.ruins:
                self._ruined_at.setdefault(harm.name, step)
            if harm.ruins and not harm.is_buffer and self._weights_ruined_at is None:
                self._weights_ruined_at = step
        if any(not harm.ruins and harm.role != "metric" for harm in harms):
            self._gave_bad_results.append(step)

    def note_undone(self, step: int) -> None:
        self._ruined_at = {path: at for path, at in self._ruined_at.items() if at < step}
        self._weights_ruined_at = None

    # Answers.

    @property
    def touched(self) -> frozenset[str]:
        """The variables that may have been written since the last step."""
        return frozenset(self._touched)

    @property
    def assigned(self) -> frozenset[str]:
        """Those of them that were surely written."""
        return self.touched.intersection(self._writes)

    @property
    def weights_were_used(self) -> bool:
        """Whether weights may have been written or copied since the last step.

        Not every read reaches an op callback, so any array that is assigned may be a copy.
        """
        uses = (self._variables[path].use for path in self._touched)
        return self._wrote_other_array or any(u.by_optimizer or u.role == "weight" for u in uses)

    def callback_of(self, path: str) -> str | None:
        """The class of the callback that last wrote a variable, if one did."""
        return self._writes[path].writer.callback if path in self._writes else None

    def writers(self, step: int) -> tuple[Writer, ...]:
        """What last wrote each variable from outside, as a step of this number would meet it."""
        return tuple(self._judged(write, step) for write in self._writes.values())

    def spoilt(self, step_count: int) -> tuple[Writer, ...]:
        """What wrote the variables that are non-finite now, though no step made them so."""
        paths = self._touched.union(self._writes).difference(self._bad_at_first, self._ruined_at)
        uses = {path: self._variables[path].use for path in sorted(paths)}
        bad = non_finite(self._variables.read(p for p, use in uses.items() if not use.by_metric))
        unseen = _Write(Writer(""), self._last_step)
        return tuple(
            replace(self._judged(self._writes.get(path, unseen), step_count), variable=path)
            for path, nan in bad.items()
            if nan or uses[path].by_optimizer
        )

    def weights_left(self) -> Weights:
        """The variables that must be finite for the call to count as healthy."""
        known = self._variables.items()
        return Weights(
            {p: v for p, v in known if not v.use.by_metric and p not in self._bad_at_first}
        )

    def _judged(self, write: _Write, step: int) -> Writer:
        """A write that comes after the harm, such as an average of the weights, is not blamed."""
        after = min(write.after, step - 1)
        took_weights = self._weights_ruined_at is not None and self._weights_ruined_at <= after
        took_results = write.writer.callback is None and after in self._gave_bad_results
        return replace(write.writer, passes_on=took_weights or took_results)


class _Listener:
    """TensorFlow's op callback. It holds its ledger weakly, since a thread keeps it for good."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = weakref.ref(ledger)

    def __call__(self, op_type: Any, inputs: Sequence[Any], *details: Any, **more: Any) -> None:
        if (ledger := self._ledger()) is not None and ledger.is_listening:
            ledger.hear(tf.compat.as_str(op_type), inputs)

    def plug_in(self) -> None:
        callbacks = tf_private.op_callbacks_of_this_thread()
        if self not in callbacks:
            for other in [c for c in callbacks if isinstance(c, _Listener) and not c._ledger()]:
                tf_private.remove_op_callback(other)
            tf_private.add_op_callback(self)


def _writer(path: str) -> Writer:
    """The innermost line of the user's, and the callback whose `on_...` method is running."""
    site = None
    for frame in stack.frames(sys._getframe(1)):
        code = frame.f_code
        if site is None and sites.is_users(code.co_filename):
            site = sites.site_at(code.co_filename, frame.f_lineno)
        if code.co_name.removeprefix("_").startswith("on_"):
            owner = frame.f_locals.get("callback", frame.f_locals.get("self"))
            if isinstance(owner, keras_private.classes().callback):
                return Writer(path, type(owner).__name__, site)
    return Writer(path, None, site)
