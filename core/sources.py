"""Views of values that belong to no backend: DLPack producers, buffers, array interfaces, lists."""

from __future__ import annotations

import sys
from contextlib import suppress
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from tensorway.core import _native, copies, cuda_interface, device, dtypes, registry, streams
from tensorway.core._native import View
from tensorway.core.dtypes import DType
from tensorway.core.errors import ArgumentError, ExchangeError, TensorwayError, UnsupportedError, type_name

PYTHON_VALUES = (bool, int, float, complex, list, tuple, range)
"""What has values but no memory to share."""


def is_capsule(value: object) -> bool:
    return type(value).__name__ == "PyCapsule"


def is_sparse(value: object) -> bool:
    return hasattr(type(value), "nnz")  # SciPy's and pydata's


def is_masked(kind: type) -> bool:
    # numpy.ma loads on first use, and a fork during another thread's import would deadlock the child.
    return issubclass(kind, getattr(sys.modules.get("numpy.ma.core"), "MaskedArray", ()))


def _offers(value: object, attribute: str) -> bool:
    """Without running a property, which may copy or synchronize."""
    return attribute in getattr(value, "__dict__", ()) or hasattr(type(value), attribute)


def has_memory(value: object) -> bool:
    """Whether `borrow` takes the value for a tensor, even if only to refuse it."""
    kind = type(value)
    if hasattr(kind, "__dlpack__") or is_capsule(value) or is_sparse(value):
        return True
    if isinstance(value, type | np.generic):
        return False
    if _offers(value, "__array_interface__") or _offers(value, cuda_interface.NAME):
        return True
    try:
        memoryview(value).release()  # type: ignore[arg-type]
    except TypeError:
        return False
    except (ValueError, BufferError, NotImplementedError):  # a buffer that is closed, or on a device
        pass
    return True


def borrow(value: Any) -> View:
    if is_sparse(value):
        raise UnsupportedError(
            f"a {type_name(value)} is sparse and has no plain memory. Make it dense first."
        )
    if not has_memory(value):
        if theirs := registry.advice(value):
            raise UnsupportedError(f"a {type_name(value)} is not a tensor. {theirs}")
        advice = " Call numpy.asarray on it first." if hasattr(value, "__array__") else ""
        raise UnsupportedError(
            f"a {type_name(value)} is not a tensor. tensorway takes a framework's tensor, a DLPack "
            f"producer or capsule, a buffer or an array interface.{advice}"
        )
    if hasattr(value, "__dlpack__") or is_capsule(value):
        return from_dlpack(value)
    if _offers(value, cuda_interface.NAME) and not hasattr(value, "__array_interface__"):
        return cuda_interface.borrow(value)
    try:
        interface = getattr(value, "__array_interface__", None)
        if interface is not None and interface.get("mask") is not None:
            raise ValueError("it is masked, so its memory is not its meaning")
        # The memoryview keeps a bytearray from resizing and an mmap from closing under us.
        array = np.asarray(memoryview(value) if interface is None else value)
    except (TypeError, ValueError, BufferError, NotImplementedError) as error:
        raise ExchangeError(f"cannot read the memory of a {type_name(value)}: {error}") from error
    return from_array(array)


def from_array(array: np.ndarray[Any, Any]) -> View:
    try:
        return _native.from_ndarray(array)
    except UnsupportedError:
        advice = (
            "Pick a field." if array.dtype.names else f"tensorway has: {', '.join(map(str, dtypes.ALL))}."
        )
        what = "object (ragged, or not numbers)" if array.dtype == object else array.dtype
        raise UnsupportedError(f"an array of dtype {what} is not a tensor. {advice}") from None


def from_dlpack(value: Any, stream: object = None) -> View:
    """From a producer, which orders `stream` after its data, or from a capsule whose data is ready there."""
    if is_capsule(value):
        view = _native.from_capsule(value)
        return on_stream(view, stream)
    if not hasattr(value, "__dlpack__"):
        raise UnsupportedError(f"a {type_name(value)} is neither a DLPack capsule nor has __dlpack__")
    handle = None if stream is None else streams.given(device.CPU, stream).handle
    # The producer is held too: some capsules do not keep their memory alive.
    view = _native.from_capsule(_capsule(value, handle), value)
    if view.device.on_host:
        return view
    return streams.track_foreign(view, streams.given(view.device, stream), partial(_capsule, value))


def _capsule(producer: Any, stream: object) -> object:
    # The stream is always named: by default PyTorch 2.13 orders nothing, against the standard.
    asks: tuple[dict[str, object], ...] = ({"stream": stream, "max_version": (1, 1)}, {"stream": stream})
    if stream is None:
        asks = (asks[0], {"max_version": (1, 1)}, asks[1], {})
    try:
        for keywords in asks[:-1]:
            with suppress(TypeError):  # a producer from before DLPack 1.0, or one that knows no streams
                return producer.__dlpack__(**keywords)
        return producer.__dlpack__(**asks[-1])
    except TensorwayError:
        raise
    except Exception as error:
        raise ExchangeError(f"a {type_name(producer)} refused to export itself: {error}") from error


def on_stream(view: View, stream: object) -> View:
    """Memory with no producer to ask. Its data becomes ready on `stream`, or else on the default one."""
    if stream is None:
        return streams.track_foreign(view, streams.given(view.device, None))
    return streams.on(view, checked_stream(view.device, stream))


def checked_stream(where: device.Device, stream: object) -> streams.Stream:
    if where.on_host:
        raise ArgumentError(f"a tensor on {where} has no stream: pass None, not {stream!r}")
    return streams.given(where, stream)


def from_python(value: Any, wanted: DType | None = None, cuts: bool = True) -> np.ndarray[Any, Any]:
    """Nested lists or a scalar, in a dtype that holds them exactly, or as nearly as `wanted` needs.

    Without `cuts`, a fraction is kept where a cast to `wanted` would drop it, so that `fits` sees it.
    """
    kinds = _leaf_types(value)
    if any(is_masked(kind) for kind in kinds):
        raise UnsupportedError("the list holds masked arrays, whose masks would be lost. Fill them first.")
    if not all(issubclass(kind, int | float | complex | np.generic | np.ndarray) for kind in kinds):
        value, _ = copies.apart(_with_arrays, value)  # the list is copied in any case
    try:
        array = np.array(value)
    except ValueError as error:
        raise UnsupportedError(
            f"the list is ragged: its items differ in shape. Pad them. ({error})"
        ) from None
    except (TypeError, RuntimeError) as error:
        raise UnsupportedError(f"cannot make a tensor from this list: {error}") from error
    integers = [issubclass(kind, int | np.integer) for kind in kinds]
    if not array.size or array.dtype.kind not in "fO" or not any(integers):
        return array
    # NumPy 2.4 rounds integers to float64, or keeps them as objects, beside a float or one above int64.
    numeric = all(issubclass(kind, int | float | np.integer | np.floating) for kind in kinds)
    if numeric and wanted in dtypes.FLOATS | dtypes.COMPLEX:
        with suppress(OverflowError):
            return array.astype(np.float64, copy=False)
    if all(integers) or (numeric and wanted in dtypes.INTEGERS and not (abs(array) < 2**53).all()):
        exact = np.array(value, object)
        floats = (float(each) for each in exact.flat if isinstance(each, float | np.floating))
        if not cuts and not all(map(float.is_integer, floats)):
            return array
        for dtype in (np.int64, np.uint64):
            with suppress(OverflowError, ValueError):
                return np.array([int(each) for each in exact.reshape(-1)], dtype).reshape(exact.shape)
        if all(integers):
            raise UnsupportedError("the integers fit neither int64 nor uint64")
    return array


def _with_arrays(item: Any) -> Any:
    """NumPy would read another framework's tensor by its own lights, and lose Arrow's nulls."""
    if isinstance(item, list | tuple):
        return [_with_arrays(each) for each in item]
    backend = None if isinstance(item, np.ndarray | np.generic) else registry.backend_of(item)
    return item if backend is None else backend.to_tensor(item).numpy()


def fits(numbers: np.ndarray[Any, Any], dtype: DType) -> bool:
    """Whether an integer dtype holds the numbers exactly, or a float dtype holds them but for rounding."""
    if not numbers.size or dtype in dtypes.COMPLEX:
        return True
    if numbers.dtype.kind == "c":
        return False
    given = dtypes.dtype(numbers.dtype)
    wide = numbers.dtype if given in dtypes.NUMPY_OWN else np.dtype(np.float32)
    if dtype in dtypes.NUMPY_OWN and np.can_cast(wide, dtype.numpy):
        return True
    pieces = np.nditer(
        numbers, ["external_loop", "buffered"], op_dtypes=[wide], casting="unsafe", buffersize=1 << 15
    )
    check = _floats_fit if dtype in dtypes.FLOATS else _integers_fit
    return all(check(np.asarray(piece), dtype) for piece in pieces)


def _floats_fit(numbers: np.ndarray[Any, Any], dtype: DType) -> bool:
    info = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
    # What lies within half a step of the largest value rounds to it.
    over = abs(numbers.astype(np.float64)) >= float(info.max) + 2.0 ** (info.maxexp - info.nmant - 2)
    if dtype.bits > 8:  # a cast to the narrower ones saturates infinity
        over &= np.isfinite(numbers)
    if dtype is dtypes.float4_e2m1fn:
        over |= np.isnan(numbers)
    if dtype is dtypes.float8_e8m0fnu:
        over |= numbers <= 0
    return not over.any()


def _integers_fit(numbers: np.ndarray[Any, Any], dtype: DType) -> bool:
    if numbers.dtype.kind == "f" and not (np.isfinite(numbers) & (numbers == np.trunc(numbers))).all():
        return False
    limits = None if dtype is dtypes.bool else ml_dtypes.iinfo(dtype.numpy)  # type: ignore[no-untyped-call]
    low, high = (0, 1) if limits is None else (limits.min, limits.max)
    return bool(low <= int(numbers.min()) and int(numbers.max()) <= high)


def _leaf_types(value: object) -> set[type]:
    kinds: set[type] = set()
    level: list[Any] = [[value]]
    for _ in range(66):
        found = {kind for row in level for kind in set(map(type, row))}
        nested = tuple(kind for kind in found if issubclass(kind, list | tuple))
        kinds |= found.difference(nested)
        if not nested:
            return kinds
        level = list({id(item): item for row in level for item in row if isinstance(item, nested)}.values())
    raise UnsupportedError("the list is nested deeper than the rank limit of 64, or contains itself")
