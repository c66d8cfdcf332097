"""Compiles convert.cu with NVRTC, once for each variant of it and each architecture."""

from __future__ import annotations

from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from cuda import core
from cuda.bindings import nvrtc

from tensorway.adapters.cuda.contexts import call, context, is_cudas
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


def obstacle(index: int) -> str | None:
    """Why the kernel cannot be compiled for that GPU. Asking starts no context."""
    known = call(nvrtc.nvrtcGetSupportedArchs)
    if (architecture := _architecture(index)) in known:
        return None
    advice = (
        "Install cuda-bindings 12.9 and nvidia-cuda-nvrtc-cu12"
        if architecture < min(known)
        else "Upgrade nvidia-cuda-nvrtc"
    )
    release = ".".join(map(str, call(nvrtc.nvrtcVersion)))
    return f"NVRTC {release} cannot compile for cuda:{index}, which is sm_{architecture}. {advice}"


def _architecture(index: int) -> int:
    return int(core.Device(index).arch)


def source() -> str:
    return files(__package__).joinpath("convert.cu").read_text("utf-8")


def options(variant: Variant, architecture: int) -> Any:
    return core.ProgramOptions(
        name="convert.cu",
        arch=f"sm_{architecture}",
        std="c++17",
        fma=False,  # a fused multiply and add would give other bits than the host's kernel
        include_path=str(files("tensorway.core") / "native" / "kernel"),
        define_macro=[
            ("TW_NAME", variant.name),
            *((f"TW_{name.upper()}", str(value)) for name, value in variant._asdict().items()),
        ],
    )


@cache
def compiled(variant: Variant, architecture: int) -> bytes:
    """Compiling needs no GPU. A cubin, unlike PTX, loads on any driver of the same major release."""
    try:
        return bytes(core.Program(source(), "c++", options(variant, architecture)).compile("cubin").code)
    except Exception as error:
        if not is_cudas(error):
            raise
        raise DeviceError(f"NVRTC cannot compile the kernel for sm_{architecture}: {error}") from error


@cache
def function(variant: Variant, index: int) -> Any:
    if cause := obstacle(index):
        raise DeviceError(f"cannot run the kernel: {cause}.")
    with context(index):
        return core.ObjectCode.from_cubin(compiled(variant, _architecture(index))).get_kernel(variant.name)
