""".safetensors files. Their library reads, checks and writes each header; we map and fill in the data."""

from __future__ import annotations

import mmap
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tensorway._files.contents import Contents
from tensorway._files.mapping import MappedFile
from tensorway.core import frameworks
from tensorway.core.errors import FileError, UnsupportedError, gist
from tensorway.core.types import dtypes
from tensorway.core.types.info import TensorInfo

DTYPES = frozenset(each for each in dtypes.ALL if each.bits >= 8) - {dtypes.complex128} | {
    dtypes.float4_e2m1fn
}


def _library() -> Any:
    return frameworks.require("safetensors", "a .safetensors file", "safetensors")


def _spec(dtype: Any, shape: tuple[int, ...], address: int, nbytes: int) -> Any:
    name = dtype.name
    if dtype is dtypes.float4_e2m1fn:  # the library counts it in pairs, as PyTorch does
        name, shape = f"{name}_x2", (*shape[:-1], shape[-1] // 2)
    return _library().TensorSpec(dtype=name, shape=shape, data_ptr=address, data_len=nbytes)


@cache
def _by_code() -> dict[str, dtypes.DType]:
    return {_spec(each, (0,), 1, 0).dtype: each for each in DTYPES}


def _layout(path: Path) -> tuple[dict[str, tuple[int, TensorInfo]], dict[str, str]]:
    """Where each tensor starts and what it is, and the metadata."""
    library, infos = _library(), {}
    try:
        with library.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            for name in file.offset_keys():
                part = file.get_slice(name)
                if part.get_dtype() not in _by_code():
                    raise FileError(f"{name!r} is {part.get_dtype()}, a dtype that tensorway lacks")
                infos[name] = TensorInfo.create_nd(part.get_shape(), _by_code()[part.get_dtype()])
    except library.SafetensorError as error:
        raise FileError(f"it is truncated, or its header is wrong ({gist(error)})") from error
    # The library has checked that the tensors follow each other without gaps, up to the file's end.
    offset = path.stat().st_size - sum(info.nbytes for info in infos.values())
    layout = {}
    for name, info in infos.items():
        layout[name] = (offset, info)
        offset += info.nbytes
    return layout, metadata


def read(path: Path) -> Contents:
    mapped = MappedFile(path)
    layout, metadata = _layout(path)
    return Contents({name: mapped.entry(name, *layout[name]) for name in sorted(layout)}, metadata)


def write(path: Path, contents: Contents) -> None:
    entries = contents.entries
    for name, entry in entries.items():
        if name == "__metadata__":
            raise UnsupportedError("safetensors keeps the name '__metadata__' for itself")
        if entry.dtype is dtypes.float4_e2m1fn and (not entry.shape or entry.shape[-1] % 2):
            raise UnsupportedError(f"safetensors holds {entry.dtype} in pairs, but {name!r} is {entry.shape}")
    # The library wants every tensor in memory at once. Those that are not get zeros, which take no
    # memory, and are then converted into their places a piece at a time.
    ready = {name: entry.dense() for name, entry in entries.items() if entry.is_ready()}
    later = {name: entry for name, entry in entries.items() if name not in ready}
    most = max((entry.nbytes for entry in later.values()), default=0)
    zeros = np.frombuffer(mmap.mmap(-1, most + 1, access=mmap.ACCESS_COPY), np.uint8)
    addresses = {name: tensor.address for name, tensor in ready.items() if tensor.size}
    specs = {
        name: _spec(entry.dtype, entry.shape, addresses.get(name, zeros.ctypes.data), entry.nbytes)
        for name, entry in entries.items()
    }
    _library().serialize_file(specs, path, contents.metadata or None)
    with open(path, "r+b") as file:
        for name, (offset, _) in _layout(path)[0].items():
            if name in later:
                file.seek(offset)
                for piece in later[name].pieces():
                    file.write(piece)
