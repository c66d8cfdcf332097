"""A module's gradients, with its own parameters or with others."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

import tensorway as tw
from tensorway import UnsupportedError
from tensorway.plugins import borrow, tensors_in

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
                if vars(part).get("merged") is True:  # loralib's flag, and that of its descendants
                    raise UnsupportedError(
                        f"the parameter {prefix + name!r} cannot be replaced: in evaluation mode its layer "
                        "has merged its LoRA weights. Build the layer with merge_weights=False."
                    )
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


class Watch(TorchFunctionMode):
    """Refuses any use of a replaced parameter's values, even one without a gradient. It slows each call."""

    _READS = ("item", "tolist", "__bool__", "__int__", "__float__")

    def __init__(self, originals: Mapping[int, str]) -> None:
        self._originals = originals
        self._used: list[str] = []

    def __torch_function__(
        self, function: Callable[..., Any], _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling():
            for each in tensors_in([args, kwargs]):
                name = self._originals.get(id(each))
                if name and (tensors_in(result) or function.__name__ in self._READS):
                    self._used.append(name)  # an operator such as `-` would swallow an error here
        return result

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)  # type: ignore[no-untyped-call]
        if self._used and not any(failure):
            raise _irreplaceable(self._used[0])


def require_unused(originals: Mapping[int, str], outputs: Iterable[Any]) -> None:
    """Refuses outputs that were computed from a parameter which its twin should have replaced."""
    for each in _leaves(outputs):
        if name := originals.get(id(each)):
            raise _irreplaceable(name)


def _leaves(outputs: Iterable[Any]) -> Iterator[torch.Tensor]:
    """The tensors at which the outputs' graph starts."""
    pending = [getattr(each, "grad_fn", None) for each in outputs]
    seen: set[object] = {None}
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if (leaf := getattr(node, "variable", None)) is not None:
            yield leaf
        pending += [each for each, _ in node.next_functions]  # type: ignore[union-attr]


def pull(
    outputs: Mapping[Any, Any], tracked: Mapping[Any, torch.Tensor], cotangents: Mapping[Any, torch.Tensor]
) -> dict[Any, torch.Tensor]:
    gradients = {}
    if reached := [key for key in cotangents if getattr(outputs[key], "requires_grad", False)]:
        found = torch.autograd.grad(
            [outputs[key] for key in reached],
            list(tracked.values()),
            [cotangents[key] for key in reached],
            retain_graph=True,
            allow_unused=True,
        )
        # An embedding may give a sparse one.
        gradients = {
            key: each.to_dense() for key, each in zip(tracked, found, strict=True) if each is not None
        }
    if not gradients and set(map(id, tracked.values())).isdisjoint(map(id, _leaves(outputs.values()))):
        raise UnsupportedError(
            "the module's outputs have no gradient for what was asked: it detaches them, computes them "
            "under no_grad, or ignores those values. If zero is right, use jax.lax.stop_gradient."
        )
    return gradients
