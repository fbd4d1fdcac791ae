"""What is known about the selected dump without fetching its value."""

from collections.abc import Iterable

from tfinspect import history
from tfinspect.inspector import kernel, text
from tfinspect.inspector.inspection import Inspection
from tfinspect.inspector.text import Json
from tfinspect.inspector.tree import Tree
from tfinspect.inspector.verdict import source
from tfinspect.record import Dump
from tfinspect.record.printing import number
from tfinspect.run import Run

_MOST_LINKS = 12


def tensor(inspection: Inspection, tree: Tree, dump: Dump) -> Json:
    run, carriers = inspection.run, tree.carriers
    element = tree.trail.get(dump.index)
    siblings = tree.outline.item_of[dump.index].dumps
    position = siblings.index(dump)
    # The way to the harm comes first, so that it is never among those left out.
    consumers = sorted(dump.consumers, key=lambda consumer: consumer.index not in carriers)
    return {
        "dump": dump.index,
        "name": dump.tensor_name,
        "op": dump.op_type,
        "layer": dump.layer_path,
        "shape": dump.shape,
        "element": element if element and len(element) == len(dump.shape) else None,
        "type": f"{text.shape(dump.shape)} {dump.dtype}",
        "statistics": _statistics(dump),
        "non_finite": dump.summary.non_finite > 0,
        "source": source(dump.node.site),
        "inputs": _links(run, dump, dump.inputs, carriers),
        "consumers": _links(run, dump, consumers, carriers),
        "loop": _loop(siblings, position) if len(siblings) > 1 else None,
        "python": _expression(inspection, dump),
    }


def _statistics(dump: Dump) -> list[Json]:
    summary = dump.summary
    if dump.dtype == "string" or summary.size == 0:
        return [{"name": "elements", "value": f"{summary.size:,}", "bad": False}]

    def share(name: str, count: int) -> Json:
        percent = 100 * count / summary.size
        shown = "<0.1" if percent < 0.1 else ">99.9" if 99.9 < percent < 100 else f"{percent:.3g}"
        value = f"{count:,} ({shown}%)" if count else "0"
        return {"name": name, "value": value, "bad": count > 0 and name != "zero"}

    counts = [share("NaN", summary.nan)]
    if summary.inf:
        signed = (("+∞", summary.posinf), ("−∞", summary.neginf))
        counts += [share(name, count) for name, count in signed if count]
    else:
        counts.append(share("±∞", 0))
    moments = {"min": summary.min, "max": summary.max, "mean": summary.mean, "std": summary.std}
    of = " |z|" if "complex" in dump.dtype else ""
    return [
        *counts,
        share("zero", summary.zero),
        *({"name": k + of, "value": number(v), "bad": False} for k, v in moments.items()),
    ]


def _links(run: Run, beside: Dump, dumps: Iterable[Dump], carriers: frozenset[int]) -> Json:
    distinct = list(dict.fromkeys(dumps))
    return {
        "links": [
            {
                "dump": dump.index,
                "label": text.link_label(dump, beside),
                "name": dump.tensor_name,
                "badges": text.badges([dump]),
                "ignored": run.is_ignored(dump.layer_path),
                "carrier": dump.index in carriers,
            }
            for dump in distinct[:_MOST_LINKS]
        ],
        "more": max(0, len(distinct) - _MOST_LINKS),
    }


def _loop(dumps: list[Dump], position: int) -> Json:
    bad = next((dump.index for dump in dumps if dump.summary.non_finite), None)
    counts = dumps[position].iterations or (position,)
    return {
        "label": ", ".join(map(str, counts)),
        "count": len(dumps),
        "previous": dumps[position - 1].index if position else None,
        "next": dumps[position + 1].index if position + 1 < len(dumps) else None,
        "first_bad": None if bad == dumps[position].index else bad,
    }


def _expression(inspection: Inspection, dump: Dump) -> str | None:
    """Python that gives the value. It names no variable, and not `last()`: those change meaning."""
    steps = inspection.run.steps
    if dump.step not in steps:
        return None
    if inspection.file is not None:
        run = f"load({str(inspection.file)!r})"
    elif (place := history.number_of(inspection.run)) is not None:
        run = f"history.recent()[{place}]"
    else:
        run = f"inspector.registry.by_key({inspection.key!r}).run"
    package = kernel.package_name()
    return f"{package}.{run}.steps[{steps.index(dump.step)}].dumps[{dump.index}].get_tensor()"
