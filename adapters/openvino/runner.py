"""Runs a CompiledModel, and sees that each output is the caller's own."""

from collections.abc import Mapping
from math import ceil
from typing import Any

import numpy as np
from numpy import ndarray
from openvino._pyopenvino import Tensor

from tensorway.adapters.openvino import elements, integers
from tensorway.adapters.openvino.backend import BACKEND, on_array
from tensorway.adapters.openvino.ports import Ports
from tensorway.adapters.openvino.requests import requests_of
from tensorway.core import _native
from tensorway.core._native import View
from tensorway.core.copy.reasons import Reason, reasons_for
from tensorway.core.models.runtime import Runner, RunOptions
from tensorway.core.tensors import writes
from tensorway.core.types import dtypes

_ALIAS = Reason("the model returns one of its inputs, or one tensor twice", "output", asked=True)
_KEPT = Reason("OpenVINO keeps the memory of this output for a later call", "output", asked=True)
_SMALL = 64 << 10
"""To copy this many bytes out of a request is quicker than to make another request."""
# OpenVINO reads these from an array's own dtype. NumPy has two names for each 64-bit integer.
_SELF_DESCRIBED = frozenset(map(np.dtype, ("float32", "float16", "int32", "uint8")))


class RequestRunner(Runner):
    backend = BACKEND
    takes_as_arrays = tuple(each for each in dtypes.ALL if each.bits >= 8)  # so their values can be checked
    thread_safe = True

    def __init__(self, compiled: Any, ports: Ports, model: Any = None) -> None:
        graph = compiled.get_runtime_model()
        dynamic = _is_dynamic(graph)
        self._requests = requests_of(compiled, dynamic)
        self._lend = self._requests.lend
        self._has_state = self._lend(lambda request, *_: (bool(request.query_state()), True))
        # In OpenVINO 2026.5, a cancelled run leaves its shapes in a dynamic graph, and later runs use them.
        self.cancels = not dynamic
        self.inputs, self.outputs = ports.inputs, ports.outputs
        used = [
            (each.name, ports.slots[each.name], each.dtype)
            for each in self.inputs
            if each.dtype and each.name in ports.slots
        ]
        limits = integers.input_limits(used, model)
        self._slots = [
            (name, slot, elements.TYPES[dtype], dtype.numpy in _SELF_DESCRIBED, limits.get(name))
            for name, slot, dtype in used
        ]
        self._indices = {each.name: index for index, each in enumerate(self.outputs)}
        by_slot = {slot: name for name, slot in ports.slots.items()}
        wires = _wires(graph)
        self._echoes = {name: by_slot[wires[at]] for name, at in self._indices.items() if at in wires}
        # OpenVINO 2026.5 writes a smaller result into a larger buffer, whatever the model declares.
        self._shapes = {
            name: tuple(port.shape)
            for name, port in zip(self._indices, compiled.outputs, strict=True)
            if not dynamic and name not in self._echoes
        }
        self._as_array = {each.name for each in self.outputs if each.dtype in dtypes.NUMPY_OWN}
        self._is_plain = (
            not wires and len(self._as_array) == len(self.outputs) and not self._requests.is_fixed
        )

    def run(self, inputs: dict[Any, Any], options: RunOptions) -> Any:
        return self._lend(self._infer, inputs, options)

    def _infer(self, request: Any, inputs: dict[Any, Any], options: RunOptions) -> tuple[Any, bool]:
        tensors = {}
        for name, slot, element, is_self_described, limit in self._slots:
            value = inputs[name]
            if limit:
                integers.check_input(name, value, limit)
            if type(value) is not ndarray:
                tensors[slot] = value
            elif is_self_described and value.size and value.ndim:
                try:
                    tensors[slot] = Tensor(value, True)
                except ValueError:  # it is read-only
                    tensors[slot] = on_array(value, element, value.shape)
            else:
                tensors[slot] = on_array(value, element, value.shape)
        if self._has_state:
            request.reset_state()
        if self._is_plain and not (options.into or options.timeout):
            copies = []
            for array in request.infer(tensors, True, False).values():  # share_outputs, decode_strings
                if array.nbytes <= _SMALL:
                    copies.append(array.copy())
            if len(copies) == len(self._indices):
                return copies, True
            return self._results(request, inputs, options), False
        bound = self._bind(request, options.into)
        # `infer` would use this thread's own stream, even if that is busy and another is free.
        if options.timeout or self._requests.is_fixed:
            _infer_in_time(request, tensors, options.timeout)
        else:
            request.infer(tensors, True, False)
        results = self._results(request, inputs, options)
        del bound
        return results, False

    def _bind(self, request: Any, into: Mapping[str, View]) -> list[Any]:
        """The tensors that it now writes in place, which must outlive the run."""
        if any(self._shapes.get(name, view.shape) != view.shape for name, view in into.items()):
            return []
        bound = []
        for name, view in into.items():
            if view.size and name in self._shapes and not reasons_for(view, BACKEND.refuses):
                bound.append(BACKEND.receive(view))
                request.set_output_tensor(self._indices[name], bound[-1])
        return bound

    def _results(self, request: Any, inputs: dict[Any, Any], options: RunOptions) -> dict[str, Any]:
        into, results = options.into, {}
        taken = {_native.describe(each)[0].address for each in (*inputs.values(), *into.values())}
        for name in options.outputs or self._indices:
            index = self._indices[name]
            if name in self._echoes:
                echoed, why = inputs[self._echoes[name]], None if name in into else _ALIAS
                results[name] = _native.hand_off(
                    echoed, "tensorway", why=why, dtype=self.outputs[index].dtype
                )
                continue
            result = request.get_output_tensor(index)
            array = result.data
            address = _native.from_ndarray(array).address
            results[name] = array if name in self._as_array else result
            if name not in into and array.size and (address in taken or self._requests.is_fixed):
                results[name] = self._copied(results[name], _ALIAS if address in taken else _KEPT)
            taken.add(address)
        if into and not self._shapes:
            self._fill(results, into)
        return results

    @staticmethod
    def _copied(result: Any, why: Reason) -> Any:
        is_small = why is _KEPT and type(result) is ndarray and result.nbytes <= _SMALL
        return result.copy() if is_small else _native.hand_off(result, "tensorway", why=why)

    def _fill(self, results: dict[str, Any], into: Mapping[str, View]) -> None:
        """On dynamic shapes OpenVINO would copy into the buffers too, but without looking at their shapes."""
        found = {name: _native.read(results[name]) for name in into}
        fits = all(found[name].shape == view.shape for name, view in into.items())
        for name, view in into.items():
            if fits and name not in self._echoes and not reasons_for(view, BACKEND.refuses):
                _native.copy_into(found[name], view, writes.STORAGE, None)
                results[name] = view
            elif self._requests.is_fixed:
                results[name] = self._copied(results[name], _KEPT)


def _infer_in_time(request: Any, tensors: dict[int, Any], timeout: float | None) -> None:
    """Runs on whichever stream is free. The request reads the inputs, so this never leaves it running."""
    is_late = False
    try:
        request.start_async(tensors, None)
        if timeout is not None and not request.wait_for(ceil(1000 * timeout)):
            is_late = True
            request.cancel()
    finally:
        try:
            request.wait()
        except RuntimeError as error:
            if is_late:
                raise TimeoutError from error
            raise


def _is_dynamic(graph: Any) -> bool:
    """In OpenVINO 2026.5 the graph's own is_dynamic fails on a node that has no output."""
    return any(port.partial_shape.is_dynamic for node in graph.get_ops() for port in node.outputs())


def _wires(graph: Any) -> dict[int, int]:
    """The input that each output is, by index, where compiling has left nothing between them.

    In OpenVINO 2026.5 the next call frees such an output if its shape is dynamic, even from another request.
    """
    slots = {node.get_instance_id(): slot for slot, node in enumerate(graph.get_parameters())}
    sources = (node.input_value(0).node.get_instance_id() for node in graph.get_results())
    return {index: slots[source] for index, source in enumerate(sources) if source in slots}
