"""Finds a backend by its name or by a value's type, and loads its adapter on first use."""

from __future__ import annotations

import importlib
import os
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

from tensorway.core import _native
from tensorway.core.errors import ArgumentError, MissingFrameworkError, UnsupportedError, type_name

if TYPE_CHECKING:
    from tensorway.core.backend import BaseBackend
    from tensorway.core.dtypes import DType
    from tensorway.core.runtime import Checkpoints, Runtime

FAST_PATH = os.environ.get("TENSORWAY_FAST_PATH") != "0"


@dataclass(frozen=True)
class Adapter:
    """A module that defines BACKEND and, if its framework runs models, RUNTIME."""

    name: str
    module: str
    framework: str
    """The framework's top-level module. It is also accepted as the backend's name."""
    opens_files: bool = False
    """Whether it runs the sources that belong to no runtime: paths, bytes and protos."""
    programs: tuple[str, ...] = ()
    """The extensions of its own model files, whose loading can run code."""
    checkpoints: tuple[str, ...] = ()
    """The extensions of its own tensor files, which its CHECKPOINTS reads and writes."""


ADAPTERS = (
    Adapter("numpy", "tensorway.adapters.numpy", "numpy"),
    Adapter(
        "torch", "tensorway.adapters.torch", "torch", programs=(".pt2",), checkpoints=(".pt", ".pth", ".ckpt")
    ),
    Adapter("ort", "tensorway.adapters.ort", "onnxruntime", opens_files=True),
)

_BY_NAME: dict[str, BaseBackend[Any]] = {}
_BY_TYPE: dict[type, BaseBackend[Any] | None] = {}


def register(new: BaseBackend[Any], *other_names: str) -> None:
    for name in (new.name, *other_names):
        _BY_NAME[name] = new
        if new.exporter is not None:
            _native.exporters[name] = new.exporter
    if FAST_PATH:
        _native.importers.update(new.importers)
    _BY_TYPE.clear()


def loaded() -> list[BaseBackend[Any]]:
    return list(dict.fromkeys(list(_BY_NAME.values())))


def _adapter(name: object, what: str) -> Adapter:
    for adapter in ADAPTERS:
        if isinstance(name, str) and name in (adapter.name, adapter.framework):
            return adapter
    known = dict.fromkeys([*(adapter.name for adapter in ADAPTERS), *_BY_NAME])
    raise ArgumentError(f"unknown {what} {name!r}. The backends are: {', '.join(known)}.")


def require(package: str, user: str, extra: str) -> ModuleType:
    """Imports an optional package, or names the extra that brings it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise MissingFrameworkError(
            f"{user} needs {package}, which cannot be imported ({error}). "
            f"Install the extra: tensorway[{extra}]."
        ) from error


def _load(adapter: Adapter) -> ModuleType:
    require(adapter.framework, f"the {adapter.name!r} backend", adapter.name)
    module = importlib.import_module(adapter.module)
    if adapter.name not in _BY_NAME:
        register(module.BACKEND, adapter.framework)
    return module


def _home(value: object) -> ModuleType | None:
    """The adapter of the framework that defines this value's type or a base of it."""
    packages = {str(base.__module__).partition(".")[0] for base in type(value).__mro__}
    for adapter in ADAPTERS:
        if adapter.framework in packages and sys.modules.get(adapter.framework):
            return _load(adapter)
    return None


def backend(name: str) -> BaseBackend[Any]:
    if isinstance(name, str) and name in _BY_NAME:
        return _BY_NAME[name]
    found: BaseBackend[Any] = _load(_adapter(name, "backend")).BACKEND
    return found


def backend_of(value: object) -> BaseBackend[Any] | None:
    try:
        return _BY_TYPE[type(value)]
    except KeyError:
        pass
    _home(value)
    found = next((each for each in loaded() if each.owns(value)), None)
    if len(_BY_TYPE) > 1024:  # classes made on the fly must not pile up
        _BY_TYPE.clear()
    _BY_TYPE[type(value)] = found
    return found


def framework_dtype(value: object) -> DType | None:
    home = _home(value)
    return None if home is None else backend(home.BACKEND.name).dtype_of(value)


def runtime(name: str) -> Runtime:
    found: Runtime | None = getattr(_load(_adapter(name, "runtime")), "RUNTIME", None)
    if found is None:
        raise UnsupportedError(f"{name} holds tensors but does not run models")
    return found


def checkpoints(name: str) -> Checkpoints:
    found: Checkpoints = _load(_adapter(name, "backend")).CHECKPOINTS
    return found


def program_owner(source: object) -> str | None:
    """The runtime whose own kind of model file this path names."""
    path = os.fsdecode(source).lower() if isinstance(source, str | os.PathLike) else ""
    return next((adapter.name for adapter in ADAPTERS if path.endswith(adapter.programs)), None)


def runtime_of(source: object) -> Runtime:
    """The runtime that a model belongs to."""
    found: Runtime | None = getattr(_home(source), "RUNTIME", None)
    if found is not None:
        return found
    if owner := program_owner(source):
        return runtime(owner)
    if isinstance(source, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(source, "graph"):
        return runtime(next(adapter.name for adapter in ADAPTERS if adapter.opens_files))
    raise UnsupportedError(
        f"a {type_name(source)} is not a model. Pass an ONNX path, bytes or ModelProto, "
        "an InferenceSession, a torch.nn.Module or a .pt2 program."
    )
