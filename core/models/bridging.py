"""What `bridge` and the adapter of a model library, such as transformers, offer each other."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

Arguments = dict[Any, Any]
"""A call's arguments by name, less those that equal their defaults. Those in `*args` go by position."""

Forward = Callable[[Arguments], Any]


class Workshop(Protocol):
    def run(self, module: Any, function: Callable[[Any], Any]) -> Any:
        """`function(module)` in evaluation mode, and without gradients."""

    def export(
        self,
        name: str,
        module: Any,
        arguments: Arguments,
        axes: object,
        function: Callable[..., Any] | None = None,
        lengths: Sequence[Mapping[str, int]] = (),
    ) -> Forward:
        """The module, or `function(module, **arguments)`, exported and checked or else loaded.

        name: "" for the main graph.
        axes: as `dynamic_axes`. None finds them.
        lengths: further combinations of lengths to check.
        """


@dataclass(frozen=True)
class Plan:
    forwards: Mapping[str, Forward]
    """The new `forward` of the module, under "", and of any of its parts, under their paths."""
    trial: Callable[[Any, Arguments], Any]
    """Uses a module as its callers will. The stand-in must give the original's results."""
    arguments: Arguments
    """For the trial, in which the original gets a copy."""
