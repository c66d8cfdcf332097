"""Tensor: the neutral handle on memory that every hand-off passes through."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self, SupportsIndex

import numpy as np

from tensorway.core import _native, pickling
from tensorway.core._native import View, to_tensor
from tensorway.core.copy.reasons import called
from tensorway.core.devices import streams
from tensorway.core.errors import UnsupportedError
from tensorway.core.exchange import cuda_interface, dlpack
from tensorway.core.tensors import following, memory, pickles, rewrites, views, writes
from tensorway.core.tensors.memory import Requirements
from tensorway.core.tensors.planes import join, split
from tensorway.core.types import dtypes
from tensorway.core.types.device import CPU, Device, DeviceLike
from tensorway.core.types.dtypes import DType, DTypeLike
from tensorway.core.types.info import TensorInfo, checked, info_of, notes
from tensorway.core.types.metadata import checked_layout, make_metadata
from tensorway.core.types.natives import OrtValue, TorchTensor
from tensorway.core.types.quant import Quant
from tensorway.core.types.shapes import Shape, ShapeLike

_COPY_TO, _CAST_TO = called("Tensor.copy_to"), called("Tensor.cast_to")


@pickling.record
@dataclass(frozen=True, slots=True)
class TensorData:
    """What C needs to read a tensor's storage. It owns nothing: keep the Tensor alive."""

    address: int
    shape: Shape
    stride: Shape | None
    dtype: DType
    layout: str | None
    device: Device


class Tensor(View):
    """Memory with a TensorInfo and a device. It keeps the memory alive and does no arithmetic.

    `tensor` is shared, and wins over the other two. `info` alone allocates, and sets no values.
    `array` alone is shared. With both, the array is shared if it is laid out as the info says, and
    copied if only its strides differ. With none, the tensor is empty.
    """

    __slots__ = ()
    __module__ = "tensorway"
    __dlpack_c_exchange_api__ = _native.EXCHANGE_API

    def __init__(
        self,
        info: TensorInfo | None = None,
        array: object = None,
        tensor: object = None,
        *,
        device: DeviceLike = None,
    ) -> None:
        super().__init__(rewrites.construct(info, array, tensor, None if device is None else Device(device)))

    @staticmethod
    def from_buffer(info: TensorInfo, buffer: object, offset: int = 0) -> Tensor:
        """The info on a Storage, bytes, mmap or shared memory, with its first element at `offset`."""
        return to_tensor(memory.from_buffer(info, buffer, offset))

    @staticmethod
    def wrap(
        address: object,
        info: TensorInfo,
        *,
        device: DeviceLike = "cpu",
        owner: object = None,
        release: Callable[[int], object] | None = None,
        readonly: bool = False,
        stream: object = None,
    ) -> Tensor:
        """The info on `info.mem_size` bytes at a raw address, which is trusted.

        `owner` is held until the last view in any framework is gone; `release(address)` runs then, once.
        On a device, `stream` is the one on which the data becomes ready, and `release` waits for its users.
        """
        return to_tensor(memory.wrap(address, info, Device(device), owner, release, readonly, stream))

    @staticmethod
    def from_planes(
        planes: Iterable[object], width: int, height: int, format: str, *, pitch: ShapeLike | None = None
    ) -> Tensor:
        """One YUV frame on a buffer for each plane, as decoders give them. See `TensorInfo.create_yuv`.

        pitch: that of each plane. By default a flat buffer is whole rows, and an array has its own.
        """
        return to_tensor(join(planes, width, height, format, pitch))

    @staticmethod
    def from_requirements(requirements: Requirements, storage: object = None) -> Tensor:
        """A tensor on new memory that meets the requirements, or on `storage` if that does."""
        return to_tensor(memory.from_requirements(requirements, storage))

    @staticmethod
    def create_following(info: TensorInfo) -> Tensor:
        """A zeroed tensor whose `buffer` is one block: a header that holds the info, then the data."""
        return to_tensor(following.create_block(info))

    @staticmethod
    def from_following(buffer: object) -> Tensor:
        """Opens a block made by `create_following`, without a copy. Nothing in it is trusted."""
        return to_tensor(following.open_block(buffer))

    @property
    def info(self) -> TensorInfo:
        return self._info or info_of(View(self))

    @property
    def shape(self) -> Shape:
        """The logical shape. A packed or YUV tensor is handed off in `info.storage_shape`."""
        return _native.logical_shape(self)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.info.size if self._metadata else super().size

    @property
    def nbytes(self) -> int:
        """The bytes that the values take, gaps and padding left out."""
        return self.info.nbytes if self._metadata else super().nbytes

    @property
    def mem_size(self) -> int:
        """`info.mem_size`, but never past the end of the memory."""
        return memory.mem_size(self, self.info)

    @property
    def layout(self) -> str | None:
        return self._metadata.layout if self._metadata else None

    @property
    def device_id(self) -> int:
        return self.device.index

    @property
    def stream(self) -> int | None:
        """The handle of the stream on which the data becomes ready (1: the default); None on the host."""
        stream = streams.ready(View(self))
        return None if stream is None else int(stream.handle)

    # Hand-offs

    def numpy(self, *, copy: bool | None = None, will_not_write: bool = False) -> np.ndarray[Any, Any]:
        """The stored elements as a NumPy array; see `tensorway.convert`."""
        array: np.ndarray[Any, Any] = _native.hand_off(self, "numpy", copy, will_not_write)
        return array

    def torch(self, *, copy: bool | None = None, will_not_write: bool = False) -> TorchTensor:
        """The stored elements as a torch.Tensor; see `tensorway.convert`."""
        tensor: TorchTensor = _native.hand_off(self, "torch", copy, will_not_write)
        return tensor

    def ort(self, *, copy: bool | None = None, will_not_write: bool = False) -> OrtValue:
        """The stored elements as an onnxruntime.OrtValue; see `tensorway.convert`."""
        return _native.hand_off(self, "ort", copy, will_not_write)

    def tolist(self) -> Any:
        """The stored elements as nested Python lists, or as a scalar at rank 0."""
        return _native.hand_off(
            self, "numpy", why=called("tolist()") if self.stride is None else None
        ).tolist()

    def export_data(self) -> TensorData:
        info = self.info
        if info.planes:
            raise UnsupportedError("the frames' planes lie apart. Export each one that split_yuv() gives.")
        layout = info.layout if info.format == "ND" else None
        return TensorData(self.address, info.storage_shape, info.stride, info.dtype, layout, self.device)

    # Views. They share this tensor's memory, and never copy.

    def reshape(self, shape: ShapeLike, dtype: DTypeLike = None, *, layout: str | None = None) -> Tensor:
        """Another shape, in which one length may be -1. With `dtype`, the same bytes read as that."""
        if dtype is None and layout is None and self._metadata is None:
            view = _native.reshape_view(self, shape)
            if view is not None:
                return view
        return views.reshape(self, shape, dtype, layout)

    def view(self, info: TensorInfo) -> Tensor:
        """Another info at the same address. It only relabels, and must stay within the storage."""
        return to_tensor(memory.place(self, checked(info)))

    def permute(self, axes: ShapeLike | str) -> Tensor:
        """The axes in another order, given by number or as a layout."""
        return to_tensor(views.permute(View(self), axes))

    def as_formular(self) -> Tensor:
        return self.view(self.info.as_formular())

    def select_roi(self, start: ShapeLike, shape: ShapeLike) -> Tensor:
        """The region of that extent, from those indices."""
        metadata = self._metadata
        if metadata is None or metadata.fits_any_window():
            return _native.region(self, start, shape)
        return views.region(self, start, shape)

    def select_batch(self, index: Any) -> Tensor:
        """An index, a slice or an evenly spaced list along axis 0, which is kept."""
        metadata = self._metadata
        if (metadata is None or metadata.fits_any_window()) and type(index) in views.ONE_RUN:
            return _native.batch(self, index)
        return views.batch(self, index)

    def split_yuv(self) -> tuple[Tensor, ...]:
        """Each plane: Y as [N, H, W], and then chroma pairs as [N, H/sv, W/sh, 2], or U and V apart."""
        return tuple(map(to_tensor, split(View(self))))

    def __getitem__(self, key: Any) -> Tensor:
        return views.select(self, key)

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    # New memory

    def astype(self, dtype: DTypeLike, convert: bool = True, *, quant: Quant | None = None) -> Tensor:
        """A new dense tensor of that dtype, with this one's values if `convert`.

        A quantized tensor's values are the numbers that it stands for. With `quant`, the result is quantized.
        """
        return rewrites.astype(View(self), dtype, convert, quant)

    cast = astype

    def clone(self, auto_copy: bool = True) -> Tensor:
        """New memory with the same info, and with the same elements if `auto_copy`."""
        return rewrites.clone(View(self), auto_copy)

    def to(self, device: DeviceLike) -> Tensor:
        """Itself if it is on that device, and otherwise a copy there."""
        moved: Tensor = _native.to_device(self, device)
        return moved

    def to_host(self, to_contiguous: bool = False) -> Tensor:
        """Itself if it is on the host, and dense when that is asked; otherwise a copy that is."""
        tensor = self if self.device.on_host else self.to(CPU)
        return tensor.astype(tensor.dtype) if to_contiguous and not tensor.info.is_contiguous else tensor

    def to_layout(self, layout: str) -> Tensor:
        """Dense, with its axes in that order: "NCHW" if they have labels, or else "NHWC->NCHW"."""
        return rewrites.to_layout(View(self), layout)

    def to_format(self, format: str, *, c0: int | None = None, expand_dims: str | None = None) -> Tensor:
        """Dense, and packed in that format, with zero padding. "ND" unpacks."""
        return rewrites.to_format(View(self), format, c0, expand_dims)

    # Writes

    def copy_to(self, dst: object) -> None:
        """Copies the stored elements to any framework's tensor whose info matches."""
        writes.copy_to(View(self), _native.writable(dst), _COPY_TO)

    def cast_to(self, dst: object) -> None:
        """Gives `dst` these values, in its own dtype, strides, labels, format, quantization and device."""
        writes.cast_to(View(self), _native.writable(dst), _CAST_TO)

    def set_data(self, values: object) -> None:
        """Sets every element, from values of this shape or a flat run. If any does not fit, none is set."""
        writes.set_data(self, values)

    def set_zero(self) -> None:
        """Sets the elements' bits to zero, and nothing else in the storage."""
        view = _native.writable(self)
        _native.copy_into(view, view, writes.ZEROS, None)

    def set_shape(self, shape: ShapeLike) -> None:
        """Changes this handle's shape. Memory that is too small is replaced, if tensorway allocated it."""
        _native.become(self, views.resized(View(self), shape))

    def close(self) -> None:
        """Drops this handle's share of the memory. Views that it handed out stay valid."""
        _native.close(self)

    # Protocols

    def __enter__(self) -> Self:
        View(self)  # raises if closed
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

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
        return dlpack.exported_device(self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return cuda_interface.export(View(self))

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        # Any cast is left to NumPy, which does its own when it reads us as a buffer.
        return np.asarray(self.numpy(copy=copy), dtype, copy=False if copy is False else None)  # type: ignore[call-overload,no-any-return]

    def __len__(self) -> int:
        if not self.shape:
            raise UnsupportedError("a tensor of rank 0 has no len()")
        return self.shape[0]

    def _value(self, what: str) -> Any:
        if self.size != 1:
            raise UnsupportedError(f"a tensor of {self.size} elements has no {what}")
        plain = self.to_format("ND")
        return (plain.astype(dtypes.float32) if plain.info.quant else plain).reshape(()).tolist()

    def __bool__(self) -> bool:
        return bool(self._value("truth value"))

    # Without these two, Python would read the buffer as the text of a number.
    def __int__(self) -> int:
        return int(self._value("single value"))

    def __float__(self) -> float:
        return float(self._value("single value"))

    def __copy__(self) -> Tensor:
        return self.astype(self.dtype) if self._info is None else self.clone()

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.__copy__()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return pickles.reduce(self, int(protocol))

    def __repr__(self) -> str:
        if self.closed:
            return "Tensor(closed)"
        parts = notes(self.info)
        parts.insert(2, f"device={self.device}")
        return f"Tensor({', '.join(parts + ['readonly'] * self.readonly)})"


_native.define_tensor(Tensor)


def _allocate(
    shape: ShapeLike, dtype: DTypeLike, where: DeviceLike, layout: str | None, zeroed: bool
) -> Tensor:
    tensor = _native.empty(shape, dtype, where, zeroed)
    if layout is not None:
        _native.set_metadata(tensor, make_metadata(checked_layout(layout, tensor.rank)))
    return tensor


def empty(
    shape: ShapeLike, dtype: DTypeLike = "float32", *, device: DeviceLike = "cpu", layout: str | None = None
) -> Tensor:
    """A new dense tensor, aligned to 64 bytes, whose values are not set."""
    return _allocate(shape, dtype, device, layout, zeroed=False)


def zeros(
    shape: ShapeLike, dtype: DTypeLike = "float32", *, device: DeviceLike = "cpu", layout: str | None = None
) -> Tensor:
    """A new dense tensor, aligned to 64 bytes, whose bytes are all zero."""
    return _allocate(shape, dtype, device, layout, zeroed=True)
