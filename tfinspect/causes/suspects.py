"""For the cause that a trail suggests, the changes to the step that would show it to be so."""

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfinspect.diagnose import roles
from tfinspect.diagnose.case import Case
from tfinspect.diagnose.words import number
from tfinspect.experiment.changes import Change, Rewrite, Tensor, Wider
from tfinspect.record import Array, Birth, Dump
from tfinspect.record.ops import Accepts, facts_of


class Attempt(NamedTuple):
    """Changes to try on the bench, and the words for them."""

    words: str
    changes: Sequence[Change] = ()
    """Empty for a fix that the experiment on its cause has already tried."""


class Constants(NamedTuple):
    """Numbers that a dtype can tell from 0, from 1 and from infinity, as a user would type them."""

    tiny: str = "1e-7"
    near_one: str = "0.999999"
    large: str = "1e9"


_CONSTANTS = {"float16": Constants("1e-4", "0.999", "1e4"), "bfloat16": Constants(near_one="0.99")}
BOUNDED_IN_LOOP = "with a tanh in place of that layer's relu"


def constants_of(case: Case) -> Constants:
    dtypes = {dump.dtype for dump in case.dumps[-2:]}
    return next((_CONSTANTS[dtype] for dtype in _CONSTANTS if dtype in dtypes), Constants())


def attempts_at_cause(case: Case) -> Iterator[Attempt]:
    """From the smallest change on, since a large one cures for the wrong reason."""
    if case.suspect == "slope":
        yield from _operand_moved(case)
    elif case.suspect == "precision":
        yield from _widened(case)
    elif case.suspect == "range" and (relus := unbounded_in_loop(case)):
        yield Attempt(BOUNDED_IN_LOOP, [Tensor(relu, np.tanh) for relu in relus])
    elif case.suspect == "range" and case.accepts.excess(case.operand) and not case.is_unchanged:
        # An op in between, such as a normalization, may undo any bound on the source.
        yield from itertools.islice(attempts_at_source(case), 1)
        kept_in = before(case.failing, inside(case.accepts, Constants("0.01", "0.99")))
        yield Attempt("with the operand kept in range", kept_in)
    elif case.suspect is not None:
        yield from attempts_at_source(case)


def attempts_at_source(case: Case) -> Iterator[Attempt]:
    """Changes to the tensor at which the trail ends."""
    ending = case.trail.ending
    if ending in ("underflow", "saturation", "cancellation", "rounding", "wraparound"):
        yield from _widened(case)
    elif ending in ("no_count", "no_elements", "no_members", "all_masked", "size"):
        yield from _filled(case)
    elif ending == "growth":
        yield Attempt("with those weights a tenth as large", shrunk_weights(case))
    elif ending not in ("lost", "no_alignment"):
        yield from _other_values(case)


def replacing(unfit: Rewrite, value: float) -> Rewrite:
    """A rewrite that puts one value wherever a test holds."""
    return lambda x: np.where(unfit(x), value, x)


def not_finite(x: Array) -> Array:
    return np.asarray(~np.isfinite(x))


def scaled_down(x: Array) -> Array:
    return np.asarray(x / max(np.abs(x[np.isfinite(x)]).max(initial=1), 1))


def inside(accepts: Accepts, constants: Constants) -> Rewrite:
    """A rewrite that clips values to just inside the range that an op takes."""
    near_one = float(constants.near_one)
    low = {0: float(constants.tiny), -1: -near_one, 1: 1 / near_one}.get(accepts.low, accepts.low)  # type: ignore[call-overload]
    return lambda x: np.clip(x, low, near_one if accepts.high == 1 else accepts.high)


def forward_op(case: Case) -> Dump | None:
    """The op that failed or, if its gradient did, the op that this is the gradient of."""
    failing = case.failing
    if failing.node.forward_op is None:
        return failing
    trail = set(case.dumps) | set(failing.inputs)
    own = [dump for dump in case.trace.dumps[: failing.index] if _is_gradient_of(failing, dump)]
    on_trail = (dump for dump in own[::-1] if dump in trail or not trail.isdisjoint(dump.inputs))
    return next(on_trail, own[-1] if own else None)


def operand_of(op: Dump) -> Dump | None:
    """The input of an op that has to lie in the op's range."""
    position = (facts_of(op.op_type).accepts or Accepts()).operand
    return op.inputs[position] if position < len(op.inputs) else None


def before(op: Dump, rewrite: Rewrite) -> list[Tensor]:
    """What a guard in front of an op does: only the op and its gradient get the other values."""
    changes = []
    for twin in twins(op):
        if (operand := operand_of(twin)) is not None:
            readers = [d for d in operand.consumers if d is twin or _is_gradient_of(d, twin)]
            # In a loop the gradient reads a saved copy, so there all readers get them.
            changes.append(Tensor(operand, rewrite, () if twin.node.loop else readers))
    return changes


def twins(dump: Dump) -> list[Dump]:
    """A tensor, and those that the same code makes for other replicas, weights or calls."""

    def looks(each: Dump) -> Hashable:
        node, readers = each.node, frozenset(reader.op_type for reader in each.consumers)
        layer = None if node.phase == "update" else node.layer_path
        return node.phase, node.site, layer, node.variable, each.dtype, readers

    if dump.node.is_given or dump.node.variable:
        return [dump]
    op_type = dump.op_type
    alike = {d.node_name: d for d in dump.step.dumps[::-1] if d.node.op_type == op_type}
    others = [d for name, d in alike.items() if name != dump.node_name]
    if not others:  # Finding the readers takes a pass over all the step's dumps.
        return [dump]
    own = looks(dump)
    return [dump, *(other for other in others if looks(other) == own)]


def unbounded_in_loop(case: Case) -> list[Dump]:
    """The ReLUs of a recurrent layer in which a value grew from one time step to the next."""
    source = case.source
    if case.trail.unfit != "huge" or source.node.loop is None or source.layer is None:
        return []
    own = (d for d in case.trace.dumps if (d.layer_path, d.phase) == (source.layer_path, "forward"))
    return list({dump.node_name: dump for dump in own if dump.op_type == "Relu"}.values())


def shrunk_weights(case: Case) -> list[Tensor]:
    products = (dump for dump in case.dumps if facts_of(dump.op_type).passes == "weighted")
    reads = {read.node.variable: read for d in products for read in roles.weights_read_by(d)}
    return [Tensor(read, lambda x: x / 10) for read in reads.values()]


def alike(case: Case, rewrite: Rewrite) -> list[Tensor]:
    """The same change to the source and its twins, and to all else that came in non-finite."""
    sources = twins(case.source)
    if isinstance(case.fault, Birth) and case.fault.source in ("input", "variable"):
        births = (birth for birth in case.trace.births if birth.source == case.fault.source)
        sources += [case.trace.dumps[birth.dump] for birth in births]
    return [Tensor(dump, rewrite) for dump in dict.fromkeys(sources)]


def _is_gradient_of(gradient: Dump, op: Dump) -> bool:
    one, other = gradient.node, op.node
    is_same_place = (one.layer_path, one.site) == (other.layer_path, other.site)
    return one.forward_op == op.op_type and is_same_place and one.replica == other.replica


def _other_values(case: Case) -> Iterator[Attempt]:
    """Ordinary numbers in the place of the source's unfit ones, and then of all of them."""
    source, value, constants = case.source, case.value, constants_of(case)

    def attempt(words: str, rewrite: Rewrite) -> Attempt:
        return Attempt(f"with {words}", alike(case, rewrite))

    if not math.isfinite(value):
        if math.isinf(value) and case.trail.ending == "constant":
            large = math.copysign(1e4, value)
            yield attempt(f"{number(large)} in its place", replacing(not_finite, large))
        yield attempt("a finite value in its place", replacing(not_finite, 0.5))
        return
    if case.trail.ending == "guard":
        yield attempt(f"{constants.tiny} in its place", lambda x: x + float(constants.tiny))
    if case.trail.ending in ("equal", "zeros"):
        yield attempt("values that differ", _with_noise)
    if case.trail.ending == "unscaled":
        yield attempt("those values scaled to at most 1", scaled_down)
    if case.is_index and case.is_unchanged:
        yield attempt("0 in its place", lambda x: np.where(_strays(case, x), 0, x))
    elif case.is_unchanged and case.accepts.excess(value):
        yield attempt("that value kept in range", inside(case.accepts, Constants("0.01", "0.99")))
    for other in _others_than(value, case):
        yield attempt(f"{number(other)} in its place", replacing(_like(value), other))
    if source.summary.size > 1:
        if case.trail.ending == "draw":
            yield attempt("other draws", lambda x: np.asarray(x.max()))
        yield attempt("that value kept between 0.1 and 0.9", lambda x: np.clip(x, 0.1, 0.9))


def _with_noise(x: Array) -> Array:
    return np.asarray(x + np.random.default_rng(0).uniform(size=x.shape) * (1 + np.abs(x)) / 10)


def _strays(case: Case, indices: Array) -> Array:
    fault = case.fault
    bound = case.failing.inputs[0].shape[-1] if isinstance(fault, Birth) else fault.bound
    return np.asarray((indices < 0) | (indices >= bound))


def _others_than(value: float, case: Case) -> Iterable[float]:
    if case.trail.ending == "draw":  # Which draws are unfit cannot be told from one of them.
        return ()
    others = (1.0, 0.0) if "int" in case.source.dtype else (1.0, 0.5)
    return [other for other in others if other != value]


def _like(value: float) -> Rewrite:
    """A test for the elements that are unfit in the way that this one is."""
    if abs(value) > 10:
        return lambda x: np.abs(x) >= max(abs(value) / 100, 10)
    if value < 0:
        return lambda x: x <= 0
    return lambda x: np.abs(x) <= value if value < 1e-2 else np.isclose(x, value)


def _widened(case: Case) -> Iterator[Attempt]:
    if case.trail.ending == "wraparound":
        yield Attempt("in int64", [Wider("int64")])
        return
    if any(dump.dtype in ("float16", "bfloat16") for dump in case.dumps):
        yield Attempt("in float32", [Wider("float32")])
    yield Attempt("in float64", [Wider("float64")])
    # Some true values are beyond float64 too. What counts is that they are not 0, 1 or infinite.
    source, limit = case.source, case.value
    if case.trail.ending in ("underflow", "saturation"):
        near = float(constants_of(case).near_one) * limit or float(constants_of(case).tiny)
        rewrite = replacing(lambda x: np.isclose(x, limit, rtol=0, atol=abs(near - limit)), near)
        yield Attempt(
            f"with {number(near)} in place of that {number(limit)}", [Tensor(source, rewrite)]
        )
    elif case.trail.ending in ("cancellation", "rounding") and case.accepts.excess(case.operand):
        kept_in = Tensor(case.dumps[-2], inside(case.accepts, constants_of(case)))
        yield Attempt("with that rounding error taken off", [kept_in])
    elif case.failing.op_type == "Exp" and case.failing.inputs:
        capped = Tensor(case.failing.inputs[0], lambda x: np.minimum(x, 10))
        yield Attempt("with an exponent that fits the dtype", [capped])


def _filled(case: Case) -> Iterator[Attempt]:
    """Something in the place of the nothing that was counted, averaged or attended to."""
    ending, source = case.trail.ending, case.source
    if ending == "all_masked":
        hidden = next((d for d in case.dumps if d.summary.neginf), case.failing)
        yield Attempt("with a finite mask", [Tensor(hidden, replacing(np.isneginf, -1e4))])
    elif ending == "no_elements" and not case.dumps[-2:][0].summary.size:
        yield Attempt("with 0 as the result for no elements", empty_results(case))
    elif ending == "no_members" and case.value and not source.node.is_given:
        filled = Tensor(source, replacing(lambda x: x == case.value, 0))
        yield Attempt("with 0 for the empty segment", [filled])
    else:
        hops = zip(case.dumps[-2::-1], case.trail.hops[-2::-1], strict=True)
        zeros = [dump for dump, hop in hops if hop.value == 0 and "float" in dump.dtype]
        counts = [dump for dump in zeros if facts_of(dump.op_type).flow != "each"]
        for count in dict.fromkeys([*counts[:1], *zeros[:1]]):
            yield Attempt(
                "with 1 in place of that 0",
                [Tensor(twin, replacing(_like(0), 1)) for twin in twins(count)],
            )


def empty_results(case: Case) -> list[Tensor]:
    """0 as the result of each op that gave a NaN or an infinity for an empty tensor."""
    made = (case.trace.dumps[birth.dump] for birth in case.trace.births)
    of_nothing = [dump for dump in made if dump.inputs and not dump.inputs[0].summary.size]
    return [Tensor(dump, replacing(not_finite, 0)) for dump in of_nothing or [case.failing]]


def _operand_moved(case: Case) -> Iterator[Attempt]:
    """The operand taken off the point at which the gradient fails."""
    if case.dropper is not None:
        if safe := made_safe(case):
            yield Attempt("with a safe value in that place", safe)
        return
    op = forward_op(case)
    operands = [] if op is None else [d for d in op.inputs if not d.node.bookkeeping]
    if case.trail.hops[1:]:
        operands.append(case.dumps[-2])
    words = "with the op's operand moved off that point"
    for operand in dict.fromkeys(operands):
        yield Attempt(words, [Tensor(twin, _off_the_edge) for twin in twins(operand)])


def _off_the_edge(x: Array) -> Array:
    edges = np.where(np.isclose(np.abs(x), 1, atol=1e-4), x * 0.99, x)
    return np.where(np.abs(x) < 1e-3, 1e-2, edges)


def made_safe(case: Case) -> list[Tensor]:
    """For a value that is masked too late: the change that masking it before the op would make."""
    if case.failing.node.is_given:
        return [Tensor(case.failing, replacing(not_finite, 0))]
    op = forward_op(case)
    if op is None:
        return []
    accepts = facts_of(op.op_type).accepts

    def is_unsafe(x: Array) -> Array:
        if accepts is None:
            return np.asarray(~(np.abs(x) < 10))
        return np.asarray(~((accepts.low < x) & (x < accepts.high)) | (x == 0))

    return before(op, replacing(is_unsafe, 2 if accepts and accepts.low == 1 else 0.5))
