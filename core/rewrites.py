"""Tensors made from another's values: construction, astype, clone, to_layout and to_format."""

from __future__ import annotations

from tensorway.core import (
    _native,
    borrowing,
    copies,
    dtypes,
    handoff,
    memory,
    placement,
    registry,
    shapes,
    sources,
    views,
    writes,
)
from tensorway.core import meaning as meanings
from tensorway.core._native import View
from tensorway.core.device import CPU, Device
from tensorway.core.dtypes import DTypeLike
from tensorway.core.errors import ArgumentError, type_name
from tensorway.core.info import TensorInfo, create, info_of, mismatch, overlaps
from tensorway.core.quant import Quant
from tensorway.core.reasons import Reason, reasons_for


def construct(info: TensorInfo | None, array: object, tensor: object, where: Device | None) -> View:
    """The memory of `Tensor(info, array, tensor, device=where)`."""
    if tensor is not None or (info is None and array is not None):
        shared: View = handoff.hand_off(
            array if tensor is None else tensor, registry.backend("tensorway"), device=where
        )
        return shared
    if info is None:
        info = create([0], dtypes.float32)
    if not isinstance(info, TensorInfo):
        raise ArgumentError(
            f"Tensor() takes a TensorInfo first, not a {type_name(info)}. "
            "To share a value, use tensorway.as_tensor."
        )
    if array is None:
        return memory.allocate(info, where or CPU)
    if isinstance(array, sources.PYTHON_VALUES):
        fresh = memory.allocate(info, where or CPU)
        writes.set_data(registry.backend("tensorway").adopt(fresh), array)
        return fresh
    return _laid_out(borrowing.borrow(array).view, info, where)


def _laid_out(given: View, info: TensorInfo, where: Device | None) -> View:
    have = info_of(given)
    # A framework's array is the storage of a packed or YUV tensor.
    want = info if have._form or not info._form else create(info.storage_shape, info.dtype, info.stride)
    if field := mismatch(have, want):
        raise ArgumentError(f"the array is {have}, but the info needs {want}: they differ in {field}")
    reasons = reasons_for(given, shapes.ENCODINGS)
    if not reasons and not shapes.same_strides(info.storage_shape, given.stride, info.stride):
        reasons.append(
            Reason(f"its byte strides are {given.stride}, and the info's are {info.stride}", "stride")
        )
    if where not in (None, given.device, placement.home(given)):
        reasons.append(Reason(f"it moves from {given.device} to {where}", "device", asked=True))
    if not reasons:
        return memory.place(given, info)
    copies.check("the info", reasons, info.nbytes)
    fresh = memory.allocate(info, where or placement.home(given), like=given)
    writes.copy_to(
        given, writes.writable(registry.backend("tensorway").adopt(memory.place(fresh, want))), reasons
    )
    return fresh


def astype(tensor: View, dtype: DTypeLike, convert: bool, quant: Quant | None) -> View:
    source = View(tensor)
    info = info_of(source).astype(dtype)
    if quant is not None:
        info = info.replace(quant=quant)
    if not handoff.flag(convert, "convert"):
        return memory.allocate(info, placement.home(source), like=source)
    return writes.converted(tensor, source, info, ("Tensor.astype", dtype, quant, True))


def clone(source: View, auto_copy: bool) -> View:
    info = info_of(source)
    # A broadcast's strides could not be written to, and an import may have any stride on an axis of length 1.
    senseless = overlaps(info) or (
        info.is_contiguous and not source._info and info.mem_size > source.buffer.size
    )
    fresh = memory.allocate(info.ascontiguous() if senseless else info, placement.home(source), like=source)
    if handoff.flag(auto_copy, "auto_copy"):
        writes.copy_to(source, fresh, writes.called("Tensor.clone"))
    return fresh


def to_layout(tensor: View, layout: str) -> View:
    source = View(tensor)
    have = info_of(source)
    order = shapes.axis_order(layout, have.rank, have.layout)
    after = meanings.checked_layout(layout.replace(" ", "").rpartition("->")[2], have.rank) or ""
    before = "".join(after[order.index(axis)] for axis in range(have.rank))
    _native.describe(source, meanings.with_layout(source._meaning, before or None))
    if have.format == "ND" and shapes.permuted_if_dense(source, order) is not None:
        view = views.permute(source, order)
        return memory.place(view, info_of(view).ascontiguous())
    meaning = meanings.permuted(meanings.Meaning(before, have.quant), order) or meanings.PLAIN
    info = create([have.shape[axis] for axis in order], have.dtype, None, after, quant=meaning.quant)
    return writes.converted(tensor, source, info, ("Tensor.to_layout", layout, None, None))


def to_format(tensor: View, format: str, c0: int | None, expand_dims: str | None) -> View:
    source = View(tensor)
    have = info_of(source)
    mask = have.expand_dims if expand_dims is None else expand_dims
    info = create(have.shape, have.dtype, None, have.layout, format, have.quant, mask, c0)
    if have.is_contiguous and have._form == info._form:
        return memory.place(source, info)
    return writes.converted(tensor, source, info, ("Tensor.to_format", format, c0 and info.c0, expand_dims))
