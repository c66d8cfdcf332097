"""Finds a runtime by its name, or by a model's type or file name."""

from __future__ import annotations

import os

from tensorway.core import frameworks
from tensorway.core.backends import plugins, registry
from tensorway.core.errors import UnsupportedError, type_name
from tensorway.core.frameworks import ADAPTERS
from tensorway.core.models.runtime import Checkpoints, Runtime


def runtime(name: str) -> Runtime:
    adapter = frameworks.find(name)
    if adapter is None and not (isinstance(name, str) and name in plugins.installed()):
        raise registry.unknown(name, "runtime")
    found: Runtime | None = getattr(adapter and frameworks.load(adapter), "RUNTIME", None)
    if found is None:
        raise UnsupportedError(f"{name} holds tensors but does not run models")
    return found


def checkpoints(name: str) -> Checkpoints:
    found: Checkpoints = frameworks.load(next(each for each in ADAPTERS if each.name == name)).CHECKPOINTS
    return found


def _path(source: object) -> str:
    return os.fsdecode(source).lower() if isinstance(source, str | os.PathLike) else ""


def program_owner(source: object) -> str | None:
    """The runtime of the model file at this path, if loading it can run code."""
    return next((each.name for each in ADAPTERS if _path(source).endswith(each.programs)), None)


def file_owner(source: object) -> str | None:
    """The runtime whose own kind of model file this path names."""
    return next((each.name for each in ADAPTERS if _path(source).endswith(each.models + each.programs)), None)


def runtime_of(source: object) -> Runtime:
    """The runtime that a model belongs to."""
    found: Runtime | None = getattr(frameworks.adapter_of(source), "RUNTIME", None)
    if found is not None:
        return found
    if owner := file_owner(source):
        return runtime(owner)
    if isinstance(source, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(source, "graph"):
        return runtime(next(adapter.name for adapter in ADAPTERS if adapter.opens_files))
    raise UnsupportedError(
        f"a {type_name(source)} is not a model. Pass an ONNX path, bytes or ModelProto, "
        "an InferenceSession, a torch.nn.Module, a .pt2 program or an OpenVINO model."
    )
