"""Views whose labels, quantization or format change with them. native/tensor/ cuts the memory."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from tensorway.core import _native
from tensorway.core._native import StridedShape, Trait, View
from tensorway.core.errors import ArgumentError, CopyRequiredError, OutOfRangeError, UnsupportedError
from tensorway.core.tensors import following, memory
from tensorway.core.types import dtypes
from tensorway.core.types import quant as quants
from tensorway.core.types.dtypes import DTypeLike
from tensorway.core.types.info import create, info_of
from tensorway.core.types.metadata import PLAIN, checked_layout
from tensorway.core.types.shapes import ShapeLike, integers

_ALL = slice(None)
ONE_RUN = frozenset({int, slice})


def select(tensor: _native.Tensor, key: Any) -> _native.Tensor:
    key = key if isinstance(key, tuple) else (key,)
    old = tensor._metadata
    dots = [at for at, index in enumerate(key) if index is Ellipsis]
    if len(dots) > 1:
        raise OutOfRangeError("an index can have only one '...'")
    if dots or old:
        at = dots[0] if dots else len(key)
        key = (*key[:at], *[_ALL] * (tensor.rank - len(key) + len(dots)), *key[at + 1 :])
    if old and old.format:
        cuts_batch = 0 < len(key) == tensor.rank and all(isinstance(index, slice) for index in key)
        if not cuts_batch or any(
            range(n)[i] != range(n) for n, i in zip(tensor.shape[1:], key[1:], strict=True)
        ):
            old.require_strided("any view but a slice of the batch")
        return batch(tensor, key[0])
    view = _native.select(tensor, key)
    if old:
        _native.set_metadata(view, old.indexed(key))
    return view


def region(tensor: _native.Tensor, start: ShapeLike, shape: ShapeLike) -> _native.Tensor:
    # The same region of a stand-in with the logical shape checks the arguments.
    one = _native.allocate(StridedShape([], dtypes.uint8))
    size = _native.region(
        _native.as_strided(one, tensor.shape, dtypes.uint8, [0] * tensor.rank), start, shape
    ).shape
    return select(tensor, tuple(slice(a, a + n) for a, n in zip(integers(start, "start"), size, strict=True)))


def _as_slice(indices: Iterable[Any], length: int) -> slice:
    given = integers(indices, "list of batch indices")
    if any(isinstance(index, bool) for index in indices) or getattr(indices, "dtype", None) == dtypes.bool:
        raise ArgumentError("batch indices are integers, not a mask")
    if outside := [index for index in given if not -length <= index < length]:
        raise OutOfRangeError(f"index {outside[0]} is out of range for axis 0, of length {length}")
    at = [index % length for index in given]
    step = at[1] - at[0] if len(at) > 1 else 1
    if not step or (at and at != list(range(at[0], at[0] + step * len(at), step))):
        raise CopyRequiredError(
            f"no view holds the batches {list(given)}: they are not distinct and evenly spaced"
        )
    return slice(at[0], None if at[-1] + step < 0 else at[-1] + step, step) if at else slice(0, 0)


def batch(tensor: _native.Tensor, index: Any) -> _native.Tensor:
    old = tensor._metadata
    several = type(index) not in ONE_RUN and (isinstance(index, Sequence) or getattr(index, "ndim", None))
    if several and tensor.rank:
        index = _as_slice(index, tensor.shape[0])
    if old and old.format and not old.format.batched:
        raise UnsupportedError(
            f"this {old.format.name} tensor has no batch axis in its storage. Unpack it first."
        )
    view = _native.batch(tensor, index)
    if old and old.quant and old.quant.axis == 0:
        if not isinstance(index, slice):
            index = slice(operator.index(index), operator.index(index) + 1 or None)
        old = old._replace(quant=quants.part(old.quant, index, 0))
    if old:
        length = _native.storage_shape(view)[0]
        _native.set_metadata(view, old._replace(format=old.format and old.format.with_batch(length)))
    return view


def reshape(tensor: _native.Tensor, shape: ShapeLike, dtype: DTypeLike, layout: str | None) -> _native.Tensor:
    old = tensor._metadata
    if old and old.format:
        old.require_strided("reshaping")
    if dtype is not None and dtypes.dtype(dtype) is not tensor.dtype:
        view, old = _reinterpreted(View(tensor), shape, dtypes.dtype(dtype)), None
    else:
        view = _native.reshape_view(tensor, shape)
    if view is None:
        raise CopyRequiredError(
            f"no view of shape {shape} exists on shape {tensor.shape} with byte strides {tensor.stride}. "
            "tensorway.reshape copies when it must."
        )
    if old or layout is not None:
        new = _native.storage_shape(view)
        metadata = old and old.reshaped(_native.storage_shape(tensor), new)
        if layout is not None and (labels := checked_layout(layout, len(new))):
            metadata = (metadata or PLAIN).with_layout(labels)
        _native.set_metadata(view, metadata)
    return view


def _reinterpreted(view: View, wanted: ShapeLike, dtype: dtypes.DType) -> _native.Tensor | None:
    count, spare = divmod(view.size * view.dtype.bits, dtype.bits)
    try:
        shape = _native.resolve_shape(wanted, count)
    except ArgumentError as error:
        raise ArgumentError(f"the {view.nbytes} bytes are {count} {dtype} elements, so: {error}") from None
    if spare:
        raise ArgumentError(f"{view.size} {view.dtype} elements are not a whole number of {dtype} elements")
    if not _native.traits(view) & Trait.NOT_DENSE:
        return _native.to_tensor(_native.as_strided(view, shape, dtype))
    if dtype.bits < 8 or view.stride is None:
        return None
    raw = _native.as_strided(view, (*view.shape, view.dtype.bits // 8), dtypes.uint8, (*view.stride, 1))
    cut = _native.reshape_view(raw, (*shape, dtype.bits // 8))
    if cut is None or not cut.stride or (cut.stride[-1] != 1 and dtype.bits > 8):
        return None
    return _native.to_tensor(_native.as_strided(view, shape, dtype, cut.stride[:-1]))


def permute(view: View, axes: ShapeLike | str) -> View:
    old = view._metadata or PLAIN
    old.require_strided("reordering the axes")
    if isinstance(axes, str):
        order = _native.axis_order(axes, view.rank, old.layout)
    else:
        order = tuple(axis + view.rank if axis < 0 else axis for axis in integers(axes, "list of axes"))
        if sorted(order) != list(range(view.rank)):
            raise ArgumentError(f"the axes {axes} do not name each of the tensor's {view.rank} axes once")
    if view.stride is not None:
        shape, stride = ([values[axis] for axis in order] for values in (view.shape, view.stride))
        result = _native.as_strided(view, shape, view.dtype, stride)
    elif (dense := _native.permuted_if_dense(view, order)) is not None:
        result = dense
    else:
        raise CopyRequiredError(f"packed {view.dtype} has no strides to reorder. to_layout copies.")
    _native.set_metadata(result, old.permuted(order))
    return result


def resized(view: View, wanted: ShapeLike) -> View:
    """What the tensor becomes in set_shape."""
    old, shape = info_of(view), integers(wanted, "shape")
    (view._metadata or PLAIN).require_strided("set_shape")
    if shape == old.shape:
        return view
    if not old.is_contiguous:
        raise UnsupportedError(f"set_shape needs contiguous memory, not {old}")
    if isinstance(_native.owner(view), following.Block):
        raise UnsupportedError("a following block's header fixes its shape. Take a view, with reshape.")
    same_rank = len(shape) == old.rank
    if old.quant and old.quant.axis is not None and not same_rank:
        raise UnsupportedError(
            "set_shape cannot follow a quantized axis to another rank. Take a view, with reshape."
        )
    info = create(shape, old.dtype, None, old.layout if same_rank else None, quant=old.quant)
    capacity = view.buffer.address + view.buffer.size - view.address
    if not view.buffer.size:
        capacity = 0  # an empty import has a stand-in address
    if info.mem_size <= capacity:
        return memory.place(view, info)
    if not _native.is_allocated(view):
        raise OutOfRangeError(
            f"the shape {shape} needs {info.mem_size} bytes, but the borrowed memory has {capacity}"
        )
    return memory.allocate(info)
