"""A trail for each birth that can be an origin, and for each bad index."""

import contextlib
import itertools
import math
from dataclasses import replace

import numpy as np

from tfinspect.causes import rules, walk
from tfinspect.causes.rules import Lead
from tfinspect.causes.terms import terms_of
from tfinspect.causes.values import LostError, Spot, Values
from tfinspect.causes.walk import Way
from tfinspect.experiment.changes import Tensor
from tfinspect.record import Birth, Cause, Dump, Ending, Hop, IndexFault, Trace, Trail, as_real
from tfinspect.record.ops import Accepts, facts_of

_TRAILS_MOST = 16
_NEAR = 16
"""How many ops one formula is taken to span."""
_MARKER = 1e4
"""A constant of this size that overflows float16 was chosen for float32."""
_CAUSES: dict[Cause, tuple[Ending, ...]] = {
    "data": ("batch", "unscaled", "equal", "zeros"),
    "empty": ("no_count", "no_elements", "no_members", "all_masked", "size"),
    "weight": ("variable", "growth", "adapted"),
    "constant": ("constant", "guard", "counter"),
    "precision": ("underflow", "saturation", "cancellation", "rounding", "wraparound"),
    "range": ("unbounded", "clamped"),
    "draw": ("draw",),
}


def with_trails(trace: Trace, values: Values) -> Trace:
    """The same trace, with a trail on each birth that can be an origin and on each bad index."""
    births, faults = list(trace.births), list(trace.index_faults)
    with np.errstate(all="ignore"):
        for number in _possible_origins(trace):
            trail = _of_birth(trace, births[number], values)
            births[number] = replace(births[number], trail=trail, checks=())
        for number, fault in enumerate(faults[:_TRAILS_MOST]):
            faults[number] = replace(fault, trail=_of_index(trace, fault, values), checks=())
    return replace(trace, births=tuple(births), index_faults=tuple(faults))


def _possible_origins(trace: Trace) -> list[int]:
    """The numbers of the births that can get the blame, whichever layers are ignored.

    Those are the infinities, the values that came with the batch, and the first NaN to reach each
    harm.
    """
    firsts: dict[object, int] = {}
    for number in sorted(trace.harmful_births):
        birth = trace.births[number]
        dump = trace.dumps[birth.dump]
        if not birth.nan or birth.source == "input":
            firsts.setdefault((dump.node.place, dump.node.replica, birth.nan), number)
    for harm in trace.harms:
        group = harm.name if harm.role in ("metric", "decision") else None
        for number in trace.births_of(harm):
            if trace.births[number].nan:
                firsts[group] = min(number, firsts.get(group, number))
    chosen = sorted(set(firsts.values()))[:_TRAILS_MOST]
    places = {trace.dumps[trace.births[number].dump].node.place for number in chosen}
    # The same op on other replicas has the rest of the batch.
    twins = (
        number
        for number in sorted(trace.harmful_births)
        if (node := trace.dumps[trace.births[number].dump].node).place in places
        if node.replica is not None or "/replica_" in node.name
    )
    return sorted({*chosen, *list(twins)[:_TRAILS_MOST]})


def _of_birth(trace: Trace, birth: Birth, values: Values) -> Trail:
    """Follow the operand of the op at which a value was born back to its source."""
    born = Spot(trace.dumps[birth.dump], birth.element, birth.result)
    if birth.source == "input":
        return Trail((_hop(born),), "batch", "data")
    if birth.source == "variable":
        return Trail((_hop(born),), "variable" if born.dump.node.variable else "adapted", "weight")
    inputs = values.inputs(born.dump)
    if inputs and inputs[0].summary.size == 0 and not facts_of(born.dump.op_type).python_api:
        return Trail((*_emptiness(inputs[0], values), _hop(born)), "no_elements", "empty")
    try:
        start, accepts = _unfit_operand(born, birth, values)
    except LostError:
        cause: Cause | None = "slope" if _has_no_slope(born.dump, birth) else None
        if born.dump.op_type.startswith("CTCLoss"):
            return _of_alignment(born, values)
        return Trail((_hop(born),), "lost", cause)
    way = walk.follow(start, born.dump, accepts, values)
    trail = _trail(way, born)
    if _has_no_slope(born.dump, birth) and start.spot.value in (0, accepts.low, accepts.high):
        return replace(trail, cause="slope")
    if start.unfit == "huge" and _is_sound_if_wider(born, way, values):
        return replace(trail, cause="precision")
    if trail.cause in (None, "range") and _has_no_slope(born.dump, birth):
        return replace(trail, cause="slope")
    return trail


def _of_alignment(born: Spot, values: Values) -> Trail:
    """The trail of an infinite CTC loss: a label that does not fit, or logits that rule it out."""
    logits = values.inputs(born.dump)[0]
    with contextlib.suppress(LostError):
        if math.isfinite(values.after(born, Tensor(logits, np.zeros_like)) or math.inf):
            sizes = np.abs(as_real(values.array(logits)))
            largest = values.spot(logits, tuple(map(int, np.argwhere(sizes == sizes.max())[0])))
            return _trail(walk.follow(Lead(largest, "huge"), born.dump, Accepts(), values), born)
    return Trail((_hop(born),), "no_alignment", "data")


def _has_no_slope(dump: Dump, birth: Birth) -> bool:
    """Whether a birth is in the gradient of an op that is finite where its gradient is not."""
    is_product = facts_of(dump.op_type).passes in ("product", "sum") and not birth.nan
    forward = dump.node.forward_op or ""
    may_fail = forward == "IdentityN" or facts_of(forward).gradient is not None
    return may_fail and not birth.parents and not is_product


def _unfit_operand(born: Spot, birth: Birth, values: Values) -> tuple[Lead, Accepts]:
    """The element that the failing op could not take, and the range that it does take.

    For an overflow, or an infinity that is only passed on, the walk begins at the op itself.
    """
    facts, inputs = facts_of(born.dump.op_type), values.inputs(born.dump)
    if facts.indexing and facts.indexing.kind == "classes":
        label = values.spot(inputs[1], born.element[:1])
        accepts = Accepts(0, inputs[0].shape[-1] - 1)
        if accepts.excess(label.value):
            return Lead(label, "low" if label.value < 0 else "high"), accepts
    if facts.flow == "last_axis" and birth.operands[1:] == (-math.inf,):
        return Lead(values.spot(inputs[0], born.element), "masked"), Accepts()
    if birth.parents or birth.source == "constant" or not all(map(math.isfinite, birth.operands)):
        return Lead(born, "infinite"), Accepts()
    if facts.accepts is not None:
        accepts = facts.accepts
        operand = terms_of(born, values)[accepts.operand].spot
        if operand.value == 0:
            return Lead(operand, "zero"), accepts
        if operand.value in (accepts.low, accepts.high):
            return Lead(operand, "exact"), accepts
        if accepts.excess(operand.value) and (birth.nan or facts.passes != "power"):
            return Lead(operand, "low" if operand.value < accepts.low else "high"), accepts
    may_overflow = facts.passes or facts.flow != "mix" or any(d.summary.peak > 1e4 for d in inputs)
    if not may_overflow or (birth.nan and facts.flow == "each") or facts.python_api:
        raise LostError
    earlier = rules.hop_back(Lead(born, "huge"), values)
    return earlier if isinstance(earlier, Lead) else Lead(born, "huge"), Accepts()


def _is_sound_if_wider(born: Spot, way: Way, values: Values) -> bool:
    """Whether an overflow is the fault of the dtype or the formula, more than of the operand."""
    dump, size = born.dump, abs(way.source.value)
    is_given = way.ending in ("batch", "unscaled")
    if way.ending in ("no_members", "no_elements") or (is_given and size > 1e9):
        return False
    if way.ending == "constant" and size >= _MARKER:
        return False
    is_undone = dump.op_type == "Exp" and _is_undone(dump, values)
    if is_undone or facts_of(dump.op_type).is_long_product:
        return True
    with contextlib.suppress(LostError):
        if dump.dtype == "float16" and (exact := values.true_result(born)):
            return abs(exact) < float(np.finfo(np.float32).max)
    return False


def _is_undone(exponential: Dump, values: Values) -> bool:
    """Whether a log or a division shrinks an exponential again, as in a hand-written softmax."""
    passed = [exponential]
    for dump in passed:
        for reader in values.readers(dump):
            facts = facts_of(reader.op_type)
            if reader.phase != exponential.phase:  # A model's output is wanted as it is.
                continue
            if facts.is_log:
                return True
            if facts.passes == "quotient":
                divisor = itertools.islice(values.ancestors(values.inputs(reader)[-1]), 1, _NEAR)
                if any(earlier.op_type == "Exp" for earlier in divisor):
                    return True
            is_linear = facts.passes in ("copy", "sum", "difference", "product", "quotient")
            if (facts.flow == "move" or is_linear) and len(passed) < _NEAR:
                passed.append(reader)
    return False


def _emptiness(empty: Dump, values: Values) -> list[Hop]:
    """The empty tensors that led to this one, from the first on."""
    hops = [Hop(empty.index, (), math.nan)]
    while earlier := [read for read in values.inputs(empty) if read.summary.size == 0]:
        empty = earlier[0]
        hops.append(Hop(empty.index, (), math.nan))
    return hops[::-1]


def _of_index(trace: Trace, fault: IndexFault, values: Values) -> Trail | None:
    """Follow an index that is out of range back to its source."""
    dump = trace.dumps[fault.dump]
    indexing = facts_of(dump.op_type).indexing
    if indexing and indexing.also and fault.of_segments:
        indexing = indexing.also
    inputs = values.inputs(dump)
    if indexing is None or indexing.indices >= len(inputs):
        return None
    with contextlib.suppress(LostError):
        indices = inputs[indexing.indices]
        for element in np.argwhere(as_real(values.array(indices)) == fault.value)[:1]:
            spot = Spot(indices, tuple(element.tolist()), fault.value)
            start = Lead(spot, "low" if fault.value < 0 else "high")
            way = walk.follow(start, dump, Accepts(0, fault.bound - 1), values)
            return _trail(way, Spot(dump, (0,) * len(dump.shape), math.nan))
    return None


def _trail(way: Way, failed: Spot) -> Trail:
    spots = [lead.spot for lead in way.leads if lead.spot.dump is not failed.dump]
    cause = next((cause for cause, endings in _CAUSES.items() if way.ending in endings), None)
    hops = tuple(map(_hop, [*reversed(spots), failed]))
    return Trail(hops, way.ending, cause, way.leads[0].unfit, way.operands, way.exact)


def _hop(spot: Spot) -> Hop:
    return Hop(spot.dump.index, spot.element, float(spot.value))
