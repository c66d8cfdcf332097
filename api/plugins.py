"""What backends and runtimes are written with, ours and a plugin's. See docs/plugins.md and runtimes.md."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorway import _stored_names
from tensorway.core import _native
from tensorway.core._native import Storage, borrow
from tensorway.core.backends.base import Backend, BaseBackend
from tensorway.core.backends.definition import BackendDefinition, Exporter, Importer
from tensorway.core.copy import tracing
from tensorway.core.copy.reasons import Reason
from tensorway.core.devices import streams
from tensorway.core.devices.drivers import Stream
from tensorway.core.errors import gist, type_name
from tensorway.core.exchange import marks
from tensorway.core.exchange.copied import Copied, gathered
from tensorway.core.locks import fork_safe_lock
from tensorway.core.models.callables import CallableRunner, named_outputs
from tensorway.core.models.gradients import Layer, Place, Pullback, places, replaced
from tensorway.core.models.recording import Recording
from tensorway.core.models.runtime import copy_of
from tensorway.core.models.trees import map_tensors, tensors_in
from tensorway.core.tensors.tensor import Tensor
from tensorway.core.types import dtypes
from tensorway.core.types.dtypes import DType
from tensorway.core.types.shapes import ShapeLike

__all__ = [
    "DTYPES",
    "NUMPY_DTYPES",
    "BackendDefinition",
    "CallableRunner",
    "Copied",
    "Exporter",
    "Importer",
    "Layer",
    "Marks",
    "Place",
    "Pullback",
    "Recording",
    "Stream",
    "as_strided",
    "borrow",
    "copy_of",
    "dtype_of",
    "fork_safe_lock",
    "gathered",
    "gist",
    "lend",
    "make_backend",
    "map_tensors",
    "mark",
    "named_outputs",
    "places",
    "record_copy",
    "replaced",
    "span",
    "tensors_in",
    "to_capsule",
    "track",
    "type_name",
]

DTYPES = tuple(dtypes.ALL)
"""Every dtype."""
NUMPY_DTYPES = dtypes.NUMPY_OWN
"""Those that NumPy has without ml_dtypes."""
Marks = marks.Marks


def make_backend(definition: BackendDefinition) -> Backend[Any]:
    """The backend of a definition. An entry point needs only the definition."""
    backend: BaseBackend[Any] = BaseBackend(definition)
    _stored_names.keep_backend(backend)
    return backend


def as_strided(tensor: Tensor, shape: ShapeLike, dtype: DType, stride: ShapeLike | None = None) -> Tensor:
    """The same address with another shape and dtype; dense by default. It must stay within the storage."""
    return _native.to_tensor(_native.as_strided(tensor, shape, dtype, stride))


def dtype_of(value: object) -> DType:
    """That of a backend's tensor. Unlike `as_tensor`, it never copies, and leaves the storage resizable."""
    return _native.describe(value)[0].dtype


def record_copy(reason: Reason, nbytes: int) -> None:
    """Tells `trace_copies` of a copy that the caller makes by its own means."""
    if _native.copy_scopes.get():
        tracing.record([reason], nbytes)


def span(tensor: Tensor) -> tuple[int, int]:
    """The first address that the elements touch, and the one after the last."""
    return _native.span(tensor)


def to_capsule(tensor: Tensor) -> Any:
    """A legacy DLPack capsule of the tensor as it lies. It drops read-only, and orders no stream."""
    return _native.to_capsule(tensor)


def mark(value: object, storage: Storage, table: Marks | None = None) -> None:
    """Notes that a value lies on that Storage, so that round trips build no chain of owners.

    `borrow` finds the mark. A value that takes no attributes is noted in `table` instead, while it lives:
    under its id, with the Storage first.
    """
    if table is None:
        setattr(value, _native.MARK, storage)
    else:
        marks.mark(table, value, storage)


def track(
    tensor: Tensor,
    stream: Stream,
    *,
    reused_there: bool = False,
    producer: Callable[[Any], object] | None = None,
) -> Tensor:
    """The tensor of a device value, knowing that its data becomes ready on that stream.

    reused_there: the framework will not reuse the memory before that stream's work on it is done.
    producer: orders the stream with the given handle after the data, where tensorway has no driver.
    """
    return _native.to_tensor(streams.track(tensor, stream, reused_there=reused_there, producer=producer))


def lend(tensor: Tensor, handle: int | None, *, writes: bool) -> None:
    """Has the stream with that handle wait for a device tensor's data. With None, the host waits."""
    streams.lend(tensor, None if handle is None else streams.of_consumer(tensor.device, handle), writes)
