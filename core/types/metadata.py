"""A tensor's axis labels, quantization and format, and how they follow the axes through a view."""

from __future__ import annotations

import re
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from tensorway.core.errors import ArgumentError, UnsupportedError
from tensorway.core.types import quant as quants
from tensorway.core.types.dtypes import DType
from tensorway.core.types.formats.regions import Format
from tensorway.core.types.formats.yuv import Frames
from tensorway.core.types.quant import Quant
from tensorway.core.types.shapes import Shape


class Metadata(NamedTuple):
    """Make one with `make_metadata`. native/tensor/view.h reads the fields by position."""

    layout: str | None = None
    quant: Quant | None = None
    format: Format | None = None
    expand_dims: str | None = None

    def fits_any_window(self) -> bool:
        """Whether every region of the tensor has this same metadata."""
        return self.format is None and (self.quant is None or self.quant.axis is None)

    def require_strided(self, what: str) -> None:
        if self.format is not None:
            advice = "Take split_yuv() or" if isinstance(self.format, Frames) else "Take"
            raise UnsupportedError(
                f"{what} is not defined on {self.format.name} memory. {advice} to_format('ND') first."
            )

    def with_layout(self, layout: str | None) -> Metadata | None:
        return make_metadata(layout, self.quant, self.format, self.expand_dims)

    def with_quant(self, quant: Quant | None) -> Metadata | None:
        return make_metadata(self.layout, quant, self.format, self.expand_dims)

    def quantized(self, quant: object, shape: Shape, dtype: DType) -> Metadata | None:
        """With a caller's Quant, which is checked against the tensor."""
        if isinstance(self.format, Frames):
            raise ArgumentError(f"{self.format.name} frames cannot be quantized")
        return self.with_quant(quants.fitted(quant, shape, dtype))

    def only_labels(self, order: Sequence[int]) -> Metadata | None:
        """The labels alone, with the axes in that order."""
        return make_metadata(self.layout and "".join(map(self.layout.__getitem__, order)))

    def permuted(self, order: Sequence[int]) -> Metadata | None:
        self.require_strided("reordering the axes")
        layout, quant, _, mask = self
        if quant and quant.axis is not None:
            quant = quants.moved(quant, order.index(quant.axis))
        mask = mask if list(order) == sorted(order) else None
        return make_metadata(layout and "".join(map(layout.__getitem__, order)), quant, None, mask)

    def indexed(self, key: Sequence[Any]) -> Metadata | None:
        """After an index with one integer or slice for each axis."""
        kept = [axis for axis, index in enumerate(key) if isinstance(index, slice)]
        layout, quant, _, mask = self
        if quant and quant.axis is not None:
            quant = quants.part(quant, key[quant.axis], sum(axis < quant.axis for axis in kept))
        layout = layout and "".join(map(layout.__getitem__, kept))
        return make_metadata(layout or None, quant, None, mask if len(kept) == len(key) else None)

    def reshaped(self, old: Shape, new: Shape) -> Metadata | None:
        """For a strided tensor."""
        layout, quant, _, mask = self
        if new == old:
            return make_metadata(layout, quant, None, mask)
        if quant and quant.axis is not None:
            length, before = old[quant.axis], prod(old[: quant.axis])
            axis = next((at for at, n in enumerate(new) if n == length and prod(new[:at]) == before), None)
            if axis is None and length != 1:
                raise UnsupportedError(
                    f"cannot reshape {old} to {new}: axis {quant.axis} is quantized, and would be "
                    "split or fused. Dequantize first, with astype('float32')."
                )
            quant = quants.part(quant, 0, 0) if axis is None else quants.moved(quant, axis)
        # Labels survive only where the reshape drops the axes of length 1, and does nothing else.
        if layout and len(new) == len(old) - old.count(1) and new == tuple(n for n in old if n != 1):
            return make_metadata(
                "".join(letter for letter, n in zip(layout, old, strict=True) if n != 1) or None, quant
            )
        return None if quant is None else Metadata(None, quant)

    def retyped(self, old: DType, new: DType) -> Metadata | None:
        """For dense memory of a dtype. Another dtype holds the values themselves, so it is not quantized."""
        format = self.format and self.format.astype(old, new)
        return make_metadata(self.layout, self.quant if new is old else None, format, self.expand_dims)


PLAIN = Metadata()


def make_metadata(
    layout: str | None, quant: Quant | None = None, format: Format | None = None, mask: str | None = None
) -> Metadata | None:
    """None for a tensor with no labels, quantization or format."""
    return None if (layout or quant or format or mask) is None else Metadata(layout, quant, format, mask)


def checked_mask(mask: object, shape: Shape) -> str | None:
    if mask is None:
        return None
    if not isinstance(mask, str) or not re.fullmatch("[01]{0,64}", mask) or mask.count("0") != len(shape):
        raise ArgumentError(
            f"expand_dims has a 0 for each axis of {shape} and a 1 for each inserted one, not {mask!r}"
        )
    return mask if "1" in mask else None


def checked_layout(layout: object, rank: int, mask: str | None = None) -> str | None:
    """One capital for each axis. With a mask, the letters of its inserted axes may be given too."""
    if layout is None:
        return None
    letters = layout.upper() if isinstance(layout, str) and layout.isascii() else "?"
    if (letters and not letters.isalpha()) or len(set(letters)) != len(letters):
        raise ArgumentError(f"a layout must be one letter for each axis, each used once, not {layout!r}")
    if mask and len(letters) == len(mask):
        letters = "".join(letter for letter, bit in zip(letters, mask, strict=True) if bit == "0")
    if len(letters) != rank:
        raise ArgumentError(f"the layout {layout!r} names {len(letters)} axes, but the tensor has {rank}")
    return letters or None
