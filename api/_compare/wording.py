"""A report in words and rows, which the terminal and the page share."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from tensorway._compare.difference import Difference, Layer
from tensorway._compare.findings import Findings
from tensorway._names import counted, printable, some, table

COLUMNS = ("tensor", "max abs", "at", "max rel", "at", "cosine", "outside", "result")
_MOST_ROWS = 40
_MOST_RANKED = 10


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}" if value else "0"


def _index(index: tuple[int, ...] | None) -> str:
    return "-" if index is None else str(list(index))


def _result(found: Difference) -> str:
    # The default atol shrinks with the values, and cannot know that they are rounding around zero.
    tiny = found.max_abs_error is not None and found.max_abs_error < 1e-6
    words = {
        "values": "values differ" + (" (by under 1e-6; if that is nothing, pass atol)" if tiny else ""),
        "nan": f"{found.nan_mismatches} NaN on one side only",
        "inf": f"{found.inf_mismatches} inf not matched",
        "shape": f"shape {_index(found.reference_shape)} against {_index(found.candidate_shape)}",
        "dtype": f"{found.reference_dtype} against {found.candidate_dtype}",
        "missing": "only in the reference",
        "extra": "only in the candidate",
    }
    shared = [f"{found.shared_nans} NaN on both sides"] if found.shared_nans else []
    return ", ".join([*([words[each] for each in found.problems] or ["ok"]), *shared])


def _other_path(layer: Layer) -> str:
    """Its module's path, unless its name already is that."""
    is_named = layer.module is None or re.fullmatch(rf"{re.escape(layer.module)}(#\d+)?(\[\d+])?", layer.name)
    return "" if is_named else layer.module or ""


def label(layer: Layer, with_module: bool = True) -> str:
    text = layer.name + (f" in {layer.module}" if with_module and _other_path(layer) else "")
    text += f" (fused with {', '.join(layer.fused)})" if layer.fused else ""
    return text + (f", or an unmatched layer before it: {some(layer.suspects, 5)}" if layer.suspects else "")


Columns = dict[str, Callable[[Layer], str]]


def layer_columns(layers: Sequence[Layer]) -> Columns:
    """Those that have something to say about these layers."""
    columns: Columns = {}
    if any(map(_other_path, layers)):
        columns["module"] = lambda layer: layer.module or "-"
    if is_by_effect(layers):
        columns["at the output"] = lambda layer: number(layer.effect)
    columns["error"] = lambda layer: number(layer.error)
    if any(each.weights for each in layers):
        columns["weight error"] = lambda layer: number(layer.weight_error)
    return columns


def is_by_effect(layers: Sequence[Layer]) -> bool:
    return any(each.effect is not None for each in layers)


def row(found: Difference) -> list[str]:
    shape = found.candidate_shape if found.reference_shape is None else found.reference_shape
    share = found.out_of_tolerance
    return [
        found.name,
        f"{found.reference_dtype or found.candidate_dtype}{_index(shape)}",
        number(found.max_abs_error),
        _index(found.max_abs_index),
        number(found.max_rel_error),
        _index(found.max_rel_index),
        "-" if found.cosine is None else f"{found.cosine:.6f}",
        "-" if share is None else f"{100 * share:.3g}%",
        _result(found),
    ]


def ranked(report: Findings) -> Sequence[Layer]:
    """Where all agree, a ranking would be of rounding noise."""
    return () if report.ok else report.ranking[:_MOST_RANKED]


def ranking_columns(layers: Sequence[Layer]) -> Columns:
    columns = layer_columns(layers)
    if is_by_effect(layers):
        return {"causes most error": lambda layer: layer.name, **columns}
    error = columns.pop("error")
    return {
        "adds most error": lambda layer: layer.name,
        **columns,
        "added": lambda layer: number(layer.growth),
        "error": error,
    }


def cells(layer: Layer, columns: Columns) -> list[str]:
    return [cell(layer) for cell in columns.values()]


def verdict(report: Findings) -> str:
    def count(rows: Sequence[Difference], noun: str) -> str:
        part = len(rows) if report.ok else sum(not each.ok for each in rows)
        return f"{part:,} of {counted(len(rows), noun)}"

    counts = count(list(report.outputs.values()), "output")
    if report.layers:
        counts += f" and {count(report.layers, 'layer')}"
    return f"OK: {counts} within tolerance" if report.ok else f"MISMATCH in {counts}"


def text(report: Findings) -> str:
    outputs = list(report.outputs.values())
    shown = outputs if len(outputs) <= _MOST_ROWS else sorted(outputs, key=lambda each: each.ok)[:_MOST_ROWS]
    lines = table(("output", *COLUMNS), map(row, shown))
    if len(shown) < len(outputs):
        lines.append(f"and {len(outputs) - len(shown)} more, which the JSON and HTML reports list")
    if first := report.first_divergence:
        lines += ["", f"First divergence: {label(first)}", *table(("layer", *COLUMNS), [row(first)])]
    if worst := ranked(report):
        columns = ranking_columns(worst)
        lines += ["", *table(list(columns), (cells(each, columns) for each in worst))]
        if is_by_effect(worst):
            lines.append("To run a layer in float, give its .nodes to the quantizer as nodes_to_exclude.")
    lines.append("")
    if report.unmatched:
        lines.append(f"Layers not matched, and so not compared: {some(report.unmatched, 3)}")
    return "\n".join(map(printable, [*lines, *report.notes, verdict(report)]))
