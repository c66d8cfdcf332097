"""Following blocks: one run of bytes that holds an info and then its data. docs/memory.md has the format."""

from __future__ import annotations

import struct
import zlib
from dataclasses import dataclass

import numpy as np

from tensorway.core import _native
from tensorway.core._native import View
from tensorway.core.devices.moves import ALIGNMENT, narrowed, new_bytes
from tensorway.core.errors import ArgumentError, ExchangeError, TensorwayError, UnsupportedError
from tensorway.core.tensors import memory
from tensorway.core.types import dtypes
from tensorway.core.types.device import CPU
from tensorway.core.types.info import TensorInfo, checked, create
from tensorway.core.types.quant import Quant

MAGIC = b"\x89TWAY\r\n\x1a"
VERSION = 1
MAX_HEADER = 1 << 24

_START = struct.Struct("<8sII")  # magic, version, checksum
# Data offset, data size, c0, scales, quantization axis, dtype, then the five counts of `_header`.
_FIELDS = struct.Struct("<QQQIiH5Bx")
_FIXED = _START.size + _FIELDS.size
_NOT_QUANTIZED, _PER_TENSOR = -2, -1


@dataclass(frozen=True)
class Block:
    """The owner of a block's Storage."""

    raw: View


def _header(info: TensorInfo) -> bytes:
    quant, stride = info.quant, info.stride or ()
    axis = _NOT_QUANTIZED if quant is None else _PER_TENSOR if quant.axis is None else quant.axis
    scales = np.array(quant.scale if quant else (), "<f8")
    texts = [(text or "").encode("ascii") for text in (info.layout, info.format, info.expand_dims)]
    arrays = [
        np.array([*info.shape, *stride], "<i8"),
        scales,
        np.array(quant.zero_point if quant else (), "<i4"),
    ]
    tail = b"".join([*(array.tobytes() for array in arrays), *texts])
    tail += bytes(-(_FIXED + len(tail)) % ALIGNMENT)
    if _FIXED + len(tail) > MAX_HEADER:
        raise UnsupportedError(
            f"{scales.size} scales do not fit a block's header, of at most {MAX_HEADER} bytes"
        )
    counts = (info.rank, len(stride), *map(len, texts))
    body = _FIELDS.pack(
        _FIXED + len(tail), info.mem_size, info.c0 or 0, scales.size, axis, info.dtype.onnx, *counts
    )
    return _START.pack(MAGIC, VERSION, zlib.crc32(body + tail)) + body + tail


def _check_layout(info: TensorInfo) -> None:
    if info.planes:
        raise UnsupportedError("a block cannot hold planes that lie apart. Pass info.ascontiguous().")
    # Otherwise a block of a few bytes could claim to hold any number of elements.
    if info._strided.may_overlap:
        raise ArgumentError(f"the elements of {info} overlap or interleave, which a block does not allow")


def create_block(info: TensorInfo) -> View:
    _check_layout(checked(info))
    header = _header(info)
    raw = new_bytes(len(header) + info.mem_size, CPU, ALIGNMENT, zeroed=True)
    memoryview(raw.buffer)[: len(header)] = header
    return _placed(raw, info, len(header))


def _placed(raw: View, info: TensorInfo, offset: int) -> View:
    block = _native.as_strided(raw, [offset + info.mem_size], dtypes.uint8)
    return memory.place(narrowed(block, Block(raw)), info, offset - info._strided.low)


def open_block(buffer: object) -> View:
    raw = memory.bytes_of(buffer)
    if not raw.device.on_host:
        raise ExchangeError(f"a following block is read on the host, and this one is on {raw.device}")
    info, offset = _parse(_native.to_ndarray(raw).data)
    return _placed(raw, info, offset)


def _damaged(cause: str) -> ExchangeError:
    return ExchangeError(f"the following block is damaged: {cause}")


def _parse(data: memoryview) -> tuple[TensorInfo, int]:
    # Each part is copied before it is checked, since another process may be writing to the buffer.
    fixed = bytes(data[:_FIXED])
    if not fixed or not MAGIC.startswith(fixed[: len(MAGIC)]):
        raise ExchangeError("this is not a following block: it does not start with the block's magic bytes")
    if len(fixed) < _FIXED:
        raise _damaged(f"it is cut short, at {len(fixed)} bytes")
    _, version, checksum = _START.unpack_from(fixed)
    if version > VERSION:
        raise ExchangeError(
            f"the following block has format version {version}, and this tensorway reads up to {VERSION}. "
            "It is from a newer release, or damaged."
        )
    offset, size, c0, channels, axis, number, rank, strides, *texts = _FIELDS.unpack_from(fixed, _START.size)
    if version < 1 or not _FIXED + 8 * (rank + strides) + 12 * channels + sum(texts) <= offset <= MAX_HEADER:
        raise _damaged("its header's sizes are impossible")
    if offset + size > len(data):
        raise _damaged(f"it is cut short: it claims {offset + size} bytes, and the buffer has {len(data)}")
    header = fixed + bytes(data[_FIXED:offset])
    if zlib.crc32(header[_START.size :]) != checksum:
        raise _damaged("its header's checksum is wrong")

    parts = f"<{rank + strides}q{8 * channels}s{4 * channels}s{texts[0]}s{texts[1]}s{texts[2]}s"
    *axes, scales, zeros, layout, format, mask = struct.unpack_from(parts, header, _FIXED)
    try:
        quant = None
        if axis != _NOT_QUANTIZED:
            tables = np.frombuffer(scales, "<f8"), np.frombuffer(zeros, "<i4")
            quant = Quant(*tables, None if axis == _PER_TENSOR else axis)
        layout, format, mask = (text.decode("latin-1") for text in (layout, format, mask))
        info = create(
            axes[:rank], number, axes[rank:], layout or None, format, quant, mask or None, c0 or None
        )
        _check_layout(info)
    except TensorwayError as error:
        raise _damaged(str(error)) from error
    # An info has one spelling, so this checks every size, the alignment and the padding at once.
    if info.mem_size != size or _header(info) != header:
        raise _damaged(f"its header is not that of {info}")
    return info, offset
