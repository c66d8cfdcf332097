"""NVRTC needs no GPU, so these never skip."""

import re

import pytest
from cuda.bindings import nvrtc

import tensorway as tw
from tensorway.adapters.cuda.compiler import Variant, compiled, options, source
from tensorway.adapters.cuda.contexts import call

from support.frameworks import DTYPES

NORMALIZE = Variant(tw.uint8.onnx, tw.float32.onnx, 0, 1, 0, 0, 3, 4)


def ptx_of(variant):
    """cuda.core 1.3 gives PTX only where there is a driver."""
    flags = [each.replace(b"=sm_", b"=compute_") for each in options(variant, 90).as_bytes("nvrtc")]
    program = call(nvrtc.nvrtcCreateProgram, source().encode(), b"convert.cu", 0, [], [])
    call(nvrtc.nvrtcCompileProgram, program, len(flags), flags)
    ptx = b" " * call(nvrtc.nvrtcGetPTXSize, program)
    call(nvrtc.nvrtcGetPTX, program, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    return ptx.decode()


@pytest.mark.parametrize("architecture", [75, 80, 90, 100, 120])
def test_normalize_compiles_for_each_generation(architecture):
    cubin = compiled(NORMALIZE, architecture)
    assert cubin.startswith(b"\x7fELF")
    assert NORMALIZE.name.encode() in cubin


def test_normalize_is_straight_code_with_exact_arithmetic_and_one_wide_store():
    ptx = ptx_of(NORMALIZE)
    assert not re.search(r"\.local|fma\.|\.ftz|\.approx|\.full", ptx)
    assert (ptx.count("div.rn.f32"), ptx.count("st.global")) == (4, 1)


@pytest.mark.parametrize("at", range(len(DTYPES)), ids=DTYPES)
def test_each_dtype_compiles_as_a_source_and_as_a_destination(at):
    source, destination = tw.dtype(DTYPES[at]), tw.dtype(DTYPES[at - 7])
    flags = (source.bits < 8) | (destination.bits < 8) << 5 | at % 4 << 6
    group = 1 if flags & (32 | 64) else 4
    variant = Variant(source.onnx, destination.onnx, flags, at % 6, 0, 0, 1 + at % 3, group)
    assert not re.search(r"\.local|fma\.|\.ftz", ptx_of(variant))


def test_an_unknown_architecture_is_named():
    with pytest.raises(tw.DeviceError, match="sm_20"):
        compiled(NORMALIZE, 20)
