"""Calls into the driver, each checked, in the primary context that every framework shares."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from cuda.bindings import driver as cu

from tensorway.core.devices.drivers import Stream
from tensorway.core.errors import DeviceError, OutOfMemoryError


def call(function: Callable[..., Any], *arguments: object) -> Any:
    """The function's result, without its status."""
    status, *results = function(*arguments)
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError(f"{function.__name__} found too little free memory on the device")
    if status:
        raise DeviceError(f"CUDA's {function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


class Context:
    """Makes a device current for a `with` block, and leaves the thread's own as it was."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.device = call(cu.cuDeviceGet, index)
        self.handle = call(cu.cuDevicePrimaryCtxRetain, self.device)

    def __enter__(self) -> Context:
        call(cu.cuCtxPushCurrent, self.handle)
        return self

    def __exit__(self, *error: object) -> None:
        cu.cuCtxPopCurrent()


context = cache(Context)


def active_contexts() -> list[Context]:
    """Those that something in this process has started. Starting one costs hundreds of megabytes."""
    indices = range(call(cu.cuDeviceGetCount))
    return [context(at) for at in indices if call(cu.cuDevicePrimaryCtxGetState, call(cu.cuDeviceGet, at))[1]]


def handle_of(stream: Stream) -> Any:
    return cu.CUstream(stream.handle)


class Event:
    """The work that is queued, when it is made, on one stream or on all of a device's."""

    def __init__(self, owner: Context, stream: Stream | None) -> None:
        self.owner, self.source = owner, (owner.index, stream)  # which keeps the stream alive
        with owner:
            self.handle = call(cu.cuEventCreate, int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            try:
                if stream is None:
                    call(cu.cuCtxRecordEvent, owner.handle, self.handle)
                else:
                    call(cu.cuEventRecord, self.handle, handle_of(stream))
            except BaseException:
                cu.cuEventDestroy(self.handle)
                raise

    def precede(self, stream: Stream) -> None:
        """Makes the stream wait for it, and destroys it."""
        with context(stream.device.index):
            try:
                call(cu.cuStreamWaitEvent, handle_of(stream), self.handle, 0)
            finally:
                cu.cuEventDestroy(self.handle)

    def has_happened(self) -> bool:
        """If so, it is destroyed. A context that has failed runs no more work, so its events count too."""
        with suppress(DeviceError), self.owner:
            if cu.cuEventQuery(self.handle)[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
                return False
            cu.cuEventDestroy(self.handle)
        return True

    def wait(self) -> None:
        """Makes the host wait for it, and destroys it."""
        with self.owner:
            try:
                call(cu.cuEventSynchronize, self.handle)
            finally:
                cu.cuEventDestroy(self.handle)
