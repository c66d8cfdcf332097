"""What a tensor's elements mean beyond their dtype, and how that follows the axes through a view."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import Any

from tensorway.core import quant as quants
from tensorway.core.dtypes import DType
from tensorway.core.errors import ArgumentError, UnsupportedError
from tensorway.core.quant import Quant
from tensorway.core.regions import Form
from tensorway.core.shapes import Shape


@dataclass(frozen=True, slots=True)
class Meaning:
    """Make one with `meaning`. A tensor with no labels, quantization or format has None."""

    layout: str | None = None
    quant: Quant | None = None
    form: Form | None = None
    expand_dims: str | None = None
    fits_any_window: bool = field(default=True, compare=False)
    """Whether every region of the tensor means the same as the whole."""
    _hash: int = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash((self.layout, self.quant, self.form, self.expand_dims)))

    def __hash__(self) -> int:
        return self._hash


PLAIN = Meaning()


@lru_cache(maxsize=256)
def meaning(
    layout: str | None, quant: Quant | None, form: Form | None, expand_dims: str | None, /
) -> Meaning | None:
    """Equal meanings are mostly one object, which lets `_native.replay` compare them by address."""
    if (layout or quant or form or expand_dims) is None:
        return None
    return Meaning(layout, quant, form, expand_dims, form is None and (quant is None or quant.axis is None))


def checked_mask(mask: object, shape: Shape) -> str | None:
    if mask is None:
        return None
    if not isinstance(mask, str) or not re.fullmatch("[01]{0,64}", mask) or mask.count("0") != len(shape):
        raise ArgumentError(
            f"expand_dims has a 0 for each axis of {shape} and a 1 for each inserted one, not {mask!r}"
        )
    return mask if "1" in mask else None


@lru_cache(maxsize=256)
def _letters(layout: str) -> str | None:
    letters = layout.upper()
    return letters if re.fullmatch("[A-Za-z]*", layout) and len(set(letters)) == len(letters) else None


def checked_layout(layout: object, rank: int, mask: str | None = None) -> str | None:
    """One capital for each axis. With a mask, the letters of its inserted axes may be given too."""
    if layout is None:
        return None
    letters = _letters(layout) if isinstance(layout, str) else None
    if letters is None:
        raise ArgumentError(f"a layout is one letter for each axis, each used once, not {layout!r}")
    if mask and len(letters) == len(mask):
        letters = "".join(letter for letter, bit in zip(letters, mask, strict=True) if bit == "0")
    if len(letters) != rank:
        raise ArgumentError(f"the layout {layout!r} names {len(letters)} axes, but the tensor has {rank}")
    return letters or None


def require_strided(old: Meaning, what: str) -> None:
    if old.form is not None:
        advice = "Take split_yuv() or" if old.form.name.startswith("YUV") else "Take"
        raise UnsupportedError(
            f"{what} is not defined on {old.form.name} memory. {advice} to_format('ND') first."
        )


def permuted(old: Meaning, order: Sequence[int]) -> Meaning | None:
    require_strided(old, "reordering the axes")
    quant = old.quant
    if quant and quant.axis is not None:
        quant = quants.moved(quant, order.index(quant.axis))
    mask = old.expand_dims if list(order) == sorted(order) else None
    return meaning(old.layout and "".join(old.layout[axis] for axis in order), quant, None, mask)


def indexed(old: Meaning, key: Sequence[Any]) -> Meaning | None:
    """After an index with one integer or slice for each axis."""
    kept = [axis for axis, index in enumerate(key) if isinstance(index, slice)]
    quant = old.quant
    if quant and quant.axis is not None:
        quant = quants.part(quant, key[quant.axis], sum(axis < quant.axis for axis in kept))
    layout = old.layout and "".join(old.layout[axis] for axis in kept)
    return meaning(layout or None, quant, None, old.expand_dims if len(kept) == len(key) else None)


def _reshaped_labels(layout: str, old: Shape, new: Shape) -> str | None:
    """Labels survive where axes of length 1 are dropped, and it is plain which."""
    kept = [(letter, length) for letter, length in zip(layout, old, strict=True) if length != 1]
    return "".join(letter for letter, _ in kept) or None if tuple(n for _, n in kept) == new else None


@lru_cache(maxsize=256)
def reshaped(old: Meaning, old_shape: Shape, shape: Shape, layout: str | None = None) -> Meaning | None:
    require_strided(old, "reshaping")
    if shape == old_shape:
        return meaning(layout or old.layout, old.quant, None, old.expand_dims)
    quant = old.quant
    if quant and quant.axis is not None:
        length, before = old_shape[quant.axis], prod(old_shape[: quant.axis])
        axis = next((at for at, n in enumerate(shape) if n == length and prod(shape[:at]) == before), None)
        if axis is None and length != 1:
            raise UnsupportedError(
                f"cannot reshape {old_shape} to {shape}: axis {quant.axis} is quantized, and would be "
                "split or fused. Dequantize first, with astype('float32')."
            )
        quant = quants.part(quant, 0, 0) if axis is None else quants.moved(quant, axis)
    return meaning(
        layout or (old.layout and _reshaped_labels(old.layout, old_shape, shape)), quant, None, None
    )


def retyped(old: Meaning, old_dtype: DType, dtype: DType) -> Meaning | None:
    """For dense memory of a dtype. Another dtype holds the values themselves, so it is not quantized."""
    form = old.form and old.form.astype(old_dtype, dtype)
    return meaning(old.layout, old.quant if dtype is old_dtype else None, form, old.expand_dims)


def with_layout(old: Meaning | None, layout: str | None) -> Meaning | None:
    old = old or PLAIN
    return meaning(layout, old.quant, old.form, old.expand_dims)
