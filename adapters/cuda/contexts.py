"""The primary context that every framework shares. Calls made in it raise tensorway's errors."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from cuda import core
from cuda.bindings import driver as cu

from tensorway.core.devices.drivers import Stream
from tensorway.core.errors import DeviceError, OutOfMemoryError, gist


def call(function: Callable[..., Any], *arguments: object) -> Any:
    """The result of one of cuda-bindings' functions, without its status."""
    status, *results = function(*arguments)
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError(f"{function.__name__} found too little free memory on the device")
    if status:
        raise DeviceError(f"CUDA's {function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def is_cudas(error: BaseException | None) -> bool:
    """cuda.core exports its error classes only from 1.3 on, and some failures are a bare RuntimeError."""
    return type(error) is RuntimeError or type(error).__module__.startswith("cuda.core")


class Context:
    """Makes a device current for a `with` block, and leaves the thread's own as it was.

    cuda.core 1.3 cannot make a thread go back to having no context.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self.handle = call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, index))
        with self:
            self.device: Any = core.Device(index)
            self.device.set_current()

    def __enter__(self) -> Context:
        call(cu.cuCtxPushCurrent, self.handle)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        cu.cuCtxPopCurrent()
        if error is not None and is_cudas(error):
            ours = OutOfMemoryError if "CUDA_ERROR_OUT_OF_MEMORY" in str(error) else DeviceError
            raise ours(f"CUDA failed on cuda:{self.index} with {gist(error)}") from error


context = cache(Context)


def active_contexts() -> list[Context]:
    """Those that something in this process has started. Starting one costs hundreds of megabytes."""
    indices = range(call(cu.cuDeviceGetCount))
    return [context(at) for at in indices if call(cu.cuDevicePrimaryCtxGetState, call(cu.cuDeviceGet, at))[1]]


@lru_cache(maxsize=256)
def _wrapped(index: int, handle: int) -> Any:
    """cuda.core 1.3 defines a class on each of these calls, and remembers the stream's device."""
    return core.Stream.from_handle(handle)


def core_stream(stream: Stream) -> Any:
    """To be used in the stream's context, which gives a default stream its meaning."""
    return _wrapped(stream.device.index, stream.handle)


def handle_of(stream: Stream) -> Any:
    return cu.CUstream(stream.handle)
