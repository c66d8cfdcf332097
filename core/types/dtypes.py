"""The element types, and every spelling of them."""

from __future__ import annotations

import builtins
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from tensorway.core import _native, frameworks, pickling
from tensorway.core.errors import UnsupportedError

DTypeLike: TypeAlias = object
"""A DType, a name, a NumPy, ml_dtypes or framework dtype, or an ONNX enum number."""


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class DType:
    """An element type. There is one instance of each: get it from `tensorway.dtype`."""

    name: str
    bits: int
    numpy: np.dtype[Any]
    onnx: int

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"tensorway.{self.name}"

    def __eq__(self, other: object) -> builtins.bool:
        # Otherwise `t.dtype == np.float32` would be quietly false.
        return self is other or (not isinstance(other, DType | int) and _find(other) is self)

    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduce("DType", value=self.name)


ALL: list[DType] = []
BY_NUMBER: dict[int, DType] = {}
SPELLINGS: dict[object, DType] = _native.dtype_spellings
"""Each DType under itself, its names and its NumPy dtype. The planner reads this too."""


def _define(name: str, bits: int, dlpack_code: int, onnx: int, onnx_name: str, *aliases: str) -> DType:
    new = DType(name, bits, np.dtype(getattr(ml_dtypes, name, name)), onnx)
    ALL.append(new)
    spellings = (new, new.numpy, new.numpy.type, name, f"tensor({onnx_name})", *aliases)
    SPELLINGS.update(dict.fromkeys(spellings, new))
    BY_NUMBER[onnx] = new
    _native.define_dtype(new, dlpack_code, bits, new.numpy)
    return new


# name, bits, DLPack code, ONNX number, ONNX name, other names
bool = _define("bool", 8, 6, 9, "bool")
int8 = _define("int8", 8, 0, 3, "int8")
int16 = _define("int16", 16, 0, 5, "int16")
int32 = _define("int32", 32, 0, 6, "int32")
int64 = _define("int64", 64, 0, 7, "int64")
uint8 = _define("uint8", 8, 1, 2, "uint8")
uint16 = _define("uint16", 16, 1, 4, "uint16")
uint32 = _define("uint32", 32, 1, 12, "uint32")
uint64 = _define("uint64", 64, 1, 13, "uint64")
float16 = _define("float16", 16, 2, 10, "float16", "fp16", "half")
float32 = _define("float32", 32, 2, 1, "float", "fp32")
float64 = _define("float64", 64, 2, 11, "double", "fp64", "double")
bfloat16 = _define("bfloat16", 16, 4, 16, "bfloat16", "bf16")
complex64 = _define("complex64", 64, 5, 14, "complex64")
complex128 = _define("complex128", 128, 5, 15, "complex128")
float8_e4m3fn = _define("float8_e4m3fn", 8, 10, 17, "float8e4m3fn", "float8e4m3fn")
float8_e4m3fnuz = _define("float8_e4m3fnuz", 8, 11, 18, "float8e4m3fnuz", "float8e4m3fnuz")
float8_e5m2 = _define("float8_e5m2", 8, 12, 19, "float8e5m2", "float8e5m2")
float8_e5m2fnuz = _define("float8_e5m2fnuz", 8, 13, 20, "float8e5m2fnuz", "float8e5m2fnuz")
float8_e8m0fnu = _define("float8_e8m0fnu", 8, 14, 24, "float8e8m0", "float8e8m0")
float4_e2m1fn = _define("float4_e2m1fn", 4, 17, 23, "float4e2m1", "float4e2m1")
int4 = _define("int4", 4, 0, 22, "int4")
uint4 = _define("uint4", 4, 1, 21, "uint4")
int2 = _define("int2", 2, 0, 26, "int2")
uint2 = _define("uint2", 2, 1, 25, "uint2")

COMPLEX = frozenset({complex64, complex128})
FLOATS = frozenset(each for each in ALL if "float" in each.name)
INTEGERS = frozenset(each for each in ALL if "int" in each.name)
NUMPY_OWN = frozenset(each for each in ALL if not hasattr(ml_dtypes, each.name))
"""Those that NumPy has without ml_dtypes."""


def _find(value: object) -> DType | None:
    if isinstance(value, str):
        return SPELLINGS.get(value.lower())
    if isinstance(value, int | np.integer):
        return None if isinstance(value, builtins.bool) else BY_NUMBER.get(int(value))
    if isinstance(value, np.dtype | type):
        try:
            return SPELLINGS.get(np.dtype(value).newbyteorder("="))
        except (TypeError, ValueError):
            return None
    frameworks.adapter_of(value)
    return next(filter(None, (each.dtype_of(value) for each in frameworks.loaded_backends())), None)


@pickling.restorer("DType")
def dtype(value: DTypeLike) -> DType:
    """The DType for a name, a NumPy, ml_dtypes or framework dtype, or an ONNX enum number."""
    found = value if isinstance(value, DType) else _find(value)
    if found is not None:
        return found
    if isinstance(value, str) and value.lower() == "float":
        raise UnsupportedError(
            "the dtype 'float' is ambiguous: NumPy means float64, and PyTorch and ONNX mean float32. "
            "Name the width."
        )
    raise UnsupportedError(f"unknown dtype {value!r}. tensorway has: {', '.join(map(str, ALL))}.")
