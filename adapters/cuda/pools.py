"""Device memory, which is allocated and freed in the order of a stream, so that neither synchronizes."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from cuda import core
from cuda.bindings import driver as cu

from tensorway.adapters.cuda.contexts import call, context, core_stream
from tensorway.adapters.cuda.events import Event, beside_captures, is_capturing
from tensorway.adapters.cuda.reaper import Reaper
from tensorway.core import _native
from tensorway.core._native import Storage
from tensorway.core.copy.reasons import size_in_words
from tensorway.core.devices.drivers import Stream
from tensorway.core.devices.streams import Allocation
from tensorway.core.errors import OutOfMemoryError, TensorwayError
from tensorway.core.types import device

_KEPT = 1 << 30
"""The most that a pool holds on to when it is not in use. The default pool keeps none, which is slow."""


@cache
def _pool(index: int) -> Any:
    """None where the device has no pools, as some virtual GPUs."""
    with context(index) as owner:
        if not owner.device.properties.memory_pools_supported:
            return None
        pool = core.DeviceMemoryResource(index, core.DeviceMemoryResourceOptions())
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        call(cu.cuMemPoolSetAttribute, pool.handle, threshold, cu.cuuint64_t(_KEPT))
    # A framework that has enabled peer access reads another GPU's memory directly, but that covers no pool.
    for peer in core.Device.get_all_devices():
        with suppress(TensorwayError), owner:  # a GPU takes only so many peers
            if peer.device_id != index and peer.can_access_peer(index):
                pool.peer_accessible_by.add(peer.device_id)
    return pool


class _Block(Allocation):
    __slots__ = ("buffer", "process", "reaper", "stream", "was_held")

    def __init__(self, buffer: Any, stream: Stream, reaper: Reaper, was_held: bool = False) -> None:
        self.buffer, self.stream, self.reaper, self.was_held = buffer, stream, reaper, was_held
        self.process = os.getpid()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing() or os.getpid() != self.process:
            return
        with suppress(TensorwayError):
            stream = self.stream
            # Without a pool a free may wait for the device, and in a capture it would join the graph.
            if (_pool(stream.device.index) is None and not self.was_held) or is_capturing(stream):
                return self.reaper.hold(_Block(self.buffer, stream, self.reaper, True), lambda: [stream])
            with context(stream.device.index), beside_captures():
                self.buffer.close(core_stream(stream))


def _buffer(size: int, stream: Stream) -> Any:
    pool = _pool(stream.device.index)
    with context(stream.device.index) as owner:
        return (owner.device if pool is None else pool).allocate(size, stream=core_stream(stream))


def allocate(size: int, stream: Stream, reaper: Reaper) -> Storage:
    where = device.to_dlpack(stream.device)
    if not size:
        return _native.borrow_storage(0, 0, where, False, None)
    reaper.catch_up()
    try:
        buffer = _buffer(size, stream)
    except OutOfMemoryError:
        # Memory that was dropped may only be waiting for its streams.
        reaper.drain()
        Event(stream).wait()
        try:
            buffer = _buffer(size, stream)
        except OutOfMemoryError:
            raise _shortage(size, stream) from None
    return _native.borrow_storage(int(buffer.handle), size, where, False, _Block(buffer, stream, reaper))


def _shortage(size: int, stream: Stream) -> OutOfMemoryError:
    with context(stream.device.index):
        if (pool := _pool(stream.device.index)) is not None:
            call(cu.cuMemPoolTrimTo, pool.handle, 0)
        free, total = map(size_in_words, call(cu.cuMemGetInfo))
    return OutOfMemoryError(
        f"cannot allocate {size_in_words(size)} on {stream.device}: {free} of {total} is free. "
        "What a framework keeps in its cache does not count as free."
    )
