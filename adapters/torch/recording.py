"""Records what each module of a model returns: with hooks, or by stepping through a program's graph."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tensorway.core import _native
from tensorway.core.exchange.containers import tensors_in
from tensorway.core.models.runtime import Activation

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
    return _native.map_tensors(lambda leaf: leaf.clone() if leaf.is_inference() else leaf, value)


class _Recorder:
    def __init__(self, activations: list[Activation]) -> None:
        self._activations = activations
        self._known: Any = WeakIdKeyDictionary()
        self._calls: Counter[str] = Counter()

    def _position(self, tensor: torch.Tensor, writes: int) -> int | None:
        position, then = self._known.get(tensor, (None, None))
        return position if then == writes else None

    def add(
        self, paths: Sequence[str], taken: _Taken, result: object, has_parts: bool, has_weights: bool
    ) -> None:
        self._calls[paths[0]] += 1
        call = self._calls[paths[0]]
        source = self._position(*taken[0]) if len(taken) == 1 and not has_parts else None
        tensors = _dense(result)
        for index, tensor in enumerate(tensors):
            writes = _writes(tensor)
            if any(tensor is each and writes == then for each, then in taken):
                continue  # it computed nothing, as with dropout in evaluation
            if (position := self._position(tensor, writes)) is not None:
                self._activations[position].scopes += paths
                continue
            name = paths[0] + (f"#{call}" if call > 1 else "") + (f"[{index}]" if index else "")
            self._known[tensor] = (len(self._activations), writes)
            # A clone, as an in-place activation or residual sum is about to overwrite it.
            self._activations.append(
                Activation(name, list(paths), tensor.detach().clone(), source, has_weights)
            )


def record_modules(
    root: torch.nn.Module, arguments: list[Any], keywords: dict[str, Any], activations: list[Activation]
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

    def after(part: torch.nn.Module, args: object, result: object) -> None:
        if threading.get_ident() == thread:
            has_parts = next(part.children(), None) is not None
            has_weights = next(part.parameters(), None) is not None
            recorder.add(paths[part], open_calls[part].pop(), result, has_parts, has_weights)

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
    def __init__(self, module: torch.fx.GraphModule, activations: list[Activation]) -> None:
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
        if left and isinstance(result, torch.Tensor):
            self._recorder.add(left[::-1], taken, result, False, len(sources) < len(n.all_input_nodes))
        return result


def record_graph(module: torch.fx.GraphModule, values: list[Any], activations: list[Activation]) -> Any:
    with torch.inference_mode(False), torch.no_grad():
        return _Stepper(module, activations).run(*_ordinary(values))
