"""Makes, reads and writes each framework's tensors by that framework's own means.

A framework is imported on first use, so that the tests of NumPy alone run where the others cannot.
"""

import ctypes
from functools import cache

import ml_dtypes
import numpy as np

SUB_BYTE = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}
FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
COMPLEX = ["complex64", "complex128"]
DTYPES = ["bool", *INTEGERS, "float16", "float32", "float64", "bfloat16", *COMPLEX, *FLOAT8, *SUB_BYTE]


def np_dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def onnx_number(name):
    import onnx

    numbers = {"int2": 26, "uint2": 25}  # newer than the oldest onnx that we test with
    return numbers.get(name) or onnx.helper.np_dtype_to_tensor_dtype(np_dtype(name))


def torch_dtype(name):
    import torch

    if name in SUB_BYTE:
        return getattr(torch, f"{name}_x2", None)
    return getattr(torch, name, None)


_ORT_SINCE = {"float4_e2m1fn": (1, 24), "int2": (1, 24), "uint2": (1, 24), "float8_e8m0fnu": (1, 27)}


@cache
def _facts():
    import onnxruntime
    import torch

    version = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
    has = {
        "numpy": DTYPES,
        "torch": [name for name in DTYPES if torch_dtype(name)],
        "ort": [name for name in DTYPES if name not in COMPLEX and _ORT_SINCE.get(name, ()) <= version],
    }
    types = {"numpy": np.ndarray, "torch": torch.Tensor, "ort": onnxruntime.OrtValue}
    return {"HAS": has, "TYPES": types, "ORT_VERSION": version}


def __getattr__(name):
    if name not in ("HAS", "TYPES", "ORT_VERSION"):
        raise AttributeError(name)
    return _facts()[name]


def sample(name, shape, seed=0):
    """Random values that hold no NaN."""
    random = np.random.default_rng(seed)
    if name in SUB_BYTE:
        return random.integers(0, 2 ** SUB_BYTE[name], shape, np.uint8).view(np_dtype(name))
    numbers = np.asarray(random.integers(1, 100, shape) if name != "bool" else random.random(shape) < 0.5)
    if name in COMPLEX:
        numbers = np.asarray(numbers + 1j * random.integers(1, 100, shape))
    return numbers.astype(np_dtype(name))


def pack(array):
    """The bytes of an array in row-major order, with sub-byte elements packed low bits first."""
    bits = SUB_BYTE.get(array.dtype.name)
    if not bits:
        return array.tobytes()
    each = np.unpackbits(
        np.frombuffer(array.tobytes(), np.uint8)[:, None], axis=1, count=bits, bitorder="little"
    )
    return np.packbits(each.reshape(-1), bitorder="little").tobytes()


def unpack(data, name, shape):
    bits = SUB_BYTE.get(name)
    if not bits:
        return np.frombuffer(data, np_dtype(name)).reshape(shape)
    count = int(np.prod(shape))
    each = np.unpackbits(np.frombuffer(data, np.uint8), count=count * bits, bitorder="little").reshape(
        count, bits
    )
    return np.packbits(each, axis=1, bitorder="little").view(np_dtype(name)).reshape(shape)


def make(framework, array):
    """A dense value of the framework, on memory of its own, with the array's values."""
    name, data = array.dtype.name, pack(array)
    if framework == "numpy":
        return array.copy()
    import torch
    from onnxruntime import OrtValue

    if framework == "torch":
        shape = (*array.shape[:-1], array.shape[-1] // 2) if name in SUB_BYTE else array.shape
        value = torch.empty(shape, dtype=torch_dtype(name))
    else:
        value = OrtValue.ortvalue_from_shape_and_type(list(array.shape), onnx_number(name))
    ctypes.memmove(value.data_ptr(), data, len(data))
    return value


def _ort_facts(value):
    name = next(name for name in _facts()["HAS"]["ort"] if onnx_number(name) == value.element_type())
    bits = SUB_BYTE.get(name, 8 * np_dtype(name).itemsize)
    return name, value.shape(), (int(np.prod(value.shape())) * bits + 7) // 8


def read(value):
    """A NumPy copy of any framework's value."""
    if isinstance(value, np.ndarray):
        return value.astype(value.dtype.newbyteorder("="))
    import torch
    from onnxruntime import OrtValue

    if isinstance(value, OrtValue):
        name, shape, nbytes = _ort_facts(value)
        return unpack(ctypes.string_at(value.data_ptr(), nbytes) if nbytes else b"", name, shape)
    name = next(name for name in _facts()["HAS"]["torch"] if torch_dtype(name) == value.dtype)
    shape = list(value.shape)
    if name in SUB_BYTE:
        shape = [*shape[:-1], 2 * shape[-1]] if shape else [2]
    plain = value.detach().resolve_conj().resolve_neg()
    dense = (plain.view(torch.uint8) if value.element_size() == 1 else plain).contiguous()
    return unpack(ctypes.string_at(dense.data_ptr(), dense.nbytes) if dense.nbytes else b"", name, shape)


def address(value):
    return value.ctypes.data if isinstance(value, np.ndarray) else value.data_ptr()


def poke(value):
    """Changes the first element by writing to the value's own memory."""
    poke_at(address(value))


def poke_at(pointer):
    ctypes.c_uint8.from_address(pointer).value ^= 1


def assert_same(actual, expected):
    """Bit for bit."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()
