"""Puts an info on memory: new, a buffer's, or at a raw address."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tensorway.core import _native, pickling
from tensorway.core._native import Storage, Trait, View
from tensorway.core.devices.moves import ALIGNMENT, narrowed, new_bytes
from tensorway.core.errors import ArgumentError, DeviceError, OutOfRangeError, type_name
from tensorway.core.exchange import foreign
from tensorway.core.types import device, dtypes, shapes
from tensorway.core.types.device import CPU, Device, DeviceLike
from tensorway.core.types.info import TensorInfo, checked
from tensorway.core.types.shapes import integer


def _checked_alignment(alignment: int) -> int:
    alignment = integer(alignment, "alignment")
    if not 1 <= alignment <= 2**30 or alignment & (alignment - 1):
        raise ArgumentError(f"an alignment must be a power of two up to 2**30, not {alignment}")
    return alignment


@pickling.record
@dataclass(frozen=True, init=False, slots=True)
class Requirements:
    """What a tensor needs of its memory: `mem_size` bytes on `device`, at a multiple of `alignment`."""

    info: TensorInfo
    device: Device
    alignment: int

    def __init__(self, info: TensorInfo, device: DeviceLike = "cpu", alignment: int = ALIGNMENT) -> None:
        object.__setattr__(self, "info", checked(info))
        object.__setattr__(self, "device", Device(device))
        object.__setattr__(self, "alignment", _checked_alignment(alignment))

    @property
    def mem_size(self) -> int:
        return self.info.mem_size


def new_storage(size: int, *, device: DeviceLike = "cpu", alignment: int = ALIGNMENT) -> Storage:
    """What `Storage(...)` calls."""
    if (size := integer(size, "size")) < 0:
        raise ArgumentError(f"a size must be 0 or more, not {size}")
    return new_bytes(size, Device(device), _checked_alignment(alignment), zeroed=True).buffer


def place(base: View, info: TensorInfo, offset: int = 0) -> View:
    """The info, with its first element that many bytes from the base's. It stays within the storage."""
    view = _native.as_strided(base, info.storage_shape, info.dtype, info.stride, offset=offset)
    _native.set_metadata(view, info._metadata, info)
    return view


def allocate(
    info: TensorInfo,
    where: Device = CPU,
    alignment: int = ALIGNMENT,
    like: View | None = None,
) -> View:
    """Gaps, padding and spare bits are zeroed, so that no stale bytes leave with them. So are bools."""
    size = info.mem_size
    zeroed = size != info.nbytes or info.dtype is dtypes.bool or (info.dtype.bits < 8 and not where.on_host)
    return place(new_bytes(size, where, alignment, zeroed, like), info, -info._strided.low)


def bytes_of(buffer: Any) -> View:
    """The bytes of a Storage, a SharedMemory, or any dense buffer or tensor."""
    if isinstance(buffer, Storage):
        return _native.whole(buffer)
    shared_memory = sys.modules.get("multiprocessing.shared_memory")
    if shared_memory and isinstance(buffer, shared_memory.SharedMemory):
        if buffer.buf is None:
            raise ArgumentError("the shared memory is closed")
        raw = bytes_of(buffer.buf)
        # A tuple is released from its end, so the segment is no longer in use when it closes itself.
        return narrowed(raw, (buffer, raw))
    if not isinstance(buffer, bytes | bytearray) and not _native.is_tensor(buffer):
        raise ArgumentError(f"a {type_name(buffer)} is not a buffer")
    view, copied = _native.describe(buffer, keeps=True)
    if copied or _native.traits(view) & (Trait.NOT_DENSE | Trait.ENCODINGS | Trait.SCATTERED):
        raise ArgumentError(
            f"the buffer must be plain, contiguous bytes, and this {type_name(buffer)} is not"
        )
    raw = shapes.as_bytes(view)
    return raw if raw.size == raw.buffer.size else narrowed(raw, raw.buffer)


def from_buffer(info: TensorInfo, buffer: object, offset: int) -> View:
    strided, offset = checked(info)._strided, integer(offset, "offset")
    raw = bytes_of(buffer)
    if offset + strided.low < 0 or offset + strided.high > raw.size:
        raise OutOfRangeError(
            f"{info} at offset {offset} needs bytes {offset + strided.low} to {offset + strided.high}, "
            f"but the buffer has {raw.size}"
        )
    return place(raw, info, offset)


def from_requirements(needs: Requirements, storage: object) -> View:
    if not isinstance(needs, Requirements):
        raise ArgumentError(f"expected Requirements, got a {type_name(needs)}")
    if storage is None:
        return allocate(needs.info, needs.device, needs.alignment)
    raw = bytes_of(storage)
    if raw.device != needs.device:
        raise DeviceError(f"the storage is on {raw.device}, but {needs.device} is required")
    if raw.size < needs.mem_size:
        raise OutOfRangeError(
            f"the storage is too small: it has {raw.size} bytes, and {needs.mem_size} are required"
        )
    if raw.address % needs.alignment:
        raise ArgumentError(f"the storage at {raw.address:#x} is not aligned to {needs.alignment} bytes")
    return place(raw, needs.info, -needs.info._strided.low)


def wrap(
    address: Any,
    info: TensorInfo,
    where: Device,
    owner: object,
    release: Callable[[int], object] | None,
    readonly: bool,
    stream: object,
) -> View:
    if isinstance(address, ctypes.c_void_p | ctypes._Pointer):
        address = ctypes.cast(address, ctypes.c_void_p).value or 0
    address, size = integer(address, "address", limit=2**64), checked(info).mem_size
    start = address + info._strided.low
    if size > _native.MAX_BYTES or not (1 if size else 0) <= start <= 2**64 - 1 - size:
        raise ArgumentError(f"{info} cannot lie at the address {address:#x}")
    if release is not None and not callable(release):
        raise ArgumentError(f"release must be a function of the address, not a {type_name(release)}")
    if stream is not None:
        foreign.checked_stream(where, stream)
    # Nothing fails from here on: memory that is refused stays the caller's to release.
    call = release and partial(release, address)
    storage = _native.borrow_storage(start, size, device.to_dlpack(where), bool(readonly), owner, call)
    return place(foreign.on_stream(_native.whole(storage), stream), info, address - start)


def mem_size(view: View, info: TensorInfo) -> int:
    """The info's, cut off where the memory ends."""
    storage = view.buffer
    return max(min(info.mem_size, storage.address + storage.size - _native.span(view)[0]), 0)
