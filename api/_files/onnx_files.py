"""ONNX files: a model's initializers and signature, and lone tensors in .pb files."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from tensorway._files.contents import Contents, Entry, bytes_of
from tensorway._files.source import Source, fits_in_memory
from tensorway.core import frameworks
from tensorway.core.errors import FileError, UnsupportedError
from tensorway.core.models.runtime import ValueInfo
from tensorway.core.tensors.tensor import Tensor
from tensorway.core.types import dtypes
from tensorway.core.types.dtypes import DType
from tensorway.core.types.info import TensorInfo

_MOST_BYTES = 2**31 - 1
"""Protocol Buffers' limit on one message."""


class _UnknownType(FileError):
    pass


def library() -> Any:
    return frameworks.require("onnx", "reading ONNX", "onnx")


def _message(source: Source) -> bytes:
    if source.size > _MOST_BYTES:
        raise FileError("it is larger than the 2 GB that an ONNX file can be")
    return source.file.read()


def read_model(source: Path | bytes) -> Any:
    """The ModelProto, without its external data."""
    model = library().load_model_from_string(
        source if isinstance(source, bytes) else _message(Source(source))
    )
    # Protocol Buffers has no signature, so other files and cut ones may parse.
    if not model.HasField("graph") or (model.ir_version >= 3 and not model.opset_import):
        raise FileError("it is truncated, or is no ONNX model: it lacks a graph or an opset")
    return model


def subgraphs(node: Any) -> Iterator[Any]:
    """Every graph inside a node, at any depth."""
    for attribute in node.attribute:
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield graph
            for inner in graph.node:
                yield from subgraphs(inner)


def describe(value: Any) -> ValueInfo:
    """A graph's input or output."""
    kind = value.type.WhichOneof("value")
    if kind != "tensor_type":
        return ValueInfo(value.name, type=kind and kind.removesuffix("_type"))
    tensor, shape = value.type.tensor_type, None
    if tensor.HasField("shape"):
        shape = tuple(
            each.dim_value if each.HasField("dim_value") and each.dim_value >= 0 else each.dim_param or None
            for each in tensor.shape.dim
        )
    dtype = next((each for each in dtypes.ALL if each.onnx == tensor.elem_type), None)
    word = library().TensorProto.DataType.Name(tensor.elem_type).lower()
    return ValueInfo(value.name, dtype, shape, f"tensor({word})")


def _data_file(model: Path, location: str) -> Path:
    # A model hub's cache links both the model and its data into another folder.
    homes = (model.parent.resolve(), model.resolve().parent)
    file = model.parent / location
    if os.path.isabs(location) or not any(map(file.resolve().is_relative_to, homes)):
        raise FileError(f"its external data {location!r} lies outside the model's folder")
    if not file.is_file():
        raise FileError(f"its external data {location!r} is missing. Keep that file beside the model.")
    return file


def anchor_external_data(main: Any, path: Path) -> str | None:
    """Points a graph at its data's real files, for use away from its path, and gives their folder."""
    graphs = [main, *(graph for node in main.node for graph in subgraphs(node))]
    weights = (each for graph in graphs for each in graph.initializer)
    constants = (each.t for graph in graphs for node in graph.node for each in node.attribute)
    places = [
        item for each in chain(weights, constants) for item in each.external_data if item.key == "location"
    ]
    files = {name: _data_file(path, name).resolve() for name in {each.value for each in places}}
    if not files:
        return None
    folder = os.path.commonpath([file.parent for file in files.values()])
    for place in places:
        place.value = files[place.value].relative_to(folder).as_posix()
    return folder


def _entry(name: str, proto: Any, path: Path, files: dict[str, Source]) -> Entry:
    onnx = library()
    if proto.data_type == onnx.TensorProto.STRING:
        return Entry.of(name, onnx.numpy_helper.to_array(proto))
    try:
        info = TensorInfo.create_nd(proto.dims, proto.data_type)
    except UnsupportedError:
        raise _UnknownType(
            f"a tensor of the ONNX element type {proto.data_type}, which tensorway lacks"
        ) from None

    def require(present: int, needed: int, unit: str) -> None:
        if present != needed:
            raise FileError(
                f"{name!r} claims {info.dtype}{list(info.shape)}, or {needed:,} {unit}, but has {present:,}"
            )

    if onnx.external_data_helper.uses_external_data(proto):
        place = onnx.external_data_helper.ExternalDataInfo(proto)
        require(place.length or info.nbytes, info.nbytes, "bytes")
        if place.location not in files:
            files[place.location] = Source(_data_file(path, place.location))
            files[place.location].release()
        return files[place.location].entry(name, place.offset or 0, info)
    if proto.HasField("raw_data"):
        require(len(proto.raw_data), info.nbytes, "bytes")
        return Entry(
            info.shape,
            info.dtype,
            # A bytearray, as writable memory is what every framework can share.
            lambda: Tensor.from_buffer(info, bytearray(proto.raw_data)),
        )
    count = info.nbytes if info.dtype.bits < 8 else info.size * (2 if info.dtype in dtypes.COMPLEX else 1)
    require(len(getattr(proto, onnx.helper.tensor_dtype_to_field(proto.data_type))), count, "values")
    return Entry(info.shape, info.dtype, lambda: onnx.numpy_helper.to_array(proto))


def initializers(model: Any, path: Path, mmap: bool | None = True) -> Contents:
    contents, graph = Contents({}), model.graph
    files: dict[str, Source] = {}
    for proto in graph.initializer:
        if proto.name in contents.entries:
            raise FileError(f"it holds two initializers named {proto.name!r}")
        try:
            contents.entries[proto.name] = _entry(proto.name, proto, path, files)
        except _UnknownType as error:
            contents.skip(proto.name, str(error))
    contents.stored_bytes = sum(each.size for each in files.values())
    mapped = not fits_in_memory(contents.stored_bytes) if mmap is None else mmap
    for each in files.values():
        each.mapped = mapped
    contents.left_out += [each.values.name for each in graph.sparse_initializer]
    contents.left_out += [each.name for node in graph.node for g in subgraphs(node) for each in g.initializer]
    return contents


def read_initializers(source: Source) -> Contents:
    contents = initializers(read_model(_message(source)), source.path, source.mmap)
    if contents.stored_bytes and not source.is_current():
        raise FileError("a save replaced it while its external data was being opened. Try again.")
    return contents


def read_tensor(source: Source) -> Contents:
    proto, path = library().load_tensor_from_string(_message(source)), source.path
    if not proto.data_type:
        raise FileError("it is not an ONNX tensor. A TensorFlow graph, also called .pb, cannot be read.")
    name = proto.name or path.stem
    return Contents({name: _entry(name, proto, path, {})}, anonymous=not proto.name)


def write_tensor(path: Path, contents: Contents) -> None:
    onnx = library()
    ((name, entry),) = contents.entries.items()
    if entry.nbytes > _MOST_BYTES - 1024:
        raise UnsupportedError(f"{name!r} is larger than the 2 GB that a .pb file can be")
    if isinstance(entry.dtype, DType):
        data = bytes(bytes_of(entry.dense()))
        proto = onnx.TensorProto(name=name, dims=entry.shape, data_type=entry.dtype.onnx, raw_data=data)
    else:
        proto = onnx.numpy_helper.from_array(entry.read().astype(object), name)
    path.write_bytes(proto.SerializeToString())
