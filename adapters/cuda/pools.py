"""Device memory, which is allocated and freed in the order of a stream, so that neither synchronizes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from cuda.bindings import driver as cu

from tensorway.adapters.cuda.contexts import Event, call, context, handle_of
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
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = index
    pool = call(cu.cuMemPoolCreate, properties)
    threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    call(cu.cuMemPoolSetAttribute, pool, threshold, cu.cuuint64_t(_KEPT))
    return pool


class _Block(Allocation):
    __slots__ = ("pointer", "stream")

    def __init__(self, pointer: Any, stream: Stream) -> None:
        self.pointer, self.stream = pointer, stream

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            with suppress(TensorwayError), context(self.stream.device.index):
                cu.cuMemFreeAsync(self.pointer, handle_of(self.stream))


def allocate(size: int, stream: Stream, reaper: Reaper) -> Storage:
    where = device.to_dlpack(stream.device)
    if not size:
        return _native.borrow_storage(0, 0, where, False, None)
    with context(stream.device.index) as owner:
        arguments = (size, _pool(owner.index), handle_of(stream))
        try:
            pointer = call(cu.cuMemAllocFromPoolAsync, *arguments)
        except OutOfMemoryError:
            # Memory that was dropped may only be waiting for its streams.
            reaper.drain()
            Event(owner, stream).wait()
            try:
                pointer = call(cu.cuMemAllocFromPoolAsync, *arguments)
            except OutOfMemoryError:
                call(cu.cuMemPoolTrimTo, _pool(owner.index), 0)
                free, total = map(size_in_words, call(cu.cuMemGetInfo))
                raise OutOfMemoryError(
                    f"cannot allocate {size_in_words(size)} on {stream.device}: {free} of {total} is free. "
                    "What a framework keeps in its cache does not count as free."
                ) from None
    return _native.borrow_storage(int(pointer), size, where, False, _Block(pointer, stream))
