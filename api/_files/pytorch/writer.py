"""Writes a checkpoint through PyTorch's adapter, in the containers that it came in."""

from __future__ import annotations

from functools import cache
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
    copies = contents.copies()
    dtype_at: dict[int, object] = {}
    for name, entry in contents.entries.items():
        if name in copies:
            values[name] = values[copies[name]]
            continue
        dense = entry.dense()
        clash = dense.size and dtype_at.setdefault(dense.address, dense.dtype) is not dense.dtype
        try:
            values[name] = _native.hand_off(
                dense, adapter.BACKEND, will_not_write=True, why=_RETYPED if clash else None
            )
        except TensorwayError as error:
            raise located(error, f"tensor {name!r}") from error.__cause__
    root = (
        values if contents.tree is None else _refilled(contents, contents.tree, values, adapter.CHECKPOINTS)
    )
    with open(path, "wb") as file:
        adapter.CHECKPOINTS.write(file, root)


def _by_owner(values: dict[str, Any], owners: list[str]) -> dict[str, dict[str, Any]]:
    """Groups the values under the longest owner's name that starts theirs, and removes that prefix."""
    prefixes, around = {f"{owner}." for owner in owners}, [""]
    prefix_of: dict[str, str] = {}
    # Sorted, as trying each dot of a name would take time with the square of its length.
    for name in sorted({*prefixes, *values}):
        while not name.startswith(around[-1]):
            around.pop()
        if name in prefixes:
            around.append(name)
        prefix_of[name] = around[-1]
    groups: dict[str, dict[str, Any]] = {}
    for name, value in values.items():
        groups.setdefault(prefix_of[name][:-1], {})[name.removeprefix(prefix_of[name])] = value
    return groups


def _refilled(contents: Contents, tree: Tree, values: dict[str, Any], checkpoints: Any) -> object:
    """The tree with the new tensors, and without what the contents no longer name."""
    kept = set(contents.left_out) - set(contents.skipped)
    # An object that was skipped gives way to a dict of the tensors that were in it.
    gone = [name for name in tree.leaves if name not in values and name not in kept]
    within = _by_owner({name: each for name, each in values.items() if name not in tree.leaves}, gone)

    @cache  # one value may have many names
    def made(value: Inert) -> object:
        if found := torch_value(value):
            return checkpoints.value(*found)
        return value if (array := tensors.array_of(value)) is None else array.copy()

    def restored(value: object) -> object:
        return made(value) if isinstance(value, Inert) else value

    arrays: dict[object, object] = {}

    def leaf(name: str, old: object) -> object:
        if name in values and isinstance(old, Inert) and old.name.startswith("numpy."):
            # Pickle writes one array once, but writes each of its views whole.
            array = _native.hand_off(values[name], "numpy")
            return arrays.setdefault((old, array.dtype), array)
        if name in values:
            return values[name]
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
