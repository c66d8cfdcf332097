"""A framework's own checkpoints, such as .pt files, through its adapter."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tensorway._files.contents import Contents, Entry
from tensorway._names import flatten
from tensorway.core import _native
from tensorway.core._native import View
from tensorway.core.backends import registry
from tensorway.core.copy.reasons import Reason
from tensorway.core.errors import TensorwayError, located
from tensorway.core.models import runtimes

_RETYPED = Reason("a checkpoint cannot hold the same memory under two dtypes", "copy", asked=True)


def read(framework: str, path: Path) -> Contents:
    files = runtimes.checkpoints(framework)
    tree = files.read(str(path))
    contents = Contents({}, dict(files.metadata), anonymous=_native.is_tensor(tree), tree=tree)
    for name, value in flatten(tree, path.stem).items():
        if _native.is_tensor(value):
            contents.entries[name] = Entry.of(name, value)
        else:
            contents.left_out.append(name)
    return contents


def write(framework: str, path: Path, contents: Contents) -> None:
    backend = registry.backend(framework)
    tensors: dict[str, Any] = {}
    # Each source is kept beside its result, so that its address cannot be reused.
    tied: dict[object, tuple[object, Any]] = {}
    dtype_at: dict[int, object] = {}
    for name, entry in contents.entries.items():
        view = _native.read(entry.read()) if entry.at_hand and entry.nbytes else None
        key = name if view is None else _identity(view)
        if key not in tied:
            dense = entry.dense()
            clash = dense.size and dtype_at.setdefault(dense.address, dense.dtype) is not dense.dtype
            try:
                result = _native.hand_off(
                    dense, backend, will_not_write=True, why=_RETYPED if clash else None
                )
            except TensorwayError as error:
                raise located(error, f"tensor {name!r}") from error.__cause__
            tied[key] = (view, result)
        tensors[name] = tied[key][1]
    tree: object = tensors
    if contents.tree is not None:
        converted = {id(entry.read()): tensors[name] for name, entry in contents.entries.items()}
        tree = _native.map_tensors(lambda leaf: converted[id(leaf)], contents.tree)
    with open(path, "wb") as file:
        runtimes.checkpoints(framework).write(file, tree)


def _identity(view: View) -> object:
    return view.address, view.shape, view.stride, view.dtype, view.device, _native.traits(view)
