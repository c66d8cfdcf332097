"""Runs one signature of a LiteRT interpreter."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

import tensorway as tw
from tensorway import Quant, Runner, RunOptions, UnsupportedError, ValueInfo
from tensorway.plugins import gist


@dataclass(frozen=True, slots=True)
class Graph:
    index: int
    inputs: dict[str, int]
    outputs: dict[str, int]
    """The index of each one's tensor."""
    has_state: bool


class InterpreterRunner(Runner):
    def __init__(self, interpreter: Any, graph: Graph) -> None:
        self._interpreter = interpreter  # it holds the model's bytes and its delegates
        # The public methods reach only the first subgraph, or else allocate anew on each call.
        self._native, self._graph = interpreter._interpreter, graph
        self.inputs = [self._describe(name, at) for name, at in graph.inputs.items()]
        self.outputs = [self._describe(name, at) for name, at in graph.outputs.items()]
        self._inputs, self._outputs = list(graph.inputs.items()), list(graph.outputs.values())
        self._texts = [at for at, each in enumerate(self.outputs) if each.dtype is None]
        self._shapes: dict[str, tuple[int, ...]] | None = None
        """Those of the inputs, once the tensors are allocated for them."""

    def _describe(self, name: str, index: int) -> ValueInfo:
        try:
            details = self._interpreter._get_tensor_details(index, self._graph.index)
        except ValueError as error:
            raise UnsupportedError(f"LiteRT cannot pass {name!r} to or from Python: {gist(error)}") from error
        shape = tuple(details["shape_signature"].tolist())
        if details["dtype"] is np.bytes_:
            return ValueInfo(name, None, shape, "tensor(string)")
        dtype, given = tw.dtype(details["dtype"]), details["quantization_parameters"]
        quant = None
        # Converters leave a scale on some float tensors, where it means nothing.
        if "int" in dtype.name and given["scales"].any():
            axis = given["quantized_dimension"] if given["scales"].size > 1 else None
            quant = Quant(given["scales"], given["zero_points"], axis)
        return ValueInfo(name, dtype, shape, dtype.name, quant=quant)

    def run(self, inputs: dict[Any, Any], options: RunOptions) -> list[Any]:
        native, graph, shapes = self._native, self._graph.index, self._shapes
        for name, _ in self._inputs:
            if shapes is None or shapes[name] != inputs[name].shape:
                shapes = None
        if shapes is None:
            self._allocate(inputs)
        if self._graph.has_state:
            native.ResetVariableTensors()
        for name, index in self._inputs:
            native.SetTensor(index, inputs[name], graph)
        native.Invoke(graph)
        results = []
        for index in self._outputs:
            results.append(native.GetTensor(index, graph))
        for at in self._texts:
            with suppress(UnicodeDecodeError):  # a model may give binary data, such as a JPEG
                results[at] = np.frompyfunc(bytes.decode, 1, 1)(results[at], out=np.empty_like(results[at]))
        return results

    def _allocate(self, inputs: dict[Any, Any]) -> None:
        self._shapes = None  # in case this fails half way
        for name, index in self._inputs:
            self._native.ResizeInputTensor(
                index, np.array(inputs[name].shape, np.int32), False, self._graph.index
            )
        self._native.AllocateTensors(self._graph.index)
        self._shapes = {name: inputs[name].shape for name, _ in self._inputs}
