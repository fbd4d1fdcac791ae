"""Replay a long loop at full speed, for as long as nothing new happens in it.

Once two iterations in a row are alike, the second is a model for those that follow. They run as a
compiled loop that gives out every tensor. Each one that has its NaNs and infinities where the model
has them gets the model's lineage, with summaries and values of its own. At the first that differs,
the interpreter takes over again. So the record is the same as if all had run op by op.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, repeat
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf

from tfinspect import guard
from tfinspect.graph import patterns
from tfinspect.graph.body import Body, Op
from tfinspect.graph.program import Program
from tfinspect.graph.stacking import StackingLoop
from tfinspect.private import tf_private
from tfinspect.record import Array, Birth, Summary, summarise, summarise_each
from tfinspect.replay import decisions, lists
from tfinspect.replay.iteration import Iteration, has_same_faults, have_same_lineage
from tfinspect.replay.recorder import Draft
from tfinspect.replay.value import Value

FIRST_TRY = 8
"""How many iterations run op by op at first. A shorter loop is not worth compiling."""
STRETCH_LEAST = 8
"""A try that gains fewer iterations than this was in vain."""
_STRETCH_FIRST = 32
_STRETCH_BYTES = 32 << 20
_OTHER_LIST_OPS = ("Identity", "AddN", "TensorListLength", "TensorListElementShape")

Dumps = Sequence[tuple[Draft, Array]]
"""Those of one iteration, each with its value."""

_compiled: "WeakKeyDictionary[Body, dict[Hashable, StackingLoop]]" = WeakKeyDictionary()


def can_run_whole(body: Body, program: Program) -> bool:
    """Whether a loop's test or body only computes, with no op that the interpreter must attend."""
    return not any(
        op.functions
        or op.proto is None
        or program.effect(op, body)
        or op.facts.variable == "write"
        or op.facts.all_reduce
        or op.facts.unwritten
        or (op.facts.indexing and op.label.phase != "backward")
        or not (op.outputs or op.type == "NoOp")
        or patterns.fuses_with_softmax(op, body)
        for op in body.ops
    )


class Steady:
    """The iterations that follow a model, which is `later`. `earlier` came just before it."""

    def __init__(self, earlier: Iteration, later: Iteration, births: Sequence[Birth]) -> None:
        self._earlier, self._model, self._births = earlier, later, births
        values = later.values
        self._done = 0
        self._tensors = {ref: value.tensor for ref, value in values.items()}
        self._lists: dict[str, lists.Items] = {}
        """The entries of the lists that the next iteration starts from."""
        for start, end in later.loop.carried.items():
            self._tensors[start] = values[end].tensor
            if (items := values[end].items) is not None:
                self._lists[start] = items
        made = (ref for op in later.ops for ref in op.outputs)
        self._dense = [ref for ref in made if not later.is_list(ref)]
        self._refs = {value.serials[0]: ref for ref, value in values.items() if value.serials}
        """For each of the model's dumps, a tensor that it stands for."""
        self._list_ops = [
            op for op in later.ops if any(map(later.is_list, (*op.inputs, *op.outputs)))
        ]

    def is_possible(self, is_xla: bool) -> bool:
        model, earlier = self._model, self._earlier
        if not (model.repeats(earlier) and all(map(self._is_plain_list_op, self._list_ops))):
            return False
        used = {ref for op in model.ops for ref in op.inputs}.union(model.loop.carried)
        if any(model.values[ref].tensor is None for ref in used):
            return False  # A handle.
        if any(model.values[ref].summary is None for ref in self._dense):
            return False
        if is_xla and any(map(self._differs_under_xla, model.ops)):
            return False
        ends = model.loop.carried.values()
        return all(ref in model.body.makers for ref in ends) and self._has_regular_inputs()

    def _is_plain_list_op(self, op: Op) -> bool:
        is_known = op.type in (*lists.WRITES, *lists.READS, *lists.FRESH, *_OTHER_LIST_OPS)
        elements = [op.inputs[-1]] if op.type in lists.WRITES else []
        elements += [op.outputs[-1]] if op.type in lists.READS else []
        held = (self._model.values[ref].items or {} for ref in op.inputs)
        is_nested = any(map(self._model.is_list, elements))
        return is_known and not is_nested and not any(lists.ANY in items for items in held)

    def _differs_under_xla(self, op: Op) -> bool:
        return decisions.differs_under_xla(op, (self._model.values[ref] for ref in op.inputs))

    def _has_regular_inputs(self) -> bool:
        """Whether each dump reads the same dumps as before, or those one iteration on."""
        model = self._model
        for serial, one, other in zip(
            model.serials, self._earlier.drafts, model.drafts, strict=True
        ):
            if serial not in self._refs:
                return False
            if other.node.op_type not in lists.READS:
                steps = {b - a for a, b in zip(one.inputs, other.inputs, strict=False)}
                if len(one.inputs) != len(other.inputs) or not steps <= {0, len(model.serials)}:
                    return False
        return True

    def iterations(self) -> Iterator[Dumps]:
        """The dumps of each further iteration, until the loop ends or one is unlike the model."""
        size = sum(self._model.array(ref).nbytes for ref in self._dense)
        most, limit = _STRETCH_FIRST, _STRETCH_BYTES // max(size, 1)
        steering = list(self._steering())
        while (most := min(most, limit)) >= STRETCH_LEAST:
            before = self._done
            try:
                stretch = self._run(most, steering)
            except tf.errors.OpError:  # The interpreter meets the error too, if it is the loop's.
                guard.logger.debug("A loop did not run at full speed.", exc_info=True)
                return
            yield from stretch
            if self._done - before < most:
                return
            most *= 4

    @property
    def state(self) -> list[Value]:
        """The loop's variables after the last iteration that `iterations` gave."""
        model, found = self._model, []
        for start, end in zip(model.body.arguments, model.body.returns, strict=True):
            value = model.values[end].under(self._serials(end, self._done))
            if start in model.loop.carried:
                tensor = self._tensors[start]
                summary = value.summary
                if value.serials:
                    summary = summarise(tf_private.view(tensor))
                value = replace(value, tensor=tensor, summary=summary, items=self._lists.get(start))
            found.append(value)
        return found

    def _serials(self, ref: str, iterations: int) -> tuple[int, ...]:
        """Those of one of the model's values, this many iterations later."""
        value, before = self._model.values[ref], self._earlier.values[ref]
        pairs = zip(value.serials, before.serials, strict=True)
        return tuple(now + (now - then) * iterations for now, then in pairs)

    def _run(self, most: int, steering: Sequence[tuple[str, Array | None]]) -> Iterable[Dumps]:
        """Run up to `most` iterations, and move on past those that are like the model."""
        indexes = [op.inputs[1] for op in self._list_ops if op.type in lists.BY_INDEX]
        wanted = list(dict.fromkeys([*self._dense, *indexes, *(ref for ref, _ in steering)]))
        loop = self._compile(wanted)
        ran, carried, stacked = loop.run(self._tensors, most)
        stacks = {ref: tf_private.view(tensor) for ref, tensor in stacked.items()}
        is_alike = np.ones(ran, bool)
        for ref in self._dense:
            is_alike &= has_same_faults(stacks[ref], self._model.array(ref))
        for ref, at_faults in steering:
            stack, own = stacks[ref], self._model.array(ref)
            if stack.shape[1:] == own.shape:
                differs = stack != own if at_faults is None else (stack == 0) != (own == 0)
                if at_faults is not None:
                    differs &= at_faults
                is_alike &= ~differs.reshape(ran, -1).any(axis=1)
        held, sources = self._follow_lists(
            stacks, ran if is_alike.all() else int(is_alike.argmin())
        )
        if not (alike := len(sources)):
            return ()
        if alike < ran:
            _, carried, _ = loop.run(self._tensors, alike)
        dumps = self._dumps({ref: stack[:alike] for ref, stack in stacks.items()}, sources)
        self._tensors |= carried
        self._lists, self._done = held, self._done + alike
        return dumps

    def _steering(self) -> Iterator[tuple[str, Array | None]]:
        """The finite tensors that lineage depends on, and which must so stay as the model has them.

        Those are indices, axes and shapes, and the masks and factors that can drop a NaN. Of the
        latter only the zeros matter, and each comes with the places where it meets a NaN.
        """
        model = self._model
        changing = {*self._dense, *model.loop.carried}
        for op in model.ops:
            facts, values = op.facts, [model.values[ref] for ref in op.inputs]
            may_drop = (facts.flow == "select" or facts.zero_masks) and any(v.taint for v in values)
            for position, (ref, value) in enumerate(zip(op.inputs, values, strict=True)):
                is_entry = op.type in lists.WRITES and position == len(values) - 1
                if ref not in changing or is_entry or (op.type in lists.BY_INDEX and position == 1):
                    continue
                if value.tensor.dtype.is_integer and facts.flow not in ("each", "select"):
                    yield ref, None
                elif may_drop and not value.taint and (facts.zero_masks or position == 0):
                    faulty = [model.array(r) for r in op.inputs if model.values[r].taint]
                    is_aligned = all(array.shape == value.shape for array in faulty)
                    yield ref, np.asarray(~np.isfinite(faulty).all(axis=0) if is_aligned else True)

    def _compile(self, wanted: list[str]) -> StackingLoop:
        model = self._model
        made, key = _compiled.setdefault(model.body, {}), tuple(wanted)
        if key not in made:
            tensors = ((ref, t) for ref, t in self._tensors.items() if t is not None)
            dtypes = {ref: tensor.dtype.as_datatype_enum for ref, tensor in tensors}
            made[key] = StackingLoop(model.loop, dtypes, wanted)
        return made[key]

    def _follow_lists(
        self, stacks: dict[str, Array], most: int
    ) -> tuple[dict[str, lists.Items], list[dict[str, tuple[int, ...]]]]:
        """Put entries into lists and take them out, while those taken are like the model's.

        Gives the lists after that and, for each iteration, the dumps behind each tensor taken.
        """
        model, held = self._model, self._lists
        sources: list[dict[str, tuple[int, ...]]] = []
        if not model.drafts:  # A skim follows nothing.
            return held, [{}] * most
        fixed = {ref: value.items for ref, value in model.values.items() if value.items is not None}
        at_entry = [op for op in self._list_ops if op.type in (*lists.READS, *lists.WRITES)]
        positions = {op: self._positions(op, stacks, most) for op in at_entry}
        entries = {op: self._entry(op) for op in at_entry}
        for number in range(most):
            items, taken = fixed | held, {}
            for op in self._list_ops:
                before = items.get(op.inputs[0], {})
                if op.type in lists.WRITES:
                    entry = entries[op]
                    assert entry is not None
                    serials = self._serials(op.inputs[-1], self._done + number + 1)
                    items[op.outputs[0]] = {**before, positions[op][number]: entry.under(serials)}
                elif op.type in lists.READS:
                    entry = before.get(positions[op][number])
                    if not have_same_lineage(entry, entries[op]):
                        return held, sources
                    taken[op.outputs[-1]] = entry.serials if entry else ()
                    if op.type == "TensorListPopBack":
                        items[op.outputs[0]] = lists.without(before, positions[op][number])
                elif op.type in ("Identity", "AddN"):
                    terms = [items[ref] for ref in op.inputs]
                    items[op.outputs[0]] = lists.added(terms) if terms[1:] else before
            held = {start: items[model.loop.carried[start]] for start in held}
            sources.append(taken)
        return held, sources

    def _positions(self, op: Op, stacks: dict[str, Array], most: int) -> Sequence[int]:
        """The entry that an op reads or writes, in each iteration of a stretch."""
        if op.type in lists.BY_INDEX:
            return [int(index) for index in stacks[op.inputs[1]]]
        last = self._model.position(op)
        step = last - self._earlier.position(op)
        return [last + step * (self._done + 1 + number) for number in range(most)]

    def _entry(self, op: Op) -> Value | None:
        """The entry that an op of the model read or wrote."""
        if op.type in lists.READS:
            return self._model.entry_read(op)
        return lists.as_entry(self._model.values[op.inputs[-1]], self._births)

    def _dumps(
        self, stacks: dict[str, Array], sources: list[dict[str, tuple[int, ...]]]
    ) -> Iterable[Dumps]:
        """The dumps of some iterations: the model's, each with its own numbers and inputs."""
        model, length, first = self._model, len(sources), self._done + 1
        if not model.drafts:
            return repeat((), length)
        *outer, last = model.drafts[0].iterations
        iterations = [(*outer, last + first + number) for number in range(length)]
        own = self._own_values(stacks)
        columns = []
        for serial, before, draft in zip(
            model.serials, self._earlier.drafts, model.drafts, strict=True
        ):
            ref = self._refs[serial]
            summaries, arrays = own.get(ref) or (repeat(draft.summary), repeat(model.array(ref)))
            inputs: Iterable[tuple[int, ...]] = repeat(draft.inputs)
            if ref in sources[0]:
                inputs = [taken[ref] for taken in sources]
            elif draft.inputs:
                pairs = zip(draft.inputs, before.inputs, strict=True)
                inputs = zip(*(count(b + (b - a) * first, b - a) for b, a in pairs), strict=False)
            node, slot, _, shape, dtype, _, _, births = draft
            drafts = [
                Draft(node, slot, at, shape, dtype, summary, read, births)
                for at, summary, read in zip(iterations, summaries, inputs, strict=False)
            ]
            columns.append(zip(drafts, arrays, strict=False))
        return zip(*columns, strict=True)

    def _own_values(self, stacks: dict[str, Array]) -> dict[str, tuple[list[Summary], list[Array]]]:
        """Each changing tensor's summary and value, in each iteration of a stretch."""
        own: dict[str, tuple[list[Summary], list[Array]]] = {}
        for op in self._model.ops:
            for ref in op.outputs:
                if op.facts.same_values and op.inputs[0] in own:
                    (summaries, arrays), shape = own[op.inputs[0]], self._model.values[ref].shape
                    if shape != arrays[0].shape:
                        arrays = [array.reshape(shape) for array in arrays]
                    own[ref] = summaries, arrays
                elif ref in stacks:
                    own[ref] = summarise_each(stacks[ref]), list(_copies(stacks[ref]))
        return own


def _copies(stack: Array) -> Iterator[Array]:
    """Each array of a stack by itself, so that keeping one does not keep them all."""
    for number in range(len(stack)):
        array = stack[number, ...].copy()
        array.setflags(write=False)
        yield array
