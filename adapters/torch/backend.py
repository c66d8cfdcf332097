"""PyTorch's tensors."""

import sys
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

import tensorway as tw
from tensorway import (
    Device,
    DeviceError,
    DType,
    OutOfMemoryError,
    Tensor,
    UnsupportedError,
    plugins,
)
from tensorway.adapters.torch import streams as gpu
from tensorway.plugins import (
    BackendDefinition,
    Exporter,
    Importer,
    Stream,
    gist,
    type_name,
)

CPU = Device("cpu")
_FLOAT4 = tw.float4_e2m1fn

# torch.int4 and its kin are left out: in 2.13 they are placeholders with no values, which DLPack
# passes off as int8 and uint8.
_NAMES = {each: each.name for each in plugins.DTYPES if each.bits >= 8} | {_FLOAT4: "float4_e2m1fn_x2"}
_TO_TORCH: dict[DType, torch.dtype] = {
    d: getattr(torch, name) for d, name in _NAMES.items() if hasattr(torch, name)
}
FROM_TORCH = {native: ours for ours, native in _TO_TORCH.items()}

_EXCHANGE_API = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
_HAS_EXCHANGE_API = "dlpack_exchange_api" in repr(_EXCHANGE_API)  # by the capsule's name
# Releases without the exchange API may lack float8 in DLPack; those dtypes cross as bytes.
_DLPACK_DTYPES = {
    ours: native
    for ours, native in _TO_TORCH.items()
    if ours is not _FLOAT4 and (_HAS_EXCHANGE_API or not ours.name.startswith("float8"))
}

_UNINITIALIZED = (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)
_SYMBOLIC = (torch.fx.Proxy, torch._subclasses.FakeTensor)
_GPU_KIND = "rocm" if torch.version.hip else "cuda"


def native_device(where: Device) -> torch.device:
    return torch.device("cpu") if where == CPU else torch.device("cuda", where.index)


def _to_capsule(value: torch.Tensor) -> object:
    """For releases without the exchange API. A capsule holds its tensor, and so would hold the graph."""
    as_bytes = value.dtype in FROM_TORCH and FROM_TORCH[value.dtype] not in _DLPACK_DTYPES
    return to_dlpack(value.detach().view(torch.uint8) if as_bytes else value.detach())


def _freeze_storage(value: torch.Tensor) -> None:
    """Makes the storage refuse to be resized, as by resize_ or out=, which would free it under its views.

    In PyTorch 2.13 nothing but numpy() does that.
    """
    torch.empty(0, dtype=torch.uint8, device="cpu").set_(value.untyped_storage()).numpy()


def _require_pairs(dtype: DType, shape: tuple[int, ...], device: Device) -> None:
    if not shape or shape[-1] % 2:
        raise UnsupportedError(
            f"torch holds {dtype} in pairs along the last axis, whose length must be even, but the shape "
            f"is {shape}. Reshape it, or cast to a wider dtype."
        )


class TorchDefinition(BackendDefinition):
    name = "torch"
    dtypes = _TO_TORCH
    limits = dict.fromkeys([_FLOAT4], _require_pairs)
    # PyTorch 2.13 aborts the process on a negative stride, and ignores DLPack's read-only flag.
    refuses = ("negative_stride", "fractional_stride", "unaligned", "read_only")
    exporter = Exporter(
        _EXCHANGE_API if _HAS_EXCHANGE_API else (from_dlpack,), _DLPACK_DTYPES, torch.Tensor.untyped_storage
    )

    def owns(self, value: object) -> bool:
        return isinstance(value, torch.Tensor | torch.fx.Proxy)

    def importer(self, kind: Any) -> Importer:
        if (
            issubclass(kind, (torch.fx.Proxy, *_UNINITIALIZED))
            or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        ):
            return Importer((_refuse_subclass,))
        intercepts = kind not in (torch.Tensor, torch.nn.Parameter)
        return Importer(
            _EXCHANGE_API if _HAS_EXCHANGE_API else (_to_capsule,),
            dlpack=True,
            # PyTorch 2.13 leaves these three out of its DLPack exports.
            is_tracked=attrgetter("requires_grad"),
            is_negated=torch.Tensor.is_neg,
            is_conjugated=torch.Tensor.is_conj,
            byte_dtypes=FROM_TORCH,
            # The storage is held, not the tensor: `x.data = y`, as in module.half(), frees what x pointed at.
            owner=torch.Tensor.untyped_storage,
            bounds=(torch.UntypedStorage.nbytes, torch.UntypedStorage.data_ptr),
            freeze=(torch.UntypedStorage.resizable, torch.Tensor.numpy, _freeze_storage),
            alias=(torch.Tensor.detach, torch.reshape),
            # A subclass's __torch_function__ would run for each of those calls.
            guard=torch._C.DisableTorchFunctionSubclass if intercepts else None,
            tracers=(_refuse_if_traced, torch._C._is_tracing, torch._C._is_torch_function_mode_enabled),
        )

    def mark_written(self, value: torch.Tensor) -> None:
        torch.autograd.graph.increment_version(value)

    def refuse(self, value: torch.Tensor) -> None:
        _refuse_if_traced(value)
        if cause := _why_no_plain_memory(value):
            raise UnsupportedError(cause) from None

    def track(self, tensor: Tensor, value: torch.Tensor) -> Tensor | None:
        return gpu.tracked(tensor, value) if value.is_cuda else None

    def from_tensor(self, tensor: Tensor) -> torch.Tensor:
        """The dtypes that DLPack cannot bring cross as bytes."""
        if tensor.dtype is _FLOAT4:
            raw = plugins.as_strided(tensor, (*tensor.shape[:-1], tensor.shape[-1] // 2), tw.uint8)
        else:
            raw = plugins.as_strided(tensor, tensor.shape, tw.uint8, tensor.stride)
        return raw.torch(copy=False, will_not_write=True).view(_TO_TORCH[tensor.dtype])

    def devices(self) -> Sequence[Device]:
        return (CPU, *(Device(_GPU_KIND, index) for index in range(torch.cuda.device_count())))

    def lacks(self, device: Device) -> str | None:
        built_for_cpu = device.kind == "cuda" and not torch.version.cuda
        return f"PyTorch {torch.__version__} is built without CUDA" if built_for_cpu else None

    def stream(self, device: Device) -> Stream | None:
        if device not in self.devices():
            return None
        return gpu.current_stream(device)

    def allocate(self, shape: tuple[int, ...], dtype: DType, device: Device) -> torch.Tensor | None:
        if device.on_host:
            return None
        shape = (*shape[:-1], shape[-1] // 2) if dtype is _FLOAT4 else shape
        try:
            return torch.empty(shape, dtype=_TO_TORCH[dtype], device=native_device(device))
        except torch.OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"cannot allocate {dtype}{list(shape)} on {device}: {gist(error)}"
            ) from error

    def to_device(self, value: torch.Tensor, device: Device) -> torch.Tensor:
        try:
            plain = value.detach().resolve_conj().resolve_neg()
            return plain.to(native_device(device), memory_format=torch.contiguous_format, copy=True)
        except torch.OutOfMemoryError as error:
            raise OutOfMemoryError(f"cannot move the tensor to {device}: {error}") from error
        except RuntimeError as error:
            raise DeviceError(f"cannot move the tensor to {device}: {error}") from error

    def assign(self, destination: torch.Tensor, values: torch.Tensor) -> None:
        try:
            destination.copy_(values)
        except RuntimeError as error:
            raise DeviceError(f"cannot write to the tensor on {destination.device}: {error}") from error


def _refuse_subclass(value: torch.Tensor) -> NoReturn:
    raise UnsupportedError(f"a {type_name(value)} is not just its memory. Unwrap it to a plain torch.Tensor.")


def _refuse_if_traced(value: object) -> None:
    """make_fx records through a function mode. One that does not record, as a default device, is fine."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if torch._C._is_tracing() or (proxies and proxies.get_proxy_mode()) or isinstance(value, _SYMBOLIC):
        raise UnsupportedError(
            f"PyTorch is tracing this {type(value).__name__}, and would record the result as a constant. "
            "Call tensorway outside the traced code, or use PyTorch's own operations in it."
        ) from None


def _why_no_plain_memory(value: torch.Tensor) -> str | None:
    if isinstance(value, _UNINITIALIZED):
        return "the torch parameter is not initialized yet. Run its module once first."
    if value.is_nested:
        return "a nested torch tensor is ragged. Pad it with torch.nested.to_padded_tensor."
    if value.layout is not torch.strided:
        return f"a torch tensor of layout {value.layout} has no plain memory. Call .to_dense()."
    if value.is_quantized:
        return "a quantized torch tensor's scale would be lost. Call .dequantize() or .int_repr()."
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    if value.is_meta:
        return "a torch tensor on the meta device has a shape but no data"
    if value.dtype not in FROM_TORCH:
        return f"tensorway has no dtype for {value.dtype}. Convert it in PyTorch first."
    try:
        if value.numel() and not value.untyped_storage().data_ptr():
            return "the torch tensor's storage holds no data: it was freed, or never filled"
    except RuntimeError as error:
        return f"the torch tensor has no memory of its own, as inside vmap or tracing ({gist(error)})"
    try:  # releases without the exchange API check the bounds before tensorway can
        value.detach().as_strided(value.shape, value.stride())
    except RuntimeError as error:
        if "out of bounds" in str(error):
            return "the torch tensor reaches past the end of its storage, which was shrunk"
    return None


BACKEND = plugins.make_backend(TorchDefinition())
