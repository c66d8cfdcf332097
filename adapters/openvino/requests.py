"""Gives each call a request of its own.

In OpenVINO 2026.5 a request that is used again overwrites its last results, points at its last inputs and
keeps a model's state. A new one costs no more than giving an old one new outputs. But making one reads
descriptors that a run on a dynamic shape frees, under no lock, so the two must never meet.
"""

from collections.abc import Mapping
from threading import RLock
from typing import Any
from weakref import WeakValueDictionary

from openvino import _pyopenvino

Tensors = Mapping[int, Any]

# The Python subclasses add a dispatcher that casts and copies inputs silently, and doubles a small call.
_new_request = _pyopenvino.CompiledModel.create_infer_request
_SPARES_PER_CALL = 16
_SPARE_BYTES = 32 << 20


def _infer(request: Any, inputs: Tensors, outputs: Tensors) -> Any:
    # Outputs are set first: an input may name the same tensor, and the later setting wins.
    for index, tensor in outputs.items():
        request.set_output_tensor(index, tensor)
    request.infer(inputs, True, False)  # share_outputs, decode_strings
    return request


class Requests:
    """For static shapes, where calls cannot harm each other."""

    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled

    def run(self, inputs: Tensors, outputs: Tensors) -> Any:
        """The request, once it has run on these tensors."""
        return _infer(_new_request(self._compiled), inputs, outputs)


class _InTurns(Requests):
    """For one stream, on which OpenVINO runs one call at a time anyway."""

    def __init__(self, compiled: Any) -> None:
        super().__init__(compiled)
        self._turn = RLock()  # a signal handler may call the model from within a call

    def run(self, inputs: Tensors, outputs: Tensors) -> Any:
        with self._turn:
            return _infer(_new_request(self._compiled), inputs, outputs)


class _InRounds(_InTurns):
    """For several streams: calls overlap on requests that were made together, while none ran."""

    def __init__(self, compiled: Any) -> None:
        super().__init__(compiled)
        self._unused: list[Any] = []
        self._calls: set[RLock] = set()  # each is held until its call ends

    def run(self, inputs: Tensors, outputs: Tensors) -> Any:
        call = RLock()
        with call:
            with self._turn:
                if not self._unused:
                    self._restock()
                request = self._unused.pop()
                self._calls.add(call)
            _infer(request, inputs, outputs)
        self._calls.discard(call)
        return request

    def _restock(self) -> None:
        running = list(self._calls)
        for call in running:
            with call:
                self._calls.discard(call)
        first = _new_request(self._compiled)
        self._unused.append(first)
        if running:  # a lone caller needs no spares
            tensors = *first.input_tensors, *first.output_tensors, *(s.state for s in first.query_state())
            affordable = _SPARE_BYTES // (1 + sum(each.byte_size for each in tensors))
            # One for each call in flight is never too much, and keeps the streams busy.
            for _ in range(max(len(running), min(_SPARES_PER_CALL * len(running), affordable))):
                self._unused.append(_new_request(self._compiled))


_BY_MODEL: WeakValueDictionary[int, Requests] = WeakValueDictionary()
_FILING = RLock()


def requests_of(compiled: Any, dynamic: bool) -> Requests:
    """The same for every Model on this CompiledModel, since their runs share its graph."""
    if not dynamic:
        return Requests(compiled)
    kind = _InRounds if compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS") > 1 else _InTurns
    with _FILING:
        return _BY_MODEL.setdefault(id(compiled), kind(compiled))
