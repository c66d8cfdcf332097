"""Gives each call a request of its own, made while no other call runs.

In OpenVINO 2026.5 a request that is used again overwrites its last results, points at its last inputs and
keeps a model's state. A new one costs no more than giving an old one new outputs. But making one reads
descriptors that a run on a dynamic shape frees, under no lock, and that ends the process.
"""

from _thread import LockType
from collections.abc import Mapping
from threading import Lock
from typing import Any
from weakref import WeakValueDictionary

from openvino import _pyopenvino

# The Python subclasses add a dispatcher that casts and copies inputs silently, and doubles a small call.
_new_request = _pyopenvino.CompiledModel.create_infer_request
# For each call that had to be waited for, so that threads seldom wait and a lone caller holds nothing.
_SPARES = 16


class Requests:
    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled
        self._turn = Lock()
        self._unused: list[Any] = []
        self._calls: list[LockType] = []  # each is held until its call ends

    def run(self, inputs: Mapping[int, Any], outputs: Mapping[int, Any]) -> Any:
        """The request, once it has run on these tensors."""
        call = Lock()
        with call:
            with self._turn:
                if not self._unused:
                    self._restock()
                request = self._unused.pop()
                self._calls.append(call)
            # Outputs are set first: an input may name the same tensor, and the later setting wins.
            for index, tensor in outputs.items():
                request.set_output_tensor(index, tensor)
            request.infer(inputs, True, False)  # share_outputs, decode_strings
        return request

    def _restock(self) -> None:
        running = list(filter(LockType.locked, self._calls))
        for call in running:
            with call:
                pass
        self._calls.clear()
        for _ in range(1 + _SPARES * len(running)):
            self._unused.append(_new_request(self._compiled))


_BY_MODEL: WeakValueDictionary[int, Requests] = WeakValueDictionary()
_FILING = Lock()


def requests_of(compiled: Any) -> Requests:
    """The same for every Model on this CompiledModel, since their runs share its graph."""
    with _FILING:
        return _BY_MODEL.setdefault(id(compiled), Requests(compiled))
