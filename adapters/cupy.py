"""CuPy's arrays, which live on CUDA devices alone."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import cupy
from cupy.cuda import MemoryPointer, UnownedMemory

from tensorway.core import _native, device, dtypes, streams
from tensorway.core._native import Exporter, Importer, Trait, View
from tensorway.core.backend import BaseBackend
from tensorway.core.device import Device
from tensorway.core.dtypes import DType
from tensorway.core.errors import OutOfMemoryError, UnsupportedError, gist
from tensorway.core.shapes import ENCODINGS, Shape
from tensorway.core.streams import LEGACY, PER_THREAD, Stream

_CUDA, _ = device.to_dlpack(Device("cuda"))
_DTYPES = dtypes.NUMPY_OWN | ({dtypes.bfloat16} if int(cupy.__version__.partition(".")[0]) >= 14 else set())
_BY_NUMPY = {each.numpy: each for each in dtypes.ALL if each.bits >= 8}


@cache
def _devices() -> tuple[Device, ...]:
    with suppress(cupy.cuda.runtime.CUDARuntimeError):
        if not cupy.cuda.runtime.is_hip:
            return tuple(Device("cuda", index) for index in range(cupy.cuda.runtime.getDeviceCount()))
    return ()


def _to_view(value: Any) -> View | None:
    """From the attributes. CuPy 14.2's capsules round strides down, and cost calls into CUDA."""
    if (dtype := _BY_NUMPY.get(value.dtype)) is None:
        return None
    data = value.data
    keeper = data.mem
    if type(keeper) is UnownedMemory and type(keeper._owner) is _native.Storage:  # it came from us
        keeper = keeper._owner
    return _native.wrap(keeper, data.ptr, value.shape, dtype, value.strides, 0, (_CUDA, data.device_id))


def _to_array(view: View) -> Any:
    where = view.device
    if where.on_host:
        return None
    low, high = _native.span(view)
    memory = UnownedMemory(low, high - low, view.buffer, where.index)
    return cupy.ndarray(view.shape, view.dtype.numpy, MemoryPointer(memory, view.address - low), view.stride)


def _keeps(value: object, handle: int) -> bool:
    """CuPy reuses memory on the stream that allocated it, and 14.2 does not tell which that was.

    The default stream is trusted to be that one. Holding its memory would cost every plain program.
    """
    return handle in (LEGACY, PER_THREAD)


class CupyBackend(BaseBackend[Any]):
    name = "cupy"
    dtypes = _DTYPES
    # CuPy has no read-only arrays, and its kernels fault on a misaligned element.
    refuses = ENCODINGS | Trait.FRACTIONAL_STRIDE | Trait.UNALIGNED | Trait.READ_ONLY
    exporter: Exporter = Exporter(
        _to_array, _DTYPES, refuses, stream=lambda index: cupy.cuda.get_current_stream(index).ptr
    )
    importers = {} if cupy.cuda.runtime.is_hip else {cupy.ndarray: Importer(_to_view, exporter, keeps=_keeps)}

    def owns(self, value: object) -> bool:
        return isinstance(value, cupy.ndarray) and not cupy.cuda.runtime.is_hip

    def is_plain(self, value: Any) -> bool:
        return type(value) is cupy.ndarray

    def borrow(self, value: Any) -> View:
        view = _to_view(value)
        if view is None:
            raise UnsupportedError(
                f"a CuPy array of dtype {value.dtype} is not a tensor. Cast it in CuPy first."
            )
        stream = self._current(view.device)
        return streams.track(view, stream, reused_there=_keeps(value, stream.handle))

    def adopt(self, view: View) -> Any:
        return _to_array(view)

    def devices(self) -> Sequence[Device]:
        return _devices()

    def reaches(self, device: Device) -> bool:
        return device in _devices()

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
