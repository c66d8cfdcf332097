"""Tensor: the neutral handle on memory that every hand-off passes through."""

from __future__ import annotations

import pickle
from typing import Any, SupportsIndex

import numpy as np

from tensorway.core import _native, device, dlpack, dtypes, handoff, pickling, registry, shapes
from tensorway.core._native import Exporter, Importer, View
from tensorway.core.backend import BaseBackend
from tensorway.core.device import CPU, Device, DeviceLike
from tensorway.core.dtypes import DTypeLike
from tensorway.core.errors import ArgumentError, CopyRequiredError, ExchangeError, UnsupportedError, type_name
from tensorway.core.info import TensorInfo
from tensorway.core.reasons import Reason
from tensorway.core.shapes import ShapeLike


class Tensor(View):
    """Memory with a shape, a dtype and a device. It keeps the memory alive and does no arithmetic.

    Get one from `as_tensor`, `from_dlpack`, `empty` or `zeros`. `Tensor(info)` allocates
    uninitialized memory laid out as the TensorInfo says.
    """

    __slots__ = ()
    __module__ = "tensorway"

    def __init__(self, info: TensorInfo) -> None:
        if not isinstance(info, TensorInfo):
            raise ArgumentError(
                f"Tensor() takes a TensorInfo, not a {type_name(info)}. "
                "To share a value, use tensorway.as_tensor."
            )
        super().__init__(_native.allocate(info.shape, info.dtype, info.stride))

    @property
    def info(self) -> TensorInfo:
        return TensorInfo.create_nd(self.shape, self.dtype, self.stride)

    @property
    def device_id(self) -> int:
        return self.device.index

    def numpy(self, *, copy: bool | None = None, will_not_write: bool = False) -> np.ndarray[Any, Any]:
        """As a NumPy array; see `tensorway.convert`."""
        array: np.ndarray[Any, Any] = self._as("numpy", copy, will_not_write)
        return array

    def torch(self, *, copy: bool | None = None, will_not_write: bool = False) -> Any:
        """As a torch.Tensor; see `tensorway.convert`."""
        return self._as("torch", copy, will_not_write)

    def ort(self, *, copy: bool | None = None, will_not_write: bool = False) -> Any:
        """As an onnxruntime.OrtValue; see `tensorway.convert`."""
        return self._as("ort", copy, will_not_write)

    def _as(self, target: str, copy: bool | None, will_not_write: bool) -> Any:
        handoff.check_flags(copy, will_not_write)
        return handoff.hand_off(self, registry.backend(target), copy=copy, will_not_write=will_not_write)

    def tolist(self) -> Any:
        """The values as nested Python lists, or as a scalar at rank 0."""
        unpack = Reason("tolist() was called", "copy", asked=True) if self.stride is None else None
        return handoff.hand_off(self, registry.backend("numpy"), copy=unpack).tolist()

    def reshape(self, shape: ShapeLike) -> Tensor:
        """A view with another shape, in which one length may be -1. It never copies."""
        wanted = shapes.resolve_shape(shape, self)
        view = shapes.reshaped(self, wanted)
        if view is None:
            raise CopyRequiredError(
                f"no view of shape {wanted} exists on shape {self.shape} with byte strides {self.stride}. "
                "tensorway.reshape copies when it must."
            )
        return TENSORS.adopt(view)

    def to(self, device: DeviceLike) -> Tensor:
        """Itself if it is on that device, and otherwise a copy there."""
        return TENSORS.to_device(self, device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return dlpack.export(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return device.to_dlpack(self.device)

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        # Any cast is left to NumPy, which does its own when it reads us as a buffer.
        return np.asarray(self.numpy(copy=copy), dtype, copy=False if copy is False else None)  # type: ignore[call-overload,no-any-return]

    def __len__(self) -> int:
        if not self.shape:
            raise UnsupportedError("a tensor of rank 0 has no len()")
        return self.shape[0]

    def __bool__(self) -> bool:
        if self.size != 1:
            raise UnsupportedError(f"a tensor of {self.size} elements has no truth value")
        return bool(self.reshape(()).tolist())

    def __copy__(self) -> Tensor:
        return handoff.hand_off(self, TENSORS, copy=Reason("the tensor was copied", "copy", asked=True))

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.__copy__()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        if not self.device.on_host:
            raise UnsupportedError(f"cannot pickle a tensor on {self.device}. Move it with .to('cpu') first.")
        gather = Reason("a view is pickled as its own elements", "copy", asked=True)
        dense = self if self.info.is_contiguous else handoff.hand_off(self, TENSORS, copy=gather)
        raw = _native.to_ndarray(_native.review(dense, [dense.nbytes], dtypes.uint8))
        data = pickle.PickleBuffer(raw.data) if int(protocol) >= 5 else raw.tobytes()
        return pickling.reduce("Tensor", shape=self.shape, dtype=self.dtype.name, data=data)

    def __repr__(self) -> str:
        notes = [f"shape={self.shape}", f"dtype={self.dtype}", f"device={self.device}"]
        if not self.info.is_contiguous:
            notes.append(f"stride={self.stride}")
        if self.readonly:
            notes.append("readonly")
        return f"Tensor({', '.join(notes)})"


@pickling.restorer("Tensor")
def _restore(shape: ShapeLike, dtype: str, data: Any) -> Tensor:
    info, raw = TensorInfo.create_nd(shape, dtype), memoryview(data)
    if raw.nbytes != info.nbytes:
        raise ExchangeError(
            f"the pickle is damaged: {info} needs {info.nbytes} bytes, and it holds {raw.nbytes}"
        )
    tensor = Tensor(info)
    memoryview(tensor.buffer)[:] = raw.tobytes() if not raw.nbytes else raw.cast("B")
    return tensor


class TensorBackend(BaseBackend[Tensor]):
    """Tensor as a backend like any other, so that one planner serves it too."""

    name = "tensorway"
    dtypes = frozenset(dtypes.ALL)
    exporter: Exporter = Exporter(Tensor, dtypes, BaseBackend.refuses)
    importers = {Tensor: Importer(Tensor, exporter)}  # noqa: RUF012

    def owns(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def borrow(self, value: Tensor) -> View:
        return value

    def adopt(self, view: View) -> Tensor:
        tensor: Tensor = self.exporter.adopt(view)
        return tensor

    def receive(self, view: View) -> Tensor:
        return self.adopt(view)

    def reaches(self, device: Device) -> bool:
        return True


TENSORS = TensorBackend()
registry.register(TENSORS)


def _allocate(shape: ShapeLike, dtype: DTypeLike, where: DeviceLike, zeroed: bool) -> Tensor:
    view = _native.allocate(shapes.integers(shape, "shape"), dtypes.dtype(dtype), zeroed=zeroed)
    tensor = TENSORS.adopt(view)
    return tensor if Device(where) == CPU else tensor.to(where)


def empty(shape: ShapeLike, dtype: DTypeLike = "float32", *, device: DeviceLike = "cpu") -> Tensor:
    """A new dense tensor, aligned to 64 bytes, whose values are not set."""
    return _allocate(shape, dtype, device, zeroed=False)


def zeros(shape: ShapeLike, dtype: DTypeLike = "float32", *, device: DeviceLike = "cpu") -> Tensor:
    """A new dense tensor, aligned to 64 bytes, whose bytes are all zero."""
    return _allocate(shape, dtype, device, zeroed=True)
