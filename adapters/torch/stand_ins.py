"""Modules that take another's place: one with its weights and a new `forward`, and one without weights."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch

from tensorway.core.errors import ExportError, ModelError


def refuse_scripts(module: torch.nn.Module) -> None:
    for path, part in module.named_modules():
        if isinstance(part, torch.jit.ScriptModule):
            raise ExportError(
                f"PyTorch cannot export TorchScript, which {repr(path) if path else 'the module'} is. "
                "Pass the torch.nn.Module that it was made from."
            )


def _call_state() -> dict[str, Any]:
    """What a module runs around its `forward`, as it is in a new module."""
    hooks = {name: each for name, each in vars(torch.nn.Module()).items() if "hook" in name}
    return hooks | {"_compiled_call_impl": None}


def _twin(module: torch.nn.Module, **changes: Any) -> torch.nn.Module:
    twin = object.__new__(type(module))  # a parametrized module refuses copy.copy
    vars(twin).update(vars(module), **changes)
    return twin


def with_forward(
    module: torch.nn.Module, function: Callable[..., Any], names: Iterable[str] = ()
) -> torch.nn.Module:
    """A module whose `forward(*names)` is `function(module, *names)`.

    It has the module's own children, where a wrapper would put its name before each layer's path.
    """
    stand_in = _twin(module, **_call_state())

    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(_twin(module, training=stand_in.training), *args, **kwargs)

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    vars(forward)["__signature__"] = inspect.Signature(parameters)
    vars(stand_in)["forward"] = forward
    return stand_in


class Caller(torch.nn.Module):
    """Runs `function(module)` on the module itself.

    transformers marks the model whose layers it has hooked. It would hook them again for each twin.
    """

    def __init__(self, module: torch.nn.Module, function: Callable[[Any], Any]) -> None:
        super().__init__()
        self.module, self._function = module, function

    def forward(self) -> Any:
        return self._function(self.module)


class AbsentWeight(torch.Tensor):
    """A weight's shape, dtype and device. On the meta device it would draw a pipeline's inputs there."""

    _is_param = True
    _path: str

    @staticmethod
    def like(weight: torch.Tensor, path: str) -> AbsentWeight:
        absent: AbsentWeight = torch.Tensor._make_wrapper_subclass(
            AbsentWeight, weight.shape, dtype=weight.dtype, device=weight.device
        )
        absent._path = path
        return absent

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("data_ptr", "untyped_storage", "numpy", "tolist", "__dlpack__", "__reduce_ex__"):
            raise _absence((args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is torch.ops.aten._has_compatible_shallow_copy_type.default:  # asked by Module.to
            return args[0] is args[1]
        raise _absence((args, kwargs))

    def __deepcopy__(self, memo: object) -> AbsentWeight:
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self._path}: {self.dtype}{list(self.shape)}, held by the runtime>"


def _absence(arguments: object) -> Exception:
    leaves = torch.utils._pytree.tree_leaves(arguments)
    path = next(each._path for each in leaves if isinstance(each, AbsentWeight))
    return ModelError(
        f"a bridged module has no weights, so {path!r} cannot be read, changed or moved. Only its forward "
        "runs in the runtime: bridge the part that you call, or use the original."
    )


def without_weights(module: torch.nn.Module) -> torch.nn.Module:
    """A deep copy in evaluation mode, less the parameters, and less the hooks, which an export contains."""
    memo: dict[int, Any] = {
        id(each): AbsentWeight.like(each, path) for path, each in module.named_parameters()
    }
    memo |= {id(part): object.__new__(type(part)) for part in module.modules()}
    for path, part in module.named_modules():
        state = _call_state() | {"training": False}
        for name, value in vars(part).items():
            if name in state:
                continue
            if isinstance(value, torch.Tensor) and not value.is_leaf:  # made from weights, as by weight_norm
                state[name] = AbsentWeight.like(value, f"{path}.{name}".lstrip("."))
                continue
            try:
                state[name] = copy.deepcopy(value, memo)
            except (TypeError, RuntimeError):  # a lock, a file, a list of tensors with a gradient history
                state[name] = value
        vars(memo[id(part)]).update(state)
    hollow: torch.nn.Module = memo[id(module)]
    return hollow
