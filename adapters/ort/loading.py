"""Opens an InferenceSession on the device that was asked for, or says why not."""

import os
from collections.abc import Mapping
from typing import Any

import onnxruntime

from tensorway.adapters.ort.backend import PROVIDERS
from tensorway.adapters.ort.runner import SessionRunner
from tensorway.core.errors import ArgumentError, DeviceError, ModelError, UnsupportedError, type_name
from tensorway.core.models.files import require_file, serialized
from tensorway.core.models.runtime import Runner
from tensorway.core.types.device import Device

_SESSION_KEYWORDS = ("sess_options", "providers", "provider_options", "disabled_optimizers")


class OrtRuntime:
    name = "ort"

    def load(self, source: object, device: Device, options: object) -> Runner:
        provider = PROVIDERS.get(device.kind, f"a provider for {device.kind}")
        if isinstance(source, onnxruntime.InferenceSession):
            if options is not None:
                raise ArgumentError("options cannot be applied to an InferenceSession that already exists")
            _require([provider], source.get_providers(), device, "the session has")
            return _runner(source, device)

        keywords = _keywords(options)
        # TF32 is on by default, and would lower the precision of float32 models.
        settings = {"device_id": device.index, "use_tf32": 0} if device.kind == "cuda" else {}
        chosen = keywords.setdefault("providers", [(provider, settings)])
        try:
            wanted = [each if isinstance(each, str) else each[0] for each in chosen]
        except (TypeError, LookupError):
            raise ArgumentError(
                f"providers must be a list of names or (name, settings), not {chosen!r}"
            ) from None
        if device.kind != "cpu":
            wanted.append(provider)
        _require(wanted, onnxruntime.get_available_providers(), device, "this build of ONNX Runtime has")

        model, label = _read(source)
        try:
            session = onnxruntime.InferenceSession(model, enable_fallback=0, **keywords)
        except Exception as error:
            cause = f"it is truncated or damaged ({error})" if "INVALID_PROTOBUF" in str(error) else error
            raise ModelError(f"cannot load {label} as an ONNX model: {cause}") from error
        # ONNX Runtime 1.32 only logs a provider that fails to start, and goes on with the CPU.
        _require(wanted, session.get_providers(), device, "the session started with")
        session.disable_fallback()
        return _runner(session, device)

    def silence(self) -> None:
        onnxruntime.set_default_logger_severity(4)


def _runner(session: Any, device: Device) -> Runner:
    if device.kind == "cuda":
        index = int(session.get_provider_options()[PROVIDERS["cuda"]].get("device_id", 0))
        if index != device.index:
            raise DeviceError(f"cannot run on {device}: the session's CUDA provider is on cuda:{index}")
    return SessionRunner(session, device)


def _require(wanted: list[str], present: list[str], device: Device, holder: str) -> None:
    for provider in wanted:
        if provider not in present:
            raise DeviceError(f"cannot run on {device} with {provider}: {holder} only {', '.join(present)}")


def _keywords(options: object) -> dict[str, Any]:
    """InferenceSession's keywords, from a SessionOptions or from a mapping of either's settings."""
    if options is None or isinstance(options, onnxruntime.SessionOptions):
        return {"sess_options": options}
    if not isinstance(options, Mapping):
        raise ArgumentError(f"options must be a SessionOptions or a dict, not a {type_name(options)}")
    keywords = {name: options[name] for name in _SESSION_KEYWORDS if options.get(name) is not None}
    if isinstance(keywords.get("providers"), str):
        keywords["providers"] = [keywords["providers"]]
    session_options = keywords.setdefault("sess_options", onnxruntime.SessionOptions())
    for name in options.keys() - set(_SESSION_KEYWORDS):
        try:
            setattr(session_options, name, options[name])
        except (AttributeError, TypeError):
            raise ArgumentError(
                f"cannot set the option {name}={options[name]!r}. Options are the attributes of "
                f"onnxruntime.SessionOptions, and {', '.join(_SESSION_KEYWORDS)}."
            ) from None
    return keywords


def _read(source: object) -> tuple[str | bytes, str]:
    """What InferenceSession takes, and what to call it in an error."""
    if isinstance(source, str | os.PathLike):
        path = os.fsdecode(source)
        require_file(path)
        return path, repr(path)
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source), f"these {len(source)} bytes"
    if type(source).__name__ != "ModelProto":
        raise UnsupportedError(
            f"ONNX Runtime runs an ONNX path, bytes, ModelProto or InferenceSession, "
            f"not a {type_name(source)}. Export it to ONNX first."
        )
    return serialized(source), "the ModelProto"


RUNTIME = OrtRuntime()
