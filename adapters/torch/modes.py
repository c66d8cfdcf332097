"""Switches a module to evaluation for a call, and back, whatever interrupts the call."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from tensorway.plugins import fork_safe_lock

Module = torch.nn.Module


@dataclass(eq=False, slots=True)
class _Call:
    thread: int
    switched: dict[int, Module] = field(default_factory=dict)
    """The parts that belong in training mode, by id."""
    resting: list[Module] = field(default_factory=list)
    """The parts that the user had set to evaluation."""


_LOCK = fork_safe_lock()
_CALLS: set[_Call] = set()
"""Those under way that hold a module in evaluation mode."""


def evaluating(root: Module, tracks: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls the function with the module in evaluation mode, and with autograd on only if `tracks`.

    A root in evaluation mode is left alone: a part that still trains was set so on purpose.
    This is no context manager, since Ctrl-C can arrive on entry to a Python `__exit__`.
    """
    call, tracked = _Call(threading.get_ident()), torch.is_grad_enabled()
    try:
        torch._C._set_grad_enabled(tracks)
        _begin(call, root)
        return function(*args, **kwargs)
    finally:
        torch._C._set_grad_enabled(tracked)
        try:
            _end(call)
        except BaseException:
            _end(call)
            raise


def _held(but: _Call) -> set[int]:
    return {key for call in list(_CALLS) if call is not but for key in call.switched}


def _begin(call: _Call, root: Module) -> None:
    with _LOCK:
        held = _held(call)
        if getattr(root, "training", False) or id(root) in held:  # a frozen TorchScript module has no mode
            every = list(root.modules())
            call.switched = {id(part): part for part in every if part.training or id(part) in held}
            call.resting = [part for part in every if id(part) not in call.switched]
            _CALLS.add(call)
            _set_mode([part for part in call.switched.values() if part.training], False)


def _end(call: _Call) -> None:
    """It may be cut short anywhere, and run again."""
    if call in _CALLS:
        with _LOCK:
            held = _held(call)
            _set_mode([part for key, part in call.switched.items() if key not in held], True)
            _set_mode([*call.resting, *(part for key, part in call.switched.items() if key in held)], False)
            _CALLS.discard(call)


def _set_mode(parts: list[Module], training: bool) -> None:
    for part in parts:
        if not (training or part.training):  # the flag alone does not show that an override has run
            continue
        # An override may do more than set the flag, as in merging LoRA weights. It sets its children's too.
        if type(part).train is not Module.train:
            part.train(training)
        part.training = training


def _end_other_threads_calls() -> None:
    for call in list(_CALLS):
        if call.thread != threading.get_ident():
            _end(call)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_other_threads_calls)
