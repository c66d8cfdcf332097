"""A module's gradients, with its own parameters or with others."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

import tensorway as tw
from tensorway import UnsupportedError
from tensorway.plugins import borrow

Module = torch.nn.Module


def with_parameters(module: Module, given: Mapping[str, torch.Tensor]) -> tuple[Module, dict[int, str]]:
    """A shallow twin of the module that has these parameters, and the names of those they replace, by id.

    torch.func.functional_call would swap them in the module itself, under the eyes of other threads.
    """
    twins: dict[int, Module] = {}
    originals: dict[int, str] = {}

    def twin_of(part: Any, prefix: str) -> Any:
        # TorchScript keeps its parameters in C++.
        if part is None or id(part) in twins or isinstance(part, torch.jit.ScriptModule):
            return twins.get(id(part), part)
        twin = twins[id(part)] = object.__new__(type(part))
        parameters, parts = part._parameters.copy(), part._modules.copy()
        for name, each in parameters.items():
            if prefix + name in given:  # a shared one has the name under which it is first met
                originals[id(each)] = prefix + name
            if id(each) in originals:
                parameters[name] = given[originals[id(each)]]
        for name, each in parts.items():
            parts[name] = twin_of(each, f"{prefix}{name}.")
        vars(twin).update(vars(part), _parameters=parameters, _modules=parts)
        return twin

    made = twin_of(module, "")
    if len(originals) < len(given):
        raise _irreplaceable(min(given.keys() - originals.values()))
    return made, originals


def _irreplaceable(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"the parameter {name!r} cannot be replaced: the module reaches it through TorchScript, "
        "torch.compile or a reference of its own. Pass the plain module, or leave that parameter out."
    )


def read_only(leaf: Any) -> Any:
    """Autograd may have saved an output, so a caller that could write to it must get a copy."""
    if not isinstance(leaf, torch.Tensor):
        return leaf
    if not leaf.is_cpu or leaf.is_conj() or leaf.is_neg():
        return leaf.detach().clone()
    view = tw.as_tensor(leaf)
    return borrow(view, view.address, view.shape, view.dtype, view.stride, readonly=True)


def require_unused(originals: Mapping[int, str], outputs: Iterable[Any]) -> None:
    """Refuses outputs that were computed from a parameter which its twin should have replaced."""
    pending = [getattr(each, "grad_fn", None) for each in outputs]
    seen: set[object] = {None}
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if name := originals.get(id(getattr(node, "variable", None))):
            raise _irreplaceable(name)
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
