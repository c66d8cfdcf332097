"""OpenVINO's tensors, made and read by its own means."""

import numpy as np
import openvino as ov
from openvino import opset13

from support.frameworks import np_dtype

TYPE = ov.Tensor

_SPELLINGS = {
    "bool": "boolean",
    **{f"int{bits}": f"i{bits}" for bits in (4, 8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (2, 4, 8, 16, 32, 64)},
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    "bfloat16": "bf16",
    "float8_e4m3fn": "f8e4m3",
    "float8_e5m2": "f8e5m2",
    "float8_e8m0fnu": "f8e8m0",
    "float4_e2m1fn": "f4e2m1",
}
ELEMENTS = {name: getattr(ov.Type, short) for name, short in _SPELLINGS.items() if hasattr(ov.Type, short)}
DTYPES = tuple(ELEMENTS)


def converted(value, element):
    """By OpenVINO's Convert, which knows its own bit order."""
    result = ov.Tensor(element, value.shape)
    if value.size:
        parameter = opset13.parameter(value.shape, value.element_type)
        assert ov.Model([opset13.convert(parameter, element)], [parameter]).evaluate([result], [value])
    return result


def make(array):
    element = ELEMENTS[array.dtype.name]
    value = ov.Tensor(ov.Type.f32 if element.bitwidth < 8 else element, ov.Shape(array.shape))
    if element.bitwidth < 8:
        value.data[...] = array.astype(np.float32)
        return converted(value, element)
    value.data.view(array.dtype)[...] = array
    return value


def read(value):
    dtype = np_dtype(next(name for name, element in ELEMENTS.items() if element == value.element_type))
    if value.element_type.bitwidth < 8:
        return converted(value, ov.Type.f32).data.astype(dtype)
    return value.data.view(dtype).copy()


def address(value):
    return value.data.ctypes.data
