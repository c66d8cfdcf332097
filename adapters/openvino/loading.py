"""Compiles a model for the CPU, or says why not."""

import os
from collections.abc import Mapping
from typing import Any

import openvino as ov

from tensorway import ArgumentError, Device, DeviceError, ModelError, Runner, Runtime, UnsupportedError
from tensorway.adapters.openvino import ports, precision, reading
from tensorway.adapters.openvino.runner import RequestRunner
from tensorway.plugins import type_name


class OnnxRunner(RequestRunner):
    """One that knows its ONNX source, so that its layers can be compared."""

    def __init__(self, source: str | bytes, options: Mapping[str, Any]) -> None:
        model, header = reading.read_onnx(source)
        described = ports.of_onnx(model, header)
        super().__init__(_compile(model, options), described, model)
        self._source, self._options = source, options

    def onnx_source(self) -> str | bytes:
        return self._source

    def with_graph(self, model: bytes, data_folder: str | None) -> Runner:
        if data_folder is not None:  # OpenVINO finds external data only beside a model's file
            import onnx

            proto = onnx.load_model_from_string(model)
            onnx.load_external_data_for_model(proto, data_folder)
            try:
                model = proto.SerializeToString()
            except Exception as error:
                raise ModelError(
                    f"OpenVINO cannot show the layers of a model above 2 GB ({error})"
                ) from error
        return OnnxRunner(model, self._options)


class OpenVinoRuntime(Runtime):
    name = "openvino"

    def accepts(self, source: object) -> bool:
        return isinstance(source, ov.Model | ov.CompiledModel)

    def load(self, source: Any, device: Device, options: object) -> Runner:
        if device.kind != "cpu":
            raise DeviceError(f"cannot run on {device}: tensorway runs OpenVINO on the CPU only")
        properties = _properties(options)
        if isinstance(source, ov.CompiledModel):
            _require_cpu(source)
            precision.check_compiled(source, properties)
            return RequestRunner(source, ports.of_model(source))
        if isinstance(source, str | os.PathLike):
            path = os.fsdecode(source)
            if not path.lower().endswith(".xml"):
                return OnnxRunner(path, properties)
            source = reading.read_ir(path)
        if isinstance(source, ov.Model):
            described = ports.of_model(source)
            return RequestRunner(_compile(source, properties), described, source)
        if isinstance(source, bytes | bytearray | memoryview):
            return OnnxRunner(bytes(source), properties)
        if type(source).__name__ == "ModelProto":
            return OnnxRunner(source.SerializeToString(), properties)
        raise UnsupportedError(
            "OpenVINO runs an ONNX path, bytes or ModelProto, the path of an .xml file, an ov.Model or an "
            f"ov.CompiledModel, not a {type_name(source)}. Export or convert it first."
        )


def _properties(options: object) -> dict[str, Any]:
    if options is None:
        return {}
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise ArgumentError(f"options must be a dict of OpenVINO properties by name, not {options!r}")
    return dict(options)


def _require_cpu(compiled: Any) -> None:
    found = compiled.get_property("EXECUTION_DEVICES")
    names = [found] if isinstance(found, str) else list(found)
    if names != ["CPU"]:  # AUTO writes "(CPU)" while it starts there and compiles for another device
        raise DeviceError(f"the model is compiled for {', '.join(names)}. Compile it for the CPU.")


def _compile(model: Any, options: Mapping[str, Any]) -> Any:
    precision.check_graph(model, options)
    try:
        return reading.core().compile_model(model, "CPU", precision.settings(options))
    except Exception as error:
        if options and (problem := _fault_in(options)):
            raise ArgumentError(f"OpenVINO does not take the options {options!r}: {problem}") from error
        raise ModelError(f"OpenVINO cannot compile the model: {reading.cause(error)}") from error


def _fault_in(options: Mapping[str, Any]) -> str | None:
    """OpenVINO raises one kind of error for everything, so the options are tried on a sound model."""
    value = ov.op.Parameter(ov.Type.f32, ov.Shape([1]))
    try:
        reading.core().compile_model(ov.Model([ov.op.Result(value.output(0))], [value]), "CPU", dict(options))
    except Exception as error:
        return reading.cause(error)
    return None


RUNTIME = OpenVinoRuntime()
