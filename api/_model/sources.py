"""A Model's source: whether it may be opened, why it failed to load, and how a pickle names it."""

from __future__ import annotations

import hashlib
import os
import pickle
from dataclasses import dataclass
from typing import Any

from tensorway._files.identify import mistaken_identity
from tensorway.core import frameworks
from tensorway.core.errors import ModelError, TensorwayError, UnsupportedError, gist, type_name
from tensorway.core.models import runtimes
from tensorway.core.models.files import require_file
from tensorway.core.models.runtime import Runner, Runtime
from tensorway.core.types.device import Device


def runtime_for(source: object, runtime: str | Runtime | None, trusted: bool) -> Runtime:
    # Our own programs are known without importing their framework.
    if trusted is True or not runtimes.program_owner(source):
        chosen = runtimes.runtime_of(source) if runtime is None else runtimes.runtime(runtime)
        if trusted is True or not chosen.runs_code(source):
            return chosen
    raise ModelError(
        f"{_label(source)} was not opened, as loading such a program can run code from it. "
        "If you trust its author, pass trusted=True (--trusted on the command line)."
    )


def _path(source: object) -> str:
    return os.fsdecode(source) if isinstance(source, str | os.PathLike) else ""


def _is_proto(source: object) -> bool:
    return type(source).__name__ == "ModelProto"


def _label(source: object) -> str:
    return repr(path) if (path := _path(source)) else f"the {type_name(source)}"


def load(runtime: Runtime, source: object, device: Device, options: object) -> Runner:
    try:
        return runtime.load(source, device, options)
    except Exception as error:
        if isinstance(error, TensorwayError) and not isinstance(error, ModelError):
            raise
        path = _path(source)
        # A plugin's model may be a folder, and then its own error names the cause.
        is_ours = any(each.name == runtime.name for each in frameworks.RUNTIMES)
        if path and (is_ours or not os.path.isdir(path)):
            require_file(path)
        extension = os.path.splitext(path)[1].lower() if runtimes.file_owner(source) else ".onnx"
        if not runtimes.archive_owner(source) and (cause := mistaken_identity(path, extension)):
            raise ModelError(f"cannot load the model {path!r}: {cause}") from error
        if isinstance(error, ModelError):
            raise
        advice = ". Save one above 2 GB with external data, and pass its path." * _is_proto(source)
        raise ModelError(
            f"{runtime.name} cannot load {_label(source)}: {type(error).__name__}: {gist(error)}{advice}"
        ) from error


@dataclass(frozen=True, slots=True)
class File:
    path: str
    stamp: tuple[int, int] | None
    """Its size and its time of change when it was loaded."""


def _stamp(path: str) -> tuple[int, int] | None:
    return (os.path.getsize(path), os.stat(path).st_mtime_ns) if os.path.isfile(path) else None


def _digest(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def origin_of(source: object, runner: Runner) -> File | str | bytes | None:
    """What the model can be loaded from again."""
    if path := _path(source):
        return File(os.path.abspath(path), _stamp(path))
    if isinstance(source, bytes):
        return source
    return runner.onnx_source() if _is_proto(source) else None


def pickled(origin: File | str | bytes | None, settings: dict[str, Any]) -> dict[str, Any]:
    """A file goes by its path, since others may lie beside it, and by a digest of what it held."""
    if origin is None:
        raise UnsupportedError(
            "only a Model that came from a file, bytes or a ModelProto can be pickled. "
            "Send its source, and make the Model where it runs."
        )
    try:
        pickle.dumps(settings["options"])
    except Exception as error:
        raise UnsupportedError(
            f"the Model's options cannot be pickled ({gist(error)}). Give them as a dict of plain values."
        ) from error
    if not isinstance(origin, File):
        return {"source": origin, "digest": None, **settings}
    if _stamp(origin.path) != origin.stamp:
        raise ModelError(
            f"the Model cannot be pickled: {origin.path!r} has changed or gone since it was loaded"
        )
    return {"source": origin.path, "digest": origin.stamp and _digest(origin.path), **settings}


def require_same(source: str | bytes, digest: str | None) -> None:
    if digest is not None and isinstance(source, str):
        require_file(source)
        if _digest(source) != digest:
            raise ModelError(f"{source!r} is not the file that the pickled Model was loaded from")
