"""Quantized weights and their scale tensors, as published checkpoints name them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np

from tensorway._files import pieces
from tensorway._files.contents import Array, Contents, Entry
from tensorway._names import some
from tensorway.core import _native
from tensorway.core._native import View
from tensorway.core.errors import FileError
from tensorway.core.types import dtypes

_FLOAT8 = frozenset(each for each in dtypes.FLOATS if each.bits == 8) - {dtypes.float8_e8m0fnu}
_CODES = _FLOAT8 | {dtypes.float4_e2m1fn, dtypes.int8, dtypes.uint8, dtypes.int32, dtypes.uint32}

# In spite of "_inv", each of these multiplies the stored values.
_SUFFIXES = ("_scale_inv", "_scale")
_BESIDE_WEIGHT = ("scale_weight", "qscale_weight", "scale")
_OF_INPUTS = ("input_scale", "input_scale_ub", "activation_scale", "scale_input", "qscale_act", "comfy_quant")
"""What a layer needs only while it computes in float8."""
_SURELY_A_SCALE = re.compile(
    r"(weight|input|output|activation|act|[qkv]|kv|prob)_(global_)?(scales?|zero_point)(_\w+)?"
    r"|\w+_scale_inv|q?scale_(weight|input|act)|(nested_)?(absmax|quant_map)|SCB"
)
_USUAL_BLOCK = 128


def _split(name: str) -> tuple[str, str]:
    """The layer with its dot, and the tensor's own name."""
    at = name.rfind(".") + 1
    return name[:at], name[at:]


def scale_names(entries: dict[str, Entry]) -> set[str]:
    """A norm's weight may be called "scale" too, so that name counts only beside a quantized tensor."""
    quantized = {
        _split(name)[0] for name, each in entries.items() if len(each.shape) > 1 and _holds_codes(each)
    }
    found = set()
    for name, entry in entries.items():
        layer, own = _split(name)
        if _SURELY_A_SCALE.fullmatch(own) or (
            "scale" in own and (layer in quantized or prod(entry.shape) == 1)
        ):
            found.add(name)
    return found


def scaled_names(entries: dict[str, Entry]) -> set[str]:
    """The quantized tensors that have a scale, even if it is of a kind that `dequantize` cannot apply."""
    scales = scale_names(entries)
    layers = {_split(name)[0] for name in scales}
    return {
        name
        for name, entry in entries.items()
        if entry.scale or (name not in scales and _holds_codes(entry) and _split(name)[0] in layers)
    }


def _is_float8(entry: Entry) -> bool:
    return entry.is_tensor and entry.dtype in _FLOAT8


def _holds_codes(entry: Entry) -> bool:
    return entry.is_tensor and entry.dtype in _CODES


def pair(contents: Contents) -> None:
    """Gives each float8 weight its scale, which it then keeps whatever is selected or renamed."""
    entries = contents.entries
    for name, entry in entries.items():
        if _is_float8(entry) and entry.scale is None:
            layer, own = _split(name)
            names = [name + each for each in _SUFFIXES] + [
                layer + each for each in _BESIDE_WEIGHT if own == "weight"
            ]
            if found := next((each for each in names if each in entries and entries[each].is_tensor), None):
                entries[name] = replace(entry, scale=entries[found])


def _block(length: int, count: int) -> tuple[int | None, bool]:
    """How many values along an axis share a scale, and whether another number would fit too."""
    if count in (1, length):
        return max(length // max(count, 1), 1), False
    if not 0 < count < length:
        return None, False
    even = length // count if length % count == 0 else None
    # With blocks of a power of two, the last one may be short.
    power = 1 << (-(-length // count) - 1).bit_length()
    if -(-length // power) != count or power == even:
        return even, False
    return (power if power == _USUAL_BLOCK else even or power), even is not None


def _grid(weight: Entry, scale: Entry) -> tuple[int, ...]:
    """The scale's shape with as many axes as the weight has."""
    rank, shape = len(weight.shape), scale.shape
    if prod(shape) == 1:
        return (1,) * rank
    if len(shape) == 1 and rank > 1 and weight.shape[0] != shape[0] == weight.shape[-1]:
        return (1,) * (rank - 1) + shape
    # Blocks have a scale with every axis. A shorter one must match the weight's first axes.
    return shape + (1,) * (rank - len(shape)) if shape == weight.shape[: len(shape)] else shape


def _floats(view: View) -> Array:
    values: Array = _native.hand_off(view, "numpy", dtype=dtypes.float32, why=pieces.GATHER)
    return values


def _scaled(name: str, weight: Entry, scale: Entry, guesses: dict[str, list[int]]) -> Entry:
    grid = _grid(weight, scale)
    found = [_block(length, count) for length, count in zip(weight.shape, grid, strict=False)]
    blocks = [block for block, _ in found if block is not None]
    if not len(blocks) == len(grid) == len(weight.shape) or scale.dtype not in {*dtypes.FLOATS, dtypes.uint8}:
        raise FileError(
            f"cannot dequantize {name!r}: its scale, {scale.dtype}{list(scale.shape)}, is not per tensor, "
            f"channel or block of its shape, {list(weight.shape)}"
        )
    if any(is_guess for _, is_guess in found):
        guesses[name] = blocks

    def parts() -> Iterator[View]:
        view, factors = _native.read(weight.read()), _floats(_native.read(scale.read())).reshape(grid)
        if scale.dtype is dtypes.uint8:  # float8_e8m0fnu, from before formats had that dtype
            factors = _floats(_native.read(factors.astype(np.uint8).view(dtypes.float8_e8m0fnu.numpy)))
        for start, shape in pieces.regions(weight.shape):
            piece, here = _native.region(view, start, shape), factors
            values = _floats(piece)
            weight.done(piece)
            for axis, block in enumerate(blocks):
                if grid[axis] > 1:
                    here = here.take(np.arange(start[axis], start[axis] + shape[axis]) // block, axis)
            with np.errstate(all="ignore"):
                values *= here
            yield _native.read(values)

    tie = weight.tie and scale.tie and (weight.tie, scale.tie)
    return replace(Entry.computed(weight.shape, parts), shard=weight.shard, tie=tie)


def dequantize(contents: Contents) -> tuple[int, list[str]]:
    """Makes float32 tensors of the quantized ones. It gives their number, and notes."""
    pair(contents)  # a new name may have made a pair
    entries, count = contents.entries, 0
    guesses: dict[str, list[int]] = {}
    spent = {id(entry.scale.read) for entry in entries.values() if entry.scale}
    layers = {_split(name)[0] for name, entry in entries.items() if entry.scale}
    for name, entry in list(entries.items()):
        layer, own = _split(name)
        if (
            id(entry.read) in spent
            or (layer in layers and own in _OF_INPUTS)
            or (layers and own == "scaled_fp8")
        ):
            del entries[name]
        elif entry.scale or entry.blocks:
            entries[name] = (
                _scaled(name, entry, entry.scale, guesses) if entry.scale else replace(entry, blocks=None)
            )
            count += 1
    notes = []
    if guesses:
        notes.append(
            f"blocks of more than one size would fit the scales of {some(guesses)}; "
            f"{next(iter(guesses.values()))} was taken for the first"
        )
    scaled, others = scaled_names(entries), scale_names(entries)
    left = [n for n, each in entries.items() if n in scaled or (_is_float8(each) and n not in others)]
    if left:
        notes.append(f"not dequantized, as they are not float8 with a scale of a known name: {some(left)}")
    return count, notes
