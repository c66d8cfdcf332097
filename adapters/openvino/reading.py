"""Reads ONNX and OpenVINO IR, which hold only data, or says what is wrong with the file."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import openvino as ov

from tensorway import ModelError, ModelNotFoundError, TensorwayError
from tensorway.adapters.openvino.onnx_header import Header

# OpenVINO 2026.5 heads its message with the places in its own source that the error passed.
_PLACES = re.compile(r"(Exception from|Check '.*?' failed at) \S+:\d+:?|FrontEnd API failed with \w+:")


@cache
def core() -> Any:
    shared = ov.Core()
    # A mapped file that is later saved over would change a loaded model's weights, or end the process.
    shared.set_property({"ENABLE_MMAP": False})
    return shared


def cause(error: Exception) -> str:
    text = getattr(error, "strerror", None) or str(error)
    return " ".join(_PLACES.sub("", text).split())[:600] or " ".join(text.split())


@contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        yield
    except TensorwayError:
        raise
    except Exception as error:
        raise ModelError(f"cannot load {what}: {cause(error)}") from error


def read_onnx(source: str | bytes) -> tuple[Any, Header]:
    """The header comes first, as OpenVINO would try its readers of other formats on what is not ONNX."""
    what = f"these {len(source)} bytes" if isinstance(source, bytes) else repr(source)
    with _loading(f"{what} as an ONNX model"):
        header = Header(source if isinstance(source, bytes) else Path(source).read_bytes())
        return core().read_model(source), header


def _constants(text: bytes) -> list[ElementTree.Element]:
    """Where in the .bin each constant lies."""
    try:
        net = ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise ValueError(f"it is truncated, or is not XML ({error})") from error
    if net.tag != "net":
        raise ValueError("it is other XML: it has no <net> element")
    return net.findall(".//layer[@type='Const']/data")


def read_ir(path: str) -> Any:
    """Both files are read here: OpenVINO 2026.5 passes over a missing .bin, and fails later on."""
    weights = Path(path).with_suffix(".bin")
    with _loading(f"{path!r} as OpenVINO IR"):
        text = Path(path).read_bytes()
        constants = _constants(text)
        if not constants:
            return core().read_model(text)
        if not weights.is_file():
            raise ModelNotFoundError(
                f"cannot load the model {path!r}: its weights {str(weights)!r} are missing"
            )
        size = weights.stat().st_size
        if size < (
            needed := max(int(each.get("offset", 0)) + int(each.get("size", 0)) for each in constants)
        ):
            raise ValueError(f"{str(weights)!r} is truncated: it has {size} of {needed} bytes")
        memory = ov.Tensor(ov.Type.u8, ov.Shape([size]))
        with weights.open("rb") as file:
            if file.readinto(memory.data) != size:
                raise ValueError(f"{str(weights)!r} changed while it was read")
        return core().read_model(text, memory)
