"""CuPy's arrays, which live on CUDA devices alone."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import cupy
from cupy.cuda import MemoryPointer, UnownedMemory

import tensorway as tw
from tensorway import (
    Device,
    DType,
    OutOfMemoryError,
    Storage,
    Tensor,
    UnsupportedError,
    plugins,
)
from tensorway.plugins import (
    BackendDefinition,
    Importer,
    Stream,
    gist,
)

_DTYPES = plugins.NUMPY_DTYPES | ({tw.bfloat16} if int(cupy.__version__.partition(".")[0]) >= 14 else set())
_BY_NUMPY = {each.numpy: each for each in plugins.DTYPES if each.bits >= 8}


@cache
def _devices() -> tuple[Device, ...]:
    with suppress(cupy.cuda.runtime.CUDARuntimeError):
        if not cupy.cuda.runtime.is_hip:
            return tuple(Device("cuda", index) for index in range(cupy.cuda.runtime.getDeviceCount()))
    return ()


class CupyDefinition(BackendDefinition):
    name = "cupy"
    dtypes = _DTYPES
    # CuPy has no read-only arrays, and its kernels fault on a misaligned element.
    refuses = ("fractional_stride", "unaligned", "read_only")

    def owns(self, value: object) -> bool:
        return isinstance(value, cupy.ndarray) and not cupy.cuda.runtime.is_hip

    def importer(self, kind: type) -> Importer:
        return Importer((self.to_tensor,), plain=kind is cupy.ndarray)

    def to_tensor(self, value: Any) -> Tensor:
        """From the attributes. CuPy 14.2's capsules round strides down, and cost calls into CUDA."""
        if (dtype := _BY_NUMPY.get(value.dtype)) is None:
            raise UnsupportedError(
                f"a CuPy array of dtype {value.dtype} is not a tensor. Cast it in CuPy first."
            )
        data = value.data
        owner = data.mem
        if type(owner) is UnownedMemory and type(owner._owner) is Storage:  # it came from us
            owner = owner._owner
        tensor = plugins.borrow(owner, data.ptr, value.shape, dtype, value.strides, f"cuda:{data.device_id}")
        stream = self._current(tensor.device)
        # CuPy reuses memory on the stream that allocated it, and 14.2 does not tell which that was.
        # We trust the default stream to be that one, as holding its memory would slow every plain program.
        return plugins.track(tensor, stream, reused_there=stream.is_default)

    def from_tensor(self, tensor: Tensor) -> Any:
        low, high = plugins.span(tensor)
        memory = UnownedMemory(low, high - low, tensor.buffer, tensor.device.index)
        return cupy.ndarray(
            tensor.shape, tensor.dtype.numpy, MemoryPointer(memory, tensor.address - low), tensor.stride
        )

    def devices(self) -> Sequence[Device]:
        return _devices()

    def default_device(self) -> Device:
        return Device("cuda", cupy.cuda.runtime.getDevice() if _devices() else 0)

    def stream(self, device: Device) -> Stream | None:
        return self._current(device) if device in _devices() else None

    def _current(self, where: Device) -> Stream:
        stream = cupy.cuda.get_current_stream(where.index)
        return Stream(where, stream.ptr, None if isinstance(stream, cupy.cuda.ExternalStream) else stream)

    def allocate(self, shape: tuple[int, ...], dtype: DType, device: Device) -> Any:
        try:
            with cupy.cuda.Device(device.index):
                return cupy.empty(shape, dtype.numpy)
        except MemoryError as error:
            raise OutOfMemoryError(
                f"cannot allocate {dtype}{list(shape)} on {device}: {gist(error)}"
            ) from error


BACKEND = plugins.make_backend(CupyDefinition())
