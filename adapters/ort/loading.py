"""Opens an InferenceSession on the device that was asked for, or says why not."""

import os
from collections.abc import Mapping
from typing import Any

import onnxruntime

from tensorway import ArgumentError, Device, DeviceError, ModelError, Runner, Runtime, UnsupportedError
from tensorway.adapters.ort.backend import PROVIDERS
from tensorway.adapters.ort.runner import SessionRunner
from tensorway.plugins import type_name

_CUDA = PROVIDERS["cuda"]
_SESSION_KEYWORDS = ("sess_options", "providers", "provider_options", "disabled_optimizers")


class OrtRuntime(Runtime):
    name = "ort"

    def accepts(self, source: object) -> bool:
        return isinstance(source, onnxruntime.InferenceSession)

    def load(self, source: object, device: Device, options: object) -> Runner:
        provider = PROVIDERS.get(device.kind, f"a provider for {device.kind}")
        if isinstance(source, onnxruntime.InferenceSession):
            if options is not None:
                raise ArgumentError("options cannot be applied to an InferenceSession that already exists")
            _require([provider], source.get_providers(), device, "the session has")
            return _runner(source, device)

        keywords = _keywords(options)
        chosen = _providers(
            keywords.get("providers", [provider]), keywords.pop("provider_options", None), device
        )
        keywords["providers"], wanted = chosen, [name for name, _ in chosen]
        _refuse_graphs(dict(chosen))
        if device.kind != "cpu":
            wanted.append(provider)
        _require(wanted, onnxruntime.get_available_providers(), device, "this build of ONNX Runtime has")

        model, label = _read(source)
        if _CUDA in wanted and hasattr(onnxruntime, "preload_dlls"):
            onnxruntime.preload_dlls()  # it finds CUDA and cuDNN in NVIDIA's wheels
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


def _providers(given: Any, apart: Any, device: Device) -> list[tuple[str, dict[str, Any]]]:
    """Each provider with its settings. Those of CUDA keep ours, unless they name the same ones."""
    try:
        pairs = [(each, {}) if isinstance(each, str) else (each[0], dict(each[1])) for each in given]
        if apart is not None:
            pairs = [(name, own | dict(more)) for (name, own), more in zip(pairs, apart, strict=True)]
    except (TypeError, ValueError, LookupError):
        raise ArgumentError(
            f"providers must be a list of names or (name, settings), not {given!r}"
            + ("" if apart is None else f", and provider_options one dict for each, not {apart!r}")
        ) from None
    # TF32 is on by default, and would lower the precision of float32 models.
    ours = {"use_tf32": 0} | ({"device_id": device.index} if device.kind == "cuda" else {})
    return [(name, ours | settings if name == _CUDA else settings) for name, settings in pairs]


def _refuse_graphs(settings: Mapping[str, Mapping[str, Any]]) -> None:
    for provider, each in settings.items():
        for name in ("enable_cuda_graph", "trt_cuda_graph_enable"):
            if str(each.get(name, 0)).lower() not in ("0", "false"):
                raise ArgumentError(
                    f"{name} of {provider} is refused: a CUDA graph replays the addresses of its first call, "
                    "and each call of a Model has its own inputs and outputs"
                )


def _runner(session: Any, device: Device) -> Runner:
    _refuse_graphs(session.get_provider_options())
    if device.kind == "cuda":
        index = int(session.get_provider_options()[_CUDA].get("device_id", 0))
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


def _read(source: Any) -> tuple[str | bytes, str]:
    """What InferenceSession takes, and what to call it in an error."""
    if isinstance(source, str | os.PathLike):
        path = os.fsdecode(source)
        return path, repr(path)
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source), f"these {len(source)} bytes"
    if type(source).__name__ != "ModelProto":
        raise UnsupportedError(
            f"ONNX Runtime runs an ONNX path, bytes, ModelProto or InferenceSession, "
            f"not a {type_name(source)}. Export it to ONNX first."
        )
    return source.SerializeToString(), "the ModelProto"


RUNTIME = OrtRuntime()
