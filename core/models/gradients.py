"""Gradients across frameworks: what a Runner offers, and what another framework's layer is built on."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any, Protocol

from tensorway.core.errors import UnsupportedError
from tensorway.core.models.trees import map_tensors, tensors_in

Place = tuple[Any, int]
"""An input's or output's name, and the position of a tensor among the distinct tensors in it."""

Pullback = Callable[[Mapping[Place, Any]], Mapping[Place | str, Any]]
"""From the gradients of some outputs to those that were wanted. It leaves out one that is zero."""


def places(values: Mapping[Any, Any]) -> dict[Place, Any]:
    """Each tensor among a call's inputs or outputs."""
    return {
        (name, at): leaf for name, value in values.items() for at, leaf in enumerate(tensors_in(value, True))
    }


def replaced(values: Mapping[Any, Any], tensors: Mapping[Any, Any]) -> dict[Any, Any]:
    """The values with other tensors at some places."""

    def pick(name: object, positions: count[int], leaf: object) -> object:
        return tensors.get((name, next(positions)), leaf)

    return {
        name: map_tensors(partial(pick, name, count()), value, False, True) for name, value in values.items()
    }


class Gradients:
    """An optional part of a Runner. Tensors come in the runner's backend."""

    def parameters(self) -> Mapping[str, Any]:
        """The weights that `vjp` can replace, by name."""
        return {}

    def vjp(
        self, inputs: dict[Any, Any], wanted: Collection[Place | str], parameters: Mapping[str, Any]
    ) -> tuple[Mapping[str, Any], Pullback]:
        """Runs the model with `parameters` in place of its own. `wanted` names input places and parameters.

        An output that the pullback reads must be read-only. The pullback may be called more than once.
        """
        raise UnsupportedError("this runtime computes no gradients")


class Layer(Protocol):
    """A Model, as `Runtime.as_layer` sees it. It takes any tensors, and answers in the backend `returns`."""

    runtime: str
    inputs: Sequence[Any]
    """The ValueInfo of each."""
    has_gradients: bool

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
        """The arguments by input name."""

    def run(self, inputs: dict[Any, Any], returns: str) -> dict[str, Any]: ...

    def parameters(self) -> Mapping[str, Any]: ...

    def vjp(
        self,
        inputs: dict[Any, Any],
        wanted: Collection[Place | str],
        parameters: Mapping[str, Any],
        returns: str,
    ) -> tuple[dict[str, Any], Pullback]: ...

    def no_gradients(self, advice: str) -> UnsupportedError:
        """The error for a gradient that is asked of a model without `has_gradients`."""
