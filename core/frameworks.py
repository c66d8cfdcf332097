"""The table of frameworks that have an adapter. Each adapter is imported on first use."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from tensorway.core import _native
from tensorway.core.errors import MissingFrameworkError


@dataclass(frozen=True)
class Adapter:
    """A module that defines BACKEND if its framework has tensors, and RUNTIME if it runs models."""

    name: str
    module: str
    framework: str
    """The framework's top-level module. It is also accepted as the backend's name."""
    packages: tuple[str, ...] = ()
    """Other top-level modules that define the framework's types."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Defaults that are set if tensorway is the first to import the framework."""
    runs_models: bool = False
    libraries: tuple[str, ...] = ()
    """Other top-level modules whose models it runs."""
    opens_files: bool = False
    """Whether it runs the sources that belong to no runtime: paths, bytes and protos."""
    models: tuple[str, ...] = ()
    """The extensions of its own model files that hold only data."""
    programs: tuple[str, ...] = ()
    """The extensions of those whose loading can run code."""
    program_member: str | None = None
    """What the folder in a zip archive holds if that is such a program, whatever its extension."""
    magic: bytes | None = None
    """The file identifier of its own models, if they are flatbuffers."""


ADAPTERS = (
    Adapter("numpy", "tensorway.adapters.numpy", "numpy"),
    Adapter(
        "torch",
        "tensorway.adapters.torch",
        "torch",
        runs_models=True,
        programs=(".pt2",),
        program_member="constants.pkl",
    ),
    Adapter(
        "ort", "tensorway.adapters.ort", "onnxruntime", runs_models=True, opens_files=True, models=(".ort",)
    ),
    Adapter(
        "jax", "tensorway.adapters.jax", "jax", packages=("jaxlib",), runs_models=True, libraries=("flax",)
    ),
    Adapter(
        "openvino",
        "tensorway.adapters.openvino",
        "openvino",
        environment={"OPENVINO_TELEMETRY_OPTOUT": "1"},  # importing 2026.5 reports to its maker
        runs_models=True,
        models=(".xml",),
    ),
    Adapter("arrow", "tensorway.adapters.arrow", "pyarrow"),
    Adapter("cupy", "tensorway.adapters.cupy", "cupy"),
)
"""Those that have a backend."""

RUNTIMES = (
    *(each for each in ADAPTERS if each.runs_models),
    Adapter("litert", "tensorway.adapters.litert", "ai_edge_litert", models=(".tflite",), magic=b"TFL3"),
)

DRIVERS = {"cuda": ("tensorway.adapters.cuda", "cuda.bindings.driver")}
"""For each kind of device that tensorway drives itself: the adapter, and the package that it needs."""

BRIDGES = {"torch": "tensorway.adapters.torch.bridging", "transformers": "tensorway.adapters.transformers"}
"""What `bridge` uses for the modules that each package defines."""

BACKENDS: dict[str, Any] = {}
"""Each of our own backends that is loaded, under each of its names."""
PLUGINS: dict[str, Any] = {}
"""Each plugin's backend that is loaded."""


def register(backend: Any, *other_names: str) -> None:
    for name in (backend.name, *other_names):
        BACKENDS[name], _native.targets[name] = backend, backend.target
    _native.importers.clear()  # the new backend may own a type that was seen before


def loaded_backends() -> list[Any]:
    return [*dict.fromkeys(list(BACKENDS.values())), *PLUGINS.values()]


def find(name: object) -> Adapter | None:
    known = (each for each in ADAPTERS if isinstance(name, str) and name in (each.name, each.framework))
    return next(known, None)


def is_built_in(name: str) -> bool:
    return name in BACKENDS or find(name) is not None


def require(package: str, user: str, extra: str) -> ModuleType:
    """Imports an optional package, or names the extra that brings it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise MissingFrameworkError(
            f"{user} needs {package}, which cannot be imported ({error}). "
            f"Install the extra: tensorway[{extra}]."
        ) from error


def load(adapter: Adapter) -> ModuleType:
    if adapter.framework not in sys.modules:
        for name, value in adapter.environment.items():
            os.environ.setdefault(name, value)
    has_backend = adapter in ADAPTERS
    require(
        adapter.framework, f"the {adapter.name!r} {'backend' if has_backend else 'runtime'}", adapter.name
    )
    module = importlib.import_module(adapter.module)
    if has_backend and adapter.name not in BACKENDS:
        register(module.BACKEND, adapter.framework)
    return module


def bridge(package: str) -> Any:
    require(package, "exporting", package)
    return importlib.import_module(BRIDGES[package])


def packages_of(value: object) -> set[str]:
    """The top-level modules that define the value's type and its bases."""
    return {str(base.__module__).partition(".")[0] for base in type(value).__mro__}


def adapter_of(value: object) -> ModuleType | None:
    """The adapter of the framework that defines this value's type or a base of it."""
    packages = packages_of(value)
    for adapter in ADAPTERS:
        defines = not packages.isdisjoint((adapter.framework, *adapter.packages))
        if defines and sys.modules.get(adapter.framework):
            return load(adapter)
    return None
