"""Finds a runtime by its name, or by a model's type or file."""

from __future__ import annotations

import os
import zipfile
from itertools import chain

from tensorway.core import frameworks
from tensorway.core.backends import plugins as backend_plugins
from tensorway.core.errors import ArgumentError, UnsupportedError, type_name
from tensorway.core.frameworks import RUNTIMES, Adapter
from tensorway.core.models import functions, plugins
from tensorway.core.models.runtime import Runtime


def runtime(name: str | Runtime) -> Runtime:
    if isinstance(name, Runtime):
        return name
    if isinstance(name, str):
        if name == functions.RUNTIME.name:
            return functions.RUNTIME
        if adapter := next((each for each in RUNTIMES if name in (each.name, each.framework)), None):
            return _of(adapter)
        if name in plugins.installed():
            return plugins.named(name)
        if frameworks.find(name) or name in backend_plugins.installed():
            raise UnsupportedError(f"{name} holds tensors but does not run models")
    names = [*(each.name for each in RUNTIMES), functions.RUNTIME.name, *plugins.installed()]
    raise ArgumentError(f"unknown runtime {name!r}. The runtimes are: {', '.join(names)}.")


def _of(adapter: Adapter) -> Runtime:
    found: Runtime = frameworks.load(adapter).RUNTIME
    found.extensions = adapter.models + adapter.programs  # the table tells a file without an import
    return found


def _path(source: object) -> str:
    return os.fsdecode(source) if isinstance(source, str | os.PathLike) else ""


def archive_owner(source: object) -> str | None:
    """The runtime of a program that only its contents tell from other zip archives, as with TorchScript."""
    if not os.path.isfile(path := _path(source)):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.partition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return None
    return next((each.name for each in RUNTIMES if each.program_member in members), None)


def program_owner(source: object) -> str | None:
    """The runtime of ours whose model file is at this path, if loading it can run code."""
    path = _path(source).lower()
    return next((each.name for each in RUNTIMES if path.endswith(each.programs)), None) or archive_owner(
        source
    )


def file_owner(source: object) -> str | None:
    """The runtime whose own kind of model file this path names. ONNX is nobody's own."""
    path = _path(source).lower()
    if not path or path.endswith(".onnx"):
        return archive_owner(source)
    if ours := next((each.name for each in RUNTIMES if path.endswith(each.models)), program_owner(source)):
        return ours
    return next(
        (each.name for each in plugins.candidates(None) if path.endswith(tuple(each.extensions))), None
    )


def object_owner(source: object) -> Runtime | None:
    """The runtime that accepts this object as a model. Any callable is a function, if nothing more."""
    packages = frameworks.packages_of(source)
    ours = (_of(each) for each in RUNTIMES if packages & {each.framework, *each.packages, *each.libraries})
    asked = chain(ours, plugins.candidates(packages), [functions.RUNTIME])
    return next((each for each in asked if each.accepts(source)), None)


def runtime_of(source: object) -> Runtime:
    """The runtime that a model belongs to."""
    default = next(each for each in RUNTIMES if each.opens_files)
    if isinstance(source, str | os.PathLike):
        return runtime(file_owner(source) or default.name)
    if isinstance(source, bytes | bytearray | memoryview):
        start = bytes(source[:8])
        return _of(next((each for each in RUNTIMES if each.magic == start[4:8]), default))
    if found := object_owner(source):
        return found
    if hasattr(source, "graph"):
        return _of(default)
    raise UnsupportedError(
        f"a {type_name(source)} is not a model. Pass a model's file or bytes, a ModelProto, an "
        "InferenceSession, a torch.nn.Module or program, an OpenVINO model, a JAX model or a function."
    )
