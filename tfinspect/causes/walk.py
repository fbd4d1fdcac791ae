"""Follow an unfit element back to its source, and then judge the way as a whole."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfinspect.causes.rules import Lead, hop_back
from tfinspect.causes.terms import Term, terms_of
from tfinspect.causes.values import LostError, Spot, Values
from tfinspect.experiment.changes import Wider
from tfinspect.record import Dump, Ending, as_real
from tfinspect.record.ops import Accepts, facts_of

_HOPS_MOST = 2000
_COMMON = 0.25
"""If this fraction of an operand is unfit, the formula is at fault and not some samples."""
_MARKER_LEAST = 1e19
"""No measurement is this large, not even a time in nanoseconds."""
_LAST_DIGITS = 1e-5
_SUMS = ("sum", "difference")


class Way(NamedTuple):
    """The elements from a failing op's operand back to its source, and the kind of that source."""

    leads: Sequence[Lead]
    ending: Ending
    operands: tuple[float, ...] = ()
    exact: float | None = None

    @property
    def source(self) -> Spot:
        return self.leads[-1].spot

    def ended_at(self, place: int, ending: Ending, exact: float | None = None) -> "Way":
        return Way(self.leads[: place + 1], ending, exact=exact)

    def places_of(self, *passes: str) -> list[int]:
        dumps = enumerate(lead.spot.dump for lead in self.leads)
        return [place for place, dump in dumps if facts_of(dump.op_type).passes in passes]


def follow(start: Lead, failing: Dump, accepts: Accepts, values: Values) -> Way:
    """Walk back from an unfit operand, and then see whether the way as a whole tells more.

    `accepts` is the range that the failing op would have taken.
    """
    way = _walk(start, values)
    with contextlib.suppress(LostError):
        if start.unfit in ("low", "high"):
            way = _rounded_out(way, accepts, values) or _commonly_out(way, accepts, values) or way
        elif start.unfit == "huge":
            way = _magnified(way) or way
        elif start.unfit == "masked":
            way = way._replace(ending="all_masked")
        elif start.unfit != "infinite":
            way = _guarded(way, failing, values) or _cancelled(way, values) or way
            way = _counted(way, values) or way
    return _described(way, values)


def _walk(lead: Lead, values: Values) -> Way:
    leads = [lead]
    with contextlib.suppress(LostError):
        while len(leads) < _HOPS_MOST:
            earlier = hop_back(leads[-1], values)
            if not isinstance(earlier, Lead):
                return Way(leads, earlier)
            leads.append(earlier)
    return Way(leads, "lost")


def _rounded_out(way: Way, accepts: Accepts, values: Values) -> Way | None:
    """The way cut at a rounding error, if in float64 the operand is in range or very near it."""
    if way.ending == "wraparound" or not _may_be_rounding(way, accepts):
        return None
    exact = values.after(way.leads[0].spot, Wider("float64"))
    if exact is None or not accepts.excess(exact) <= accepts.excess(way.leads[0].spot.value) / 1e3:
        return _rounded_earlier(way, values)
    for place, (lead, earlier) in enumerate(itertools.pairwise(way.leads)):
        narrows = lead.spot.dump.op_type == "Cast" and "float" in lead.spot.dump.dtype
        if (
            narrows
            and lead.spot.value != earlier.spot.value
            and not accepts.excess(earlier.spot.value)
        ):
            return way.ended_at(place, "rounding", earlier.spot.value)
    sums = way.places_of(*_SUMS, "weighted", "product", "quotient") or [0]
    if accepts.low:
        return way.ended_at(sums[0], "rounding", exact)
    # A later sum, such as one that adds an epsilon, only passes the error on.
    sizes = [abs(lead.spot.value) for lead in way.leads]
    shrinking = (at for at in sums if at + 1 < len(sizes) and sizes[at + 1] > 10 * sizes[at])
    return way.ended_at(next(shrinking, sums[0]), "cancellation", exact)


def _rounded_earlier(way: Way, values: Values) -> Way | None:
    """The way cut where terms cancel down to their last digits, rounded in earlier steps."""
    for place in way.places_of("difference")[:1]:
        spot = way.leads[place].spot
        largest = max((abs(term.value) for term in _terms_if_known(spot, values)), default=0)
        if "float" in spot.dump.dtype and abs(spot.value) < _LAST_DIGITS * largest:
            return way.ended_at(place, "cancellation")
    return None


def _may_be_rounding(way: Way, accepts: Accepts) -> bool:
    """Whether the operand misses its range by little, beside the values it was made from."""
    largest = max(abs(lead.spot.value) for lead in way.leads)
    return accepts.excess(way.leads[0].spot.value) < 0.05 * largest


def _commonly_out(way: Way, accepts: Accepts, values: Values) -> Way | None:
    """The way cut at arithmetic that takes sound data out of range for much of the batch."""
    fit = [at for at, lead in enumerate(way.leads) if not accepts.excess(lead.spot.value)]
    if way.ending != "batch" or not fit or not fit[0]:
        return None
    operand = as_real(values.array(way.leads[0].spot.dump))
    outside = np.count_nonzero((operand < accepts.low) | (operand > accepts.high))
    if outside > 2 and outside >= _COMMON * operand.size:
        return way.ended_at(fit[0] - 1, "unbounded")
    return None


def _magnified(way: Way) -> Way | None:
    """The way cut at the first of several layers whose weights together made the value huge."""
    gains = {
        place: math.log(abs(way.leads[place].spot.value / way.leads[place + 1].spot.value))
        for place in way.places_of("weighted")
        if place + 1 < len(way.leads) and way.leads[place + 1].unfit == "huge"
        if way.leads[place].unfit == "huge" and way.leads[place].spot.dump.phase == "forward"
    }
    if (
        way.ending not in ("batch", "unbounded", "variable")
        or sum(gain > 0 for gain in gains.values()) < 3
    ):
        return None
    if sum(gains.values()) < math.log(max(abs(way.source.value), 1)):
        return None
    return way.ended_at(max(gains), "growth")


def _guarded(way: Way, failing: Dump, values: Values) -> Way | None:
    """The way to an epsilon that should have kept the operand from 0, but is lost or is 0."""
    for place in way.places_of(*_SUMS, "bound")[:1]:
        spot, unfit = way.leads[place]
        if unfit != "zero" or spot.dump.op_type not in ("Add", "AddV2", "Maximum"):
            return None
        # Rescaling adds an offset of 0, and a uniform draw its lower end. Neither is a guard.
        if spot.dump.layer_path != failing.layer_path or way.ending == "draw":
            return None
        terms = terms_of(spot, values)
        guards = [term for term in terms if term.fixed and term.spot.dump.summary.size == 1]
        if len(guards) != 1 or any(term.value for term in terms if term is not guards[0]):
            return None
        if guards[0].value:  # Only a rewrite of the graph can have lost it.
            stands = way.ending in ("saturation", "underflow")
            return None if stands else way.ended_at(place, "guard", guards[0].value)
        if spot.dump.op_type != "Maximum" or spot.dump.dtype == "float16":
            own = _walk(Lead(guards[0].spot, "zero"), values)
            if own.ending in ("constant", "underflow"):
                return Way([*way.leads[: place + 1], *own.leads], "guard")
    return None


def _cancelled(way: Way, values: Values) -> Way | None:
    """The way cut where two terms cancel, if they are equal only in this dtype; or renamed."""
    pairs = enumerate(itertools.pairwise(way.leads))
    turns = [at for at, (a, b) in pairs if a.unfit == "zero" and b.unfit in ("equal", "exact")]
    if not turns or turns[0] not in way.places_of(*_SUMS) or way.ending in ("saturation", "size"):
        return None
    place = turns[0]
    spot = way.leads[place].spot
    row = values.array(spot.dump)[spot.element[:-1]]
    if (row.size == 1 or row.any()) and (exact := values.after(spot, Wider("float64"))):
        return way.ended_at(place, "cancellation", None if place else exact)
    if way.ending == "batch" and way.leads[place + 1].unfit == "equal":
        is_ragged = "/part_" in way.source.dump.node_name and "int" in way.source.dump.dtype
        return way._replace(ending="no_members" if is_ragged else "equal")
    return way._replace(ending="lost") if way.ending == "unbounded" else None


def _counted(way: Way, values: Values) -> Way | None:
    """The way cut at a count of nothing: a sum of marks that are all 0, whatever made them."""
    sums = [
        place
        for place in way.places_of("sum", "bound", "test", "weighted")
        if facts_of(way.leads[place].spot.dump.op_type).flow != "each"
        if way.leads[place].spot.value == 0 and place + 1 < len(way.leads)
    ]
    if not sums or way.ending in ("draw", "guard", "underflow", "cancellation", "no_members"):
        return None
    place = sums[0]
    if way.ending == "equal":
        is_alone = all(term.among == 1 for term in terms_of(way.leads[place].spot, values))
        return way.ended_at(place, "size") if is_alone else None
    earlier = [lead.spot.dump for lead in way.leads[place + 1 :]]
    if any(map(_is_a_size, earlier)):
        return None  # It is a length.
    is_tested = any(later > place for later in way.places_of("test", "steps", "marks"))
    if is_tested and way.ending != "batch":
        return way.ended_at(place, "no_count")
    summed = as_real(values.array(way.leads[place + 1].spot.dump))
    # Whole numbers that are added up are counts. Under a maximum or a mean they may be pixels.
    op = way.leads[place].spot.dump.op_type
    adds_up = facts_of(op).flow == "reduce" or "Segment" in op  # A resize or a pooling blends.
    is_plain_sum = adds_up and place in way.places_of("sum") and (op != "Mean" or summed.max() <= 1)
    if way.ending == "batch" and (is_tested or (is_plain_sum and (summed % 1 == 0).all())):
        return way._replace(ending="no_count")
    return None


def _is_a_size(dump: Dump) -> bool:
    is_square = dump.op_type == "Mul" and len(set(dump.input_indexes)) == 1
    return is_square or facts_of(dump.op_type).passes == "power"


def _described(way: Way, values: Values) -> Way:
    """The way with a more exact kind of source, and with the numbers that went into it."""
    dump, ending = way.source.dump, way.ending
    terms = _terms_if_known(way.source, values) if ending not in ("lost", "draw", "size") else []
    if ending == "variable" and "int" in dump.dtype:
        return way._replace(ending="counter", operands=_measure_of_counter(way, values))
    if ending == "constant" and any(_is_adapted(lead.spot.dump, values) for lead in way.leads[-2:]):
        return way._replace(ending="adapted")
    if ending == "batch" and way.source.value == 0 and _mixes_elements(way):
        ending = "zeros"
    if ending == "batch" and way.leads[-1].unfit == "huge" and _is_usual(way.source, values):
        ending = "unscaled"
    if ending == "unbounded" and way.leads[-1].unfit == "exact":
        ending = "clamped" if way.places_of("test", "steps") else "lost"
    exact = way.exact
    if exact is None and ending in ("underflow", "wraparound", "saturation", "guard"):
        with contextlib.suppress(LostError):
            exact = values.true_result(way.source)
    if ending in ("underflow", "cancellation", "rounding") and values.is_fixed(dump):
        ending = "constant"
    return Way(way.leads, ending, _operands(way.source, terms, ending, values), exact)


def _operands(source: Spot, terms: list[Term], ending: Ending, values: Values) -> tuple[float, ...]:
    """The numbers that went into the source. For a softmax, its own logit and its row's largest."""
    if terms and facts_of(source.dump.op_type).flow == "last_axis":
        row = as_real(values.array(values.inputs(source.dump)[0]))[source.element[:-1]]
        return float(row[source.element[-1]]), float(row.max())
    if ending == "clamped":  # The value that was clamped comes before the limit.
        terms = sorted(terms, key=lambda term: term.fixed)
    return tuple(term.value for term in terms)


def _is_usual(spot: Spot, values: Values) -> bool:
    """Whether most rows of the batch have values of this size, and it is no marker or padding."""
    array = values.at_hand(spot.dump)
    if array is None or not array.ndim or len(array) < 4 or abs(spot.value) > _MARKER_LEAST:
        return False
    sizes, size = np.abs(as_real(array).astype(np.float64)), abs(spot.value)
    if size > 255 and np.count_nonzero(sizes == size) > max(2, len(array) / 4):
        return False
    column = sizes[..., spot.element[-1]] if array.ndim > 1 else sizes
    in_column, in_row = (np.median(s.reshape(len(s), -1).max(axis=1)) for s in (column, sizes))
    return bool(in_column > size / 5 or in_row > size / 2)


def _mixes_elements(way: Way) -> bool:
    places = way.places_of("sum", "bound", "power", "weighted", "spectrum")
    return any(facts_of(way.leads[at].spot.dump.op_type).flow != "each" for at in places)


def _terms_if_known(spot: Spot, values: Values) -> list[Term]:
    if facts_of(spot.dump.op_type).flow in ("each", "last_axis"):
        with contextlib.suppress(LostError):
            return terms_of(spot, values)
    return []


def _is_adapted(dump: Dump, values: Values) -> bool:
    op = values.op(dump)
    return op is not None and op.label.adapted


def _measure_of_counter(way: Way, values: Values) -> tuple[float, ...]:
    """The constant that a step count is divided by, or else the first that it meets."""
    places = [*way.places_of("quotient", "product", "power")[::-1], *way.places_of(*_SUMS)[::-1]]
    terms = (term for at in places for term in _terms_if_known(way.leads[at].spot, values))
    return next(((term.value,) for term in terms if term.fixed), ())
