"""Find the layer that makes two sides differ, and confirm that mending it changes the result."""

import bisect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfinspect import guard
from tfinspect.comparing import links
from tfinspect.comparing.cause import Suspect, with_cause
from tfinspect.comparing.links import Link
from tfinspect.comparing.ops import first_non_finite_op
from tfinspect.comparing.reference import Reference, are_alike, arrays_in, difference, non_finite_in
from tfinspect.comparing.side import Arguments, LayerCall, Side, tensors_in
from tfinspect.diagnose.words import listed
from tfinspect.experiment.measure import summarise_output
from tfinspect.private import keras_private
from tfinspect.record import Array, Check, as_real, is_numeric, layer_name
from tfinspect.record.comparison import Culprit, LayerDifference, Outputs
from tfinspect.record.layers import WIDTH, LayerStep
from tfinspect.record.ops import spoken
from tfinspect.record.printing import number

_ROUNDING = {"bfloat16": 4 * 2**-7, "float16": 4 * 2**-10, "TensorFloat-32": 4 * 2**-10}
_ROUNDING |= {"float32": 100 * 2**-23, "float64": 1000 * 2**-52}
"""How far one layer's output may be off, by its dtype, coarsest first. A 16-bit kernel sums in
float32 and rounds once, so its allowance is fewer of its own steps."""
_NEGLIGIBLE = 0.05
"""A layer that makes less than this fraction of the difference is not the one to blame."""


class Tolerance(NamedTuple):
    """How far the results may differ. Rounding errors add up as a random walk does."""

    dtype: str
    depth: int

    @property
    def rounding(self) -> float:
        return _ROUNDING[self.dtype]

    @property
    def total(self) -> float:
        return self.rounding * math.sqrt(self.depth)

    @property
    def magnified(self) -> float:
        """If no layer does more than round, the results may be this far apart."""
        return max(0.01, self.total, min(3 * self.total, 0.3))


class LayerSearch:
    """A model held against the other side's recorded layers, on one batch."""

    def __init__(self, side: Side, other: Side | Mapping[Any, Any], x: Any, memory: int) -> None:
        self.side, self.x, self._memory = side, x, memory
        self.other = other if isinstance(other, Side) else None
        self.calls: dict[str, LayerCall] = {}
        self.reference, dtypes = Reference(memory), set[str]()

        def note(call: LayerCall, arguments: Arguments, output: Any) -> Any:
            self.calls[call.key] = call
            dtypes.update(tensor.dtype.name for tensor in tensors_in(output))
            return output

        self.output = arrays_in(_run_or_refuse(lambda: side.run(x, note), side))
        if isinstance(other, Side):
            _run_or_refuse(lambda: self.reference.record(other, x), other)
        else:
            self.reference.take(other, [*self.calls.values()], lambda visit: side.run(x, visit))
        self.their_calls = {key: each.call for key, each in self.reference.calls.items()}
        dtypes.update(kept.dtype.name for r in self.reference.calls.values() for kept in r.outputs)
        layers = (call.layer for call in (*self.calls.values(), *self.their_calls.values()))
        dtypes.update(layer.compute_dtype for layer in layers if layer is not None)
        self.tolerance = Tolerance(_coarsest(dtypes), _depth(self.calls))
        self.pairs = {key: key for key in self.their_calls if key in self.calls}
        if self.other and self.other.model is not side.model:
            self.pairs = links.pair_calls(self.calls, self.their_calls)
        self.links = self._link()
        self._results = [*self.links][-1:] if self.other else self._last_given()
        self.result = self.output if self.other else self._result_with(())
        self.their_result = [a for k in self._results for a in self.links[k].other.output_arrays()]
        self.difference = difference(self.result, self.their_result)

    def _link(self) -> dict[str, Link]:
        ours, theirs = ([*calls.values()][-1] for calls in (self.calls, self.their_calls))
        if self.other and not are_alike(ours.shapes, theirs.shapes):
            own, other = (" and ".join(map(str, call.shapes)) for call in (ours, theirs))
            raise ValueError(
                f'The two models have no output in common: "{ours.path}" gives the shape {own}, '
                f'and "{theirs.path}" gives {other}.'
            )

        def linked(strict: bool) -> dict[str, Link]:
            targets = self.pairs
            if self.other:
                targets = links.targets_of(self.calls, self.their_calls, self.pairs, strict)
                targets[ours.key] = theirs.key
            rounding = self.tolerance.rounding
            return links.find_links(
                self.side, self.x, self.reference, self.pairs, targets, rounding
            )

        try:
            found = linked(strict=False)
        except (ValueError, tf.errors.InvalidArgumentError):  # A later layer needs our own shapes.
            found = linked(strict=True)
        has_layers = len(self.calls) > 1 and len(self.their_calls) > 1
        if (
            self.other
            and has_layers
            and len(found) == 1
            and found[ours.key].gap > self.tolerance.total
        ):
            raise ValueError(
                f'"{ours.path}" and "{theirs.path}" have nothing in common: their results differ, '
                "and no layer of one has the name, the looks or the output of a layer of the other."
            )
        return found

    def _last_given(self) -> list[str]:
        """Of arrays from elsewhere, the model's outputs and the last one stand for the result."""
        *inner, root = self.calls.values()
        read = {source for call in inner for source in call.sources}
        given = [call for call in (*inner, root) if call.key in self.pairs]
        ends = [call for call in given if call.key not in read and call.shapes[0] in root.shapes]
        return list(dict.fromkeys(call.key for call in (*ends, given[-1])))

    def _result_with(
        self, mended: Collection[str], arguments: dict[str, Any] | None = None
    ) -> list[Array]:
        """Our result when these calls give the other side's output.

        The calls that `arguments` has a key for leave theirs in it.
        """
        results = {}

        def visit(call: LayerCall, given: Arguments, output: Any) -> Any:
            if arguments is not None and call.key in arguments:
                arguments[call.key] = given
            if call.key in mended:
                output = self.links[call.key].other.in_place_of(output)
            if call.key in self._results:
                results[call.key] = arrays_in(output)
            return output

        self.side.run(self.x, visit)
        return [array for key in self._results for array in results[key]]

    # The layers, as each side runs by itself.

    @cached_property
    def survey(self) -> tuple[LayerStep, dict[str, LayerDifference], str | None]:
        """Our layers' statistics, each link's difference, and the first NaN on one side only."""
        rows, found, non_finite = {}, {}, []
        # The outputs of a layer that differs by itself get eight times the room of another's.
        share = min(self._memory // 4, 32 << 20) // (len(self.links) + 7 * len(self._suspects))

        def visit(call: LayerCall, arguments: Arguments, output: Any) -> Any:
            floats = [tensor for tensor in tensors_in(output) if tensor.dtype.is_floating]
            if call.layer is not self.side.model or len(self.calls) == 1:
                rows[call.path] = summarise_output(floats[0]) if floats else np.full(WIDTH, np.nan)
            if link := self.links.get(call.key):
                ours, theirs = arrays_in(output), link.other.output_arrays()
                size = difference(ours, theirs)
                kept = _outputs(
                    ours[0], theirs[0], share * (8 if call.key in self._suspects else 1)
                )
                found[call.key] = LayerDifference(call.path, link.other.name, size, link.own, kept)
                if math.isinf(size) and non_finite_in(ours) != non_finite_in(theirs):
                    non_finite.append(call.key)
            return output

        self.side.run(self.x, visit)
        step = LayerStep.of(list(rows), np.array(list(rows.values())))
        return step, found, next(iter(non_finite), None)

    @cached_property
    def _suspects(self) -> list[str]:
        return [key for key, link in self.links.items() if link.gap > self.tolerance.rounding]

    # Blame.

    def culprit(self) -> Culprit | None:
        """The first layer whose mending changes the result, after those that leave it as it is."""
        if self.difference <= self.tolerance.total:
            return None
        suspects, differences = self._suspects, self.survey[1]
        negligible = max(self.tolerance.total, _NEGLIGIBLE * min(self.difference, 1))

        @cache
        def result(count: int) -> list[Array]:
            return self._result_with(suspects[:count]) if count else self.result

        def matter(count: int) -> bool:
            return difference(result(count), self.result) > min(negligible, self.difference / 2)

        # Layers may make up for each other, as when units are in another order. The last of them
        # differs by itself, and yet its output agrees.
        healed = [n for n, k in enumerate(suspects, 1) if differences[k].difference <= negligible]
        first = next((count for count in healed[::-1][:4] if not matter(count)), 0)
        if first < len(suspects) and not matter(first + 1):
            first = bisect.bisect_left(range(1, len(suspects) + 1), True, first + 1, key=matter)
        if first == len(suspects):
            return self._magnifier()
        layer, end = self.calls[suspects[first]].layer, first + 1
        while end < len(suspects) and self.calls[suspects[end]].layer is layer:  # It is shared.
            end += 1
        left = difference(result(end), self.their_result)
        culprit = self._examined(self.links[suspects[first]], suspects[:first])
        cured = left <= (self.tolerance.total if suspects[end:] else self.tolerance.magnified)
        outcome = f"With the other side's output there, the results {_apart(left, cured)}."
        if not cured and (later := suspects[end:]):
            outcome += f" Further on, {_names([self.calls[key] for key in later])} differed too."
        message = " ".join(filter(None, (culprit.message, outcome, self._origin_of_non_finite())))
        return replace(culprit, message=message, checks=(_mending(cured), *culprit.checks))

    def _magnifier(self) -> Culprit | None:
        """No layer's own difference matters, so rounding errors have grown on their way."""
        if self.difference <= self.tolerance.magnified:
            return None
        growth, before = {}, self.tolerance.rounding
        for key, layer in self.survey[1].items():
            growth[key] = (layer.difference / before, before)
            before = min(max(before, layer.difference), 1.0)
        key = max(growth, key=lambda key: growth[key][0])
        left = difference(self._result_with([key]), self.their_result)
        cured = left <= self.tolerance.magnified
        return Culprit(
            self.calls[key].path,
            f"No layer differs by more than rounding in a way that changes the result, but this "
            f"one magnifies a difference of at most {number(growth[key][1])} to "
            f"{number(self.survey[1][key].difference)}. With the other side's output there, the "
            f"results {_apart(left, cured)}. {self._origin_of_non_finite()}".strip(),
            "precision" if self.other else None,
            f"its output depends on digits of its input that {self.tolerance.dtype} does not keep.",
            checks=(_mending(cured),),
        )

    def _examined(self, link: Link, mended: Sequence[str]) -> Culprit:
        """Which of the calls between a link and the links before it differs, and why."""
        ours = links.stretch_before(link.call.key, self.calls, self.links)
        if self.other is None:
            message = f"Its output differs from the array by {number(link.gap)}."
            if ours[1:]:
                message += f" So may {_names(ours[:-1])} before it, for which there is no array."
            why = "not known, since an array tells nothing of the weights and code behind it."
            return Culprit(link.call.path, message, why=why)
        agreeing = self._their_agreeing()
        theirs = links.stretch_before(link.other.call.key, self.their_calls, agreeing)
        their_keys = [call.key for call in theirs]
        head = next((call for call in ours if self.pairs.get(call.key) in their_keys), ours[0])
        partner = self.reference.calls[self.pairs.get(head.key) or their_keys[0]]
        if partner.call.key not in their_keys:
            partner = self.reference.calls[their_keys[0]]
        given: dict[str, Any] = dict.fromkeys(call.key for call in (*ours, self.parent_of(head)))
        self._result_with(mended, given)
        before, after = ours[: ours.index(head)], ours[ours.index(head) + 1 :]
        their_before = theirs[: their_keys.index(partner.call.key)]

        def distance(output: Any) -> float:
            for call in after:
                args, kwargs = given[call.key]
                output = self.side.call(call.layer, ((output, *args[1:]), kwargs))
            return link.other.distance_to(output)

        is_after_others = bool(before or their_before)  # Such as a padding, which changes sizes.
        fed = partner.fed_to(given[head.key], is_after_others) if head.is_leaf else None
        rounding = max(self.tolerance.rounding * math.sqrt(len(ours)), 0.01 * min(link.gap, 1))
        arguments = fed or given[head.key]
        suspect = Suspect(self.side, head, arguments, self.other, partner.call, distance, rounding)
        if fed and suspect.agrees(lambda: self.side.call(head.layer, arguments)):
            return self._before(head, partner.call, before, their_before, given)
        output = guard.optional(lambda: self.side.call(head.layer, arguments), ())
        same_values = difference(arrays_in(output), partner.output_arrays()) <= rounding
        their_after = theirs[len(their_before) + 1 :]
        if same_values and their_after and not after:
            why = f"{_names(their_after)} runs after this layer only on the other side."
            return Culprit(head.path, "The layer itself agrees with its counterpart.", "code", why)
        is_mask = same_values and not after
        culprit = Culprit(head.path, _how_apart(link, ours, theirs, is_mask))
        explained = guard.optional(lambda: with_cause(culprit, suspect), culprit)
        if explained.cause == "code" and is_mask:
            has = "a" if keras_private.mask_of(tensors_in(output)[0]) is not None else "no"
            why = f"here it hands {has} mask on to the later layers, and no setting explains that."
            return replace(culprit, cause="code", why=why)
        if explained.cause == "code" and bool(before) != bool(their_before):
            return self._before(head, partner.call, before, their_before, given)
        if explained.cause == "code" and (ours[1:] or theirs[1:]):
            return replace(culprit, why="no variable and no setting of the layer explains it.")
        if explained.fix and is_after_others:
            fix = f"{explained.fix} It also needs the same layers before it as on the other side."
            return replace(explained, fix=fix)
        return explained

    def _before(
        self,
        head: LayerCall,
        their_head: LayerCall,
        ours: Sequence[LayerCall],
        theirs: Sequence[LayerCall],
        given: Mapping[str, Arguments],
    ) -> Culprit:
        """A layer only passes on what unpaired layers, or the code around it, did to its input."""
        assert self.other is not None
        message = f"The input of {_names([head])} differs, though the layers before it agree."
        call = blamed = self.parent_of(head)
        partner = self.reference.calls.get(self.pairs.get(call.key, ""))
        if ours and theirs:
            call, blamed, partner = ours[0], ours[0], self.reference.calls[theirs[0].key]
        elif ours or theirs:
            where = "here" if ours else "on the other side"
            why = f"{_names(ours or theirs)} runs before {_names([head])} only {where}."
            return Culprit((ours or [head])[0].path, message, "code", why)
        elif keras_private.is_graph(call.layer):  # It has no code, so its wiring differs.
            blamed = head
            if head.sources:
                own = _names([self.calls[key] for key in head.sources])
                sources = [self.their_calls[key] for key in their_head.sources]
                other = _names(sources) if sources else "an input or the result of an op"
                why = f"it reads {own} here, and {other} on the other side."
                return Culprit(head.path, message, "code", why)
        culprit = Culprit(blamed.path, message)
        if partner is None:
            return culprit
        arguments = partner.fed_to(given[call.key]) or given[call.key]
        distance, rounding = partner.distance_to, self.tolerance.total
        suspect = Suspect(self.side, call, arguments, self.other, partner.call, distance, rounding)
        return guard.optional(lambda: with_cause(culprit, suspect), culprit)

    def _their_agreeing(self) -> set[str]:
        """Their linked calls, and those that hand such an output on, as a dropout does."""
        keys = {link.other.call.key for link in self.links.values()}
        for key, recorded in self.reference.calls.items():
            if [*recorded.outputs] == [*recorded.inputs] and keys >= {*recorded.call.sources}:
                keys.add(key)
        return keys

    def parent_of(self, call: LayerCall) -> LayerCall:
        later = [*self.calls.values()][[*self.calls].index(call.key) :]
        return next((each for each in later if call.path.startswith(f"{each.path}/")), call)

    def _origin_of_non_finite(self) -> str:
        """Where a NaN or an infinity begins that only one side has."""
        if (key := self.survey[2]) is None:
            return ""
        link = self.links[key]
        given: dict[str, Any] = {key: None}
        is_theirs = non_finite_in(link.other.output_arrays())
        self._result_with((), given)
        side, layer, arguments = self.side, link.call.layer, given[key]
        if is_theirs:
            side, layer = self.other or side, link.other.call.layer
            arguments = link.other.fed_to(arguments) or arguments
        op = layer and not side.compiler and first_non_finite_op(side, layer, arguments)
        where = f'layer "{link.other.name}"' if is_theirs else f"layer {_names([link.call])}"
        if op:
            where = f"{spoken(op.op_type)} in {where}"
            where += f" ({op.site}:  {op.site.text})" if op.site else ""
        who = "the other side" if is_theirs else f'"{self.side.model.name}"'
        return f"Only {who} has a NaN or an infinity, from {where} on."


def _mending(cured: bool) -> Check:
    return Check("cause", "with the other side's output of that layer", cured, cured)


def _run_or_refuse(run: Callable[[], Any], side: Side) -> Any:
    try:
        return run()
    except (ValueError, TypeError, tf.errors.OpError) as error:
        way = side.compiler and f" under {side.compiler}"
        way = way or (f" in {side.policy}" if side.policy else "")
        raise ValueError(f'"{side.model.name}" cannot take this x{way}: {error}') from error


def _coarsest(dtypes: set[str]) -> str:
    has_gpu = bool(tf.config.list_logical_devices("GPU"))
    if (
        has_gpu
        and "float32" in dtypes
        and tf.config.experimental.tensor_float_32_execution_enabled()
    ):
        dtypes = dtypes | {"TensorFloat-32"}
    return next((dtype for dtype in _ROUNDING if dtype in dtypes), "float32")


def _depth(calls: Mapping[str, LayerCall]) -> int:
    """The longest way through the layers. Where code hides a layer's source, it is the latest."""
    depths, latest = dict[str, int](), 0
    for key, call in calls.items():
        sources = (depths[source] for source in call.sources)
        depths[key] = latest = max(sources, default=latest) + 1 if call.is_leaf else latest
    return max(1, *depths.values())


def _outputs(ours: Array, theirs: Array, room: int) -> Outputs | None:
    """Both outputs, or the row in which they differ most, as far as that fits into `room`."""
    if ours.shape != theirs.shape or not (is_numeric(ours) and is_numeric(theirs)):
        return None
    row = None
    if 8 * ours.size > room:
        if not ours.ndim or 8 * ours[0].size > room:
            return None
        with np.errstate(all="ignore"):
            pairs = zip(ours, theirs, strict=True)
            row = int(np.argmax([np.abs(as_real(a) - as_real(b)).max() for a, b in pairs]))
        ours, theirs = ours[row : row + 1], theirs[row : row + 1]
    with np.errstate(all="ignore"):
        own, other = (as_real(a).astype("<f4").tobytes() for a in (ours, theirs))
    return Outputs(ours.shape, own, other, row)


def _how_apart(
    link: Link, ours: Sequence[LayerCall], theirs: Sequence[LayerCall], is_mask: bool
) -> str:
    apart = f"differ by {number(min(link.own, link.gap))}"
    if is_mask:
        apart = "have the same values, but other masks"
    elif link.call.shapes != link.other.call.shapes:
        apart = f"have the shapes {link.call.shapes[0]} and {link.other.call.shapes[0]}"
    elif math.isinf(link.own):
        apart = "are not finite in the same places"
    if _names(ours) == _names(theirs) and not ours[1:]:
        return f"Given the same input, the layer's two outputs {apart}."
    sides = f"{_names(ours)} here and of {_names(theirs)} on the other side"
    return f"Given the same input, the outputs of {sides} {apart}."


def _apart(size: float, agree: bool) -> str:
    if not size:
        return "are the same"
    if not math.isfinite(size):
        return "still differ, and one side's are not finite"
    return f"agree to {number(size)}" if agree else f"still differ by {number(size)}"


def _names(calls: Sequence[LayerCall]) -> str:
    return listed("", [f'"{layer_name(call.path)}"' for call in calls])
