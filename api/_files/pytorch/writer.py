"""Writes a checkpoint through PyTorch's adapter, in the containers that it came in."""

from __future__ import annotations

from collections.abc import Hashable
from pathlib import Path
from typing import Any

from tensorway._files.contents import Contents, Tree
from tensorway._files.pytorch import tensors
from tensorway._files.pytorch.reader import torch_value
from tensorway._files.pytorch.unpickler import Inert
from tensorway._names import dotted
from tensorway.core import _native, frameworks
from tensorway.core.copy.reasons import Reason
from tensorway.core.errors import TensorwayError, located

DTYPES = frozenset(tensors.DTYPES.values())

_RETYPED = Reason("a checkpoint cannot hold the same memory under two dtypes", "copy", asked=True)
_GONE = object()


def write(path: Path, contents: Contents) -> None:
    adapter = frameworks.load(next(each for each in frameworks.ADAPTERS if each.name == "torch"))
    values: dict[str, Any] = {}
    tied: dict[Hashable, Any] = {}
    dtype_at: dict[int, object] = {}
    for name, entry in contents.entries.items():
        key = name if entry.tie is None else (entry.tie, entry.dtype)
        if key not in tied:
            dense = entry.dense()
            clash = dense.size and dtype_at.setdefault(dense.address, dense.dtype) is not dense.dtype
            try:
                tied[key] = _native.hand_off(
                    dense, adapter.BACKEND, will_not_write=True, why=_RETYPED if clash else None
                )
            except TensorwayError as error:
                raise located(error, f"tensor {name!r}") from error.__cause__
        values[name] = tied[key]
    root = (
        values if contents.tree is None else _refilled(contents, contents.tree, values, adapter.CHECKPOINTS)
    )
    with open(path, "wb") as file:
        adapter.CHECKPOINTS.write(file, root)


def _refilled(contents: Contents, tree: Tree, values: dict[str, Any], checkpoints: Any) -> object:
    """The tree with the new tensors, and without what the contents no longer name."""
    kept = set(contents.left_out) - set(contents.skipped)
    # An object that was skipped gives way to a dict of the tensors that were in it.
    within: dict[str, dict[str, Any]] = {}
    for name in (each for each in values if each not in tree.leaves):
        owner = name
        while owner and not (owner in tree.leaves and owner not in values and owner not in kept):
            owner = owner.rpartition(".")[0]
        within.setdefault(owner, {})[name[len(owner) + 1 :]] = values[name]

    def restored(value: object) -> object:
        if not isinstance(value, Inert):
            return value
        if found := torch_value(value):
            return checkpoints.value(*found)
        return value if (array := tensors.array_of(value)) is None else array.copy()

    def leaf(name: str, old: object) -> object:
        if name in values:
            was_array = isinstance(old, Inert) and old.name.startswith("numpy.")
            return _native.hand_off(values[name], "numpy") if was_array else values[name]
        return restored(old) if name in kept else within.get(name, _GONE)

    def refill(name: str | None, old: Any) -> object:
        if name is not None and tree.leaves.get(name, _GONE) is old:
            return leaf(name, old)
        pairs = old.items() if isinstance(old, dict) else enumerate(old)
        items = [(key, refill(dotted(name, key), value)) for key, value in pairs]
        if name is not None and items and all(value is _GONE for _, value in items):
            return _GONE
        if not isinstance(old, dict):
            return type(old)(None if value is _GONE else value for _, value in items)
        new = type(old)({restored(key): value for key, value in items if value is not _GONE})
        getattr(new, "__dict__", {}).update(getattr(old, "__dict__", {}))
        return new

    lone = next((name for name, each in tree.leaves.items() if each is tree.root), None)
    return refill(lone, tree.root)
