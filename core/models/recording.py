"""What a comparison asks of a model's modules, beyond their results."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorway.core.models.graphs import Activation


class Recording(list[Activation]):
    """The list that a recording runner appends to."""

    def __init__(self, replacements: Mapping[str, Any] | None = None, is_read: bool = True) -> None:
        super().__init__()
        self.is_read = is_read
        """If not, the runner need not copy the values or look for weights."""
        self.replacements = dict(replacements or {})
        """By activation name, an array that the rest of the model gets in place of the recorded value.

        The runner removes each one that it uses.
        """
        self.weights: dict[str, Any] = {}
        """By activation name, its module's weight. For a batch norm, the factor of each channel."""

    def add(self, name: str, scopes: list[str], value: Any, source: int | None, has_weights: bool) -> None:
        """Appends an Activation with these fields."""
        self.append(Activation(name, scopes, value, source, has_weights))
