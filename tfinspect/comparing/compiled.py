"""Compare two sides as `predict` runs them, once they are known to agree in eager mode.

The compiler reorders arithmetic and folds constants, which can change a result altogether.
"""

import math
from dataclasses import replace

from tfinspect import guard
from tfinspect.comparing.reference import arrays_in, difference
from tfinspect.comparing.search import LayerSearch
from tfinspect.comparing.side import Side
from tfinspect.record.comparison import Culprit
from tfinspect.record.printing import number


def compare_compiled(search: LayerSearch, memory: int) -> tuple[Culprit | None, str]:
    """The layer that compiling changes, if one does, and a sentence on the compiled results."""
    other = search.other
    if other and other.training:  # Only an eager run can leave the noise out.
        return None, ""
    sides = [_as_in_predict(search.side)]
    if other and other.compiler:
        sides = [replace(search.side, compiler="Grappler")]
    elif other:
        sides.append(_as_in_predict(other))
    # Arrays from elsewhere agree with our eager output, so that stands for them.
    before = [search.output, search.their_result if other else search.output]
    after = before.copy()
    for at, side in enumerate(sides):
        try:
            after[at] = arrays_in(side.result(search.x))
        except Exception:
            guard.logger.info("A side of a comparison could not be compiled.", exc_info=True)
            return None, f'That is in eager mode: "{side.model.name}" could not be compiled.'
    size = difference(*after)
    apart = f"differ by {number(size)}" if math.isfinite(size) else "are not finite alike"
    sentence = f"That is in eager mode. Compiled as for predict, they {apart}."
    if size <= max(search.tolerance.magnified, 2 * search.difference):
        return None, sentence
    at = max(range(len(sides)), key=lambda at: difference(before[at], after[at]))
    side = sides[at]
    found = LayerSearch(replace(side, compiler=None), side, search.x, memory // 2).culprit()
    if found is None:
        return Culprit(None, "Compiling changes each side a little.", "precision"), sentence
    whose = "the other side" if at else f'"{side.model.name}"'
    path = found.layer_path
    if at:  # The finding is about a layer of ours.
        ours = (link.call.path for link in search.links.values() if link.other.call.path == path)
        path = next(ours, None)
    message = f"So {whose} was held against itself under {side.compiler}. {found.message}"
    return replace(found, layer_path=path, message=message), sentence


def _as_in_predict(side: Side) -> Side:
    if side.model.run_eagerly:
        return side
    return replace(side, compiler="XLA" if side.model.jit_compile else "Grappler")
