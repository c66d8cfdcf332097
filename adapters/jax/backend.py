"""JAX's arrays."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jaxlib
import numpy as np

import tensorway as tw
from tensorway import (
    Device,
    DeviceError,
    DType,
    ExchangeError,
    Reason,
    Tensor,
    UnsupportedError,
    plugins,
)
from tensorway.plugins import (
    BackendDefinition,
    Copied,
    Importer,
    Stream,
    gathered,
    gist,
    type_name,
)

_ALIGNMENT = 64
_UNALIGNED = Reason(f"its address is not aligned to {_ALIGNMENT} bytes, which JAX needs", "unaligned")

_READ_ONLY = Reason("it is read-only, and the target would allow writes", "read_only")
_DLPACK_CUDA, _LEGACY_STREAM = 2, 1

_FROM_JAX = {each.numpy: each for each in plugins.DTYPES if hasattr(jax.numpy, each.name)}
_NARROWER = {
    tw.int64: tw.int32,
    tw.uint64: tw.uint32,
    tw.float64: tw.float32,
    tw.complex128: tw.complex64,
}
_SUB_BYTE = [each for each in _FROM_JAX.values() if each.bits < 8]
_JAXLIB: Any = getattr(jaxlib, "_jax", None)


def _require_64_bits(dtype: DType, shape: tuple[int, ...], device: Device) -> None:
    """Asked at each call, as 64-bit mode can be switched at any time and for one thread."""
    if jax.dtypes.canonicalize_dtype(dtype.numpy) != dtype.numpy:
        raise UnsupportedError(
            f"JAX would narrow {dtype} to {_NARROWER[dtype]}, as its 64-bit mode is off. Pass "
            f"dtype='{_NARROWER[dtype]}', or call jax.config.update('jax_enable_x64', True)."
        )


def _require_host(dtype: DType, shape: tuple[int, ...], device: Device) -> None:
    if not device.on_host:
        raise UnsupportedError(f"JAX takes {dtype} from the host only. Pass device='cpu'.")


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


def _capsule(tensor: Tensor) -> Any:
    """A legacy capsule, which drops read-only: on the CPU, JAX 0.10 donates only its own memory."""
    if not tensor.size:  # JAX 0.7 logs a warning if even no elements are unaligned
        return plugins.to_capsule(tw.empty(tensor.shape, tensor.dtype))
    # JAX 0.10 reads a transposed layout into the stride of an axis of length 1.
    return plugins.to_capsule(plugins.as_strided(tensor, tensor.shape, tensor.dtype))


class _Producer:
    """jax.dlpack.from_dlpack takes no bare capsule."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(self, *, stream: int | None = None, **_: object) -> Any:
        if not self.tensor.device.on_host:
            plugins.lend(self.tensor, stream, writes=False)
        return _capsule(self.tensor)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.tensor.__dlpack_device__()


def _share_host(tensor: Tensor) -> Any:
    # jax.dlpack.from_dlpack spends most of its time around this one private call.
    with suppress(AttributeError, TypeError):  # a release that has changed it
        return _JAXLIB.dlpack_managed_tensor_to_buffer(_capsule(tensor), _cpu(), None)
    return jax.dlpack.from_dlpack(_Producer(tensor))


class JaxDefinition(BackendDefinition):
    name = "jax"
    dtypes = frozenset(_FROM_JAX.values())
    # JAX takes transposed memory, but 0.7 misreads it, and 0.10 does so when device_put copies it.
    # Sub-byte elements reach it through NumPy, one in each byte.
    refuses = ("packed", "not_dense")
    immutable = True
    limits = dict.fromkeys(_NARROWER, _require_64_bits) | dict.fromkeys(_SUB_BYTE, _require_host)
    rebuilt = {  # noqa: RUF012
        each: Reason(f"JAX takes {each} only by packing it into memory of its own", "unpacked")
        for each in _SUB_BYTE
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

    def obstacles(self, tensor: Tensor) -> Sequence[Reason]:
        # On a GPU, XLA does not ask who owns the memory that it is told to donate.
        found = [_READ_ONLY] if tensor.readonly and not tensor.device.on_host and tensor.size else []
        # JAX 0.10 copies such memory without a word.
        if tensor.address % _ALIGNMENT and tensor.size and tensor.dtype.bits >= 8:
            found.append(_UNALIGNED)
        return found

    def importer(self, kind: type) -> Importer:
        return Importer((self.to_tensor,))

    def to_tensor(self, value: Any) -> Tensor | Copied:
        try:
            # JAX offers a buffer for NumPy's own dtypes in one shard on the CPU. It waits for the data,
            # and holds it as a capsule does.
            memory = memoryview(value)
        except (TypeError, BufferError, ValueError, RuntimeError):
            return self._borrow_without_buffer(value)
        address = value.unsafe_buffer_pointer()
        return plugins.borrow(value, address, value.shape, value.dtype, memory.strides, None, True, memory)

    def _borrow_without_buffer(self, value: Any) -> Tensor | Copied:
        dtype = _plain_dtype(value)
        reason = _why_gathered(value, dtype)
        if next(iter(value.devices())).platform != "cpu":
            if reason:
                raise UnsupportedError(f"cannot share the JAX array: {reason}. Fetch it with jax.device_get.")
            return _borrow_from_device(value, dtype)
        if not value.size:
            return plugins.borrow(value, 0, value.shape, dtype, readonly=True)
        if reason:
            return gathered(reason, value.shape, dtype, partial(_gather, value))
        return _exported(value, dtype)

    def devices(self) -> Sequence[Device]:
        return (Device("cpu"), *_gpus())

    def lacks(self, device: Device) -> str | None:
        return "JAX has found no CUDA plugin or no GPU" if device.kind == "cuda" and not _gpus() else None

    def from_tensor(self, tensor: Tensor) -> jax.Array:
        if tensor.dtype.bits < 8 or not (tensor.size or tensor.device.on_host):
            place = _cpu() if tensor.device.on_host else _gpus()[tensor.device]
            values = tensor.numpy() if tensor.size else np.empty(tensor.shape, tensor.dtype.numpy)
            # Under jit, device_put would give a tracer. It may still be reading when it returns.
            with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
                array: jax.Array = jax.device_put(values, place)
            return array.block_until_ready()
        shared: jax.Array = (
            _share_host(tensor) if tensor.device.on_host else jax.dlpack.from_dlpack(_Producer(tensor))
        )
        plugins.mark(shared, tensor.buffer)
        return shared


def _exported(value: Any, dtype: DType, stream: int | None = None) -> Tensor:
    """The export waits for the data, and keeps it from being freed by delete() or reused by donation."""
    lent = tw.from_dlpack(
        value.addressable_data(0).__dlpack__(stream=stream, max_version=(1, 1)), stream=stream
    )
    return plugins.borrow(value, lent.address, lent.shape, dtype, lent.stride, lent.device, True, lent)


def _borrow_from_device(value: Any, dtype: DType) -> Tensor:
    shard = value.addressable_data(0)
    if shard.__dlpack_device__()[0] != _DLPACK_CUDA:
        return _exported(value, dtype)
    # Given no stream, JAX would have the host wait.
    tensor = _exported(value, dtype, _LEGACY_STREAM)
    return plugins.track(
        tensor, Stream(tensor.device), producer=lambda stream: shard.__dlpack__(stream=stream)
    )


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


BACKEND = plugins.make_backend(JaxDefinition())
