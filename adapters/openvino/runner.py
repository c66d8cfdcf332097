"""Runs a CompiledModel, and sees that each output is the caller's own."""

from math import ceil
from typing import Any

import numpy as np
from numpy import ndarray
from openvino._pyopenvino import Tensor

import tensorway as tw
from tensorway import Reason, Runner, RunOptions
from tensorway.adapters.openvino import elements, integers
from tensorway.adapters.openvino.backend import BACKEND, on_array
from tensorway.adapters.openvino.ports import Ports
from tensorway.adapters.openvino.requests import requests_of
from tensorway.plugins import DTYPES, NUMPY_DTYPES, copy_of, dtype_of, record_copy

_ALIAS = Reason("the model returns one of its inputs, or one tensor twice", "output", asked=True)
_KEPT = Reason("OpenVINO keeps the memory of this output for a later call", "output", asked=True)
_DYNAMIC = Reason("OpenVINO learns the shape of this output only by running", "into", asked=True)
_SMALL = 64 << 10
"""To copy this many bytes out of a request is quicker than to make another request."""
# OpenVINO reads these from an array's own dtype.
_SELF_DESCRIBED = frozenset(map(np.dtype, ("float32", "float16", "int64", "int32", "uint8")))


class RequestRunner(Runner):
    backend = BACKEND
    takes_as_arrays = tuple(each for each in DTYPES if each.bits >= 8)  # so their values can be checked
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
        self._as_array = {each.name for each in self.outputs if each.dtype in NUMPY_DTYPES}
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
            arrays = request.infer(tensors, True, False).values()  # share_outputs, decode_strings
            copies = []
            for array in arrays:
                if array.nbytes > _SMALL:
                    return self._results(request, inputs, options), False
            for array in arrays:
                record_copy(_KEPT, array.nbytes)
                copies.append(array.copy())
            return copies, True
        bound = self._bind(request, options)
        # `infer` would use this thread's own stream, even if that is busy and another is free.
        if options.timeout or self._requests.is_fixed:
            _infer_in_time(request, tensors, options.timeout)
        else:
            request.infer(tensors, True, False)
        results = self._results(request, inputs, options)
        del bound
        return results, False

    def _bind(self, request: Any, options: RunOptions) -> dict[str, Any]:
        """The tensors that it now writes in place, which must outlive the run."""
        into, shapes = options.into, self._shapes
        if not (into and shapes) or any(
            shapes.get(name, each.shape) != each.shape for name, each in into.items()
        ):
            return {}
        bound = options.into_as(BACKEND)
        for name, tensor in bound.items():
            if into[name].size and name in shapes:
                request.set_output_tensor(self._indices[name], tensor)
        return bound

    def _results(self, request: Any, inputs: dict[Any, Any], options: RunOptions) -> dict[str, Any]:
        into, results = options.into, {}
        taken = {tw.as_tensor(each).address for each in (*inputs.values(), *into.values())}
        for name in options.outputs or self._indices:
            index = self._indices[name]
            if name in self._echoes:
                echoed, dtype = inputs[self._echoes[name]], self.outputs[index].dtype
                is_shared = name not in into and dtype_of(echoed) is dtype
                results[name] = copy_of(echoed, _ALIAS) if is_shared else tw.as_tensor(echoed, dtype=dtype)
                continue
            result = request.get_output_tensor(index)
            array = result.data
            address = tw.as_tensor(array).address
            results[name] = array if name in self._as_array else result
            if name not in into and array.size and (address in taken or self._requests.is_fixed):
                results[name] = copy_of(results[name], _ALIAS if address in taken else _KEPT)
            taken.add(address)
        if into and not self._shapes:
            self._fill(request, results, options)
        return results

    def _fill(self, request: Any, results: dict[str, Any], options: RunOptions) -> None:
        """On dynamic shapes OpenVINO would copy into the buffers too, but without looking at their shapes."""
        fits = all(tuple(results[name].shape) == each.shape for name, each in options.into.items())
        buffers = options.into_as(BACKEND) if fits else {}
        for name, buffer in options.into.items():
            if name in buffers and name not in self._echoes:
                record_copy(_DYNAMIC, buffer.nbytes)
                np.copyto(buffers[name].data, request.get_output_tensor(self._indices[name]).data)
                results[name] = buffer
            elif self._requests.is_fixed:
                results[name] = copy_of(results[name], _KEPT)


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
