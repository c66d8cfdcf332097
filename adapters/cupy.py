"""CuPy's arrays, which live on CUDA devices alone."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import cupy
from cupy.cuda import MemoryPointer, UnownedMemory

from tensorway.core import _native
from tensorway.core._native import Importer, Trait, View
from tensorway.core.backends.base import BaseBackend
from tensorway.core.devices import streams
from tensorway.core.devices.drivers import LEGACY, PER_THREAD, Stream
from tensorway.core.errors import OutOfMemoryError, UnsupportedError, gist
from tensorway.core.types import device, dtypes
from tensorway.core.types.device import Device
from tensorway.core.types.dtypes import DType
from tensorway.core.types.shapes import Shape

_CUDA, _ = device.to_dlpack(Device("cuda"))
_DTYPES = dtypes.NUMPY_OWN | ({dtypes.bfloat16} if int(cupy.__version__.partition(".")[0]) >= 14 else set())
_BY_NUMPY = {each.numpy: each for each in dtypes.ALL if each.bits >= 8}


@cache
def _devices() -> tuple[Device, ...]:
    with suppress(cupy.cuda.runtime.CUDARuntimeError):
        if not cupy.cuda.runtime.is_hip:
            return tuple(Device("cuda", index) for index in range(cupy.cuda.runtime.getDeviceCount()))
    return ()


class CupyBackend(BaseBackend[Any]):
    name = "cupy"
    dtypes = _DTYPES
    # CuPy has no read-only arrays, and its kernels fault on a misaligned element.
    refuses = Trait.ENCODINGS | Trait.FRACTIONAL_STRIDE | Trait.UNALIGNED | Trait.READ_ONLY
    holds_host = False

    def owns(self, value: object) -> bool:
        return isinstance(value, cupy.ndarray) and not cupy.cuda.runtime.is_hip

    def importer(self, kind: type) -> Importer:
        return Importer((self.borrow,), self, plain=kind is cupy.ndarray)

    def borrow(self, value: Any) -> View:
        """From the attributes. CuPy 14.2's capsules round strides down, and cost calls into CUDA."""
        if (dtype := _BY_NUMPY.get(value.dtype)) is None:
            raise UnsupportedError(
                f"a CuPy array of dtype {value.dtype} is not a tensor. Cast it in CuPy first."
            )
        data = value.data
        owner = data.mem
        if type(owner) is UnownedMemory and type(owner._owner) is _native.Storage:  # it came from us
            owner = owner._owner
        view = _native.wrap(owner, data.ptr, value.shape, dtype, value.strides, 0, (_CUDA, data.device_id))
        stream = self._current(view.device)
        # CuPy reuses memory on the stream that allocated it, and 14.2 does not tell which that was.
        # We trust the default stream to be that one, as holding its memory would slow every plain program.
        return streams.track(view, stream, reused_there=stream.handle in (LEGACY, PER_THREAD))

    def adopt(self, view: View) -> Any:
        low, high = _native.span(view)
        memory = UnownedMemory(low, high - low, view.buffer, view.device.index)
        return cupy.ndarray(
            view.shape, view.dtype.numpy, MemoryPointer(memory, view.address - low), view.stride
        )

    def devices(self) -> Sequence[Device]:
        return _devices()

    def default_device(self) -> Device:
        return Device("cuda", cupy.cuda.runtime.getDevice() if _devices() else 0)

    def stream(self, device: Device) -> Stream | None:
        return self._current(device) if device in _devices() else None

    def _current(self, where: Device) -> Stream:
        stream = cupy.cuda.get_current_stream(where.index)
        return Stream(
            where, stream.ptr or LEGACY, None if isinstance(stream, cupy.cuda.ExternalStream) else stream
        )

    def allocate(self, shape: Shape, dtype: DType, device: Device) -> Any:
        try:
            with cupy.cuda.Device(device.index):
                return cupy.empty(shape, dtype.numpy)
        except MemoryError as error:
            raise OutOfMemoryError(
                f"cannot allocate {dtype}{list(shape)} on {device}: {gist(error)}"
            ) from error


BACKEND = CupyBackend()
