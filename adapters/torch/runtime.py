"""Runs a torch.nn.Module as a Model, and dresses a Model as a torch.nn.Module."""

from __future__ import annotations

import dataclasses
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch

from tensorway.adapters.torch.backend import BACKEND, native_device
from tensorway.core import copies, dtypes, handoff
from tensorway.core._native import View
from tensorway.core.containers import map_tensors, tensors_in
from tensorway.core.device import CPU, Device
from tensorway.core.errors import ArgumentError, DeviceError, UnsupportedError, type_name
from tensorway.core.outputs import Outputs
from tensorway.core.reasons import Reason
from tensorway.core.runtime import Runner, ValueInfo

_Parameter = inspect.Parameter
_HELD = Reason("the output shares memory with an input or with the module's state", "output", asked=True)

_LOCK = threading.Lock()
_EVALUATING: dict[int, int] = {}
"""For each module that we have switched to evaluation, how many calls are running it."""


@contextmanager
def _evaluating(root: torch.nn.Module) -> Iterator[None]:
    """Switches a module in training mode to evaluation for the call, and leaves it as it was found.

    A root in evaluation mode is left alone: a part that still trains was set so on purpose.
    """
    with _LOCK:
        active = root.training or id(root) in _EVALUATING
        parts = (
            [part for part in root.modules() if part.training or id(part) in _EVALUATING] if active else []
        )
        for part in parts:
            _EVALUATING[id(part)] = _EVALUATING.get(id(part), 0) + 1
            part.training = False
    try:
        yield
    finally:
        with _LOCK:
            for part in parts:
                _EVALUATING[id(part)] -= 1
                if not _EVALUATING[id(part)]:
                    del _EVALUATING[id(part)]
                    part.training = True


def _parameters(forward: Any) -> list[inspect.Parameter]:
    if not hasattr(forward, "schema"):
        return list(inspect.signature(forward).parameters.values())
    return [  # TorchScript
        _Parameter(each.name, _Parameter.POSITIONAL_OR_KEYWORD).replace(
            default=None if each.has_default_value() else _Parameter.empty
        )
        for each in forward.schema.arguments[1:]
    ]


class ModuleRunner(Runner):
    outputs = ()

    def __init__(self, module: torch.nn.Module, device: Device) -> None:
        self._module = module
        self._device = device
        parameters = _parameters(module.forward)
        kinds = {each.kind for each in parameters}
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self.inputs = tuple(ValueInfo(each.name, optional=each.default is not each.empty) for each in named)
        self.positional = tuple(each.name for each in named if each.kind is not each.KEYWORD_ONLY)
        self.takes_any_positional = _Parameter.VAR_POSITIONAL in kinds
        self.takes_any_keyword = _Parameter.VAR_KEYWORD in kinds

    def prepare(self, info: ValueInfo, value: object, cast: bool) -> Any:
        changes: dict[str, Any] = {} if self._device == CPU else {"device": self._device}
        wanted = self._float_dtype() if cast else None

        def feed(leaf: object) -> torch.Tensor:
            if wanted is None:
                return handoff.hand_off(leaf, BACKEND, **changes)
            source = handoff.borrow(leaf)
            dtype = wanted if source.view.dtype in dtypes.FLOATS else None
            return handoff.hand_off(source, BACKEND, dtype=dtype, **changes)

        return map_tensors(feed, value)

    def _float_dtype(self) -> dtypes.DType | None:
        weights = (each for each in self._module.parameters() if each.is_floating_point())
        return next((BACKEND.dtype_of(each.dtype) for each in weights), None)

    def run(
        self, feeds: dict[Any, Any], names: Sequence[str] | None, into: Mapping[str, View] | None
    ) -> tuple[Mapping[str, int], list[Any]]:
        # Forward hooks see positional arguments only, so as many as possible go by position.
        keywords = dict(feeds)
        arguments = []
        for key in chain(self.positional, range(len(self.positional), len(feeds))):
            if key not in keywords:
                break
            arguments.append(keywords.pop(key))
        with torch.no_grad(), _evaluating(self._module):
            result = self._module(*arguments, **keywords)
        items = _named(map_tensors(_alias, result))
        del result
        items = _owned(items)
        return {name: position for position, name in enumerate(items)}, list(items.values())


def _named(result: Any) -> dict[str, Any]:
    if isinstance(result, Mapping | Outputs):
        return {str(name): value for name, value in result.items()}
    if dataclasses.is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    if isinstance(result, tuple | list):
        names = getattr(result, "_fields", None) or getattr(result, "__match_args__", ())
        return dict(zip(names or (f"output_{index}" for index in range(len(result))), result, strict=True))
    return {"output": result}


def _alias(leaf: object) -> object:
    return leaf.detach() if isinstance(leaf, torch.Tensor) else leaf


def _owned(items: dict[str, Any]) -> dict[str, Any]:
    """Clones the outputs whose memory something else holds, and so could overwrite later."""
    tensors = tensors_in(items)
    dense = [
        each
        for each in tensors
        if type(each) is torch.Tensor and each.layout is torch.strided and not each.is_nested
    ]
    ours = Counter(each.untyped_storage()._cdata for each in dense)
    held = {id(each) for each in dense if _is_held(each.untyped_storage(), ours)}

    def own(leaf: Any) -> Any:
        if id(leaf) not in held or not leaf.numel():
            return leaf
        copies.record([_HELD], leaf.nbytes)
        return leaf.clone(memory_format=torch.contiguous_format)

    owned: dict[str, Any] = map_tensors(own, items) if held else items
    return owned


def _is_held(storage: torch.UntypedStorage, ours: Counter[int]) -> bool:
    # Memory that PyTorch cannot resize came from elsewhere. The Python storage object counts as one user.
    return not storage.resizable() or torch._C._storage_Use_Count(storage._cdata) > ours[storage._cdata] + 1


class ModelModule(torch.nn.Module):
    """A Model inside a PyTorch pipeline. It has no parameters, and no gradient flows through it."""

    def __init__(self, call: Callable[[tuple[Any, ...], dict[str, Any]], Outputs], description: str) -> None:
        super().__init__()
        self._call = call
        self._description = description

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        outputs = self._call(args, kwargs)
        return outputs[0] if len(outputs) == 1 else outputs

    def extra_repr(self) -> str:
        return self._description


class TorchRuntime:
    name = "torch"
    as_module = ModelModule

    def load(self, source: object, device: Device, options: object) -> Runner:
        if not isinstance(source, torch.nn.Module):
            raise UnsupportedError(f"the torch runtime runs a torch.nn.Module, not a {type_name(source)}")
        if options is not None:
            raise ArgumentError("the torch runtime takes no options")
        if device not in BACKEND.devices():
            raise DeviceError(
                f"cannot run on {device}: torch has only {', '.join(map(str, BACKEND.devices()))} here"
            )
        places = {each.device for each in chain(source.parameters(), source.buffers())}
        if places and native_device(device) not in places:
            raise DeviceError(
                f"the module's weights are on {', '.join(sorted(map(str, places)))}, not on {device}. "
                "Pass their device, or move the module first."
            )
        return ModuleRunner(source, device)


RUNTIME = TorchRuntime()
