"""Changes the dtypes of a file's tensors, and notes what that does to their values."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from math import prod

import ml_dtypes
import numpy as np

from tensorway._files import pieces, scales
from tensorway._files.contents import Contents, Entry
from tensorway._files.selection import matching
from tensorway._names import some
from tensorway.core import _native
from tensorway.core._native import View
from tensorway.core.errors import ArgumentError, UnsupportedError
from tensorway.core.exchange import python_values
from tensorway.core.tensors import writes
from tensorway.core.types import dtypes
from tensorway.core.types.dtypes import DType, DTypeLike

_COUNTER = re.compile(r"(^|[._])(steps?|count(er)?|iter(ations?)?|epochs?|updates|tracked|averaged)$")
_UNDERFLOW_SHARE = 0.01
"""Any large tensor has a few values next to zero, whose loss is only rounding."""


def floating(name: DTypeLike) -> DType:
    dtype = dtypes.dtype(name)
    if dtype not in dtypes.FLOATS:
        raise ArgumentError(f"{dtype} is not a floating dtype, and such a cast is no quantization")
    return dtype


@cache
def _range(dtype: DType) -> tuple[float, float]:
    """The smallest magnitude besides zero, and the largest."""
    info = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
    return float(info.smallest_subnormal), float(info.max)


def _cast_misfits(entries: dict[str, Entry], dtype: DType, can_hold: Callable[[Entry], bool]) -> None:
    """An integer or complex dtype is only for the tensors of its kind that the destination cannot hold."""
    kind = dtypes.INTEGERS if dtype in dtypes.INTEGERS else dtypes.COMPLEX if dtype in dtypes.COMPLEX else ()
    misfits = [
        name for name, each in entries.items() if each.is_tensor and each.dtype in kind and not can_hold(each)
    ]
    if not misfits:
        floating(dtype)

    def check(name: str, source: View) -> None:
        if not python_values.fits(writes.as_numbers(source), dtype):
            raise UnsupportedError(f"{name!r} has values that do not fit {dtype}")

    for name in misfits:
        entries[name] = replace(entries[name], dtype=dtype, is_cast=True, done=partial(check, name))


class Casting:
    """`apply` changes the entries. `notes` knows of overflow and underflow only once they have been read."""

    def __init__(self, dtype: DType | None, dequantize: bool, keep: Sequence[str] = (), *, flag: str) -> None:
        """flag: the option that a note advises, "--dequantize" or "dequantize=True"."""
        self._dtype, self._dequantize, self._keep, self._flag = dtype, dequantize, keep, flag
        self.cast = self.dequantized = 0
        self.spared: list[str] = []
        """The counters and scales that keep their dtype."""
        self._notes: list[str] = []
        self._overflowed: dict[str, None] = {}
        self._flushed: Counter[str] = Counter()
        self._nonzero: Counter[str] = Counter()

    def apply(self, contents: Contents, can_hold: Callable[[Entry], bool]) -> None:
        """can_hold: whether the destination can take a tensor as it is. If not, it is never spared."""
        entries, dtype = contents.entries, self._dtype
        kept = matching(entries, self._keep, "--keep-dtype")
        if self._dequantize:
            self.dequantized, self._notes = scales.dequantize(contents)
        self._settle_blocks(entries, kept)
        if dtype is None:
            return
        if dtype not in dtypes.FLOATS:
            _cast_misfits(entries, dtype, can_hold)
            return
        exact, scaled, unscaled = scales.scale_names(entries), scales.scaled_names(entries), []
        for name, entry in entries.items():
            if (
                not entry.is_tensor
                or entry.dtype not in dtypes.FLOATS
                or entry.dtype is dtype
                or name in kept
            ):
                continue
            is_counter = prod(entry.shape) == 1 and (
                _COUNTER.search(name) or not (entry.shape or contents.anonymous)
            )
            if (is_counter or name in exact) and can_hold(entry):
                self.spared.append(name)
                continue
            if name in scaled:
                unscaled.append(name)
            entries[name] = replace(
                entry, dtype=dtype, is_cast=True, done=partial(self._watch, name, dtype, entry.done)
            )
            self.cast += 1
        if unscaled:
            advice = f" Pass {self._flag}." if any(entries[name].scale for name in unscaled) else ""
            self._notes.append(
                f"quantized weights were cast without their scales, and so are not the model's values: "
                f"{some(unscaled)}.{advice}"
            )

    def _settle_blocks(self, entries: dict[str, Entry], kept: set[str]) -> None:
        """Only decoded blocks can be cast. With no cast, they stay the bytes that they are."""
        decoded, stored = [], []
        for name, entry in entries.items():
            if entry.blocks is None:
                continue
            if self._dtype is None or name in kept:
                entries[name] = entry.blocks.stored
                stored.append(name)
            else:
                entries[name] = replace(entry, blocks=None)
                decoded.append(name)
        self.dequantized += len(decoded)
        if decoded:
            self._notes.append(
                f"quantized blocks were decoded for the cast, as by {self._flag}: {some(decoded)}"
            )
        if stored:
            self._notes.append(
                f"quantized blocks were left as uint8 bytes, which are not the model's values: "
                f"{some(stored)}. Pass {self._flag}."
            )

    def _watch(self, name: str, dtype: DType, done: Callable[[View], None], source: View) -> None:
        (least, most), (own_least, own_most) = _range(dtype), _range(source.dtype)
        # bfloat16 has all but a 256th of float32's normal range, which is not worth a second pass.
        is_narrower = own_most > 1.01 * most or (own_least < least and dtype is not dtypes.bfloat16)
        if source.size and is_narrower:
            wide = dtypes.float64 if source.dtype is dtypes.float64 else dtypes.float32
            for start, shape in (
                pieces.regions(source.shape, 1 << 16) if source.dtype.bits >= 8 else [((), ())]
            ):
                part = _native.region(source, start, shape) if shape else source
                sizes = _native.hand_off(part, "numpy", dtype=wide, why=pieces.GATHER)
                np.abs(sizes, out=sizes)
                if not sizes.max() <= most and (np.isfinite(sizes) & (sizes > most)).any():
                    self._overflowed[name] = None
                zeros = 0
                if not sizes.min() > least / 2:
                    zeros = int(np.count_nonzero(sizes == 0))
                    self._flushed[name] += int(np.count_nonzero(sizes <= least / 2)) - zeros
                self._nonzero[name] += sizes.size - zeros
        done(source)

    def notes(self) -> list[str]:
        notes = list(self._notes)
        if self._overflowed:
            notes.append(
                f"values beyond the range of {self._dtype} became infinite or were clipped in "
                f"{some(self._overflowed)}"
            )
        if flushed := [
            n for n, count in self._flushed.items() if count > _UNDERFLOW_SHARE * self._nonzero[n]
        ]:
            notes.append(
                f"over {_UNDERFLOW_SHARE:.0%} of the values underflowed {self._dtype} and became zero in "
                f"{some(flushed)}"
            )
        return notes
