"""The members of a zip archive, as .npz files and PyTorch's checkpoints are."""

from __future__ import annotations

import struct
import zipfile
import zlib
from collections.abc import Callable

import numpy as np

from tensorway._files.contents import MAX_COMPRESSION, Array, reading
from tensorway._files.source import Source
from tensorway.core.errors import FileError

_LOCAL_HEADER = struct.Struct("<4s22xHH")


def check_size(name: str, member: zipfile.ZipInfo, source: Source) -> None:
    if member.file_size > min(member.compress_size, source.size) * (
        MAX_COMPRESSION if member.compress_type else 1
    ):
        raise FileError(f"{name!r} claims {member.file_size:,} bytes, more than the file can hold")


def bytes_of(member: zipfile.ZipInfo, source: Source) -> Callable[[], Array]:
    """The function that reads a member. Unlike zipfile, it can map one, and needs no open file."""
    name = member.filename
    check_size(name, member, source)
    source.file.seek(member.header_offset)
    signature, *lengths = _LOCAL_HEADER.unpack(source.file.read(_LOCAL_HEADER.size))
    if signature != b"PK\x03\x04":
        raise FileError(f"it is damaged: {name!r} is not where the archive says")
    if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise FileError(f"{name!r} is encrypted, or is compressed with a method other than deflate")
    offset = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
    if not member.compress_type:
        return source.part(name, offset, member.file_size)
    compressed = source.part(name, offset, member.compress_size)

    def inflate() -> Array:
        with reading(source.path):
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(compressed().data, member.file_size + 1)
            if len(data) != member.file_size or zlib.crc32(data) != member.CRC:
                raise FileError(f"it is damaged: {name!r} fails its checksum")
            return np.frombuffer(data, np.uint8).copy()  # every framework can share writable memory

    return inflate
