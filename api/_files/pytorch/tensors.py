"""Makes tensors of the calls with which PyTorch and NumPy describe theirs in a pickle."""

from __future__ import annotations

from math import prod
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tensorway._files.contents import MAX_REPEATED_BYTES, Array, Entry
from tensorway._files.pytorch.archives import Archive, Record, Storage
from tensorway._files.pytorch.unpickler import Inert, as_bytes, numpy_dtype
from tensorway._files.source import Source, view_of
from tensorway.core import _native
from tensorway.core._native import StridedShape, Trait, View
from tensorway.core.errors import FileError
from tensorway.core.types import dtypes
from tensorway.core.types.dtypes import DType
from tensorway.core.types.shapes import Shape

DTYPES = {each.name: each for each in dtypes.ALL if each.bits >= 8} | {
    "float4_e2m1fn_x2": dtypes.float4_e2m1fn
}
"""By PyTorch's names."""

_PLAIN_CLASSES = ("torch.Tensor", "torch.nn.parameter.Parameter", "torch.autograd.variable.Variable")
_NO_PLAIN_MEMORY = {
    "_rebuild_qtensor": "a quantized tensor",
    "_rebuild_sparse_tensor": "a sparse tensor",
    "_rebuild_sparse_csr_tensor": "a sparse tensor",
    "_rebuild_nested_tensor": "a nested tensor",
    "_rebuild_meta_tensor_no_storage": "a meta tensor, which has no values",
    "_rebuild_wrapper_subclass": "a tensor subclass with no memory of its own",
}

Found = tuple[Entry | None, str | None]
"""The tensor, and what of it was skipped. Neither, for what is no tensor."""


def array_of(call: Inert) -> Array | None:
    """The NumPy array of numbers or text that the call would make, on the pickle's bytes."""
    match call.name.removeprefix("numpy._core."), call.args, call.state:
        case "multiarray._reconstruct", (Inert(name="numpy.ndarray"), *_), (_, shape, kind, fortran, raw):
            order: Any = "F" if fortran else "C"
        case "numeric._frombuffer", (raw, kind, shape, "C" | "F" as order), None:
            pass
        case "numeric._frombuffer", (raw, kind, shape, "K", tuple(axes)), None:
            found = array_of(Inert(call.name, (raw, kind, shape, "C")))
            return None if found is None else found.transpose(_counts(axes))
        case _:
            return None
    dtype = numpy_dtype(kind)
    if dtype is None or (data := as_bytes(raw)) is None:
        return None
    if prod(_counts(shape)) * dtype.itemsize != len(data):
        raise FileError("it is damaged: a NumPy array's shape misfits its bytes")
    array: Array = np.frombuffer(data, dtype)
    return array.reshape(_counts(shape), order=order)


def _counts(values: Any) -> Shape:
    if isinstance(values, Inert) and values.name == "torch.Size" and values.args:
        values = values.args[0]
    is_short = isinstance(values, tuple | list) and len(values) <= 64
    if not is_short or not all(type(each) is int and 0 <= each < 2**63 for each in values):
        raise FileError("it is damaged: a tensor has no valid shape, strides or offset")
    return tuple(values)


def _function(call: Inert) -> str:
    return call.name.removeprefix("torch._utils.").removeprefix("torch._tensor.")


def _wrapped(call: Inert) -> tuple[object, str | None] | None:
    """The tensor inside a parameter or a subclass, and what else the wrapper had."""
    attributes = "the tensor's attributes"
    match _function(call), call.args, call.state:
        case "_rebuild_parameter" | "_rebuild_device_tensor_from_cpu_tensor", (inner, *_), _:
            return inner, None
        case "_rebuild_device_tensor_from_numpy", (inner, Inert() as kind, *_), _:
            return inner, "its dtype, bfloat16" if kind.name == "torch.bfloat16" else None
        case "_rebuild_parameter_with_state", (inner, _, _, state), _:
            return inner, attributes if state else None
        case "_rebuild_from_type" | "_rebuild_from_type_v2", (Inert() as make, kind, tuple(args), state), _:
            if kind.name not in _PLAIN_CLASSES:
                return Inert(make.name, args), f"its class, {kind.name}"
            return Inert(make.name, args), attributes if state else None
        # Before PyTorch 0.4, the data came as an argument or in the state.
        case (name, (inner, *_), _) | (name, (), (inner, _, _, _, _)) if name in _PLAIN_CLASSES:
            return inner, None
    return None


class Tensors:
    def __init__(self, archive: Archive, source: Source) -> None:
        self._archive, self._source = archive, source
        self._in_use: WeakValueDictionary[Record, Array] = WeakValueDictionary()
        self._repeated_bytes = self._array_bytes = 0

    def find(self, call: Inert) -> Found:
        extra = None
        for _ in range(8):  # wrappers are never more than three deep
            if (wrapped := _wrapped(call)) is None:
                entry, skipped = self._innermost(call)
                return entry, (extra if entry else skipped)
            if not isinstance(wrapped[0], Inert):
                break
            call, extra = wrapped[0], extra or wrapped[1]
        return None, None

    def _innermost(self, call: Inert) -> Found:
        if call.args is not None and _function(call) in _NO_PLAIN_MEMORY:
            return None, _NO_PLAIN_MEMORY[_function(call)]
        if (array := array_of(call)) is not None:
            return self._of_array(array, call), None
        match _function(call), call.args:
            case "_rebuild_tensor_v3", (Storage() as storage, offset, shape, stride, _, _, kind, *flags):
                dtype = kind.name.removeprefix("torch.")
            case "_rebuild_tensor_v2", (Storage() as storage, offset, shape, stride, _, _, *flags):
                dtype = storage.dtype
            case "_rebuild_tensor", (Storage() as storage, offset, shape, stride):
                dtype, flags = storage.dtype, []
            case _:
                return None, None
        if dtype not in DTYPES:
            return None, f"a tensor of the dtype {dtype}, which tensorway lacks"
        bits = flags[0] if flags and isinstance(flags[0], dict) else {}
        encoding = Trait.NEGATED * bool(bits.get("neg"))
        encoding |= Trait.CONJUGATED * (bool(bits.get("conj")) and DTYPES[dtype] in dtypes.COMPLEX)
        (offset,) = _counts([offset])
        return self._of_storage(
            storage, DTYPES[dtype], offset, _counts(shape), _counts(stride), encoding
        ), None

    def _repeat(self, nbytes: int) -> None:
        self._repeated_bytes += max(nbytes, 0)
        if self._repeated_bytes > MAX_REPEATED_BYTES:
            raise FileError(f"its tensors repeat their stored values to over {MAX_REPEATED_BYTES:,} bytes")

    def _of_array(self, array: Array, call: Inert) -> Entry | None:
        self._array_bytes += array.nbytes  # many arrays could name the same bytes
        self._repeat(min(array.nbytes, self._array_bytes - self._source.size))
        if array.dtype.kind in "SU":
            return None
        # A copy, as every framework can share writable memory.
        return Entry(array.shape, dtypes.dtype(array.dtype), array.copy, tie=call if array.size else None)

    def _bytes(self, record: Record) -> View:
        """A record is read once for all the tensors that lie in it, even if each is dropped in its turn."""
        if (data := self._in_use.get(record)) is None:
            data = self._in_use[record] = record.read()
        self._latest = data
        return view_of(data)

    def _of_storage(
        self, storage: Storage, dtype: DType, offset: int, shape: Shape, stride: Shape, encoding: int
    ) -> Entry:
        record = self._archive.records.get(storage.key)
        if record is None:
            raise FileError(f"it is truncated or damaged: the storage {storage.key[:40]!r} is missing")
        in_pairs, is_empty = dtype.bits < 8, 0 in shape
        unit = dtypes.uint8 if in_pairs else dtype
        itemsize, end = unit.bits // 8, (storage.first + storage.count) * storage.itemsize
        if self._archive.is_big_endian and itemsize > 1:
            encoding |= Trait.BYTE_SWAPPED
        steps: Shape | None = tuple(each * itemsize * (n > 1) for each, n in zip(stride, shape, strict=True))
        strided = StridedShape(shape, unit, None if is_empty else steps)
        if not strided.traits & Trait.NOT_DENSE:
            steps = None
        start = 0 if is_empty else storage.first * storage.itemsize + offset * itemsize
        if not is_empty and not start + strided.high <= end <= record.nbytes:
            raise FileError("it is damaged: a tensor claims more data than its record holds")
        # A tensor made by expand() keeps its strides in the file, so a few bytes can claim any size.
        self._repeat(strided.nbytes - record.nbytes)
        full = (*shape[:-1], 2 * prod(shape[-1:])) if in_pairs else shape

        def read() -> View:
            view = _native.as_strided(self._bytes(record), shape, unit, steps, encoding, start)
            if in_pairs:
                dense = view if steps is None else _native.read(_native.to_ndarray(view).copy())
                view = _native.as_strided(dense, full, dtype)
            return _native.to_tensor(view)

        tie = None if is_empty else (record, start, shape, steps, dtype, encoding)
        return Entry(full, dtype, read, done=self._source.evict, tie=tie)
