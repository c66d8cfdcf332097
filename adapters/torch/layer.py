"""A Model as a torch.nn.Module."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad

from tensorway import ModelError, Outputs, UnsupportedError
from tensorway.plugins import Layer, Place, places, replaced

_DETACHED = ("ort", "openvino", "torch")
"""Programs written for release 0.2 count on these runtimes' layers to stop the gradient."""


class _Call:
    """One call on its way through autograd, which follows only tensors that are passed one by one."""

    def __init__(self, layer: Layer, inputs: dict[Any, Any], wanted: list[Place]) -> None:
        self.layer, self.inputs, self.wanted = layer, inputs, wanted
        self.outputs: dict[str, Any] = {}


class _Crossing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.layer, ctx.wanted = call.layer, call.wanted
        if call.layer.has_gradients:
            call.outputs, ctx.pullback = call.layer.vjp(call.inputs, call.wanted, {}, "torch")
            # The pullback may read the inputs' memory, so autograd must object if they change.
            ctx.save_for_backward(*tensors)
            # Under saved_tensors_hooks it does not, as it takes the hooks' copies for what is read.
            ctx.versions = [(each, each._version) for each in tensors]
        else:
            call.outputs = call.layer.run(call.inputs, "torch")
        results = _tensors(call.outputs)
        ctx.results = list(results)
        ctx.set_materialize_grads(False)
        return tuple(results.values())

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if not ctx.layer.has_gradients:
            raise ctx.layer.no_gradients("To stop the gradient there, detach the layer's inputs.")
        if torch.is_grad_enabled():  # the second derivative would pass for zero
            raise UnsupportedError("a Model gives first derivatives only, so create_graph=True is refused")
        _ = ctx.saved_tensors
        if any(each._version != version for each, version in ctx.versions):
            raise ModelError("an input of the layer was changed in place before backward. Pass a clone.")
        cotangents = {key: each for key, each in zip(ctx.results, given, strict=True) if each is not None}
        found = ctx.pullback(cotangents) if cotangents else {}
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.pullback, ctx.versions  # with all that it saved, as autograd frees its own
        others = len(ctx.needs_input_grad) - 1 - len(ctx.wanted)
        return (None, *map(found.get, ctx.wanted), *[None] * others)


def _tensors(values: dict[Any, Any]) -> dict[Place, torch.Tensor]:
    return {place: each for place, each in places(values).items() if isinstance(each, torch.Tensor)}


def _has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


class ModelModule(torch.nn.Module):
    """A Model inside a PyTorch pipeline. It has no parameters of its own."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self._layer = layer

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            raise UnsupportedError("a Model cannot be traced: the trace would keep its outputs as constants")
        outputs = self._outputs(self._layer.bind(args, kwargs))
        return next(iter(outputs.values())) if len(outputs) == 1 else Outputs.from_items(outputs)

    def _outputs(self, inputs: dict[Any, Any]) -> dict[str, Any]:
        layer = self._layer
        tensors = {} if layer.runtime in _DETACHED else _tensors(inputs)
        if forward_ad._current_level >= 0 and any(map(_has_tangent, tensors.values())):
            raise UnsupportedError("a Model gives gradients in reverse mode only, and an input has a tangent")
        wanted = {place: each for place, each in tensors.items() if each.requires_grad}
        if not (wanted and torch.is_grad_enabled()):
            return layer.run(inputs, "torch")
        # Autograd cannot save an inference tensor, which does not count its writes.
        if clones := {place: each.clone() for place, each in tensors.items() if each.is_inference()}:
            inputs, tensors = replaced(inputs, clones), tensors | clones
        call = _Call(layer, inputs, list(wanted))
        results = _Crossing.apply(call, *(wanted | tensors).values())  # type: ignore[no-untyped-call]
        return replaced(call.outputs, dict(zip(_tensors(call.outputs), results, strict=True)))

    def extra_repr(self) -> str:
        return repr(self._layer)
