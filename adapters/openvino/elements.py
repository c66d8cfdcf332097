"""OpenVINO's element types, as DTypes."""

from typing import Any

import openvino as ov

from tensorway.core.types import dtypes
from tensorway.core.types.dtypes import DType

_NAMES = {
    "boolean": dtypes.bool,
    "i8": dtypes.int8,
    "i16": dtypes.int16,
    "i32": dtypes.int32,
    "i64": dtypes.int64,
    "u8": dtypes.uint8,
    "u16": dtypes.uint16,
    "u32": dtypes.uint32,
    "u64": dtypes.uint64,
    "f16": dtypes.float16,
    "f32": dtypes.float32,
    "f64": dtypes.float64,
    "bf16": dtypes.bfloat16,
    "f8e4m3": dtypes.float8_e4m3fn,
    "f8e5m2": dtypes.float8_e5m2,
    "f8e8m0": dtypes.float8_e8m0fnu,
    "f4e2m1": dtypes.float4_e2m1fn,
    "i4": dtypes.int4,
    "u4": dtypes.uint4,
    "u2": dtypes.uint2,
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
