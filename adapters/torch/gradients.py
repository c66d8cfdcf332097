"""A module's gradients, with its own parameters or with others."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from tensorway.core.errors import UnsupportedError
from tensorway.core.exchange.containers import tensors_in

Module = torch.nn.Module


def with_parameters(module: Module, swaps: Mapping[int, torch.Tensor]) -> Module:
    """A shallow twin of the module, with other tensors for the parameters of these ids.

    torch.func.functional_call would swap them in the module itself, under the eyes of other threads.
    """
    twins: dict[int, Module] = {}

    def twin_of(part: Any) -> Any:
        if part is None or id(part) in twins:
            return twins.get(id(part))
        if isinstance(part, torch.jit.ScriptModule):  # it keeps its parameters in C++
            return part
        twin = twins[id(part)] = object.__new__(type(part))
        vars(twin).update(
            vars(part),
            _parameters={name: swaps.get(id(each), each) for name, each in part._parameters.items()},
            _modules={name: twin_of(each) for name, each in part._modules.items()},
        )
        return twin

    made: Module = twin_of(module)
    return made


def require_unused(originals: Mapping[int, str], result: object) -> None:
    """Refuses a result that was computed from a parameter which its twin should have replaced."""
    pending = [getattr(each, "grad_fn", None) for each in tensors_in(result)]
    seen: set[object] = {None}
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if name := originals.get(id(getattr(node, "variable", None))):
            raise UnsupportedError(
                f"the parameter {name!r} cannot be replaced: the module reaches it through TorchScript, "
                "torch.compile or a reference of its own. Pass the plain module, or leave that parameter out."
            )
        pending += [each for each, _ in node.next_functions]  # type: ignore[union-attr]


def pull(
    outputs: Mapping[Any, Any], tracked: Mapping[Any, torch.Tensor], cotangents: Mapping[Any, torch.Tensor]
) -> dict[Any, torch.Tensor]:
    reached = [key for key in cotangents if getattr(outputs[key], "requires_grad", False)]
    found = (
        torch.autograd.grad(
            [outputs[key] for key in reached],
            list(tracked.values()),
            [cotangents[key] for key in reached],
            retain_graph=True,
            allow_unused=True,
        )
        if reached
        else None
    )
    if found is None:
        raise UnsupportedError(
            "the module's outputs have no gradient: it detaches them, or computes them under no_grad"
        )
    # An embedding may give a sparse one.
    return {key: each.to_dense() for key, each in zip(tracked, found, strict=True) if each is not None}
