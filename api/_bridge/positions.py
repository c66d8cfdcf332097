"""Finds the lengths at which a module runs out of positions. OpenVINO 2026.5 would read zeros there."""

from __future__ import annotations

from contextlib import suppress

from tensorway._export.axes import Dimensions
from tensorway._export.example import Example, Tensors
from tensorway.core import frameworks
from tensorway.core.errors import InputError, ModelError

_LONGEST = 16_384
"""The module is not run at a greater length just to learn whether it fails."""


def limits(example: Example, dimensions: Dimensions) -> dict[str, int]:
    """For each symbol whose length is an index into an embedding, the longest that the module accepts."""
    free = dimensions.free
    if free.keys() != set(dimensions.labels.values()):  # in a sum, one term's limit depends on the others
        return {}
    usual, found = _room(example, example.tensors), {}
    for symbol, length in free.items() if usual else ():
        longer = _room(example, example.resized(dimensions.at({symbol: length + 1})))
        growing = (room for room, less in zip(usual, longer, strict=False) if less == room - 1)
        for limit in sorted({length + room for room in growing}):
            # An index may stop growing, as T5's relative positions do.
            if limit <= _LONGEST and not example.accepts(dimensions.at({symbol: limit + 1})):
                found[symbol] = limit
                break
    return found


def _room(example: Example, tensors: Tensors) -> list[int]:
    with frameworks.bridge("torch").Lookups({}) as lookups, suppress(ModelError, InputError):
        example.run(tensors)
    return list(lookups.room)
