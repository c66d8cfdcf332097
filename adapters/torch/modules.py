"""Runs a torch.nn.Module as a Model."""

from __future__ import annotations

import copy
import inspect
import sys
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

import tensorway as tw
from tensorway import Device, DType, RunOptions, ValueInfo
from tensorway.adapters.torch import gradients
from tensorway.adapters.torch.backend import BACKEND, CPU, FROM_TORCH
from tensorway.adapters.torch.exporting import export
from tensorway.adapters.torch.modes import evaluating
from tensorway.adapters.torch.precision import full_precision
from tensorway.adapters.torch.recording import record_modules
from tensorway.plugins import (
    CallableRunner,
    Place,
    Pullback,
    Recording,
    copy_of,
    dtype_of,
    map_tensors,
    named_outputs,
    places,
    record_copy,
    replaced,
    tensors_in,
)

_Parameter = inspect.Parameter


def _signature(forward: Any) -> object:
    if not hasattr(forward, "schema"):
        return forward
    parameters = [  # TorchScript
        _Parameter(each.name, _Parameter.POSITIONAL_OR_KEYWORD).replace(
            default=None if each.has_default_value() else _Parameter.empty
        )
        for each in forward.schema.arguments[1:]
    ]
    # There, a required keyword may follow one that has a default.
    return inspect.Signature(parameters, __validate_parameters__=False)


def _is_text(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "SUT"


class ModuleRunner(CallableRunner):
    backend = BACKEND
    writes_inputs = True
    _activations: Recording | None = None

    def __init__(self, module: torch.nn.Module, device: Device) -> None:
        super().__init__(_signature(module.forward))
        self._module = module
        self.device = device
        self._watched: set[str] = set()
        """The parameters that have been replaced once under a Watch, which is too slow for every call."""

    def prepare(self, info: ValueInfo, value: object, cast: bool) -> Any:
        device = None if self.device == CPU else self.device
        wanted = self._float_dtype() if cast else None

        def feed(leaf: object) -> object:
            if _is_text(leaf):
                return leaf
            if wanted is None:
                return tw.convert(leaf, "torch", None, device)
            if not tw.backend_of(leaf):  # a capsule can be read only once
                leaf = tw.as_tensor(leaf)
            return tw.convert(leaf, "torch", wanted if "float" in dtype_of(leaf).name else None, device)

        # The module may add to a list or a dict that it is given, as to a cache.
        return map_tensors(feed, value, reuses=True)

    def _float_dtype(self) -> DType | None:
        weights = (each for each in self._module.parameters() if each.is_floating_point())
        return next((FROM_TORCH.get(each.dtype) for each in weights), None)

    def run(self, inputs: dict[Any, Any], options: RunOptions) -> dict[str, Any]:
        arguments, keywords = self.arguments(inputs)
        module = self._module
        if self._activations is None:
            result = evaluating(module, False, module, *arguments, **keywords)
        else:
            result = evaluating(module, False, self._record, arguments, keywords, self._activations)
        items = named_outputs(map_tensors(_alias, result))
        del result
        return _owned(items)

    def parameters(self) -> dict[str, Any]:
        return {name: each for name, each in self._module.named_parameters() if each.requires_grad}

    def vjp(
        self, inputs: dict[Any, Any], wanted: Collection[Place | str], parameters: Mapping[str, Any]
    ) -> tuple[dict[str, Any], Pullback]:
        weights, starts = dict(parameters), places(inputs) if wanted else {}
        tracked: dict[Place | str, torch.Tensor] = {}
        for key in wanted:
            if isinstance(key, str):
                weights[key] = tracked[key] = weights[key].detach().requires_grad_()
            else:
                tracked[key] = starts[key].detach().requires_grad_()

        def call() -> tuple[Any, dict[int, str]]:
            # Clones, as autograd forbids an in-place operation on the tensors that it starts from.
            clones = {key: tracked[key].clone() for key in wanted if not isinstance(key, str)}
            arguments, keywords = self.arguments(replaced(inputs, clones) if clones else inputs)
            module, originals = (
                gradients.with_parameters(self._module, weights) if weights else (self._module, {})
            )
            with nullcontext() if self._watched.issuperset(weights) else gradients.Watch(originals):
                return module(*arguments, **keywords), originals

        result, originals = evaluating(self._module, True, call)
        results = named_outputs(result)
        outputs = places(results)
        if originals:
            gradients.require_unused(originals, outputs.values())
            self._watched.update(weights)
        # A checkpointed part runs again in the backward pass, and must do so in the same mode.
        pullback = partial(evaluating, self._module, False, gradients.pull, outputs, tracked)
        return map_tensors(gradients.read_only, results), pullback

    def recording(self, activations: Recording) -> ModuleRunner | None:
        runner = copy.copy(self)
        runner._activations = activations
        return runner

    def plainly(self) -> AbstractContextManager[None]:
        return full_precision()

    def _record(self, arguments: list[Any], keywords: dict[str, Any], activations: Recording) -> Any:
        return record_modules(self._module, arguments, keywords, activations)

    def _exportable(self) -> Any:
        return self._module

    def export_onnx(
        self,
        feeds: dict[Any, Any],
        inputs: Mapping[str, tuple[Any, Mapping[int, str]]],
        outputs: Mapping[str, Mapping[int, str]],
        opset: int | None,
        path: str,
    ) -> Any:
        arguments = (self._exportable(), *self.arguments(feeds), inputs, outputs, opset, path)
        return evaluating(self._module, torch.is_grad_enabled(), export, *arguments)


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
    held = {id(each) for each in dense if _is_held(each.untyped_storage(), ours) or _in_cuda_graph(each)}
    # Nothing tells who else holds another framework's tensor.
    held |= {id(each) for each in tensors if not isinstance(each, torch.Tensor)}

    def own(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return copy_of(leaf, CallableRunner.HELD)
        if id(leaf) not in held or not leaf.numel():
            return leaf
        record_copy(CallableRunner.HELD, leaf.nbytes)
        return leaf.clone(memory_format=torch.contiguous_format)

    owned: dict[str, Any] = map_tensors(own, items) if held else items
    return owned


def _in_cuda_graph(tensor: torch.Tensor) -> bool:
    """Whether it may lie in a graph of torch.compile(mode="reduce-overhead"), whose next run frees it."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees") if tensor.is_cuda else None
    graphs = getattr(getattr(trees, "local", None), "tree_manager_containers", {})  # those of this thread
    return tensor.device.index in graphs if graphs else False


def _is_held(storage: torch.UntypedStorage, ours: Counter[int]) -> bool:
    # Memory that PyTorch cannot resize came from elsewhere. The Python storage object counts as one user.
    return not storage.resizable() or torch._C._storage_Use_Count(storage._cdata) > ours[storage._cdata] + 1
