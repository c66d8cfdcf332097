""".safetensors files.

Their library gives the dtypes' codes and the tensors' order. It reads only from a path, which may name
another file by then, and writes only what is all in memory, so the header is parsed and filled in here.
"""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path
from typing import Any

from tensorway._files.contents import Contents
from tensorway._files.source import Source
from tensorway.core import frameworks
from tensorway.core.errors import FileError, UnsupportedError, gist
from tensorway.core.types import dtypes
from tensorway.core.types.info import TensorInfo

DTYPES = frozenset(each for each in dtypes.ALL if each.bits >= 8) - {dtypes.complex128} | {
    dtypes.float4_e2m1fn
}
_MAX_HEADER_BYTES = 100_000_000
"""The format's own limit."""
_METADATA = "__metadata__"


def _library() -> Any:
    return frameworks.require("safetensors", "a .safetensors file", "safetensors")


@cache
def _empty_spec(dtype: Any) -> Any:
    name = f"{dtype}_x2" if dtype is dtypes.float4_e2m1fn else dtype.name
    return _library().TensorSpec(dtype=name, shape=(0,), data_ptr=1, data_len=0)


@cache
def _by_code() -> dict[str, dtypes.DType]:
    return {_empty_spec(each).dtype: each for each in DTYPES}


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise FileError(f"it is truncated, or its header is wrong ({problem})")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    _require(len(found) == len(pairs), "a name occurs twice")
    return found


def _are_counts(values: object) -> bool:
    return isinstance(values, list) and all(type(each) is int and each >= 0 for each in values)


def read(source: Source) -> Contents:
    by_code, length = _by_code(), int.from_bytes(source.file.read(8), "little")
    _require(length <= min(source.size - 8, _MAX_HEADER_BYTES), f"it claims a header of {length:,} bytes")
    try:
        header = json.loads(source.file.read(length).decode(), object_pairs_hook=_unique)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise FileError(f"it is truncated, or its header is wrong ({gist(error)})") from error
    contents, spans = Contents({}, header.pop(_METADATA, None) or {}), []
    _require(all(isinstance(each, str) for each in contents.metadata.values()), "its metadata is not text")
    for name in sorted(header):
        code, shape, span = (header[name][key] for key in ("dtype", "shape", "data_offsets"))
        _require(_are_counts(shape) and _are_counts(span), f"{name!r} has no valid shape or place")
        first, end = span
        spans.append((first, end))
        if code not in by_code:
            contents.skip(name, f"a tensor of the dtype {code[:40]}, which tensorway lacks")
            continue
        info = TensorInfo.create_nd(shape, by_code[code])
        _require(info.size * info.dtype.bits == 8 * (end - first), f"the shape of {name!r} misfits its bytes")
        contents.entries[name] = source.entry(name, 8 + length + first, info)
    at = 0
    for first, end in sorted(spans):
        _require(at == first <= end, "its tensors overlap or leave gaps")
        at = end
    _require(8 + length + at == source.size, "its tensors do not end where the file does")
    return contents


def check(contents: Contents) -> None:
    for name, entry in contents.entries.items():
        if name == _METADATA:
            raise UnsupportedError(f"safetensors keeps the name {_METADATA!r} for itself")
        if entry.dtype is dtypes.float4_e2m1fn and (not entry.shape or entry.shape[-1] % 2):
            raise UnsupportedError(f"safetensors holds {entry.dtype} in pairs, but {name!r} is {entry.shape}")


def write(path: Path, contents: Contents) -> None:
    specs = {name: _empty_spec(entry.dtype) for name, entry in contents.entries.items()}
    header = json.loads(_library().serialize(specs, None)[8:])
    names, at = list(header), 0
    for name in names:
        entry = contents.entries[name]
        header[name] |= {"shape": entry.shape, "data_offsets": (at, at + entry.nbytes)}
        at += entry.nbytes
    if contents.metadata:
        header = {_METADATA: contents.metadata} | header
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER_BYTES:
        raise UnsupportedError(f"a safetensors header may have {_MAX_HEADER_BYTES:,} bytes at most")
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            for piece in contents.entries[name].pieces():
                file.write(piece)
