"""Every dtype, layout and direction on CUDA, and between CuPy and each framework on the host."""

import numpy as np
import pytest

import tensorway as tw

from support import gpu, jax_values
from support.frameworks import COMPLEX, FLOAT8, HAS, ORT_VERSION, SUB_BYTE, assert_same, np_dtype, sample

pytestmark = pytest.mark.usefixtures("driver")

CUPY = [name for name in HAS["numpy"] if name not in (*FLOAT8, *SUB_BYTE)]
DTYPES = {
    "tensorway": HAS["numpy"],
    "torch": HAS["torch"],
    "ort": HAS["ort"],
    "cupy": CUPY,
    "jax": HAS["numpy"],
}
# For each layout: the view, and the targets that must get a copy.
LAYOUTS = {
    "dense": (lambda x: x, ""),
    "offset": (lambda x: x[1:], "jax"),
    "transposed": (lambda x: x.permute((1, 0)) if hasattr(x, "permute") else x.T, "ort jax"),
    "gapped": (lambda x: x[:, ::3], "ort jax"),
    "reversed": (lambda x: x[::-1], "torch ort jax"),
    "0-d": (lambda x: x[1:2, 1:2].reshape(()), "jax"),
    "empty": (lambda x: x[:0], ""),
    "read-only": (
        lambda x: tw.Tensor.wrap(x.address, x.info, device=x.device, owner=x, readonly=True),
        "torch ort cupy jax",
    ),
}
MAKES = {
    "tensorway": list(LAYOUTS),
    "cupy": [name for name in LAYOUTS if name != "read-only"],
    "torch": [name for name in LAYOUTS if name not in ("read-only", "reversed")],
    "ort": ["dense"],
    "jax": ["dense"],
}


def holds(framework, name):
    return name in DTYPES[framework] and not (framework == "ort" and name in FLOAT8 and ORT_VERSION < (1, 32))


def facts(name, value):
    """The address, the shape and the byte strides, in the framework's own words."""
    if name == "cupy":
        return value.data.ptr, value.shape, value.strides
    if name == "torch":
        return value.data_ptr(), tuple(value.shape), [step * value.element_size() for step in value.stride()]
    if name == "tensorway":
        return value.address, value.shape, value.stride
    return (
        (value.data_ptr(), tuple(value.shape()), None)
        if name == "ort"
        else (value.unsafe_buffer_pointer(), value.shape, None)
    )


def read(name, value, dtype):
    address, shape, strides = facts(name, value)
    if 0 in shape:
        return np.empty(shape, dtype)
    strides = strides or np.empty(shape, dtype).strides
    spans = [(length - 1) * step for length, step in zip(shape, strides, strict=True)]
    low = sum(span for span in spans if span < 0)
    if name == "jax":
        value.block_until_ready()
    return np.ndarray(
        shape, dtype, gpu.read(address + low, sum(map(abs, spans)) + dtype.itemsize, 1), -low, strides
    )


@pytest.mark.parametrize("target", DTYPES)
@pytest.mark.parametrize(("source", "layout"), [(source, each) for source in MAKES for each in MAKES[source]])
def test_cells(source, layout, target, request):
    gpu.require(source, request)
    gpu.require(target, request)
    view, copied = LAYOUTS[layout]
    for name in [
        "bool",
        "int8",
        "uint16",
        "int64",
        "float16",
        "bfloat16",
        "float32",
        *COMPLEX[:1],
        *FLOAT8[:1],
    ]:
        if not holds(source, name):
            continue
        with jax_values.x64(True):
            array = sample(name, (4, 6))
            x = view(tw.convert(array, source, device="cuda"))
            expected = array if layout == "read-only" else view(array)
            if not holds(target, name):
                with pytest.raises(tw.UnsupportedError, match=name):
                    tw.convert(x, target)
                continue
            copies = target in copied or (source == "jax" and target in ("torch", "ort", "cupy"))
            with tw.trace_copies() as trace:
                result = tw.convert(x, target)
            assert (tw.explain(x, target).copies, len(trace)) == (copies, copies), name
            assert_same(read(target, result, np_dtype(name)), expected)
            if expected.size:
                gpu.fill(facts(source, x)[0], 0xFF, 1, 1)
                assert (read(target, result, np_dtype(name)).tobytes() == expected.tobytes()) == copies, name


@pytest.mark.parametrize("host", ["numpy", "torch", "ort", "jax", "openvino", "arrow"])
@pytest.mark.parametrize("name", ["bool", "int32", "float16"])
def test_cupy_and_a_framework_on_the_host_exchange_values_by_a_traced_move(host, name):
    array = sample(name, (4, 6))
    with tw.trace_copies() as trace:
        there = tw.convert(tw.convert(array, host, copy=True), "cupy")
    assert "moves from cpu to cuda:0" in trace[-1].reason
    assert_same(read("cupy", there, array.dtype), array)
    assert_same(tw.convert(tw.convert(there.T, host, device="cpu"), "numpy"), array.T)
