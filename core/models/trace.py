"""What an exporter learned while it traced a model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Trace:
    bounds: Mapping[str, tuple[int, int | None]]
    """The lowest and the highest length of each dynamic dimension for which the export was traced."""
    notes: tuple[str, ...] = ()
    """What was done to get around a failure."""
