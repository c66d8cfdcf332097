"""Compiles convert.cu with NVRTC, once for each variant of it and each architecture."""

from __future__ import annotations

from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from cuda.bindings import driver as cu
from cuda.bindings import nvrtc

from tensorway.adapters.cuda.contexts import call, context
from tensorway.core.errors import DeviceError, MissingFrameworkError, gist


class Variant(NamedTuple):
    """The macros of convert.cu. No length is among them, so new shapes compile nothing."""

    source: int
    destination: int
    flags: int
    first: int
    second: int
    third: int
    loops: int
    group: int

    @property
    def name(self) -> str:
        return "tensorway_convert_" + "_".join(map(str, self))


def require(driver_major: int) -> None:
    try:
        major, _ = call(nvrtc.nvrtcVersion)
    except (RuntimeError, OSError) as error:
        raise MissingFrameworkError(
            f"NVRTC cannot be loaded ({gist(error)}). Install the extra: tensorway[cuda]."
        ) from error
    if major > driver_major:
        raise DeviceError(
            f"cuda-bindings and NVRTC are for CUDA {major}, and the NVIDIA driver for CUDA {driver_major}. "
            f"Update the driver, or install those two for CUDA {driver_major}"
        )


@cache
def compiled(variant: Variant, architecture: int, form: str = "CUBIN") -> bytes:
    """Compiling needs no GPU. A cubin, unlike PTX, loads on any driver of the same major release."""
    options = [
        f"--gpu-architecture={'sm' if form == 'CUBIN' else 'compute'}_{architecture}",
        "--std=c++17",
        "--fmad=false",  # a fused multiply and add would give other bits than the host's kernel
        f"-DTW_NAME={variant.name}",
        *(f"-DTW_{name.upper()}={value}" for name, value in variant._asdict().items()),
    ]
    source = files(__package__).joinpath("convert.cu").read_bytes()
    header = (files("tensorway.core") / "native" / "kernel" / "float_formats.h").read_bytes()
    program = call(nvrtc.nvrtcCreateProgram, source, b"convert.cu", 1, [header], [b"float_formats.h"])
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), [each.encode() for each in options])[0]:
            log = _fetched(program, "ProgramLog").decode(errors="replace").strip("\0\n")
            raise DeviceError(f"NVRTC cannot compile the kernel for sm_{architecture}: {log}")
        return _fetched(program, form)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetched(program: object, what: str) -> bytes:
    # cuda-bindings fills a bytes object in place, so the object must be new and unshared.
    data = bytes(bytearray(call(getattr(nvrtc, f"nvrtcGet{what}Size"), program) + 2))
    call(getattr(nvrtc, f"nvrtcGet{what}"), program, data)
    return data[:-2]


@cache
def function(variant: Variant, index: int) -> Any:
    with context(index) as owner:
        major, minor = (
            call(cu.cuDeviceGetAttribute, attribute, owner.device)
            for attribute in (
                cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        module = call(cu.cuModuleLoadData, compiled(variant, 10 * major + minor))
        return call(cu.cuModuleGetFunction, module, variant.name.encode())
