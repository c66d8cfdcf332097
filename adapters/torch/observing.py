"""What a module does as it runs, and what it is set to, that its export cannot show."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_LOOKUPS = (torch.nn.functional.embedding, torch.nn.functional.embedding_bag)


class Lookups(TorchFunctionMode):
    """Watches embeddings, and finds the inputs that index one whole and as they were given."""

    def __init__(self, inputs: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._inputs = {_identity(each): name for name, each in inputs.items()}
        self.rows: dict[str, int] = {}
        """By input, the size of the smallest table that it indexes."""
        self.room: list[int] = []
        """For each other lookup, how many rows lie above its highest index."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _LOOKUPS and args[0].numel():
            indices, rows = args[0], len(args[1])
            if name := self._inputs.get(_identity(indices)):
                self.rows[name] = min(rows, self.rows.get(name, rows))
            else:
                self.room.append(rows - 1 - int(indices.max()))
        return function(*args, **(kwargs or {}))


def _identity(tensor: torch.Tensor) -> tuple[int, ...]:
    """The same for a reshaped view, and another after a write."""
    return tensor.data_ptr(), tensor.numel(), 0 if tensor.is_inference() else tensor._version


def same_values(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    if ours.shape != theirs.shape:
        return False
    return bool(((ours == theirs) | ((ours != ours) & (theirs != theirs))).all())


@contextmanager
def restored(module: torch.nn.Module) -> Iterator[None]:
    """Undoes what runs in the block do to the module's attributes, its buffers and its lists and dicts."""
    # A lazy module changes its class as it first runs, so it cannot go back.
    states = [vars(part) for part in module.modules() if not hasattr(part, "_initialize_hook")]
    values = [each for state in states for each in (state, *state.values(), *state["_buffers"].values())]
    holders = [(each, copy.copy(each)) for each in values if isinstance(each, list | set | dict)]
    tensors = [
        (each, each.detach().clone())
        for each in values
        if type(each) is torch.Tensor and each.layout is torch.strided and not each.is_meta
    ]
    try:
        yield
    finally:
        for holder, before in holders:
            if _members(holder) != _members(before):
                holder.clear()
                holder.extend(before) if isinstance(holder, list) else holder.update(before)
        with torch.inference_mode():
            for tensor, old in tensors:
                if not same_values(tensor, old):
                    tensor.resize_(old.shape).copy_(old)


def _members(holder: Any) -> object:
    if isinstance(holder, dict):
        return [(key, id(each)) for key, each in holder.items()]
    return holder if isinstance(holder, set) else list(map(id, holder))


def settings(module: torch.nn.Module) -> dict[str, str]:
    """The public numbers and switches of each part and of its `config`, such as the length of a window."""
    holders: dict[int, tuple[str, object]] = {}
    for path, part in module.named_modules():
        for name, holder in ((path, part), (f"{path}.config", vars(part).get("config"))):
            holders.setdefault(id(holder), (name, holder))
    return {
        f"{path}.{name}".lstrip("."): repr(value)
        for path, holder in holders.values()
        for name, value in getattr(holder, "__dict__", {}).items()
        if isinstance(value, int | float | None) and name != "training" and not name.startswith("_")
    }
