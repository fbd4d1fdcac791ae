"""One hop back: did an op make its unfit element, or was it handed one?"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tfinspect.causes.terms import Term, terms_of
from tfinspect.causes.values import Spot, Values
from tfinspect.diagnose.case import is_linear
from tfinspect.record import Dump, Ending, Unfit
from tfinspect.record.ops import Passes, facts_of

LARGE = 10.0
"""A value up to this size is ordinary, so the op that made a huge one of it is the source."""
_SMALL = 1e-2
_SUMS = ("sum", "difference")
_WHOLE_DIVISIONS = ("FloorDiv", "FloorMod", "Mod")


class Lead(NamedTuple):
    """One element on the way back from a failing op, and what is wrong with it."""

    spot: Spot
    unfit: Unfit


def hop_back(lead: Lead, values: Values) -> Lead | Ending:
    """The input element that made this one unfit, or the kind of source that this op is."""
    spot, unfit = lead
    dump, facts = spot.dump, facts_of(spot.dump.op_type)
    if (ending := _as_source(dump)) is not None:
        return ending
    if facts.passes == "lookup":
        return "unbounded" if unfit in ("low", "high") else "lost"
    if facts.passes == "marks":
        return "clamped" if unfit == "zero" else "lost"
    if facts.passes == "spectrum":
        return _silence(spot, values) if unfit == "zero" else "lost"
    terms = terms_of(spot, values)
    if not terms:
        if facts.flow == "move":
            return "constant"  # Padding.
        if any(read.summary.size == 0 for read in values.inputs(dump)[:1]):
            return "no_elements"
        return "no_members" if facts.segment_ids is not None else "lost"
    if facts.flow == "select":
        return _selected(terms, unfit)
    if facts.flow == "move" or facts.passes == "copy":
        return _copied(spot, terms[0], unfit)
    if facts.passes == "test":
        return _exact(spot, terms, "exact")
    if _wrapped_around(spot, values):
        return "wraparound"
    return _RULES[unfit](spot, terms, unfit)


def _as_source(dump: Dump) -> Ending | None:
    """The kind of source that a tensor is, if no op of the step computed it from others."""
    passes = _passes(dump)
    if dump.phase == "input":
        return "batch"
    if passes in ("draw", "size"):
        return passes
    if dump.node.variable is not None and not dump.input_indexes:
        return "variable"
    if dump.op_type in ("Const", "ZerosLike", "OnesLike"):
        return "constant"
    return None


def _passes(dump: Dump) -> Passes | None:
    return facts_of(dump.op_type).passes


def _wrapped_around(spot: Spot, values: Values) -> bool:
    if "int" not in spot.dump.dtype or _passes(spot.dump) not in (*_SUMS, "product", "power"):
        return False
    return values.true_result(spot) not in (None, spot.value)


def _silence(spot: Spot, values: Values) -> Lead | Ending:
    """The hop back from a 0 in a spectrum, which is passed on only if the whole signal is 0."""
    signal, frame = values.inputs(spot.dump)[0], spot.element[:-1]
    if values.array(signal)[frame].any():
        return "lost"
    # A window is 0 at its ends whatever the signal, so the middle tells more.
    return Lead(Spot(signal, (*frame, signal.shape[-1] // 2), 0.0), "zero")


def _selected(terms: Sequence[Term], unfit: Unfit) -> Lead:
    """The hop back through a `where`. A constant that it fills in stands for its condition."""
    condition, picked = terms[0], terms[1 if terms[0].value else 2]
    if picked.fixed and not condition.fixed and unfit in ("zero", "masked"):
        return Lead(condition.spot, "exact")
    return Lead(picked.spot, unfit)


def _copied(spot: Spot, term: Term, unfit: Unfit) -> Lead | Ending:
    """The hop back through an op that copies values. Only a cast can change one."""
    if term.value == spot.value or spot.dump.dtype == "bool" or math.isnan(spot.value):
        return Lead(term.spot, unfit)
    if "int" in spot.dump.dtype and abs(term.value - spot.value) >= 1:
        return "wraparound"
    if unfit == "zero":
        return "clamped" if "int" in spot.dump.dtype else "underflow"
    if unfit in ("infinite", "masked"):
        return Lead(term.spot, "huge")
    return Lead(term.spot, unfit)


def _varying(terms: Sequence[Term]) -> list[Term]:
    """The terms that are not constants, computed ones before variables; else the constants."""
    varying = [term for term in terms if not term.fixed] or list(terms)
    return sorted(varying, key=lambda term: term.spot.dump.node.variable is not None)


def _zero(spot: Spot, terms: Sequence[Term], unfit: Unfit) -> Lead | Ending:
    """The hop back from a 0: to the factor or term that is 0, or the values that cancel."""
    passes = _passes(spot.dump)
    zeros = [term for term in terms if term.value == 0]
    if passes == "positive":
        own = min(terms, key=lambda term: term.value)
        return Lead(own.spot, "infinite") if math.isinf(own.value) else "underflow"
    if passes == "quotient":
        if terms[0].value == 0:
            return Lead(terms[0].spot, "zero")
        if facts_of(spot.dump.op_type).drops and terms[-1].value == 0:
            return Lead(terms[-1].spot, "zero")
        if spot.dump.op_type in _WHOLE_DIVISIONS or "int" in spot.dump.dtype:
            return "clamped"
        return Lead(terms[-1].spot, "infinite") if math.isinf(terms[-1].value) else "underflow"
    if passes in ("product", "power"):
        return Lead(_varying(zeros)[0].spot, "zero") if zeros else "underflow"
    if passes == "bound":
        if all(term.fixed for term in zeros):
            return "clamped"
        return Lead(_varying(zeros)[0].spot, "zero")
    if passes == "weighted":
        others = {term.spot.dump for term in terms if term.value}
        blank = [term for term in zeros if term.spot.dump not in others]
        return Lead(_varying(blank)[0].spot, "zero") if blank else "lost"
    if zeros and all(term.value == 0 or term.fixed for term in terms):
        return Lead(_varying(zeros)[0].spot, "zero")
    if passes in _SUMS:  # Its terms cancel.
        varying = _varying([term for term in terms if term.value])
        return Lead(varying[0].spot, "equal" if len(varying) > 1 else "exact")
    return _exact(spot, terms, "exact") if facts_of(spot.dump.op_type).flow == "each" else "lost"


def _tiny(spot: Spot, terms: Sequence[Term], unfit: Unfit) -> Lead | Ending:
    """The hop back from a value that is nearly 0: to its smallest term, or a huge divisor."""
    passes = _passes(spot.dump)
    if passes == "positive":
        return "underflow"
    if passes == "quotient" and abs(terms[0].value) * abs(terms[-1].value) >= 1:
        return Lead(terms[-1].spot, "huge")
    least = min(_varying(terms), key=lambda term: abs(term.value))
    if passes in _SUMS and any(abs(term.value) > _SMALL for term in terms):
        return "cancellation"
    if abs(least.value) > _SMALL:
        return "lost"
    return Lead(least.spot, "tiny" if least.value else "zero")


def _huge(spot: Spot, terms: Sequence[Term], unfit: Unfit) -> Lead | Ending:
    """The hop back from a huge value: to its largest term, or a tiny divisor."""
    passes = _passes(spot.dump)
    if passes == "quotient" and abs(terms[0].value) * abs(terms[-1].value) < 1:
        return Lead(terms[-1].spot, "tiny" if terms[-1].value else "zero")
    if passes == "quotient":
        terms = terms[:1]
    elif passes == "power" and abs(terms[0].value) < 1:
        return Lead(terms[0].spot, "tiny")
    elif passes == "bound":
        terms = [term for term in terms if term.value == spot.value] or terms
    elif passes == "weighted":  # The two factors of the largest product.
        most = max(abs(term.contribution) for term in terms)
        terms = [term for term in terms if abs(term.contribution) >= 0.99 * most]
    largest = max(terms, key=lambda term: abs(term.value))
    return Lead(largest.spot, "huge") if abs(largest.value) > LARGE else "unbounded"


def _outside(spot: Spot, terms: Sequence[Term], unfit: Unfit) -> Lead | Ending:
    """The hop back from a value out of range: to the term that pushes it furthest that way."""
    passes, direction = _passes(spot.dump), -1 if unfit == "low" else 1
    varying = _varying(terms)
    if spot.dump.op_type == "BiasAdd" and not terms[1].fixed:
        return "unbounded"
    if passes in _SUMS:
        chosen = max(varying, key=lambda term: direction * term.contribution)
    elif passes in ("product", "quotient"):
        negative = [term for term in varying if term.value < 0 and spot.value < 0]
        chosen = (negative or sorted(varying, key=lambda term: -abs(term.value)))[0]
    elif passes == "bound":
        chosen = _varying([term for term in terms if term.value == spot.value] or terms)[0]
    elif passes in ("power", "steps"):
        chosen = varying[0]
    else:
        return "unbounded"
    return Lead(chosen.spot, "low" if direction * chosen.sign < 0 else "high")


def _exact(spot: Spot, terms: Sequence[Term], unfit: Unfit) -> Lead | Ending:
    """The hop back from a value that fails for being just what it is, as 1 does in log(1 - p)."""
    passes = _passes(spot.dump)
    if spot.dump.op_type == "Pow" and terms[0].value == 1:
        return Lead(terms[0].spot, "exact")  # The exponent makes no difference.
    limits = (-1,) if spot.dump.op_type == "Elu" else (-1, 1)
    if passes in ("positive", "squash") and spot.value in limits:
        is_true_value = spot.dump.op_type == "Exp" and terms[0].value == 0
        return Lead(terms[0].spot, "zero") if is_true_value else "saturation"
    if passes == "bound":
        picked = [term for term in terms if term.value == spot.value]
        if all(term.fixed for term in picked):
            return "clamped"
        terms = picked
    # Equal rows stay equal through a layer, but no single input decides what it gives.
    if unfit == "exact" and is_linear(spot.dump):
        return "unbounded"
    first = _varying(terms)[0]
    return Lead(first.spot, unfit if first.value or first.spot.dump.dtype == "bool" else "zero")


def _infinite(spot: Spot, terms: Sequence[Term], unfit: Unfit) -> Lead | Ending:
    """The hop back from an infinity: to the first term that is not finite."""
    infinite = [term for term in terms if not math.isfinite(term.value)]
    if not infinite:
        return "unbounded"
    if unfit == "masked" and infinite[0].fixed and _passes(spot.dump) == "product":
        return Lead(_varying(terms)[0].spot, "exact")
    return Lead(infinite[0].spot, unfit)


_RULES: dict[Unfit, Callable[[Spot, Sequence[Term], Unfit], Lead | Ending]] = {
    "zero": _zero,
    "tiny": _tiny,
    "huge": _huge,
    "low": _outside,
    "high": _outside,
    "exact": _exact,
    "equal": _exact,
    "infinite": _infinite,
    "masked": _infinite,
}
