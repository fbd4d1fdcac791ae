"""The findings, for the view and as the plain HTML that stays in a saved notebook."""

import linecache
from collections import Counter
from html import escape

from tfinspect import diagnose
from tfinspect.diagnose.words import counted
from tfinspect.inspector import kernel
from tfinspect.inspector.text import Json, link_label
from tfinspect.record import Dump, Finding, Site
from tfinspect.record.finding import headline, layer_label
from tfinspect.run import Run

_MOST_FINDINGS = 50
_HOPS_AT_EACH_END = 8
_COLOURS = {"error": "#d32f2f", "warning": "#b26a00", "healthy": "#388e3c"}


def verdict(run: Run) -> Json:
    """The headline, the leading error and the other findings. It never waits for a replay."""
    run.source.refresh()
    calls, lead, (status, title) = run.calls, run.lead, run.headline
    others = [finding for finding in run.known_findings if finding is not lead]
    counts = Counter(finding.severity for finding in others)
    watched = diagnose.watched(calls)
    may_begin = kernel.began_in_this_cell(run) and kernel.cell_runs_elsewhere()
    if not any(call.step_count for call in calls) and (may_begin or run.source.active):
        status, title, watched = "running", "Watching: no step has run yet", ""
    outcomes = diagnose.outcomes(calls)
    # Only the latest few fit, but a warning is never among those left out.
    warnings = [diagnose.outcome(call) for call in calls if diagnose.skips_too_many(call)][-1:]
    told = (text for text in outcomes if text in outcomes[-3:] or text.endswith(tuple(warnings)))
    return {
        "status": status,
        "title": title,
        "lead": lead and describe(lead, run),
        "watched": watched,
        "unwatched": " ".join(run.unwatched),
        "outcome": " ".join(told),
        "outcome_warns": bool(warnings),
        "skipped": any(call.skipped for call in calls),
        "others": [describe(finding, run) for finding in others[:_MOST_FINDINGS]],
        "counts": ", ".join(
            counted(count, "more error" if severity == "error" else severity)
            for severity, count in counts.items()
        ),
        "warned": "warning" in counts or "error" in counts,
    }


def finding_key(finding: Finding) -> str:
    """What a click names a finding by. It stays the same when the findings are derived anew."""
    step = finding.recorded.order if finding.recorded else ""
    dump = finding.dump.index if finding.dump else ""
    return f"{finding.kind} {step} {dump} {finding.layer_path} {finding.site} {finding.title}"


def source(site: Site | None) -> Json | None:
    """A line of the user's code, with what the page needs to find its cell."""
    if site is None:
        return None
    # The cell numbers of a loaded run are those of another kernel, whose files this one lacks.
    ran_here = site.cell is not None and site.file in linecache.cache
    return {
        "label": str(site),
        "text": site.text,
        "line": site.line,
        "cell": site.cell,
        "ran_here": ran_here,
        "cell_id": kernel.cell_id(site.cell) if ran_here else None,
    }


def saved_html(described: Json, name: str, note: str) -> str:
    """A `verdict` as the HTML that stays in the notebook, with the class `name` and a footnote.

    Its styles are inline, since JupyterLab strips style sheets from a notebook it does not trust.
    """
    lead = described["lead"]
    colour = _COLOURS.get(described["status"], "#757575")
    title = _html_title(lead) if lead else escape(described["title"])
    parts = [f'<div style="font-weight:bold;color:{colour}">{title}</div>']
    parts += _html_lines(lead) if lead else [_line(described["watched"])]
    parts += [_line(described["unwatched"]), _line(described["outcome"])]
    if described["others"]:
        others = (
            f"<div><b>{_html_title(other)}</b></div>{''.join(_html_lines(other))}"
            for other in described["others"][:10]
        )
        summary = f"<summary>{escape(described['counts'])}</summary>"
        parts.append(f"<details>{summary}{'<br>'.join(others)}</details>")
    parts.append(f'<div style="font-size:smaller"><i>{escape(note)}</i></div>')
    style = f"border-left:4px solid {colour};padding:8px 14px;line-height:1.7"
    return (
        f'<section class="tfinspect-saved {name} tex2jax_ignore mathjax_ignore" role="region" '
        f'aria-label="Findings" style="{style}">{"".join(parts)}</section>'
    )


def describe(finding: Finding, run: Run) -> Json:
    path = finding.layer_path
    return {
        "key": finding_key(finding),
        "severity": finding.severity,
        "title": headline(finding, run.calls),
        "count": finding.count,
        "op": finding.op_label,
        "layer": layer_label(finding, run.calls),
        "path": path,
        "source": source(finding.site),
        "message": finding.message,
        "why": finding.why,
        "trail": _trail(finding.trail),
        "fix": finding.fix,
        "node": finding.dump.node_name if finding.dump else None,
        "in_layers": path is not None and _is_about_a_layer(finding, run),
        "faulty_row": bool(finding.rows) and may_blame_samples(finding),
        "ignorable": path is not None and finding.kind == "non_finite" and not run.is_ignored(path),
    }


def _is_about_a_layer(finding: Finding, run: Run) -> bool:
    """Whether it is a difference or a warning, also one that `strict` has made an error."""
    is_strict = any(finding.kind in call.strict for call in run.calls)
    return finding.severity == "warning" or is_strict or finding.kind == "difference"


def may_blame_samples(finding: Finding) -> bool:
    """Whether a row of the data can be to blame. Bad weights fail on healthy rows too."""
    by_weights = finding.cause in ("weight", "divergence", "callback") or finding.phase == "weights"
    return bool(finding.samples) or not by_weights


def place(finding: Json) -> str:
    """The op and the layer of a described finding, as far as they are known."""
    op, layer = finding["op"], finding["layer"]
    return " ".join(filter(None, (op, layer and f'{"in layer" if op else "Layer"} "{layer}"')))


def _trail(dumps: tuple[Dump, ...]) -> list[Json]:
    """The links from the source to the origin. Of a long trail, those at its two ends."""
    if len(dumps) < 2:
        return []
    return [
        {
            "hop": hop,
            "label": link_label(dump, dumps[hop - 1] if hop else None),
            "name": dump.tensor_name,
        }
        for hop, dump in enumerate(dumps)
        if min(hop, len(dumps) - 1 - hop) < _HOPS_AT_EACH_END
    ]


def _html_title(finding: Json) -> str:
    repeats = f" ({finding['count']} times)" if finding["count"] > 1 else ""
    return escape(finding["title"] + repeats)


def _html_lines(finding: Json) -> list[str]:
    site = finding["source"]
    return [
        _line(", ".join(filter(None, (place(finding), site and site["label"])))),
        f'<pre style="margin:4px 0">{escape(site["text"])}</pre>' if site else "",
        _line(finding["message"]),
        _line(finding["why"] and f"Why: {finding['why']}"),
        _line(finding["fix"] and f"Fix: {finding['fix']}"),
    ]


def _line(words: str | None) -> str:
    # In a span of its own, a dollar sign cannot pair up with another and be typeset as a formula.
    return f"<div>{escape(words).replace('$', '<span>$</span>')}</div>" if words else ""
