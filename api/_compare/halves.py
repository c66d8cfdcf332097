"""Explains a mismatch of a model that computes in 16 bits behind float32 outputs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from tensorway._compare.difference import DEFAULTS, Array, Tolerance, dtype_of, measure
from tensorway._compare.sides import Side
from tensorway._names import some
from tensorway.core.errors import TensorwayError
from tensorway.core.types import dtypes
from tensorway.core.types.dtypes import DType

ROLES = ("reference", "candidate")
_HALVES = (dtypes.bfloat16, dtypes.float16)
_ENOUGH = 4
"""A float32 number is a float16 one by chance once in 8,192 times."""

Pairs = Mapping[str, tuple[Array, Array]]


def explain(sides: Sequence[Side], results: Sequence[Mapping[str, Array]], failed: Pairs) -> list[str]:
    """`failed` holds the outputs whose values are outside the default tolerance."""
    wide = (dtypes.float32, dtypes.float64)
    failed = {name: pair for name, pair in failed.items() if all(dtype_of(each) in wide for each in pair)}
    for at in (1, 0) if failed else ():
        declared = _in_graph(sides[at], results[at])
        half = declared or _in_values([(pair[at], pair[1 - at]) for pair in failed.values()])
        if half is None:
            continue
        rtol, atol = DEFAULTS[half], _atol(failed, half)
        beyond = [
            name for name, pair in failed.items() if not measure(name, *pair, Tolerance(rtol, atol, False)).ok
        ]
        if declared or not beyond:
            outcome = (
                f"but even that does not cover {some(beyond)}" if beyond else "and its values pass with that"
            )
            return [
                f"The {ROLES[at]} {'computes' if declared else 'seems to compute'} in {half}, though its "
                f"outputs are wider. A tolerance that suits it is rtol={rtol:g}, atol={atol:g}, {outcome}."
            ]
    return []


def _in_graph(side: Side, results: Mapping[str, Array]) -> DType | None:
    with suppress(TensorwayError, OSError):  # it has no graph, or none that can be read
        graph = side.graph()
        casts = (node.integers.get("to") for node in graph.nodes if node.operator == "Cast")
        elements = {*graph.weight_types.values(), *casts}
        for half in (each for each in _HALVES if each.onnx in elements):
            side.check_file(results, Tolerance())
            return half
    return None


def _in_values(pairs: list[tuple[Array, Array]]) -> DType | None:
    """The dtype that holds each of the first arrays exactly, and not the second."""
    for half in _HALVES:
        with np.errstate(all="ignore"):
            lost = [
                [int((np.abs(each.astype(half.numpy) - each) > 0).sum()) for each in pair] for pair in pairs
            ]
        if not any(ours for ours, _ in lost) and sum(theirs for _, theirs in lost) >= _ENOUGH:
            return half
    return None


def _atol(pairs: Pairs, half: DType) -> float:
    """The default for outputs of that dtype, rounded up to one digit."""
    with np.errstate(all="ignore"):
        found = [
            measure("", a, b.astype(half.numpy), Tolerance(check_dtype=False)) for a, b in pairs.values()
        ]
    atol = max(each.atol or DEFAULTS[half] for each in found)
    step = 10.0 ** math.floor(math.log10(atol))
    return float(f"{math.ceil(atol / step - 1e-9) * step:.1g}")
