"""GGUF files, through the gguf package, which walks the header and decodes the block types."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from tensorway._files import pieces
from tensorway._files.contents import Array, Blocks, Contents, Entry
from tensorway._files.source import Source
from tensorway.core import _native, frameworks
from tensorway.core._native import Trait, View
from tensorway.core.errors import FileError
from tensorway.core.types import dtypes
from tensorway.core.types.info import TensorInfo

_PLAIN = {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)} | {"BF16": "bfloat16"}
_PLAIN |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}


def _library() -> Any:
    return frameworks.require("gguf", "a GGUF file", "gguf")


@cache
def _reader() -> Any:
    gguf = _library()
    kinds = gguf.GGUFValueType

    class Reader(gguf.GGUFReader):  # type: ignore[name-defined,misc]
        """Mends three habits of gguf 0.19."""

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Array:
            """It reads nothing past the file's end, as many times as a damaged count says."""
            kind = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
            return np.frombuffer(self.data, kind, min(int(count), self.data.size), int(offset))

        def _get_field_parts(self, start: int, raw_type: int) -> Any:
            """It makes arrays of each word in a vocabulary, which takes seconds. We step over them."""
            if raw_type != kinds.ARRAY:
                return super()._get_field_parts(start, raw_type)
            order, data = "<" if self.endianess == gguf.GGUFEndian.LITTLE else ">", memoryview(self.data)
            (kind, count), at = struct.unpack_from(f"{order}IQ", data, start), start + 12
            if kind == kinds.STRING:
                length = struct.Struct(f"{order}Q").unpack_from
                for _ in range(count):
                    at += 8 + length(data, at)[0]
            elif kind == kinds.ARRAY:
                for _ in range(count):
                    at += self._get_field_parts(at, kind)[0]
            else:
                at += count * np.dtype(self.gguf_scalar_to_np[kinds(kind)]).itemsize
            if at > len(data):
                raise FileError("it is truncated, or its header is wrong")
            return at - start, [], [], [kinds.ARRAY]

        def _build_tensors(self, start: int, fields: list[Any]) -> None:
            """It refuses the whole file for one tensor of a type that it does not know."""
            self.tensors = fields

    return Reader


def _decoded(shape: tuple[int, ...], stored: Entry, kind: Any) -> Entry:
    gguf = _library()
    count, nbytes = gguf.GGML_QUANT_SIZES[kind]

    def parts() -> Iterator[View]:
        blocks, step = stored.read().numpy().reshape(-1, nbytes), pieces.ELEMENTS // count
        for at in range(0, len(blocks), step):
            piece = blocks[at : at + step]
            # The package decodes 16 rows at a time, so rows of one block would be slow.
            rows = piece.reshape(-1, nbytes * np.gcd(len(piece), 4096 // count))
            try:
                with np.errstate(all="ignore"):
                    values = gguf.dequantize(rows, kind)
            except NotImplementedError:
                raise FileError(f"the gguf package cannot decode its {kind.name} tensors") from None
            stored.done(_native.read(piece))
            yield _native.read(values)

    return replace(Entry.computed(shape, parts), blocks=Blocks(kind.name, stored))


def _swapped(entry: Entry) -> Entry:
    def read() -> View:
        view = entry.read()
        return _native.to_tensor(_native.as_strided(view, view.shape, view.dtype, None, Trait.BYTE_SWAPPED))

    return entry if entry.dtype is dtypes.int8 else replace(entry, read=read)


def read(source: Source) -> Contents:
    gguf, reader = _library(), _reader()(source.file)
    is_swapped, contents = reader.byte_order == "S", Contents({})
    kinds = {each.value: each for each in gguf.GGMLQuantizationType}
    for key, field in reader.fields.items():
        if field.types[0] == gguf.GGUFValueType.ARRAY:
            contents.left_out.append(key)
        elif field.types[0] == gguf.GGUFValueType.STRING:
            contents.metadata[key] = field.parts[-1].tobytes().decode(errors="replace")
        elif not key.startswith("GGUF."):
            contents.metadata[key] = str(field.parts[-1][0])
    for field in reader.tensors:
        name, (*_, lengths, (number,), (place,)) = field.name, field.parts
        # GGUF lists the fastest axis first.
        shape, offset = tuple(reversed(lengths.tolist())), int(reader.data_offset) + int(place)
        kind = kinds.get(int(number))
        if name in contents.entries:
            raise FileError(f"it holds two tensors named {name!r}")
        if kind is None:
            contents.skip(name, f"a tensor of the GGUF type {number}, which the gguf package lacks")
        elif kind.name in _PLAIN:
            entry = source.entry(name, offset, TensorInfo.create_nd(shape, _PLAIN[kind.name]))
            contents.entries[name] = _swapped(entry) if is_swapped else entry
        elif is_swapped:
            contents.skip(name, f"a big-endian {kind.name} tensor, which the gguf package cannot decode")
        else:
            info = TensorInfo.create_nd(gguf.quant_shape_to_byte_shape(shape, kind), dtypes.uint8)
            contents.entries[name] = _decoded(shape, source.entry(name, offset, info), kind)
    return contents
