"""Allocation, copies and the kernel on a device that has a driver, each in its stream's order."""

from __future__ import annotations

from math import prod

from tensorway.core import _native
from tensorway.core._native import Trait, Transform, View
from tensorway.core.devices import drivers, streams
from tensorway.core.devices.drivers import Loops, Stream
from tensorway.core.types import dtypes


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


def copy(source: View, destination: View) -> None:
    """Copies the bytes of one dense tensor to another, wherever each lies."""
    if not source.size:
        return
    sides = [_native.as_strided(each, [_extent(each)], dtypes.uint8) for each in (source, destination)]
    with streams.working(*sides) as stream:
        drivers.require(stream.device, "copy").copy(sides[0], sides[1], stream)


def _extent(view: View) -> int:
    start, end = _native.span(view)
    return end - start


def is_plain_copy(loops: Loops, source: View, destination: View) -> bool:
    """Whether the loops only copy one dense run of bytes. A bool is written as 0 or 1, whatever its byte."""
    if source.dtype is dtypes.bool:
        return False
    if source.dtype is not destination.dtype or loops.affines or loops.blanks or len(loops.nests) != 1:
        return False
    if (_native.traits(source) | _native.traits(destination)) & (
        Trait.NOT_DENSE | Trait.BIT_PACKED | Trait.ENCODINGS
    ):
        return False
    start, axes = loops.nests[0]
    whole = prod(length for length, _ in axes) == source.size == destination.size
    return whole and start[:2] == [0, 0] and all(steps[0] == steps[1] for _, steps in axes)


def run(source: View, destination: View, transform: Transform) -> None:
    """Runs the kernel where the two tensors lie, which is one place."""
    if destination.device.on_host:
        return transform.run_on_host(source, destination)
    loops = Loops(*transform.loops(source, destination))
    if is_plain_copy(loops, source, destination):
        copy(source, destination)
    elif destination.size:
        with streams.working(source, destination) as stream:
            drivers.require(stream.device, "run the kernel").run(loops, source, destination, stream)
