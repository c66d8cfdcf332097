"""ONNX Runtime's OrtValues."""

from collections.abc import Sequence
from typing import Any

from onnxruntime import OrtValue, SparseTensor, get_available_providers
from onnxruntime.capi import _pybind_state as capi

from tensorway.core import _native
from tensorway.core._native import Exporter, Importer, StridedShape, Trait, View
from tensorway.core.backends.base import BaseBackend
from tensorway.core.devices import drivers
from tensorway.core.errors import UnsupportedError
from tensorway.core.types import dtypes
from tensorway.core.types.device import CPU, Device
from tensorway.core.types.dtypes import DType

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


def _exists(dtype: DType) -> bool:
    try:
        OrtValue.ortvalue_from_shape_and_type([1], dtype.onnx)
    except RuntimeError:
        return False
    return True


def _crosses_dlpack(dtype: DType) -> bool:
    try:
        value = capi.OrtValue.from_dlpack(_native.to_capsule(_native.allocate(StridedShape([1], dtype))))
    except RuntimeError:
        return False
    return bool(value.element_type() == dtype.onnx)


# Each release adds dtypes, and before 1.32 DLPack lacks bool, float8 and the sub-byte ones.
_DTYPES = frozenset(filter(_exists, dtypes.ALL))
_DLPACK_DTYPES = frozenset(filter(_crosses_dlpack, _DTYPES))


def detached(value: Any) -> Any:
    """A reference of our own to the tensor in a native OrtValue.

    One that came from an IOBinding only points into the binding, whose next run replaces it.
    """
    holder = capi.OrtValueVector()
    holder.push_back(value)
    return holder[0]


def _describe(value: Any) -> View:
    """For releases whose DLPack lacks some dtypes, and exports bool as uint8."""
    native = value._get_c_value() if isinstance(value, OrtValue) else value
    dtype = dtypes.dtype(native.data_type())
    if native.device_name().lower() == "cpu":
        return _native.wrap(value, native.data_ptr(), native.shape(), dtype, also=detached(native))
    view = _native.from_capsule(native.to_dlpack(), value)
    return _native.as_strided(view, view.shape, dtype)


def _exporter() -> Exporter:
    """OrtValue.__init__ costs a Python frame, so it is skipped if all it does is store its argument."""
    native = capi.OrtValue.from_dlpack(
        _native.to_capsule(_native.allocate(StridedShape([1], dtypes.float32)))
    )
    (first, stored), *others = vars(OrtValue(native)).items()
    if stored is not native or any(value is not None for _, value in others):
        return Exporter((capi.OrtValue.from_dlpack, OrtValue), _DLPACK_DTYPES)
    wrapper = (OrtValue, first, *(name for name, _ in others))
    return Exporter((capi.OrtValue.from_dlpack,), _DLPACK_DTYPES, wrapper=wrapper)


class OrtBackend(BaseBackend[Any]):
    name = "ort"
    dtypes = _DTYPES
    # An OrtValue has no strides and no read-only flag.
    refuses = Trait.ENCODINGS | Trait.NOT_DENSE | Trait.UNALIGNED | Trait.READ_ONLY
    exporter: Exporter = _exporter()

    def owns(self, value: object) -> bool:
        return isinstance(value, OrtValue | capi.OrtValue | SparseTensor | capi.SparseTensor)

    def importer(self, kind: type) -> Importer:
        wrapped = issubclass(kind, OrtValue)
        export = ("_ortvalue", capi.OrtValue.to_dlpack) if wrapped else (capi.OrtValue.to_dlpack,)
        # The value is held with its capsule: in 1.32 only the wrapper keeps ortvalue_from_numpy's array
        # alive, and only that array knows whether it is read-only.
        steps = export if _DLPACK_DTYPES == _DTYPES else (_describe,)
        return Importer(steps, self, plain=wrapped, dlpack=True, backing="_numpy_obj" if wrapped else None)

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

    def adopt(self, view: View) -> Any:
        """For the dtypes that DLPack cannot bring."""
        if view.device.on_host:
            # This constructor reads only the array's address and shape. These dtypes are at most a byte wide.
            stand_in = _native.as_strided(view, view.shape, dtypes.uint8, [0] * view.rank)
            value = OrtValue.ortvalue_from_numpy_with_onnx_type(_native.to_ndarray(stand_in), view.dtype.onnx)
        else:  # bool, which older releases take as flagged bytes
            capsule = _native.to_capsule(_native.as_strided(view, view.shape, dtypes.uint8))
            value = OrtValue(capi.OrtValue.from_dlpack(capsule, True))
        setattr(value, _native.MARK, view.buffer)
        return value

    def require_on(self, device: Device, dtype: DType) -> None:
        if dtype not in _DLPACK_DTYPES and dtype is not dtypes.bool:
            raise UnsupportedError(
                f"ONNX Runtime before 1.32 cannot share {dtype} on {device}. Cast it, or upgrade."
            )

    def devices(self) -> Sequence[Device]:
        # A build for the CPU wraps CUDA memory all the same, and then cannot compute on it.
        return (CPU, *drivers.devices()) if PROVIDERS["cuda"] in get_available_providers() else (CPU,)

    def lacks(self, device: Device) -> str | None:
        if device.kind == "cuda" and PROVIDERS["cuda"] not in get_available_providers():
            return "this build of ONNX Runtime has no CUDA provider, which comes with onnxruntime-gpu"
        return None


BACKEND = OrtBackend()
