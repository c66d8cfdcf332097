"""ONNX Runtime's OrtValues."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnxruntime import OrtValue, SparseTensor, get_available_providers
from onnxruntime.capi import _pybind_state as capi

from tensorway.core import _native, drivers, dtypes, sources
from tensorway.core._native import Exporter, Importer, Trait, View
from tensorway.core.backend import BaseBackend
from tensorway.core.device import CPU, Device
from tensorway.core.dtypes import DType
from tensorway.core.errors import UnsupportedError
from tensorway.core.shapes import ENCODINGS

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


def _exists(dtype: DType) -> bool:
    try:
        OrtValue.ortvalue_from_shape_and_type([1], dtype.onnx)
    except RuntimeError:
        return False
    return True


def _crosses_dlpack(dtype: DType) -> bool:
    try:
        value = capi.OrtValue.from_dlpack(_native.to_capsule(_native.allocate([1], dtype)))
    except RuntimeError:
        return False
    return bool(value.element_type() == dtype.onnx)


# Each release adds dtypes, and before 1.32 DLPack lacks bool, float8 and the sub-byte ones.
_DTYPES = frozenset(filter(_exists, dtypes.ALL))
_DLPACK_DTYPES = frozenset(filter(_crosses_dlpack, _DTYPES))
# Those releases also export bool as uint8, so a uint8 capsule proves nothing.
_TRUSTED_EXPORTS = _DLPACK_DTYPES if dtypes.bool in _DLPACK_DTYPES else _DLPACK_DTYPES - {dtypes.uint8}


def detached(value: Any) -> Any:
    """A reference of our own to the tensor in a native OrtValue.

    One that came from an IOBinding is only a window on the binding, whose next run replaces it.
    """
    holder = capi.OrtValueVector()
    holder.push_back(value)
    return holder[0]


def _exporter(refuses: int) -> Exporter:
    """OrtValue.__init__ is skipped, for its Python frame, if all it does is store its argument."""
    native = capi.OrtValue.from_dlpack(_native.to_capsule(_native.allocate([1], dtypes.float32)))
    (first, stored), *others = vars(OrtValue(native)).items()
    if stored is not native or any(value is not None for _, value in others):
        return Exporter((capi.OrtValue.from_dlpack, OrtValue), _DLPACK_DTYPES, refuses)
    wrapper = (OrtValue, first, *(name for name, _ in others))
    return Exporter((capi.OrtValue.from_dlpack,), _DLPACK_DTYPES, refuses, wrapper=wrapper)


class OrtBackend(BaseBackend[Any]):
    name = "ort"
    dtypes = _DTYPES
    # An OrtValue has no strides and no read-only flag.
    refuses = ENCODINGS | Trait.NOT_DENSE | Trait.UNALIGNED | Trait.READ_ONLY
    exporter: Exporter = _exporter(refuses)
    # The wrapper is held with the capsule: in 1.32 only it keeps ortvalue_from_numpy's array alive.
    importers = {  # noqa: RUF012
        OrtValue: Importer(
            ("_ortvalue", capi.OrtValue.to_dlpack),
            exporter,
            dict.fromkeys(_TRUSTED_EXPORTS),
            backing="_numpy_obj",
        )
    }

    def owns(self, value: object) -> bool:
        return isinstance(value, OrtValue | capi.OrtValue | SparseTensor | capi.SparseTensor)

    def is_plain(self, value: Any) -> bool:
        return isinstance(value, OrtValue)

    def borrow(self, value: Any) -> View:
        native = value._get_c_value() if isinstance(value, OrtValue) else value
        if not isinstance(native, capi.OrtValue) or native.is_sparse_tensor():
            raise UnsupportedError("an ONNX Runtime sparse tensor has no plain memory. Make it dense first.")
        if not native.has_value():
            raise UnsupportedError("the OrtValue is an empty optional")
        kind = native.data_type()
        if not native.is_tensor() or kind == "tensor(string)":
            raise UnsupportedError(f"the OrtValue holds a {kind}, which is not a tensor of numbers")
        if native.device_name().lower() != "cpu":
            view = sources.from_dlpack(value if hasattr(value, "__dlpack__") else native)
            return view if view.dtype == kind else _native.review(view, view.shape, dtypes.dtype(kind))
        address = native.data_ptr()
        array = getattr(value, "_numpy_obj", None)
        # ONNX Runtime 1.32 forgets that an array it shares is read-only.
        readonly = (
            isinstance(array, np.ndarray) and not array.flags.writeable and array.ctypes.data == address
        )
        dtype = dtypes.dtype(kind)
        return _native.wrap(value, address, native.shape(), dtype, readonly=readonly, also=detached(native))

    def adopt(self, view: View) -> Any:
        if view.dtype in _DLPACK_DTYPES:
            return self.exporter.adopt(view)
        if view.device.on_host:
            # This constructor reads only the array's address and shape. These dtypes are at most a byte wide.
            stand_in = _native.review(view, view.shape, dtypes.uint8, [0] * view.rank)
            value = OrtValue.ortvalue_from_numpy_with_onnx_type(_native.to_ndarray(stand_in), view.dtype.onnx)
        else:  # bool, which older releases take as flagged bytes
            capsule = _native.to_capsule(_native.review(view, view.shape, dtypes.uint8))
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
