"""Writes into memory that exists: copy_to, cast_to and set_data, on any device."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorway.core import _native
from tensorway.core._native import Mode, Trait, Transform, View
from tensorway.core.copy.reasons import Reason, called
from tensorway.core.devices import moves
from tensorway.core.errors import ArgumentError
from tensorway.core.exchange import python_values
from tensorway.core.types import dtypes
from tensorway.core.types.device import CPU
from tensorway.core.types.formats.yuv import Frames
from tensorway.core.types.info import TensorInfo, info_of, mismatch
from tensorway.core.types.metadata import PLAIN, Metadata, make_metadata

VALUES, CODES, STORAGE = Transform(Mode.VALUES), Transform(Mode.CODES), Transform(Mode.STORAGE)
ZEROS = Transform(Mode.ZEROS)
_SET_DATA = called("Tensor.set_data")


def copy_to(source: View, destination: View, why: Reason) -> None:
    if field := mismatch(
        source, destination, _native.logical_shape(source), _native.logical_shape(destination)
    ):
        raise ArgumentError(
            f"cannot copy {info_of(source)} to {info_of(destination)}: they differ in {field}."
            + ("" if field == "shape" else " cast_to converts.")
        )
    _native.copy_into(source, destination, CODES, why)


def _transform(source: View, destination: View) -> Transform:
    """Matches the axes by label where both tensors have the same letters, and checks the shapes."""
    have, want = (source._metadata or PLAIN).layout, (destination._metadata or PLAIN).layout
    shape, transform, problem = _native.logical_shape(source), VALUES, None
    if have and want and sorted(have) == sorted(want):
        order = tuple(map(have.index, want))
        shape, transform = tuple(map(shape.__getitem__, order)), Transform(Mode.VALUES, order)
    elif _native.labels_conflict(have, want):
        problem = "their layouts name different axes"
    if problem or shape != _native.logical_shape(destination):
        raise ArgumentError(
            f"cannot cast {info_of(source)} to {info_of(destination)}: {problem or 'they differ in shape'}"
        )
    return transform


def cast_to(source: View, destination: View, why: Reason) -> None:
    _native.copy_into(source, destination, _transform(source, destination), why)


def as_numbers(view: View) -> np.ndarray[Any, Any]:
    """The values as an array, for a check. It is no hand-off, and is not traced."""
    if not view.device.on_host:
        view = moves.carried(view, CPU)
    metadata = view._metadata or PLAIN
    if not (metadata.format or metadata.quant or _native.traits(view) & (Trait.ENCODINGS | Trait.BIT_PACKED)):
        return _native.to_ndarray(view)
    dtype = dtypes.float32 if metadata.quant or view.dtype.bits < 8 else view.dtype
    return _native.to_ndarray(_native.copy_as(view, dtype, None, VALUES, None))


def set_data(tensor: View, values: object) -> None:
    destination = _native.writable(tensor)
    want = info_of(destination)
    if want.planes:  # the values come as dense frames
        dense = _native.dense_copy(destination)
        set_data(dense, values)
        return _native.copy_into(dense, destination, CODES, None)
    source = _native.read(values, None if want.quant else want.dtype)
    have = info_of(source)
    if have._format or (have.layout and want.layout and have.rank == want.rank):
        _transform(source, destination)  # checks the shape
    else:
        source, destination = _shaped_alike(source, destination, want)
    if not have.quant and (have.dtype is want.dtype or have.dtype in dtypes.INTEGERS):
        # These are stored codes, as numpy() shows them.
        _native.set_metadata(destination, (destination._metadata or PLAIN).with_quant(None))
    if not (destination._metadata or PLAIN).quant and (have.quant or have.dtype is not want.dtype):
        _native.check_cast(have.dtype, want.dtype)
        if not python_values.fits(as_numbers(source), want.dtype):
            raise ArgumentError(
                f"some of the {have.dtype} values do not fit {want.dtype}, so none was written. "
                "cast_to would wrap or saturate them."
            )
    if want.quant and (destination._metadata or PLAIN).quant and info_of(destination).shape != want.shape:
        raise ArgumentError(f"values to be quantized come in the shape {want.shape}, not {have.shape}")
    cast_to(source, destination, _SET_DATA)


def _shaped_alike(source: View, destination: View, want: TensorInfo) -> tuple[View, View]:
    """The values in the destination's logical shape, or both in the shape of its storage."""
    is_yuv = isinstance(want._format, Frames)  # whose flat run is as a decoder writes it
    flat = want.storage_size if is_yuv else want.size
    if source.shape == want.shape or (source.shape == (flat,) and not is_yuv):
        shape = want.shape
    elif source.shape in (want.storage_shape, (want.storage_size,)):
        shape, destination = want.storage_shape, View(destination)
        _native.set_metadata(destination, make_metadata(None, want.quant))
    else:
        raise ArgumentError(
            f"cannot set {want} from values of shape {source.shape}. "
            f"Give the shape {want.storage_shape if is_yuv else want.shape}, or a flat run of {flat} values."
        )
    quant = (source._metadata or PLAIN).quant
    metadata = Metadata(quant=quant).reshaped(source.shape, shape)
    shaped = _native.reshape_view(source, shape)
    if shaped is None:  # only pairs of float4 with gaps have no such view
        shaped = _native.from_ndarray(as_numbers(source).reshape(shape))
    _native.set_metadata(shaped, metadata)
    return shaped, destination
