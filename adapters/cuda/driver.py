"""The Driver for CUDA. It never synchronizes a device: each wait is for one event."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from cuda.bindings import driver as cu

from tensorway.adapters.cuda import compiler, kernel, pools
from tensorway.adapters.cuda.contexts import call, context, handle_of
from tensorway.adapters.cuda.events import Event, Source, is_capturing
from tensorway.adapters.cuda.pinned import PinnedPool, configured_limit
from tensorway.adapters.cuda.reaper import Reaper
from tensorway.core import _native
from tensorway.core._native import Mode, Storage, Transform, View
from tensorway.core.devices.drivers import Loops, Stream
from tensorway.core.errors import DeviceError, ExchangeError, gist
from tensorway.core.types import device, dtypes
from tensorway.core.types.device import CPU, Device

_OLDEST = 12050  # for cuCtxRecordEvent
_CPU_KIND, _PINNED_KIND = (device.to_dlpack(each)[0] for each in (CPU, Device("cuda_host")))
_STAGED_FROM = 1 << 20
"""Below this, the driver's own staging is as quick, and small results would only clutter the pool."""
_CHUNK = 16 << 20


def open_driver() -> CudaDriver:
    try:
        (status,) = cu.cuInit(0)
    except Exception as error:  # each release of cuda-bindings has its own class for a missing library
        raise DeviceError(f"no NVIDIA driver is installed ({gist(error)})") from error
    if status == cu.CUresult.CUDA_ERROR_NO_DEVICE:
        raise DeviceError("the NVIDIA driver finds no GPU, or CUDA_VISIBLE_DEVICES hides them all")
    if status:
        raise DeviceError(f"the NVIDIA driver does not start ({status.name}), as after a fork")
    if (version := call(cu.cuDriverGetVersion)) < _OLDEST:
        raise DeviceError(
            f"the NVIDIA driver is for CUDA {version // 1000}.{version % 1000 // 10}, before 12.5"
        )
    compiler.require(version // 1000)
    driver = CudaDriver(call(cu.cuDeviceGetCount), configured_limit())
    for cause in filter(None, map(driver.kernel_obstacle, driver.devices())):
        warnings.warn(f"{cause}. Until then tensorway can only move dense tensors there.", stacklevel=1)
    return driver


def _attributes(address: int, *names: str) -> list[int]:
    """All are 0 for ordinary host memory."""
    wanted = [getattr(cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}") for name in names]
    return [int(each) for each in call(cu.cuPointerGetAttributes, len(wanted), wanted, address)]


class CudaDriver:
    def __init__(self, count: int, pinned_limit: int) -> None:
        self._devices = tuple(Device("cuda", index) for index in range(count))
        self._obstacles = [compiler.obstacle(index) for index in range(count)]
        self.reaper = Reaper()
        self.pinned = PinnedPool(pinned_limit, self.reaper)

    def devices(self) -> Sequence[Device]:
        return self._devices

    def kernel_obstacle(self, device: Device) -> str | None:
        return self._obstacles[device.index]

    def device_of(self, address: int) -> Device:
        kind, index = _attributes(address, "MEMORY_TYPE", "DEVICE_ORDINAL")
        if not kind:
            raise ExchangeError(f"CUDA knows no memory at {address:#x}")
        return Device("cuda_host") if kind == cu.CUmemorytype.CU_MEMORYTYPE_HOST else Device("cuda", index)

    def order(self, before: Stream | Device, after: Stream) -> None:
        if isinstance(before, Device) and is_capturing(before):
            raise DeviceError(
                f"cannot wait for all the streams of {before} while a CUDA graph is being captured. "
                "Make this call before or after the capture."
            )
        Event(before).precede(after)

    def reclaim(self) -> None:
        self.reaper.drain()

    def wait(self, stream: Stream) -> None:
        Event(stream).wait()

    def hold(self, memory: object, device: Device, streams: Sequence[Stream] | None) -> None:
        users: Sequence[Source] = [Device("cuda", device.index)] if streams is None else streams
        self.reaper.hold(memory, lambda: users)

    def allocate(self, size: int, stream: Stream) -> Storage:
        return pools.allocate(size, stream, self.reaper)

    def allocate_pinned(self, size: int) -> Storage:
        return self.pinned.allocate(size, _PINNED_KIND)

    def allocate_for_download(self, size: int) -> Storage:
        pinned = self.pinned.lend(size, _CPU_KIND) if size >= _STAGED_FROM else None
        return _native.allocate_storage(size, False, 64) if pinned is None else pinned

    def zero(self, address: int, size: int, stream: Stream) -> None:
        with context(stream.device.index):
            call(cu.cuMemsetD8Async, address, 0, size, handle_of(stream))

    def copy(self, source: View, destination: View, stream: Stream) -> None:
        size, queue = source.size, handle_of(stream)
        with context(stream.device.index) as here:
            if destination.device.on_host:
                call(cu.cuMemcpyDtoHAsync, destination.address, source.address, size, queue)
                self.wait(stream)
            elif source.device.on_host:
                self._upload(source, destination.address, stream)
            elif source.device.index == destination.device.index:
                call(cu.cuMemcpyDtoDAsync, destination.address, source.address, size, queue)
            else:
                there = context(source.device.index).handle
                call(
                    cu.cuMemcpyPeerAsync, destination.address, here.handle, source.address, there, size, queue
                )

    def _upload(self, source: View, address: int, stream: Stream) -> None:
        """Ordinary memory goes through two pinned buffers: we fill one while the GPU reads the other."""
        size, queue = source.size, handle_of(stream)
        is_staged = size >= _STAGED_FROM and not _attributes(source.address, "MEMORY_TYPE")[0]
        chunk = min(_CHUNK, size)
        staging = self.pinned.lend(min(2 * chunk, size), _CPU_KIND, stream) if is_staged else None
        if staging is None:
            call(cu.cuMemcpyHtoDAsync, address, source.address, size, queue)
            self.wait(stream)  # the caller may change its memory as soon as we return
            return
        in_flight: list[Event] = []
        for start in range(0, size, chunk):
            length = min(chunk, size - start)
            piece = _native.as_strided(source, [length], dtypes.uint8, offset=start)
            slot = _native.as_strided(
                _native.whole(staging), [length], dtypes.uint8, offset=start % (2 * chunk)
            )
            if start >= 2 * chunk:
                in_flight.pop(0).wait()
            Transform(Mode.STORAGE).run_on_host(piece, slot)
            call(cu.cuMemcpyHtoDAsync, address + start, slot.address, length, queue)
            if start + 2 * chunk < size:
                in_flight.append(Event(stream))

    def run(self, loops: Loops, source: View, destination: View, stream: Stream) -> None:
        with context(stream.device.index):
            kernel.run(loops, source, destination, stream)
