"""Records what each module of a model returns: with hooks, or by stepping through a program's graph."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

import tensorway as tw
from tensorway.plugins import Recording, map_tensors, tensors_in

_Taken = list[tuple[torch.Tensor, int]]
"""A call's input tensors, each with the count of writes that it had seen."""


def _dense(value: object) -> list[torch.Tensor]:
    return [
        each
        for each in tensors_in(value)
        if isinstance(each, torch.Tensor) and each.layout is torch.strided and not each.is_nested
    ]


def _writes(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _taken(value: object) -> _Taken:
    return [(each, _writes(each)) for each in _dense(value)]


def _ordinary(value: Any) -> Any:
    """Inference tensors do not count their writes, and their clones outside that mode do."""
    return map_tensors(
        lambda leaf: leaf.clone() if isinstance(leaf, torch.Tensor) and leaf.is_inference() else leaf, value
    )


def _gain(weight: torch.Tensor | None, variance: torch.Tensor, eps: float) -> torch.Tensor:
    """What a batch norm multiplies each channel by, and an export folds into the weight before it."""
    gain: torch.Tensor = (variance + eps).rsqrt()
    return gain if weight is None else gain * weight


def _module_weight(part: Any) -> torch.Tensor | None:
    if isinstance(part, torch.nn.modules.batchnorm._BatchNorm) and part.running_var is not None:
        return _gain(part.weight, part.running_var, part.eps)
    weight: torch.Tensor | None = part._parameters.get("weight")
    return weight


class _Recorder:
    def __init__(self, activations: Recording) -> None:
        self._activations = activations
        self._known: Any = WeakIdKeyDictionary()
        self._calls: Counter[str] = Counter()

    def _position(self, tensor: torch.Tensor, writes: int) -> int | None:
        position, then = self._known.get(tensor, (None, None))
        return position if then == writes else None

    def add(
        self,
        paths: Sequence[str],
        taken: _Taken,
        result: object,
        has_parts: bool,
        has_weights: bool,
        weight: Callable[[], torch.Tensor | None],
    ) -> Any:
        """Returns the result, with the replacements that were asked for."""
        self._calls[paths[0]] += 1
        call = self._calls[paths[0]]
        source = self._position(*taken[0]) if len(taken) == 1 and not has_parts else None
        replaced = {}
        for index, tensor in enumerate(_dense(result)):
            writes = _writes(tensor)
            if any(tensor is each and writes == then for each, then in taken):
                continue  # it computed nothing, as with dropout in evaluation
            if (position := self._position(tensor, writes)) is not None:
                self._activations[position].scopes += paths
                continue
            name = paths[0] + (f"#{call}" if call > 1 else "") + (f"[{index}]" if index else "")
            going_on = tensor
            if name in self._activations.replacements:
                # Not in place: the result may be a view of the module's own weights.
                given = tw.convert(self._activations.replacements.pop(name), "torch")
                going_on = replaced[id(tensor)] = torch.empty_like(tensor).copy_(given)
            self._known[going_on] = (len(self._activations), _writes(going_on))
            if self._activations.is_read and (found := weight()) is not None:
                self._activations.weights[name] = found.detach()
            # A clone, as an in-place activation or residual sum is about to overwrite it.
            value = tensor.detach().clone() if self._activations.is_read else None
            self._activations.add(name, list(paths), value, source, has_weights)
        return map_tensors(lambda leaf: replaced.get(id(leaf), leaf), result) if replaced else result


def record_modules(
    root: torch.nn.Module, arguments: list[Any], keywords: dict[str, Any], activations: Recording
) -> Any:
    recorder, thread = _Recorder(activations), threading.get_ident()
    open_calls: dict[torch.nn.Module, list[_Taken]] = {}
    paths: dict[torch.nn.Module, list[str]] = {}
    for path, part in root.named_modules(remove_duplicate=False):
        if path and not isinstance(part, torch.jit.ScriptModule):  # which takes no hooks
            paths.setdefault(part, []).append(path)

    def before(part: torch.nn.Module, args: object, kwargs: object) -> None:
        if threading.get_ident() == thread:
            open_calls.setdefault(part, []).append(_taken((args, kwargs)))

    def after(part: torch.nn.Module, args: object, result: object) -> object:
        if threading.get_ident() != thread:
            return result
        has_parts = next(part.children(), None) is not None
        has_weights = next(part.parameters(), None) is not None
        taken = open_calls[part].pop()
        return recorder.add(paths[part], taken, result, has_parts, has_weights, partial(_module_weight, part))

    with ExitStack() as hooks, torch.inference_mode(False), torch.no_grad():
        for part in paths:
            hooks.enter_context(part.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(part.register_forward_hook(after))
        return root(*_ordinary(arguments), **_ordinary(keywords))


def _scopes(node: torch.fx.Node) -> dict[str, str]:
    """The module calls that a node lies in, outermost first, each with its module's path."""
    stack = node.meta.get("nn_module_stack", {}) if node.op == "call_function" else {}
    return {call: path for call, (path, _) in stack.items() if path}


class _Stepper(torch.fx.Interpreter):
    def __init__(self, module: torch.fx.GraphModule, activations: Recording) -> None:
        super().__init__(module)
        self._recorder = _Recorder(activations)

    def run_node(self, n: torch.fx.Node) -> Any:
        sources = [each for each in n.all_input_nodes if each.op != "get_attr"]
        taken = _taken([self.env[each] for each in sources])
        result = super().run_node(n)
        # A module returns the values that are used outside it.
        left = [
            path for call, path in _scopes(n).items() if any(call not in _scopes(user) for user in n.users)
        ]
        if not left or not isinstance(result, torch.Tensor):
            return result
        has_weights = len(sources) < len(n.all_input_nodes)
        return self._recorder.add(left[::-1], taken, result, False, has_weights, partial(self._weight, n))

    def _weight(self, node: torch.fx.Node) -> torch.Tensor | None:
        if node.target is torch.ops.aten.batch_norm.default:
            _, weight, _, _, variance, _, _, eps, *_ = self.fetch_args_kwargs_from_env(node)[0]
            return None if variance is None else _gain(weight, variance, eps)
        stored = (each for each in node.all_input_nodes if each.op == "get_attr")
        return next((self.env[each] for each in stored if str(each.target).endswith(".weight")), None)


def record_graph(module: torch.fx.GraphModule, values: list[Any], activations: Recording) -> Any:
    with torch.inference_mode(False), torch.no_grad():
        return _Stepper(module, activations).run(*_ordinary(values))
