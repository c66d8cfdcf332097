"""Runs a plain callable on NumPy arrays."""

from __future__ import annotations

import sys
from collections import Counter
from typing import Any

import numpy as np

from tensorway.core import _native
from tensorway.core.errors import ArgumentError, DeviceError, UnsupportedError, type_name
from tensorway.core.exchange.containers import tensors_in
from tensorway.core.models.callables import CallableRunner, named_outputs
from tensorway.core.models.runtime import Runner, RunOptions, Runtime, copy_of
from tensorway.core.types.device import CPU, Device


class FunctionRunner(CallableRunner):
    writes_inputs = True

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._function = function

    def run(self, inputs: dict[Any, Any], options: RunOptions) -> dict[str, Any]:
        arguments, keywords = self.arguments(inputs)
        return _owned(named_outputs(_native.map_tensors(_alias, self._function(*arguments, **keywords))))


def _alias(leaf: object) -> object:
    """NumPy makes the array that owns the memory the base of every view, so its references can be counted."""
    return leaf.view() if type(leaf) is np.ndarray else leaf


def _owned(items: dict[str, Any]) -> dict[str, Any]:
    """Copies the outputs whose memory something else holds, and so could overwrite later."""
    views = [each for each in tensors_in(items) if type(each) is np.ndarray]
    ours = Counter(id(each.base) for each in views)
    fresh = {id(each) for each in views if _is_fresh(each, ours[id(each.base)])}

    def own(leaf: Any) -> Any:
        if id(leaf) in fresh or isinstance(leaf, np.generic):
            return leaf
        return copy_of(leaf, CallableRunner.HELD)

    owned: dict[str, Any] = _native.map_tensors(own, items)
    return owned


def _is_fresh(view: Any, ours: int) -> bool:
    # The argument of getrefcount is one more reference.
    return (
        type(view.base) is np.ndarray and view.base.flags.owndata and sys.getrefcount(view.base) == ours + 1
    )


class FunctionRuntime(Runtime):
    name = "numpy"

    def accepts(self, source: object) -> bool:
        return callable(source) and not isinstance(source, type)

    def load(self, source: object, device: Device, options: object) -> Runner:
        if not self.accepts(source):
            raise UnsupportedError(f"the numpy runtime runs a function, not a {type_name(source)}")
        if options is not None:
            raise ArgumentError("the numpy runtime takes no options")
        if device != CPU:
            raise DeviceError(f"cannot run on {device}: a function of NumPy arrays runs on the CPU")
        return FunctionRunner(source)


RUNTIME = FunctionRuntime()
