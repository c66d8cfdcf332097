"""PyTorch's tensors."""

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from tensorway.adapters.torch import streams as gpu
from tensorway.core import _native, device, dtypes, sources
from tensorway.core._native import Exporter, Importer, Trait, View
from tensorway.core.backend import BaseBackend
from tensorway.core.device import CPU, Device
from tensorway.core.dtypes import DType
from tensorway.core.errors import DeviceError, OutOfMemoryError, UnsupportedError, gist, type_name
from tensorway.core.shapes import ENCODINGS, Shape
from tensorway.core.streams import Stream

_FLOAT4 = dtypes.float4_e2m1fn

# torch.int4 and its kin are left out: in 2.13 they are placeholders with no values, which DLPack
# passes off as int8 and uint8.
_NAMES = {each: each.name for each in dtypes.ALL if each.bits >= 8} | {_FLOAT4: "float4_e2m1fn_x2"}
_TO_TORCH: dict[DType, torch.dtype] = {
    d: getattr(torch, name) for d, name in _NAMES.items() if hasattr(torch, name)
}
_FROM_TORCH = {native: ours for ours, native in _TO_TORCH.items()}

_EXCHANGE_API = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
_HAS_EXCHANGE_API = _native.is_exchange_api(_EXCHANGE_API)
# Releases without the exchange API may lack float8 in DLPack; those dtypes cross as bytes.
_DLPACK_DTYPES = {
    ours: native
    for ours, native in _TO_TORCH.items()
    if ours is not _FLOAT4 and (_HAS_EXCHANGE_API or not ours.name.startswith("float8"))
}

# The fast path takes DLPack's word for the dtype, but for the two that the placeholders pose as.
_EXPECTED = dict.fromkeys(_DLPACK_DTYPES) | {dtypes.int8: torch.int8, dtypes.uint8: torch.uint8}

_GPU_KIND = "rocm" if torch.version.hip else "cuda"


def native_device(where: Device) -> torch.device:
    return torch.device("cpu") if where == CPU else torch.device("cuda", where.index)


def _pin(value: torch.Tensor) -> None:
    """Makes the storage refuse to be resized, as by resize_ or out=, which would free it under its views.

    In PyTorch 2.13 nothing but numpy() does that.
    """
    torch.empty(0, dtype=torch.uint8, device="cpu").set_(value.untyped_storage()).numpy()


class TorchBackend(BaseBackend[torch.Tensor]):
    name = "torch"
    dtypes = frozenset(_TO_TORCH)
    # PyTorch 2.13 aborts the process on a negative stride, and ignores DLPack's read-only flag.
    refuses = ENCODINGS | Trait.NEGATIVE_STRIDE | Trait.FRACTIONAL_STRIDE | Trait.UNALIGNED | Trait.READ_ONLY
    # The storage is held, not the tensor: `x.data = y`, as in module.half(), frees what x pointed at.
    exporter: Exporter = Exporter(
        _EXCHANGE_API if _HAS_EXCHANGE_API else (from_dlpack,),
        _DLPACK_DTYPES,
        refuses,
        keeper=torch.Tensor.untyped_storage,
        stream=_EXCHANGE_API if _HAS_EXCHANGE_API else lambda at: torch.cuda.current_stream(at).cuda_stream,
    )
    importers = dict.fromkeys(
        (torch.Tensor, torch.nn.Parameter),
        Importer(
            _EXCHANGE_API if _HAS_EXCHANGE_API else (to_dlpack,),
            exporter,
            _EXPECTED,
            # PyTorch 2.13 drops both bits on these routes.
            vetoes=(torch.Tensor.is_neg,),
            complex_vetoes=(torch.Tensor.is_conj,),
            is_tracked=attrgetter("requires_grad"),
            bounds=(torch.UntypedStorage.nbytes, torch.UntypedStorage.data_ptr),
            pin=(torch.UntypedStorage.resizable, torch.Tensor.numpy, _pin),
            keeps=gpu.keeps,
        ),
    )

    def owns(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def is_plain(self, value: torch.Tensor) -> bool:
        return not value.requires_grad

    def dtype_of(self, dtype: object) -> DType | None:
        return _FROM_TORCH.get(dtype) if isinstance(dtype, torch.dtype) else None

    def require(self, dtype: DType, shape: Shape) -> None:
        super().require(dtype, shape)
        if dtype is _FLOAT4 and (not shape or shape[-1] % 2):
            raise UnsupportedError(
                f"torch holds {dtype} in pairs along the last axis, whose length must be even, but the shape "
                f"is {shape}. Reshape it, or cast to a wider dtype."
            )

    def borrow(self, value: torch.Tensor) -> View:
        dtype = _plain_dtype(value)
        try:
            storage = value.untyped_storage()
            start, address = storage.data_ptr(), value.data_ptr()
        except (RuntimeError, NotImplementedError) as error:
            raise UnsupportedError(
                f"the torch tensor has no memory of its own, as inside vmap or tracing ({error})"
            ) from error
        if value.numel() and not start:
            raise UnsupportedError("the torch tensor's storage holds no data: it was freed, or never filled")

        shape = list(value.shape)
        encoding = (Trait.NEGATED if value.is_neg() else 0) | (Trait.CONJUGATED if value.is_conj() else 0)
        if dtype is _FLOAT4:
            shape = [*shape[:-1], 2 * shape[-1]] if shape else [2]
            encoding |= Trait.PAIRED
        stride = [step * value.element_size() for step in value.stride()] or None
        if value.is_cpu:
            view = _native.wrap(storage, address, shape, dtype, stride, encoding)
        elif value.is_cuda:
            where = Device(_GPU_KIND, value.get_device())
            view = _native.wrap(storage, address, shape, dtype, stride, encoding, device.to_dlpack(where))
            view = gpu.tracked(view, value)
        else:  # only an export tells DLPack's name for the device
            producer = sources.from_dlpack(
                torch.empty(0, dtype=torch.uint8, device=value.device).set_(storage)
            )
            named = device.to_dlpack(producer.device)
            view = _native.wrap(producer.buffer, address, shape, dtype, stride, encoding, named)
        if view.size and _native.span(view)[1] > start + storage.nbytes():
            raise UnsupportedError("the torch tensor reaches past the end of its storage, which was shrunk")
        return view

    def adopt(self, view: View) -> torch.Tensor:
        dtype = view.dtype
        if dtype is _FLOAT4:
            view = _native.review(view, (*view.shape[:-1], view.shape[-1] // 2), dtypes.uint8)
        elif dtype not in _DLPACK_DTYPES:
            view = _native.review(view, view.shape, dtypes.uint8, view.stride)
        tensor: torch.Tensor = self.exporter.adopt(view)
        return tensor if view.dtype is dtype else tensor.view(_TO_TORCH[dtype])

    def pin(self, value: torch.Tensor) -> None:
        if value.is_cpu and value.untyped_storage().resizable():
            _pin(value)

    def devices(self) -> Sequence[Device]:
        return (CPU, *(Device(_GPU_KIND, index) for index in range(torch.cuda.device_count())))

    def lacks(self, device: Device) -> str | None:
        built_for_cpu = device.kind == "cuda" and not torch.version.cuda
        return f"PyTorch {torch.__version__} is built without CUDA" if built_for_cpu else None

    def stream(self, device: Device) -> Stream | None:
        if device not in self.devices():
            return None
        return gpu.current_stream(device)

    def allocate(self, shape: Shape, dtype: DType, device: Device) -> torch.Tensor | None:
        if device.on_host:
            return None
        shape = (*shape[:-1], shape[-1] // 2) if dtype is _FLOAT4 else shape
        try:
            return torch.empty(shape, dtype=_TO_TORCH[dtype], device=native_device(device))
        except torch.OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"cannot allocate {dtype}{list(shape)} on {device}: {gist(error)}"
            ) from error

    def transfer(self, value: torch.Tensor, device: Device) -> torch.Tensor:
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


def _plain_dtype(value: torch.Tensor) -> DType:
    """The value's dtype, provided that its memory is its whole meaning."""
    if torch.nn.parameter.is_lazy(value):
        raise UnsupportedError("the torch parameter is not initialized yet. Run its module once first.")
    if value.is_nested:
        raise UnsupportedError("a nested torch tensor is ragged. Pad it with torch.nested.to_padded_tensor.")
    if value.layout is not torch.strided:
        raise UnsupportedError(
            f"a torch tensor of layout {value.layout} has no plain memory. Call .to_dense()."
        )
    if value.is_quantized:
        raise UnsupportedError(
            "a quantized torch tensor means more than its memory. Call .dequantize() or .int_repr()."
        )
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise UnsupportedError(
            f"a {type_name(value)} means more than its memory. Unwrap it to a plain torch.Tensor."
        )
    if value.is_meta:
        raise UnsupportedError("a torch tensor on the meta device has a shape but no data")
    if value.dtype not in _FROM_TORCH:
        raise UnsupportedError(f"tensorway has no dtype for {value.dtype}. Convert it in PyTorch first.")
    return _FROM_TORCH[value.dtype]


BACKEND = TorchBackend()
