"""Runs a CompiledModel, and sees that each output is the caller's own."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorway.adapters.openvino import elements, integers
from tensorway.adapters.openvino.backend import BACKEND, on_array
from tensorway.adapters.openvino.ports import Ports
from tensorway.adapters.openvino.requests import requests_of
from tensorway.core import _native
from tensorway.core._native import View
from tensorway.core.copy.reasons import Reason, reasons_for
from tensorway.core.models.runtime import Runner
from tensorway.core.types import dtypes

_ALIAS = Reason("the model returns one of its inputs, or one tensor twice", "output", asked=True)


class RequestRunner(Runner):
    backend = BACKEND
    takes_as_arrays = tuple(each for each in dtypes.ALL if each.bits >= 8)  # so their values can be checked

    def __init__(self, compiled: Any, ports: Ports, model: Any = None) -> None:
        graph = compiled.get_runtime_model()
        self._requests = requests_of(compiled, _is_dynamic(graph))
        self.inputs, self.outputs = ports.inputs, ports.outputs
        self.positional = tuple(each.name for each in self.inputs)
        used = [
            (each.name, ports.slots[each.name], each.dtype)
            for each in self.inputs
            if each.dtype and each.name in ports.slots
        ]
        self._slots = [(name, slot, elements.TYPES[dtype]) for name, slot, dtype in used]
        self._limits = integers.input_limits(used, model)
        known = {length for each in self.inputs for length in each.shape or ()} - {None}
        # OpenVINO 2026.5 writes a smaller result into a larger buffer, before anything can object.
        self._sized = {
            each.name
            for each in self.outputs
            if each.shape is not None and all(isinstance(n, int) or n in known for n in each.shape)
        }
        self._indices = {each.name: index for index, each in enumerate(self.outputs)}
        by_slot = {slot: name for name, slot in ports.slots.items()}
        wires = _wires(graph)
        self._echoes = {name: by_slot[wires[at]] for name, at in self._indices.items() if at in wires}
        self._as_array = {each.name for each in self.outputs if each.dtype in dtypes.NUMPY_OWN}

    def run(
        self, feeds: dict[Any, Any], names: Sequence[str] | None, into: Mapping[str, View] | None
    ) -> tuple[Mapping[str, int], list[Any]]:
        for name, limit in self._limits.items():
            integers.check_input(name, feeds[name], limit)
        tensors, taken = {}, set()
        for name, slot, element in self._slots:
            value = feeds[name]
            if type(value) is np.ndarray:
                tensors[slot] = on_array(value, element, value.shape)
                taken.add(_address(value))
            else:
                tensors[slot] = value
                taken.add(_address(value.data))
        buffers = {}
        for name, view in into.items() if into else ():
            taken.add(view.address)
            if (
                view.size
                and name in self._sized
                and name not in self._echoes
                and not reasons_for(view, BACKEND.refuses)
            ):
                buffers[self._indices[name]] = BACKEND.receive(view)
        request = self._requests.run(tensors, buffers)

        positions = self._indices if names is None else {name: at for at, name in enumerate(names)}
        results = []
        for name in positions:
            if name in self._echoes:
                echoed, dtype = feeds[self._echoes[name]], self.outputs[self._indices[name]].dtype
                why = None if into and name in into else _ALIAS
                results.append(_native.hand_off(echoed, "tensorway", why=why, dtype=dtype))
                continue
            result = request.get_output_tensor(self._indices[name])
            array = result.data
            address = _address(array)
            if name in self._as_array:
                result = array
            # What has a destination is copied there if it is elsewhere.
            if address in taken and array.size and not (into and name in into):
                result = _native.hand_off(result, "tensorway", why=_ALIAS)
            taken.add(address)
            results.append(result)
        return positions, results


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


def _address(array: np.ndarray[Any, Any]) -> int:
    return _native.from_ndarray(array).address
