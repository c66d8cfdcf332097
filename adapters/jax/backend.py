"""JAX's arrays."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jaxlib
import numpy as np

from tensorway.core import _native
from tensorway.core._native import StridedShape, Trait, View
from tensorway.core.backends.base import BaseBackend
from tensorway.core.copy.reasons import Reason, reasons_for
from tensorway.core.devices import streams
from tensorway.core.devices.drivers import LEGACY, Stream
from tensorway.core.errors import DeviceError, ExchangeError, UnsupportedError, gist, type_name
from tensorway.core.exchange import foreign
from tensorway.core.exchange.copied import Copied, gathered
from tensorway.core.types import device, dtypes
from tensorway.core.types.device import CPU, Device
from tensorway.core.types.dtypes import DType
from tensorway.core.types.shapes import Shape

_ALIGNMENT = 64
_UNALIGNED = Reason(f"its address is not aligned to {_ALIGNMENT} bytes, which JAX needs", "unaligned")

_FROM_JAX = {each.numpy: each for each in dtypes.ALL if hasattr(jax.numpy, each.name)}
_NARROWER = {
    dtypes.int64: dtypes.int32,
    dtypes.uint64: dtypes.uint32,
    dtypes.float64: dtypes.float32,
    dtypes.complex128: dtypes.complex64,
}
_JAXLIB: Any = getattr(jaxlib, "_jax", None)


def _is_narrowed(dtype: DType) -> bool:
    """Asked at each call, as 64-bit mode can be switched at any time and for one thread."""
    return dtype in _NARROWER and jax.dtypes.canonicalize_dtype(dtype.numpy) != dtype.numpy


def _cpu() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError as error:
        raise DeviceError(
            f"host memory needs JAX's CPU platform ({gist(error)}). Add cpu to JAX_PLATFORMS."
        ) from error


def _gpus() -> dict[Device, Any]:
    try:
        return {Device("cuda", each.local_hardware_id): each for each in jax.local_devices(backend="cuda")}
    except RuntimeError:
        return {}


def _capsule(view: View) -> Any:
    """A legacy capsule, which drops read-only: on the CPU, JAX 0.10 donates only its own memory."""
    if not view.size:  # JAX 0.7 logs a warning if even no elements are unaligned
        return _native.to_capsule(_native.allocate(StridedShape(view.shape, view.dtype)))
    # JAX 0.10 reads a transposed layout into the stride of an axis of length 1.
    return _native.to_capsule(_native.as_strided(view, view.shape, view.dtype))


class _Producer:
    """jax.dlpack.from_dlpack takes no bare capsule."""

    def __init__(self, view: View) -> None:
        self.view = view

    def __dlpack__(self, *, stream: int | None = None, **_: object) -> Any:
        if not self.view.device.on_host:
            consumer = None if stream is None else streams.of_consumer(self.view.device, stream)
            streams.lend(self.view, consumer, writes=False)
        return _capsule(self.view)

    def __dlpack_device__(self) -> tuple[int, int]:
        return device.to_dlpack(self.view.device)


def _share_host(view: View) -> Any:
    # jax.dlpack.from_dlpack spends most of its time around this one private call.
    with suppress(AttributeError, TypeError):  # a release that has changed it
        return _JAXLIB.dlpack_managed_tensor_to_buffer(_capsule(view), _cpu(), None)
    return jax.dlpack.from_dlpack(_Producer(view))


class JaxBackend(BaseBackend[jax.Array]):
    name = "jax"
    dtypes = frozenset(_FROM_JAX.values())
    # JAX takes transposed memory, but 0.7 misreads it, and 0.10 does so when device_put copies it.
    # Sub-byte elements reach it through NumPy, one in each byte.
    refuses = Trait.ENCODINGS & ~Trait.UNPACKED | Trait.BIT_PACKED | Trait.NOT_DENSE
    immutable = falls_back = True
    doubtful = tuple(_NARROWER)
    rebuilt = {  # noqa: RUF012
        each: Reason(f"JAX takes {each} only by packing it into memory of its own", "unpacked")
        for each in dtypes
        if each.bits < 8
    }

    def owns(self, value: object) -> bool:
        return isinstance(value, (jax.Array, jax.core.Tracer, getattr(jax, "Ref", ()))) or _is_sparse(value)

    def is_tensor(self, value: Any) -> bool:
        dtype = getattr(value, "dtype", None)
        return dtype is None or not jax.numpy.issubdtype(dtype, jax.dtypes.prng_key)

    def flatten(self, value: object) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
        if jax.tree_util.all_leaves([value]) or value is None:
            return None
        children, tree = jax.tree_util.tree_flatten(value, is_leaf=lambda each: each is not value)
        return children, partial(jax.tree_util.tree_unflatten, tree)

    def require(self, dtype: DType, shape: Shape) -> None:
        super().require(dtype, shape)
        if _is_narrowed(dtype):
            raise UnsupportedError(
                f"JAX would narrow {dtype} to {_NARROWER[dtype]}, as its 64-bit mode is off. Pass "
                f"dtype='{_NARROWER[dtype]}', or call jax.config.update('jax_enable_x64', True)."
            )

    def more_obstacles(self, view: View) -> Sequence[Reason]:
        # On a GPU, XLA does not ask who owns the memory that it is told to donate.
        found = reasons_for(view, Trait.READ_ONLY) if view.readonly and not view.device.on_host else []
        # JAX 0.10 copies such memory without a word.
        if view.address % _ALIGNMENT and view.size and view.dtype.bits >= 8:
            found.append(_UNALIGNED)
        return found

    def borrow(self, value: Any) -> View | Copied:
        try:
            # JAX offers a buffer for NumPy's own dtypes in one shard on the CPU. It waits for the data,
            # and holds it as a capsule does.
            memory = memoryview(value)
        except (TypeError, BufferError, ValueError, RuntimeError):
            return self._borrow_without_buffer(value)
        address = value.unsafe_buffer_pointer()
        return _native.wrap(value, address, value.shape, value.dtype, memory.strides, 0, (1, 0), True, memory)

    def _borrow_without_buffer(self, value: Any) -> View | Copied:
        dtype = _plain_dtype(value)
        reason = _why_gathered(value, dtype)
        if next(iter(value.devices())).platform != "cpu":
            if reason:
                raise UnsupportedError(f"cannot share the JAX array: {reason}. Fetch it with jax.device_get.")
            return _borrow_from_device(value, dtype)
        if not value.size:
            return _native.wrap(value, 0, value.shape, dtype, readonly=True)
        if reason:
            return gathered(reason, value.shape, dtype, partial(_gather, value))
        # The export waits for the data.
        return _read_only(value, foreign.from_dlpack(value.addressable_data(0)), dtype)

    def devices(self) -> Sequence[Device]:
        return (CPU, *_gpus())

    def require_on(self, device: Device, dtype: DType) -> None:
        if dtype.bits < 8:
            raise UnsupportedError(f"JAX takes {dtype} from the host only. Pass device='cpu'.")

    def lacks(self, device: Device) -> str | None:
        return "JAX has found no CUDA plugin or no GPU" if device.kind == "cuda" and not _gpus() else None

    def admit(self, view: View, writes: bool) -> None:
        """JAX names its stream only to `__dlpack__`."""

    def adopt(self, view: View) -> jax.Array:
        if view.dtype.bits < 8 or not (view.size or view.device.on_host):
            place = _cpu() if view.device.on_host else _gpus()[view.device]
            values = _native.to_ndarray(view) if view.size else np.empty(view.shape, view.dtype.numpy)
            # Under jit, device_put would give a tracer. It may still be reading when it returns.
            with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
                array: jax.Array = jax.device_put(values, place)
            return array.block_until_ready()
        shared: jax.Array = (
            _share_host(view) if view.device.on_host else jax.dlpack.from_dlpack(_Producer(view))
        )
        setattr(shared, _native.MARK, view.buffer)
        return shared


def _read_only(value: jax.Array, lent: View, dtype: DType) -> View:
    """The export keeps the memory from being freed by delete() or reused by donation."""
    where = device.to_dlpack(lent.device)
    return _native.wrap(value, lent.address, lent.shape, dtype, lent.stride, 0, where, True, lent)


def _borrow_from_device(value: Any, dtype: DType) -> View:
    shard = value.addressable_data(0)
    kind, index = shard.__dlpack_device__()
    if device.from_dlpack(int(kind), index).kind != "cuda":
        return _read_only(value, foreign.from_dlpack(shard), dtype)
    # Given no stream, JAX would have the host wait.
    view = _read_only(value, foreign.from_dlpack(shard, LEGACY), dtype)
    return streams.track(view, Stream(view.device), producer=lambda stream: shard.__dlpack__(stream=stream))


def _is_sparse(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax.experimental.sparse"), "JAXSparse", ()))


def _plain_dtype(value: Any) -> DType:
    """The value's dtype, provided that this process holds all of its elements."""
    if isinstance(value, jax.core.Tracer):
        raise UnsupportedError(
            "a JAX tracer has no data. Convert outside jit, grad and vmap, or inside jax.pure_callback."
        )
    if _is_sparse(value):
        raise UnsupportedError(f"a {type_name(value)} is sparse and has no plain memory. Call .todense().")
    if not isinstance(value, jax.Array):
        raise UnsupportedError("a JAX Ref is not an array. Read it first, with ref[...].")
    if jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key):
        raise UnsupportedError("a JAX PRNG key is not a tensor of numbers. Call jax.random.key_data on it.")
    if value.dtype not in _FROM_JAX:
        raise UnsupportedError(f"tensorway has no dtype for {value.dtype}. Call .astype in JAX first.")
    if value.is_deleted():
        raise UnsupportedError("the JAX array was deleted or donated. Convert it before that happens.")
    if not (value.is_fully_addressable or (value.is_fully_replicated and value.addressable_shards)):
        raise UnsupportedError(
            "other processes hold parts of the JAX array. Gather it with "
            "jax.experimental.multihost_utils.process_allgather."
        )
    if getattr(getattr(value.sharding, "spec", None), "unreduced", None):
        raise UnsupportedError("the shards of the JAX array are partial sums. Reshard it to reduce them.")
    return _FROM_JAX[value.dtype]


def _why_gathered(value: jax.Array, dtype: DType) -> Reason | None:
    if not value.is_fully_replicated:
        return Reason(f"it is sharded over {len(value.devices())} devices", "sharded")
    if dtype.bits < 8:  # JAX 0.10 lends no sub-byte integers, and reports a byte for each packed element
        return Reason(f"JAX gives {dtype} only by unpacking it", "packed")
    return None


def _gather(value: jax.Array, out: np.ndarray[Any, Any]) -> None:
    distinct = {repr(shard.index): shard for shard in value.addressable_shards}  # one of each replica
    try:
        with jax.transfer_guard("allow"):
            for shard in distinct.values():
                out[shard.index] = np.asarray(shard.data)
    except RuntimeError as error:
        raise ExchangeError(f"JAX failed to compute the array: {gist(error)}") from error


BACKEND = JaxBackend()
