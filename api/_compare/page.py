"""A report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable, Sequence

from tensorway._compare import wording
from tensorway._compare.difference import Layer
from tensorway._compare.findings import Findings
from tensorway._names import printable

_STYLE = """
:root { color-scheme: light dark; --ok: #1769aa; --bad: #c62828; --rule: #8884; --faint: #667 }
@media (prefers-color-scheme: dark) { :root { --ok: #6cb6ff; --bad: #ff7b72; --faint: #9aa } }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 78rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; margin-bottom: 0 } h2 { font-size: 1.1rem; margin: 2rem 0 .5rem }
p { overflow-wrap: anywhere } .faint { color: var(--faint) } h1.bad, .bad td:last-child { color: var(--bad) }
.scroll { overflow-x: auto } tr:target { background: #fc03 }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .25rem 1rem .25rem 0; border-bottom: 1px solid var(--rule) }
th, td { white-space: nowrap } td:first-child, code { font-family: ui-monospace, monospace }
td:first-child { white-space: normal; overflow-wrap: anywhere; min-width: 16rem }
.nodes td:last-child { white-space: normal; min-width: 16rem }
svg { width: 100%; min-width: 40rem } svg text { font-size: 12px; fill: var(--faint) }
svg line, polyline { stroke: var(--rule); fill: none } circle { fill: var(--ok) }
svg .bad { fill: var(--bad) } line.first { stroke: var(--bad); stroke-dasharray: 4 }
"""
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 1100, 330, 56, 16, 28, 44


def _text(value: object) -> str:
    return html.escape(printable(value))


def _table(header: Sequence[str], rows: Iterable[tuple[str, Sequence[str]]]) -> str:
    """Each row comes with its tag's attributes."""
    head = "".join(f"<th>{_text(cell)}</th>" for cell in header)
    body = "\n".join(
        f"<tr{attributes}>{''.join(f'<td>{_text(cell)}</td>' for cell in cells)}</tr>"
        for attributes, cells in rows
    )
    return f'<div class="scroll"><table><tr>{head}</tr>\n{body}</table></div>'


def _mark(ok: bool) -> str:
    return "" if ok else ' class="bad"'


def _plot(layers: Sequence[Layer], first: Layer | None) -> str:
    powers = [math.log10(each.error) for each in layers if each.error and math.isfinite(each.error)] or [-7.0]
    high = math.ceil(max(powers))
    low = max(math.floor(min(powers)), high - 16) - 1  # the lowest line stands for 0

    def x(position: int) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * (position + 0.5) / len(layers), 1)

    def y(power: float) -> float:
        share = (high - min(max(power, low), high)) / (high - low)
        return round(_TOP + (_HEIGHT - _TOP - _BOTTOM) * share, 1)

    def height(layer: Layer) -> float:
        if layer.nan_mismatches or layer.inf_mismatches or "shape" in layer.problems:
            return y(high)
        return y(math.log10(layer.error) if layer.error else low)

    parts = []
    for power in range(low, high + 1):
        parts.append(f'<line x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{y(power)}" y2="{y(power)}"/>')
        word = "0" if power == low else f"1e{power}"
        parts.append(f'<text x="{_LEFT - 8}" y="{y(power) + 4}" text-anchor="end">{word}</text>')
    for at in range(0, len(layers), math.ceil(len(layers) / 12)):
        parts.append(f'<text x="{x(at)}" y="{y(low) + 20}" text-anchor="middle">{at + 1}</text>')
    parts.append(
        f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 4}" text-anchor="middle">layer, in running order</text>'
    )
    line = " ".join(f"{x(at)},{height(each)}" for at, each in enumerate(layers) if each.error)
    parts.append(f'<polyline points="{line}"/>')
    for at, each in enumerate(layers):
        if each is first:
            side = "start" if x(at) < _WIDTH / 2 else "end"
            parts.append(f'<line class="first" x1="{x(at)}" x2="{x(at)}" y1="{_TOP - 8}" y2="{y(low)}"/>')
            name = _text(each.module or each.name)
            parts.append(f'<text class="bad" x="{x(at)}" y="14" text-anchor="{side}">{name}</text>')
        parts.append(
            f'<a href="#layer-{at + 1}"><circle{_mark(each.ok)} cx="{x(at)}" cy="{height(each)}" r="3.5">'
            f"<title>{_text(wording.label(each))}: {wording.number(each.error)}</title></circle></a>"
        )
    return (
        f'<div class="scroll"><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Error by layer">'
        f"{''.join(parts)}</svg></div>"
    )


def _ranking(worst: Sequence[Layer]) -> list[str]:
    columns, parts = wording.ranking_columns(worst), ["<h2>Where the error grows</h2>"]
    mark = ""
    if wording.is_by_effect(worst):
        mark = ' class="nodes"'
        columns["nodes to exclude"] = lambda layer: ", ".join(layer.nodes)
        parts = [
            "<h2>What causes the error</h2>",
            '<p class="faint">The error at the output if this layer alone were quantized.</p>',
        ]
    return [*parts, _table(list(columns), ((mark, wording.cells(each, columns)) for each in worst))]


def render(report: Findings) -> str:
    verdict, first = _text(wording.verdict(report)), report.first_divergence
    parts = [
        f"<h1{_mark(report.ok)}>{verdict}</h1>",
        f'<p class="faint">Reference: {_text(report.reference)}<br>Candidate: {_text(report.candidate)}</p>',
    ]
    if first:
        parts.append(f"<p>First divergence: <code>{_text(wording.label(first))}</code></p>")
    parts += [f"<p>{_text(note)}</p>" for note in report.notes]
    outputs = ((_mark(each.ok), wording.row(each)) for each in report.outputs.values())
    parts += ["<h2>Outputs</h2>", _table(("output", *wording.COLUMNS), outputs)]
    if report.layers:
        parts += [
            "<h2>Error by layer</h2>",
            '<p class="faint">The norm of the difference over the norm of the reference. '
            "Red layers are out of tolerance. Each point links to its row.</p>",
            _plot(report.layers, first),
        ]
        if worst := wording.ranked(report):
            parts += _ranking(worst)
        columns = wording.layer_columns(report.layers)
        rows = (
            (
                f' id="layer-{at}"{_mark(each.ok)}',
                [wording.label(each, False), str(at), *wording.cells(each, columns), *wording.row(each)[1:]],
            )
            for at, each in enumerate(report.layers, 1)
        )
        parts += ["<h2>Layers</h2>", _table(("layer", "no.", *columns, *wording.COLUMNS), rows)]
    if report.unmatched:
        unmatched = (("", each) for each in report.unmatched.items())
        parts += ["<h2>Not matched, and so not compared</h2>", _table(("layer", "why"), unmatched)]
    body = "\n".join(parts)
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{verdict}</title><style>{_STYLE}</style></head>
<body>
{body}
</body></html>
"""
