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


_WORDS: tuple[tuple[int, str, Callable[[View], str]], ...] = (
    (Trait.NEGATIVE_STRIDE, "negative_stride", _negative),
    (Trait.FRACTIONAL_STRIDE, "fractional_stride", _fractional),
    (
        Trait.NOT_DENSE,
        "not_dense",
        lambda v: f"it is not contiguous (shape {v.shape}, byte strides {v.stride})",
    ),
    (Trait.UNALIGNED, "unaligned", lambda v: f"its address is not aligned to {v.dtype.numpy.itemsize} bytes"),
    (Trait.BYTE_SWAPPED, "byte_swapped", lambda _: "its byte order is not this machine's"),
    (Trait.NEGATED, "negated", lambda _: "it is lazily negated (its negative bit is set)"),
    (Trait.CONJUGATED, "conjugated", lambda _: "it is lazily conjugated (its conjugate bit is set)"),
    (Trait.BIT_PACKED, "packed", lambda v: f"{v.dtype} must be unpacked to one element in each byte"),
    (Trait.UNPACKED, "unpacked", lambda v: f"{v.dtype} is held one element in each byte, and must be packed"),
    (Trait.PAIRED, "paired", lambda v: f"its packed pairs of {v.dtype} are not contiguous"),
    (Trait.LOOSE_BOOLS, "bool_bytes", lambda _: "it holds bools whose byte is neither 0 nor 1"),
    (Trait.SCATTERED, "planes", lambda _: "its planes lie apart"),
    (Trait.READ_ONLY, "read_only", lambda _: "it is read-only, and the target would allow writes"),
    (Trait.PRODUCER_COPY, "producer_copy", lambda _: "its DLPack producer made a copy"),
)
KINDS = {kind: trait for trait, kind, _ in _WORDS}
"""Each trait, by the `kind` of its Reason."""


def reasons_for(
    view: View, bits: int, dtype: object = None, layout: object = None, shape: object = None
) -> list[Reason]:
    """A Reason for each of these traits that the view has, and for each kind of work among the bits."""
    reasons = []
    if bits & Trait.CAST:
        reasons.append(Reason(f"the dtype changes from {view.dtype} to {dtype}", "dtype", asked=True))
    if bits & Trait.LAYOUT:
        reasons.append(Reason(f"the layout {layout} moves the elements", "layout", asked=True))
    if bits & Trait.RESHAPE:
        reasons.append(Reason(f"no view of shape {shape} exists on byte strides {view.stride}", "reshape"))
    if found := _native.traits(view) & bits:
        reasons += [Reason(say(view), kind) for trait, kind, say in _WORDS if found & trait]
    if bits & Trait.PYTHON_VALUES:
        reasons.append(Reason("it is built from Python values", "python_values", asked=True))
    if bits & Trait.COPY_TRUE:
        reasons.append(Reason("copy=True was passed", "copy", asked=True))
    return reasons


def called(verb: str) -> Reason:
    """For a call that always copies."""
    return Reason(f"{verb} was called", "copy", asked=True)


def size_in_words(nbytes: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} bytes"
