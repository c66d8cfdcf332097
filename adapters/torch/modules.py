"""Runs a torch.nn.Module as a Model."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch

from tensorway.adapters.torch.backend import BACKEND
from tensorway.adapters.torch.exporting import export
from tensorway.adapters.torch.recording import record_modules
from tensorway.core import _native
from tensorway.core._native import View
from tensorway.core.backends.neutral import TENSORS
from tensorway.core.copy import tracing
from tensorway.core.copy.reasons import Reason
from tensorway.core.devices import streams
from tensorway.core.exchange import foreign
from tensorway.core.exchange.containers import is_text, tensors_in
from tensorway.core.models.runtime import Activation, Axes, Bounds, Runner, ValueInfo
from tensorway.core.types import dtypes
from tensorway.core.types.device import CPU, Device
from tensorway.core.types.outputs import Outputs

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
        # A frozen TorchScript module has no mode.
        every = list(root.modules()) if getattr(root, "training", False) or id(root) in _EVALUATING else []
        parts = [part for part in every if part.training or id(part) in _EVALUATING]
        for part in parts:
            _EVALUATING[id(part)] = _EVALUATING.get(id(part), 0) + 1
        resting = [part for part in every if id(part) not in _EVALUATING]
        _set_mode(parts, False)
    try:
        yield
    finally:
        with _LOCK:
            for part in parts:
                _EVALUATING[id(part)] -= 1
                if not _EVALUATING[id(part)]:
                    del _EVALUATING[id(part)]
            _set_mode([part for part in parts if id(part) not in _EVALUATING], True)
            _set_mode([*resting, *(part for part in parts if id(part) in _EVALUATING)], False)


def _set_mode(parts: list[torch.nn.Module], training: bool) -> None:
    for part in parts:
        if part.training == training:
            continue
        # An override may do more than set the flag, as in merging LoRA weights. It sets its children's too.
        if type(part).train is not torch.nn.Module.train:
            part.train(training)
        part.training = training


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
    backend = BACKEND
    writes_inputs = True
    outputs: tuple[ValueInfo, ...] = ()
    _activations: list[Activation] | None = None

    def __init__(self, module: torch.nn.Module, device: Device) -> None:
        self._module = module
        self.device = device
        parameters = _parameters(module.forward)
        kinds = {each.kind for each in parameters}
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self.inputs = tuple(ValueInfo(each.name, optional=each.default is not each.empty) for each in named)
        self.positional = tuple(each.name for each in named if each.kind is not each.KEYWORD_ONLY)
        self.takes_any_positional = _Parameter.VAR_POSITIONAL in kinds
        self.takes_any_keyword = _Parameter.VAR_KEYWORD in kinds

    def prepare(self, info: ValueInfo, value: object, cast: bool) -> Any:
        device = None if self.device == CPU else self.device
        wanted = self._float_dtype() if cast else None

        def feed(leaf: object) -> object:
            if is_text(leaf):
                return leaf
            if wanted is None:
                return _native.hand_off(leaf, BACKEND, device=device)
            if foreign.is_capsule(leaf):  # which can be read only once
                leaf = _native.as_tensor(leaf)
            is_float = _native.describe(leaf)[0].dtype in dtypes.FLOATS
            return _native.hand_off(leaf, BACKEND, dtype=wanted if is_float else None, device=device)

        # The module may add to a list or a dict that it is given, as to a cache.
        return _native.map_tensors(feed, value, reuses=True)

    def _float_dtype(self) -> dtypes.DType | None:
        weights = (each for each in self._module.parameters() if each.is_floating_point())
        return next((BACKEND.dtype_of(each.dtype) for each in weights), None)

    def run(
        self, feeds: dict[Any, Any], names: Sequence[str] | None, into: Mapping[str, View] | None
    ) -> tuple[Mapping[str, int], list[Any]]:
        arguments, keywords = self._arguments(feeds)
        given = [] if self.device == CPU else tensors_in(feeds)
        with torch.no_grad(), _evaluating(self._module):
            if self._activations is None:
                result = self._module(*arguments, **keywords)
            else:
                result = self._record(arguments, keywords, self._activations)
        items = named_outputs(_native.map_tensors(_alias, result))
        del result
        items = _owned(items)
        if self.device != CPU:
            _give_back(given, self.device)
        return {name: position for position, name in enumerate(items)}, list(items.values())

    def _arguments(self, feeds: dict[Any, Any]) -> tuple[list[Any], dict[str, Any]]:
        # Forward hooks see positional arguments only, so as many as possible go by position.
        keywords = dict(feeds)
        arguments = []
        for key in chain(self.positional, range(len(self.positional), len(feeds))):
            if key not in keywords:
                break
            arguments.append(keywords.pop(key))
        return arguments, keywords

    def recording(self, activations: list[Activation]) -> Runner | None:
        runner = copy.copy(self)
        runner._activations = activations
        return runner

    @contextmanager
    def plainly(self) -> Iterator[None]:
        # Without gradients, TransformerEncoder in PyTorch 2.13 gives zeros at padded positions.
        before = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            yield
        finally:
            if before:  # of two calls at once, only the first restores it
                torch.backends.mha.set_fastpath_enabled(True)

    def _record(self, arguments: list[Any], keywords: dict[str, Any], activations: list[Activation]) -> Any:
        return record_modules(self._module, arguments, keywords, activations)

    def _exportable(self) -> Any:
        return self._module

    def export_onnx(
        self,
        feeds: dict[Any, Any],
        inputs: Mapping[str, tuple[Any, Axes]],
        outputs: Sequence[str],
        opset: int | None,
        path: str,
    ) -> Bounds:
        with _evaluating(self._module):
            return export(self._exportable(), *self._arguments(feeds), inputs, outputs, opset, path)


def named_outputs(result: Any) -> dict[str, Any]:
    if isinstance(result, Mapping | Outputs):
        return {str(name): value for name, value in result.items()}
    if dataclasses.is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    if isinstance(result, tuple | list):
        names = getattr(result, "_fields", None) or getattr(result, "__match_args__", ())
        return dict(zip(names or (f"output_{index}" for index in range(len(result))), result, strict=True))
    return {"output": result}


def _give_back(inputs: list[Any], device: Device) -> None:
    """The module is still reading them, so another framework's stream must not write to them yet."""
    if stream := BACKEND.stream(device):
        for each in filter(BACKEND.owns, inputs):
            streams.give_back(_native.describe(each)[0], stream)


def _alias(leaf: object) -> object:
    return leaf.detach() if isinstance(leaf, torch.Tensor) else leaf


def _owned(items: dict[str, Any]) -> dict[str, Any]:
    """Clones the outputs whose memory something else holds, and so could overwrite later."""
    tensors = tensors_in(items)
    dense = [
        each
        for each in tensors
        if isinstance(each, torch.Tensor)
        and type(each).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and each.layout is torch.strided
        and not each.is_nested
    ]
    ours = Counter(each.untyped_storage()._cdata for each in dense)
    held = {id(each) for each in dense if _is_held(each.untyped_storage(), ours)}
    # Nothing tells who else holds another framework's tensor.
    held |= {id(each) for each in tensors if not isinstance(each, torch.Tensor)}

    def own(leaf: Any) -> Any:
        if is_text(leaf):
            return leaf.copy()
        if not isinstance(leaf, torch.Tensor):
            return _native.hand_off(leaf, TENSORS, why=_HELD)
        if id(leaf) not in held or not leaf.numel():
            return leaf
        tracing.record([_HELD], leaf.nbytes)
        return leaf.clone(memory_format=torch.contiguous_format)

    owned: dict[str, Any] = _native.map_tensors(own, items) if held else items
    return owned


def _is_held(storage: torch.UntypedStorage, ours: Counter[int]) -> bool:
    # Memory that PyTorch cannot resize came from elsewhere. The Python storage object counts as one user.
    return not storage.resizable() or torch._C._storage_Use_Count(storage._cdata) > ours[storage._cdata] + 1
