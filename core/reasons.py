"""Why a copy is made, in words."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from tensorway.core import _native, pickling
from tensorway.core._native import Trait, View


@pickling.restorer("Reason")
class Reason(str):
    """One cause of a copy. The text is for people; `kind` is a short name that programs can rely on."""

    kind: str
    asked: bool
    """Whether the caller asked for work that needs the copy, as with a cast. `no_copies` allows those."""

    def __new__(cls, text: str, kind: str = "other", asked: bool = False) -> Self:
        reason = super().__new__(cls, text)
        reason.kind = kind
        reason.asked = asked
        return reason

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduce("Reason", text=str(self), kind=self.kind, asked=self.asked)


def _first_axis(view: View, offends: Callable[[int], bool]) -> tuple[int, int]:
    axes = enumerate(zip(view.shape, view.stride or (), strict=True))
    return next((axis, step) for axis, (length, step) in axes if length > 1 and offends(step))


def _negative(view: View) -> str:
    axis, step = _first_axis(view, lambda step: step < 0)
    return f"axis {axis} has a negative stride ({step} bytes)"


def _fractional(view: View) -> str:
    axis, step = _first_axis(view, lambda step: step % view.dtype.numpy.itemsize != 0)
    return f"the stride of axis {axis} ({step} bytes) is not a whole number of {view.dtype} elements"


_WORDS: dict[str, Callable[[View], str]] = {
    "negative_stride": _negative,
    "fractional_stride": _fractional,
    "not_dense": lambda view: f"it is not contiguous (shape {view.shape}, byte strides {view.stride})",
    "unaligned": lambda view: f"its address is not aligned to {view.dtype.numpy.itemsize} bytes",
    "byte_swapped": lambda _: "its byte order is not this machine's",
    "negated": lambda _: "it is lazily negated (its negative bit is set)",
    "conjugated": lambda _: "it is lazily conjugated (its conjugate bit is set)",
    "packed": lambda view: f"{view.dtype} must be unpacked to one element in each byte",
    "unpacked": lambda view: f"{view.dtype} is held one element in each byte, and must be packed",
    "paired": lambda view: f"its packed pairs of {view.dtype} are not contiguous",
    "read_only": lambda _: "it is read-only, and the target would allow writes",
    "producer_copy": lambda _: "its DLPack producer made a copy",
}
_TRAITS = [(getattr(Trait, kind.upper()), kind, say) for kind, say in _WORDS.items()]
KINDS = {kind: trait for trait, kind, _ in _TRAITS}
"""Each trait, by the `kind` of its Reason."""


def reasons_for(view: View, traits: int) -> list[Reason]:
    """A Reason for each of these traits that the view has."""
    found = _native.traits(view) & traits
    return [Reason(say(view), kind) for trait, kind, say in _TRAITS if found & trait] if found else []


def size_in_words(nbytes: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} bytes"
