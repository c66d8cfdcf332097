"""Views of values that belong to no backend: DLPack producers, buffers, array interfaces."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from tensorway.core import _native
from tensorway.core._native import Importer, View
from tensorway.core.devices import streams
from tensorway.core.devices.backend import DeviceBackend
from tensorway.core.devices.drivers import Stream
from tensorway.core.errors import (
    ArgumentError,
    ExchangeError,
    TensorwayError,
    UnsupportedError,
    type_name,
)
from tensorway.core.exchange import array_protocols, cuda_interface, tables
from tensorway.core.exchange.copied import Copied
from tensorway.core.exchange.producer_moves import download
from tensorway.core.types import dtypes
from tensorway.core.types.device import CPU, Device

_EXCHANGE_API = "__dlpack_c_exchange_api__"


def importer(kind: type) -> Importer:
    if kind is View:
        return Importer(View)
    # A subclass that overrides __dlpack__ may mean something else than the C table that it inherits.
    names = {_EXCHANGE_API, "__dlpack__"}
    nearest = next((base for base in kind.__mro__ if not names.isdisjoint(vars(base))), object)
    if hasattr(kind, "__dlpack__") and _native.is_exchange_api(api := vars(nearest).get(_EXCHANGE_API)):
        return Importer(api)
    if tables.is_tabular(kind):
        return Importer((tables.read,), tabular=True)
    return Importer((borrow,))


def is_capsule(value: object) -> bool:
    return type(value).__name__ == "PyCapsule"


def is_sparse(value: object) -> bool:
    return hasattr(type(value), "nnz")  # SciPy's and pydata's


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


def borrow(value: Any) -> View | Copied:
    if is_sparse(value):
        raise UnsupportedError(
            f"a {type_name(value)} is sparse and has no plain memory. Make it dense first."
        )
    if not has_memory(value):
        if hasattr(type(value), "__array__") and not isinstance(value, np.generic):
            return array_protocols.from_array_method(value)
        raise UnsupportedError(
            f"a {type_name(value)} is not a tensor. tensorway takes a framework's tensor, a column or a "
            "table, a DLPack producer or capsule, a buffer, an array interface or an __array__."
        )
    if hasattr(value, "__dlpack__") or is_capsule(value):
        return from_dlpack(value)
    if _offers(value, cuda_interface.NAME) and not hasattr(value, "__array_interface__"):
        return cuda_interface.borrow(value)
    return array_protocols.from_memory(value)


def why_no_tensor(array: np.ndarray[Any, Any]) -> str:
    """For an array of a dtype that tensorway lacks."""
    advice = "Pick a field." if array.dtype.names else f"tensorway has: {', '.join(map(str, dtypes.ALL))}."
    what = "object (ragged, or not numbers)" if array.dtype == object else array.dtype
    return f"an array of dtype {what} is not a tensor. {advice}"


def from_dlpack(value: Any, stream: object = None) -> View:
    """From a producer, which orders `stream` after its data, or from a capsule whose data is ready there."""
    if is_capsule(value):
        view = _native.from_capsule(value)
        return on_stream(view, stream)
    if not hasattr(value, "__dlpack__"):
        raise UnsupportedError(f"a {type_name(value)} is neither a DLPack capsule nor has __dlpack__")
    handle = None if stream is None else streams.given(CPU, stream).handle
    # The producer is held too: some capsules do not keep their memory alive.
    view = _native.from_capsule(_capsule(value, handle), value)
    if view.device.on_host:
        return view
    ready = streams.given(view.device, stream)
    return streams.track_foreign(view, ready, partial(_capsule, value), partial(download, value, view))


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


def checked_stream(where: Device, stream: object) -> Stream:
    if where.on_host:
        raise ArgumentError(f"a tensor on {where} has no stream: pass None, not {stream!r}")
    return streams.given(where, stream)


def on_producers_stream(backend: DeviceBackend | None, view: View, value: object) -> View:
    """The view of a device value that the planner read through DLPack, which orders no streams."""
    return backend.track(view, value) if backend else from_dlpack(value)
