"""OpenVINO's element types, as DTypes."""

from typing import Any

import openvino as ov

import tensorway as tw
from tensorway import DType

_NAMES = {
    "boolean": tw.bool,
    "i8": tw.int8,
    "i16": tw.int16,
    "i32": tw.int32,
    "i64": tw.int64,
    "u8": tw.uint8,
    "u16": tw.uint16,
    "u32": tw.uint32,
    "u64": tw.uint64,
    "f16": tw.float16,
    "f32": tw.float32,
    "f64": tw.float64,
    "bf16": tw.bfloat16,
    "f8e4m3": tw.float8_e4m3fn,
    "f8e5m2": tw.float8_e5m2,
    "f8e8m0": tw.float8_e8m0fnu,
    "f4e2m1": tw.float4_e2m1fn,
    "i4": tw.int4,
    "u4": tw.uint4,
    "u2": tw.uint2,
}


def _usable(name: str) -> bool:
    """OpenVINO 2025.3 has no u2, and its types differ in which end of a byte they fill first."""
    if name != "u2" or not hasattr(ov.Type, name):
        return hasattr(ov.Type, name)
    return bool(ov.op.Constant(getattr(ov.Type, name), ov.Shape([4]), [1, 0, 0, 0]).data[0] == 1)


_DTYPES = {name: dtype for name, dtype in _NAMES.items() if _usable(name)}
TYPES: dict[DType, Any] = {dtype: getattr(ov.Type, name) for name, dtype in _DTYPES.items()}


def dtype_of(element: Any) -> DType | None:
    return _DTYPES.get(element.get_type_name())
