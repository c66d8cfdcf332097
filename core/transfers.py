"""Allocation, copies and the kernel on a device that has a driver, each in its stream's order."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tensorway.core import _native, drivers, dtypes, streams
from tensorway.core._native import Layout, Storage, View
from tensorway.core.device import CPU, Device
from tensorway.core.dtypes import DType
from tensorway.core.errors import OutOfMemoryError
from tensorway.core.programs import Loops
from tensorway.core.shapes import Shape
from tensorway.core.streams import Stream

if TYPE_CHECKING:
    from tensorway.core.backend import BaseBackend


def is_driven(view: View) -> bool:
    """Whether it lies on a device, and a driver works on it there."""
    return not view.device.on_host and drivers.find(view.device) is not None


def new_bytes(size: int, stream: Stream, zeroed: bool) -> View:
    driver = drivers.require(stream.device, f"allocate on {stream.device}")
    if stream.device.on_host:
        raw = _native.whole(driver.allocate_pinned(size))
        _native.to_ndarray(raw)[0 if zeroed else -1 :] = 0  # the last byte may hold spare bits
        return raw
    raw = streams.track(_native.whole(driver.allocate(size, stream)), stream, reused_there=True)
    if size and zeroed:
        driver.zero(raw.address, size, stream)
    return raw


def fresh(
    shape: Shape,
    dtype: DType,
    encoding: int,
    where: Device,
    like: View,
    holder: BaseBackend[Any] | None = None,
) -> tuple[Any, View]:
    """Dense memory for a result that is made from `like`, and the holder's value if it allocated that."""
    # A framework's own allocator knows its caches and its streams.
    is_pinned = where != CPU and where.on_host
    if holder and not is_pinned and (value := _allocated(holder, shape, dtype, where)) is not None:
        view = holder.borrow(value)
        assert isinstance(view, View)
        streams.note_allocation(view)
        return value, view
    if where == CPU and like.device.on_host:
        return None, _native.allocate(shape, dtype, None, encoding)
    size = Layout(shape, dtype, None, encoding).high
    if where == CPU:
        storage: Storage = drivers.require(like.device, "copy to the host").allocate_landing(size)
        raw = _native.whole(storage)
    else:
        same = drivers.processor(like.device) == where
        raw = new_bytes(size, streams.beside(like) if same else Stream(where), zeroed=dtype.bits < 8)
    return None, _native.review(raw, shape, dtype, None, encoding)


def _allocated(holder: BaseBackend[Any], shape: Shape, dtype: DType, where: Device) -> Any:
    try:
        return holder.allocate(shape, dtype, where)
    except OutOfMemoryError:
        if not (driver := drivers.find(where)):
            raise
        driver.reclaim()
    return holder.allocate(shape, dtype, where)


def copy(source: View, destination: View) -> None:
    """Copies the bytes of one dense tensor to another, wherever each lies."""
    if not source.size:
        return
    sides = [_native.review(each, [_extent(each)], dtypes.uint8) for each in (source, destination)]
    with streams.working(*sides) as stream:
        drivers.require(stream.device, "copy").copy(sides[0], sides[1], stream)


def _extent(view: View) -> int:
    start, end = _native.span(view)
    return end - start


def run(loops: Loops, source: View, destination: View) -> None:
    """Runs the kernel where the two tensors lie, which is one place."""
    if destination.device.on_host:
        loops.run(source, destination)
    elif loops.is_plain_copy:
        copy(source, destination)
    elif destination.size:
        with streams.working(source, destination) as stream:
            drivers.require(stream.device, "run the kernel").run(loops, source, destination, stream)
