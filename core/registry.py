"""Finds a backend by its name or by a value's type, and loads its adapter on first use."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any

from tensorway.core import _native, plugins
from tensorway.core.errors import ArgumentError, MissingFrameworkError, UnsupportedError, type_name

if TYPE_CHECKING:
    from tensorway.core.backend import BaseBackend
    from tensorway.core.drivers import Driver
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
    packages: tuple[str, ...] = ()
    """Other top-level modules that define the framework's types."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Defaults that are set if tensorway is the first to import the framework."""
    opens_files: bool = False
    """Whether it runs the sources that belong to no runtime: paths, bytes and protos."""
    models: tuple[str, ...] = ()
    """The extensions of its own model files that hold only data."""
    programs: tuple[str, ...] = ()
    """The extensions of those whose loading can run code."""
    checkpoints: tuple[str, ...] = ()
    """The extensions of its own tensor files, which its CHECKPOINTS reads and writes."""


ADAPTERS = (
    Adapter("numpy", "tensorway.adapters.numpy", "numpy"),
    Adapter(
        "torch", "tensorway.adapters.torch", "torch", programs=(".pt2",), checkpoints=(".pt", ".pth", ".ckpt")
    ),
    Adapter("ort", "tensorway.adapters.ort", "onnxruntime", opens_files=True),
    Adapter("jax", "tensorway.adapters.jax", "jax", packages=("jaxlib",)),
    Adapter(
        "openvino",
        "tensorway.adapters.openvino",
        "openvino",
        environment={"OPENVINO_TELEMETRY_OPTOUT": "1"},  # importing 2026.5 reports to its maker
        models=(".xml",),
    ),
    Adapter("arrow", "tensorway.adapters.arrow", "pyarrow"),
    Adapter("cupy", "tensorway.adapters.cupy", "cupy"),
)

DRIVERS = {"cuda": ("tensorway.adapters.cuda", "cuda.bindings.driver")}
"""For each kind of device that tensorway drives itself: the adapter, and the package that it needs."""

_BY_NAME: dict[str, BaseBackend[Any]] = {}
_BY_TYPE: dict[type, BaseBackend[Any] | None] = {}


def register(new: BaseBackend[Any], *other_names: str) -> None:
    for name in (new.name, *other_names):
        _BY_NAME[name] = new
        if new.exporter is not None:
            _native.exporters[name] = new.exporter
    if FAST_PATH:
        _native.importers.update(new.importers)
    forget_types()


def forget_types() -> None:
    _BY_TYPE.clear()


def _own() -> list[BaseBackend[Any]]:
    return list(dict.fromkeys(list(_BY_NAME.values())))


def loaded() -> list[BaseBackend[Any]]:
    return [*_own(), *plugins.loaded()]


def _find_adapter(name: object) -> Adapter | None:
    known = (each for each in ADAPTERS if isinstance(name, str) and name in (each.name, each.framework))
    return next(known, None)


def is_built_in(name: str) -> bool:
    return name in _BY_NAME or _find_adapter(name) is not None


def _unknown(name: object, what: str) -> ArgumentError:
    known = dict.fromkeys([*(adapter.name for adapter in ADAPTERS), *_BY_NAME, *plugins.installed()])
    return ArgumentError(f"unknown {what} {name!r}. The backends are: {', '.join(known)}.")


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
    if adapter.framework not in sys.modules:
        for name, value in adapter.environment.items():
            os.environ.setdefault(name, value)
    require(adapter.framework, f"the {adapter.name!r} backend", adapter.name)
    module = importlib.import_module(adapter.module)
    if adapter.name not in _BY_NAME:
        register(module.BACKEND, adapter.framework)
    return module


def _home(value: object) -> ModuleType | None:
    """The adapter of the framework that defines this value's type or a base of it."""
    packages = plugins.packages_of(value)
    for adapter in ADAPTERS:
        if not packages.isdisjoint((adapter.framework, *adapter.packages)) and sys.modules.get(
            adapter.framework
        ):
            return _load(adapter)
    return None


def backend(name: str) -> BaseBackend[Any]:
    if isinstance(name, str) and name in _BY_NAME:
        return _BY_NAME[name]
    if adapter := _find_adapter(name):
        found: BaseBackend[Any] = _load(adapter).BACKEND
        return found
    if isinstance(name, str) and (plugin := plugins.named(name)):
        return plugin
    raise _unknown(name, "backend")


def backend_of(value: object) -> BaseBackend[Any] | None:
    try:
        return _BY_TYPE[type(value)]
    except KeyError:
        pass
    _home(value)
    found = next((each for each in _own() if each.owns(value)), None) or plugins.owner(value)
    if len(_BY_TYPE) > 1024:  # classes made on the fly must not pile up
        _BY_TYPE.clear()
    _BY_TYPE[type(value)] = found
    return found


def framework_dtype(value: object) -> DType | None:
    home = _home(value)
    return None if home is None else backend(home.BACKEND.name).dtype_of(value)


def advice(value: object) -> str | None:
    home = _home(value)
    return None if home is None else backend(home.BACKEND.name).advice(value)


def runtime(name: str) -> Runtime:
    adapter = _find_adapter(name)
    if adapter is None and not (isinstance(name, str) and name in plugins.installed()):
        raise _unknown(name, "runtime")
    found: Runtime | None = getattr(adapter and _load(adapter), "RUNTIME", None)
    if found is None:
        raise UnsupportedError(f"{name} holds tensors but does not run models")
    return found


def driver(kind: str) -> Driver:
    module, package = DRIVERS[kind]
    require(package, f"driving {kind} devices", kind)
    found: Driver = importlib.import_module(module).open_driver()
    return found


def checkpoints(name: str) -> Checkpoints:
    found: Checkpoints = _load(next(each for each in ADAPTERS if each.name == name)).CHECKPOINTS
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
    found: Runtime | None = getattr(_home(source), "RUNTIME", None)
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
