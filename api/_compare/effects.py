"""Measures the error that each quantized layer causes at the output, apart from what it inherits.

The float model runs once on the quantized model's values, which shows what each layer gets wrong by
itself. It then runs once for each layer, with that layer's mistake alone added.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from tensorway._compare.difference import Array, Tolerance, distance, is_float, measure
from tensorway._compare.graph import Run

_ROUNDING = 1e-5
"""A layer that is this close computes in float, and is not worth a run."""


def error(reference: Array, candidate: Array) -> float:
    return (
        distance(measure("", reference, candidate, Tolerance(check_dtype=False))) if reference.size else 0.0
    )


def effects(
    run: Run, exact: Mapping[str, Array], rounded: Mapping[str, Array], outputs: Collection[str] | None
) -> dict[str, float]:
    """`run` and `exact` are the float model's. Of several outputs the worst counts."""
    expected = run({}, False)[0]
    names = [name for name in expected if outputs is None or name in outputs] or list(expected)
    names = [name for name in names if is_float(expected[name])] or names  # a label hides small changes
    given = {name: value.astype(exact[name].dtype, copy=False) for name, value in rounded.items()}
    found = dict.fromkeys(given, 0.0)
    for name, wanted in run(given, True)[1].items():
        if wanted.shape != exact[name].shape or error(wanted, given[name]) <= _ROUNDING:
            continue
        with np.errstate(all="ignore"):
            mistaken = np.where(given[name] == wanted, exact[name], exact[name] + (given[name] - wanted))
        results = run({name: mistaken}, False)[0]
        found[name] = max((error(expected[each], results[each]) for each in names), default=0.0)
    return found
