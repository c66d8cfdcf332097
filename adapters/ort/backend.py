"""ONNX Runtime's OrtValues."""

from collections.abc import Sequence
from typing import Any

from onnxruntime import OrtValue, SparseTensor, get_available_providers
from onnxruntime.capi import _pybind_state as capi

import tensorway as tw
from tensorway import (
    Device,
    DType,
    Tensor,
    UnsupportedError,
    plugins,
)
from tensorway.plugins import (
    BackendDefinition,
    Exporter,
    Importer,
)

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


def _exists(dtype: DType) -> bool:
    try:
        OrtValue.ortvalue_from_shape_and_type([1], dtype.onnx)
    except RuntimeError:
        return False
    return True


def _crosses_dlpack(dtype: DType) -> bool:
    try:
        value = capi.OrtValue.from_dlpack(plugins.to_capsule(tw.empty(1, dtype)))
    except RuntimeError:
        return False
    return bool(value.element_type() == dtype.onnx)


# Each release adds dtypes, and before 1.32 DLPack lacks bool, float8 and the sub-byte ones.
_DTYPES = frozenset(filter(_exists, plugins.DTYPES))
_DLPACK_DTYPES = frozenset(filter(_crosses_dlpack, _DTYPES))


def detached(value: Any) -> Any:
    """A reference of our own to the tensor in a native OrtValue.

    One that came from an IOBinding only points into the binding, whose next run replaces it.
    """
    holder = capi.OrtValueVector()
    holder.push_back(value)
    return holder[0]


def _describe(value: Any) -> Tensor:
    """For releases whose DLPack lacks some dtypes, and exports bool as uint8."""
    native = value._get_c_value() if isinstance(value, OrtValue) else value
    dtype = tw.dtype(native.data_type())
    if native.device_name().lower() == "cpu":
        return plugins.borrow(value, native.data_ptr(), native.shape(), dtype, also=detached(native))
    lent = tw.from_dlpack(native.to_dlpack())
    return plugins.borrow(value, lent.address, lent.shape, dtype, device=lent.device, also=lent)


def _exporter() -> Exporter:
    """OrtValue.__init__ costs a Python frame, so it is skipped if all it does is store its argument."""
    native = capi.OrtValue.from_dlpack(plugins.to_capsule(tw.empty(1)))
    (first, stored), *others = vars(OrtValue(native)).items()
    if stored is not native or any(value is not None for _, value in others):
        return Exporter((capi.OrtValue.from_dlpack, OrtValue), _DLPACK_DTYPES)
    wrapper = (OrtValue, first, *(name for name, _ in others))
    return Exporter((capi.OrtValue.from_dlpack,), _DLPACK_DTYPES, wrapper=wrapper)


def _require_host(dtype: DType, shape: tuple[int, ...], device: Device) -> None:
    if not device.on_host:
        raise UnsupportedError(
            f"ONNX Runtime before 1.32 cannot share {dtype} on {device}. Cast it, or upgrade."
        )


class OrtDefinition(BackendDefinition):
    name = "ort"
    dtypes = _DTYPES
    # An OrtValue has no strides and no read-only flag.
    refuses = ("not_dense", "unaligned", "read_only")
    limits = dict.fromkeys(_DTYPES - _DLPACK_DTYPES - {tw.bool}, _require_host)
    exporter = _exporter()

    def owns(self, value: object) -> bool:
        return isinstance(value, OrtValue | capi.OrtValue | SparseTensor | capi.SparseTensor)

    def importer(self, kind: type) -> Importer:
        wrapped = issubclass(kind, OrtValue)
        export = ("_ortvalue", capi.OrtValue.to_dlpack) if wrapped else (capi.OrtValue.to_dlpack,)
        # The value is held with its capsule: in 1.32 only the wrapper keeps ortvalue_from_numpy's array
        # alive, and only that array knows whether it is read-only.
        steps = export if _DLPACK_DTYPES == _DTYPES else (_describe,)
        return Importer(steps, plain=wrapped, dlpack=True, backing="_numpy_obj" if wrapped else None)

    def refuse(self, value: Any) -> None:
        native = value._get_c_value() if isinstance(value, OrtValue) else value
        if not isinstance(native, capi.OrtValue) or native.is_sparse_tensor():
            raise UnsupportedError(
                "an ONNX Runtime sparse tensor has no plain memory. Make it dense first."
            ) from None
        if not native.has_value():
            raise UnsupportedError("the OrtValue is an empty optional") from None
        if not native.is_tensor() or native.data_type() == "tensor(string)":
            raise UnsupportedError(
                f"the OrtValue holds a {native.data_type()}, which is not a tensor of numbers"
            ) from None

    def from_tensor(self, tensor: Tensor) -> Any:
        """For the dtypes that DLPack cannot bring."""
        if tensor.device.on_host:
            # This constructor reads only the array's address and shape. These dtypes are at most a byte wide.
            stand_in = plugins.as_strided(tensor, tensor.shape, tw.uint8, [0] * tensor.rank)
            value = OrtValue.ortvalue_from_numpy_with_onnx_type(stand_in.numpy(), tensor.dtype.onnx)
        else:  # bool, which older releases take as flagged bytes
            capsule = plugins.to_capsule(plugins.as_strided(tensor, tensor.shape, tw.uint8))
            value = OrtValue(capi.OrtValue.from_dlpack(capsule, True))
        plugins.mark(value, tensor.buffer)
        return value

    def stream(self, device: Device) -> None:
        """It shows no stream, so the host waits."""

    def devices(self) -> Sequence[Device]:
        # A build for the CPU wraps CUDA memory all the same, and then cannot compute on it.
        has_cuda = PROVIDERS["cuda"] in get_available_providers()
        return tw.backend("tensorway").devices() if has_cuda else (Device("cpu"),)

    def lacks(self, device: Device) -> str | None:
        if device.kind == "cuda" and PROVIDERS["cuda"] not in get_available_providers():
            return "this build of ONNX Runtime has no CUDA provider, which comes with onnxruntime-gpu"
        return None


BACKEND = plugins.make_backend(OrtDefinition())
