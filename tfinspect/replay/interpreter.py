"""Run a traced step op by op, going into loops, branches and calls. It changes nothing."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NoReturn

import tensorflow as tf

from tfinspect.graph import patterns
from tfinspect.graph.body import Op
from tfinspect.graph.program import Program
from tfinspect.graph.variants import Tap
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.replay import decisions, kernels, steady
from tfinspect.replay.iteration import Iteration, Seen
from tfinspect.replay.observer import Frame, Observer
from tfinspect.replay.recorder import LoopRecord, Recorder
from tfinspect.replay.steady import Steady
from tfinspect.replay.value import Value

_SMALL_CONSTANT = 64


class StopReplayError(Exception):
    """The replay cannot, or need not, go on."""


class Interpreter:
    """Runs the ops of one replay. It has copies of variables and tables, and no other handle."""

    def __init__(self, step: Program, known: dict[Hashable, Tensor], recorder: Recorder) -> None:
        """`known` has values from the real step or, for a seeded draw, its `StreamPosition`.

        Draws that are made afresh here are added, for the next replay.
        """
        self._program, self._known, self._recorder = step, known, recorder
        self.observer = Observer(step, recorder)
        self._constants: dict[Hashable, Tensor] = {}
        self._logits: dict[Op, Tensor] = {}
        self._reads: dict[Op, Op] = {}
        self.failed_check: tuple[Op, Value] | None = None
        """A check of the user's that a non-finite value made raise, and what it tested."""

    def run(
        self, frame: Frame, arguments: Sequence[Value], seen: Seen | None = None
    ) -> list[Value]:
        """Run a function's body, and give its results. `seen` gets all of its values, by ref."""
        body = frame.body
        if body.xla:
            frame = replace(frame, xla=True)
        values = dict(zip(body.arguments, arguments, strict=True))
        final = self._program.unaliased if body is self._program.top else ()
        for op in body.ops:
            if op in body.live:
                values.update(zip(op.outputs, self._run_op(op, frame, values), strict=True))
            elif op.label.phase != "backward" and all(ref in values for ref in op.inputs):
                self._run_unused(op, frame, values)
            for ref in body.last_uses.get(op, ()):
                spent = values.pop(ref, None)
                if spent and seen is not None:
                    seen.keep(ref, spent)
                if spent and spent.slot and ref in final:
                    spent.slot.release()
            if self._recorder.done:
                raise StopReplayError
        if seen is not None:
            for ref, value in values.items():
                seen.keep(ref, value)
        return [values[ref] for ref in body.returns]

    def _run_unused(self, op: Op, frame: Frame, values: dict[str, Value]) -> None:
        """Run an op that TensorFlow prunes, since a named identity there may be searched for."""
        if op.functions or op.facts.indexing or tf_private.op_def(op.type).is_stateful:
            return
        inputs = [values[ref] for ref in op.inputs]
        try:
            values.update(zip(op.outputs, self.run_plain(op, frame, inputs), strict=True))
        except tf.errors.OpError:
            return

    def _run_op(self, op: Op, frame: Frame, values: dict[str, Value]) -> list[Value]:
        inputs = [values[ref] for ref in op.inputs]
        if op.facts.control == "call":
            return self.run(self._enter(op, frame, op.functions[0]), inputs)
        if op.facts.control == "loop":
            return self._run_loop(op, frame, inputs)
        if op.facts.control == "branch":
            given = self.run(self._enter(op, frame, _branch(op, inputs[0].tensor)), inputs[1:])
            return [replace(v, decided=decisions.everywhere(v, inputs[0])) for v in given]
        raises = op.type == "Assert" and not frame.xla and not _is_true(inputs[0].tensor)
        if raises and self._recorder.non_finite_behind(inputs[0].serials):
            self.failed_check = op, inputs[0]
            self.observer.failed(op, frame, inputs[:1])
            self._end(f"Assert ({op.name}), which fails")
        if op.type in ("Identity", "IdentityN") and any(v.summary is None for v in inputs):
            return inputs  # Handles and lists pass as they are.
        effect = self._program.effect(op, frame.body)
        if (effect or "Dataset" in op.type) and any(value.slot for value in inputs):
            self._end(f"{op.type}, which writes variables in a function that cannot be followed")
        if effect == "side_effect" or op.type == "NoOp":
            return []
        if op.facts.all_reduce:
            return self._run_all_reduce(op, frame, [values[ref] for ref in op.peers])
        if effect == "draw":
            return self.observer.outputs(op, frame, inputs, self._draw(op, frame, inputs), True)
        if any(value.tensor is None and not value.slot for value in inputs):
            self._end(f"{op.type}, which needs a resource that only the real step may use")
        try:
            if any(value.slot for value in inputs):
                return self._run_on_variables(op, frame, inputs)
            return self.run_plain(op, frame, inputs)
        except tf.errors.OpError as error:
            reason = error.message.splitlines()[0].rpartition("}} ")[2]
            if op.facts.check:
                self.failed_check = op, inputs[0]
            self.observer.failed(op, frame, inputs)
            self._end(f"{op.type} ({op.name}), which fails: {reason}")

    def _end(self, where: str) -> NoReturn:
        self._recorder.note(f"The replay ends at {where}{'' if where.endswith('.') else '.'}")
        raise StopReplayError from None

    def _enter(self, op: Op, frame: Frame, function: str) -> Frame:
        """The frame in which an op runs one of its functions."""
        # The ops of a loop or a branch already have its name in theirs; those of a call do not.
        prefix = f"{self.observer.name(op, frame)}/" if op.facts.control == "call" else frame.prefix
        return replace(
            frame,
            body=self._program.bodies[function],
            path=(*frame.path, op.name),
            prefix=prefix,
            caller=op.label.inside(frame.caller),
        )

    def _run_loop(self, op: Op, frame: Frame, state: list[Value]) -> list[Value]:
        """Run a loop op by op, and try now and then whether it can go on at full speed."""
        name, recorder = self.observer.name(op, frame), self._recorder
        test, body = (replace(self._enter(op, frame, f), loop=name) for f in op.functions)
        done, may_hurry = LoopRecord(recorder, name), self.may_hurry(test, body)
        next_try = wait = steady.FIRST_TRY
        latest: list[Iteration] = []
        while True:
            iterations = (*frame.iterations, done.count)
            is_looked_at = may_hurry and done.count >= next_try - 2
            in_test, in_body = (Seen(), Seen()) if is_looked_at else (None, None)
            going = self.run(replace(test, iterations=iterations), state, in_test)
            if not _is_true(going[0].tensor):
                return state
            state = self.run(replace(body, iterations=iterations), state, in_body)
            serials, is_eventful = done.end_iteration()
            if in_test is not None and in_body is not None:
                may_hurry = in_test.is_whole and in_body.is_whole
                if may_hurry and not is_eventful:
                    drafts = [recorder.drafts[serial] for serial in serials]
                    latest += [Iteration(test.body, body.body, in_test, in_body, serials, drafts)]
            if done.count == next_try:
                if len(latest) == 2:
                    loop = Steady(latest[0], latest[1], recorder.births)
                    state = self._hurry(loop, body, done) or state
                wait = 2 if done.count - next_try >= steady.STRETCH_LEAST else 2 * wait
                next_try, latest = done.count + wait, []

    def _hurry(self, loop: Steady, body: Frame, done: LoopRecord) -> list[Value] | None:
        """Record a loop's steady iterations, and give its variables after them if there are any."""
        if not loop.is_possible(body.xla):
            return None
        recorder, before = self._recorder, done.count
        for dumps in loop.iterations():
            for draft, array in dumps:
                recorder.add(draft, array)
                if recorder.done:
                    raise StopReplayError
            done.end_iteration()
        return loop.state if done.count > before else None

    def may_hurry(self, test: Frame, body: Frame) -> bool:
        """Whether a loop may run at full speed, where its iterations are all alike."""
        return all(steady.can_run_whole(frame.body, self._program) for frame in (test, body))

    def run_plain(self, op: Op, frame: Frame, inputs: list[Value]) -> list[Value]:
        if op.type == "Const":
            return self.observer.outputs(op, frame, inputs, [self._constant(op)])
        tensors = [value.tensor for value in inputs]
        if op.type == "Softmax":
            self._logits[op] = tensors[0]
        if not frame.xla and patterns.fuses_with_softmax(op, frame.body):
            logits = self._logits.pop(frame.body.makers[op.inputs[0]])
            results = [kernels.run_as("LogSoftmax", [logits])]
        elif op.facts.spreads_nan and (flood := self.flood_among(inputs)):
            results = [flood.tensor]
        else:
            results = self.run_kernel(op, frame, inputs, tensors)
        if self._known:
            taps = (Tap(frame.path, ref) for ref in op.outputs)
            results = [self._known.get(tap, own) for tap, own in zip(taps, results, strict=True)]
        return self.observer.outputs(op, frame, inputs, results)

    def flood_among(self, operands: Sequence[Value]) -> Value | None:
        """An operand that is NaN throughout and has the result's shape. It is the result too.

        After a fault that holds for most of the gradients and updates, which so cost nothing.
        """
        for value in operands:
            if value.is_all_nan and value.tensor.dtype.is_floating:
                shapes = (tf_private.shape_of(each.tensor) for each in operands)
                if all(shape in ((), value.shape) for shape in shapes):
                    return value
        return None

    def _constant(self, op: Op) -> Tensor:
        """A constant's value. Thousands are the same few numbers, so those are made once."""
        value = op.attrs["value"]
        key = value.SerializeToString() if value.ByteSize() <= _SMALL_CONSTANT else op
        if key not in self._constants:
            self._constants[key] = kernels.constant(op)
        return self._constants[key]

    def run_kernel(
        self, op: Op, frame: Frame, inputs: Sequence[Value], tensors: Sequence[Tensor]
    ) -> list[Tensor]:
        """Run an op as the real step's device would, and note any index that is out of range."""
        facts, faults = op.facts, self._recorder.index_faults
        fault = self.observer.check_indices(op, frame, inputs)
        # Some ops give NaN for a bad index, under XLA or on a GPU. That NaN is then the fault.
        if fault and not facts.causes:
            faults.append(fault)
        if not frame.xla:
            try:
                return kernels.run(op, tensors)
            except tf.errors.OpError:
                if fault and facts.causes:
                    faults.append(fault)
                raise
        # A GPU's plain kernels do not raise for a bad index, and give other results than XLA.
        if not (fault or decisions.differs_under_xla(op, inputs)):
            try:
                return kernels.run(op, tensors)
            except tf.errors.OpError:
                pass  # XLA has kernels of its own, and checks less.
        return kernels.run_compiled(op, tensors)

    def _run_on_variables(self, op: Op, frame: Frame, inputs: list[Value]) -> list[Value]:
        """Run an op that reads or writes variables, on the replay's copies of them."""
        slots = [value.slot for value in inputs if value.slot]
        if op.type == "ReadVariableOp":
            return [self.observer.read(op, frame, slots[0])]
        for slot in slots:
            if slot.value is None:
                read = Op(f"{op.name}/{slot.name}", "ReadVariableOp", (), ("",), {}, op.label)
                self.observer.read(self._reads.setdefault(op, read), frame, slot)
        operands = [(value.slot and value.slot.value) or value for value in inputs]
        results: list[Tensor] = []
        if op.type == "AssignVariableOp":
            operands, written = operands[1:], [operands[1].tensor]
        elif op.facts.assigns:
            flood, tensors = self.flood_among(operands), [value.tensor for value in operands]
            written = [flood.tensor if flood else kernels.run_as(op.facts.assigns, tensors)]
        else:
            tensors = [kernels.new_variable(v.slot.tensor) if v.slot else v.tensor for v in inputs]
            results = self.run_kernel(op, frame, operands, tensors)
            handles = [tensor for tensor, v in zip(tensors, inputs, strict=True) if v.slot]
            written = [
                kernels.read(handle, slot.tensor.dtype.as_datatype_enum)
                for handle, slot in zip(handles, slots, strict=True)
                if op.facts.variable != "read"
            ]
        for slot, tensor in zip(slots, written, strict=False):
            slot.value = self.observer.outputs(op, frame, operands, [tensor], True, slot.name)[0]
            slot.tensor, slot.written = tensor, True
        return self.observer.outputs(op, frame, operands, results, variable=slots[0].name)

    def _run_all_reduce(self, op: Op, frame: Frame, terms: list[Value]) -> list[Value]:
        """Add up the replicas' terms. The real kernel would wait for other workers for ever."""
        total = self._known.get(Tap(frame.path, op.outputs[0]))
        if total is None:
            if len(terms) < self._program.replicas or self._program.crosses_workers(op, frame.body):
                self._recorder.note(
                    "An all-reduce was replayed without the other replicas' shares."
                )
            total = kernels.run_as("AddN", [term.tensor for term in terms], N=len(terms))
            if op.attrs.get("final_op") == b"Div":
                total /= len(terms)
        return self.observer.outputs(op, frame, terms, [total])

    def _draw(self, op: Op, frame: Frame, inputs: list[Value]) -> list[Tensor]:
        """What a stateful op gave in the real step or, if that is unknown, a fresh result."""
        taps = [Tap(frame.path, ref) for ref in op.outputs]
        if isinstance(position := self._known.get(taps[0]), kernels.StreamPosition):
            shape = tf_private.view(inputs[0].tensor).tolist()
            return [kernels.drawn_at(position, op, frame.body, shape)]
        if taps[0] in self._known:
            return [self._known[tap] for tap in taps]
        keys = [(tap, frame.iterations) for tap in taps]
        if keys[0] not in self._known:
            tensors = [value.tensor for value in inputs]
            if "seed2" in op.attrs:  # Unseeded, so that no seeded kernel of the user's moves on.
                drawn = kernels.run(op, tensors, seed=0, seed2=0)
            elif op.type.startswith("Collective") or any(
                value.tensor is None or value.tensor.dtype == tf.variant for value in inputs
            ):
                self._end(f"{op.type}, which cannot be repeated")
            else:
                drawn = kernels.run(op, tensors)
            self._known.update(zip(keys, drawn, strict=True))
        self._recorder.note(f"What {op.type} gave in the real step is not known; it ran afresh.")
        return [self._known[key] for key in keys]


def _branch(op: Op, selector: Tensor) -> str:
    functions = op.functions
    if op.type.endswith("If"):
        return functions[_is_true(selector)]
    index = int(selector)
    return functions[index if 0 <= index < len(functions) else -1]


def _is_true(tensor: Tensor) -> bool:
    array = tf_private.view(tensor)
    return bool(array) if array.ndim == 0 else array.size > 0
