"""Tensors made from another's values: construction, astype, clone, to_layout and to_format."""

from __future__ import annotations

from tensorway.core import _native
from tensorway.core._native import Mode, Trait, Transform, View
from tensorway.core.copy import tracing
from tensorway.core.copy.reasons import Reason, called, reasons_for
from tensorway.core.devices import moves
from tensorway.core.errors import ArgumentError, type_name
from tensorway.core.exchange import python_values
from tensorway.core.tensors import memory, writes
from tensorway.core.types import dtypes, shapes
from tensorway.core.types.device import CPU, Device
from tensorway.core.types.dtypes import DTypeLike
from tensorway.core.types.info import TensorInfo, create, described, info_of, mismatch
from tensorway.core.types.metadata import PLAIN, Metadata, checked_layout
from tensorway.core.types.quant import Quant
from tensorway.core.types.shapes import flag

_ASTYPE, _CLONE, _TO_LAYOUT, _TO_FORMAT = (
    called(f"Tensor.{name}") for name in ("astype", "clone", "to_layout", "to_format")
)


def construct(info: TensorInfo | None, array: object, tensor: object, where: Device | None) -> View:
    """The memory of `Tensor(info, array, tensor, device=where)`."""
    if tensor is not None or (info is None and array is not None):
        return _native.hand_off(array if tensor is None else tensor, "tensorway", device=where)  # type: ignore[no-any-return]
    if info is None:
        info = create([0], dtypes.float32)
    if not isinstance(info, TensorInfo):
        raise ArgumentError(
            f"Tensor() takes a TensorInfo first, not a {type_name(info)}. "
            "To share a value, use tensorway.as_tensor."
        )
    if array is None:
        return memory.allocate(info, where or CPU)
    if isinstance(array, python_values.PYTHON_VALUES):
        fresh = memory.allocate(info, where or CPU)
        writes.set_data(fresh, array)
        return fresh
    return _laid_out(_native.read(array, keeps=True), info, where)


def _laid_out(given: View, info: TensorInfo, where: Device | None) -> View:
    have = info_of(given)
    # A framework's array is the storage of a packed or YUV tensor.
    want = info if have._format or not info._format else create(info.storage_shape, info.dtype, info.stride)
    if field := mismatch(have, want, have.shape, want.shape):
        raise ArgumentError(f"the array is {have}, but the info needs {want}: they differ in {field}")
    reasons = reasons_for(given, Trait.ENCODINGS)
    if not reasons and not shapes.same_strides(info.storage_shape, given.stride, info.stride):
        reasons.append(
            Reason(f"its byte strides are {given.stride}, and the info's are {info.stride}", "stride")
        )
    if where not in (None, given.device, moves.device_for_copy(given)):
        reasons.append(Reason(f"it moves from {given.device} to {where}", "device", asked=True))
    if not reasons:
        return memory.place(given, info)
    tracing.check("the info", reasons, info.nbytes)
    fresh = memory.allocate(info, where or moves.device_for_copy(given), like=given)
    _native.copy_into(given, _native.writable(memory.place(fresh, want)), writes.CODES, None)
    tracing.record(reasons, info.nbytes)
    return fresh


def astype(source: View, dtype: DTypeLike, convert: bool, quant: Quant | None) -> _native.Tensor:
    metadata = source._metadata
    if metadata or quant is not None:
        new = dtypes.dtype(dtype)
        metadata = metadata and metadata.retyped(source.dtype, new)
        if quant is not None:
            metadata = (metadata or PLAIN).quantized(quant, _native.logical_shape(source), new)
    if flag(convert, "convert"):
        return _native.copy_as(source, dtype, metadata, writes.VALUES, _ASTYPE)
    info = described(
        metadata.format.storage_shape if metadata and metadata.format else source.shape,
        dtypes.dtype(dtype),
        None,
        metadata,
    )
    return _native.to_tensor(memory.allocate(info, moves.device_for_copy(source), like=source))


def clone(source: View, auto_copy: bool) -> _native.Tensor:
    if source._metadata and _native.traits(source) & Trait.SCATTERED:
        return astype(source, source.dtype, flag(auto_copy, "auto_copy"), None)
    fresh = _native.empty_like(source)
    if flag(auto_copy, "auto_copy"):
        _native.copy_into(source, fresh, writes.CODES, _CLONE)
    return fresh


def to_layout(source: View, layout: str) -> _native.Tensor:
    old, rank = source._metadata or PLAIN, len(_native.logical_shape(source))
    order = _native.axis_order(layout, rank, old.layout)
    labels = checked_layout(layout.replace(" ", "").rpartition("->")[2], rank)
    view = None if old.format else _native.permuted_if_dense(source, order)
    kept = Metadata(None, old.quant, None, None if view is None else old.expand_dims)
    metadata = (kept.permuted(order) or PLAIN).with_layout(labels)
    if view is None:
        return _native.copy_as(source, source.dtype, metadata, Transform(Mode.VALUES, order), _TO_LAYOUT)
    _native.set_metadata(view, metadata)
    return _native.to_tensor(view)


def to_format(source: View, format: str, c0: int | None, expand_dims: str | None) -> _native.Tensor:
    have = info_of(source)
    mask = have.expand_dims if expand_dims is None else expand_dims
    info = create(have.shape, have.dtype, None, have.layout, format, have.quant, mask, c0)
    if have.is_contiguous and have._format == info._format:
        return _native.to_tensor(memory.place(source, info))
    return _native.copy_as(source, have.dtype, info._metadata, writes.VALUES, _TO_FORMAT)
