"""`Model.run(into=...)`: results written into the caller's buffers."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from itertools import combinations
from typing import Any

from tensorway.core import _native
from tensorway.core._native import View
from tensorway.core.copy import tracing
from tensorway.core.copy.reasons import Reason
from tensorway.core.devices import drivers, transfers
from tensorway.core.errors import ArgumentError, InputError, TensorwayError, UnsupportedError, located
from tensorway.core.exchange import containers
from tensorway.core.tensors import writes
from tensorway.core.types.device import Device

_ELSEWHERE = Reason("the runtime did not write this output in place", "into")


class Destinations:
    """The caller's buffers by output name, checked before the model runs."""

    def __init__(self, into: Mapping[str, Any]) -> None:
        self.values = dict(into)
        self.views = {name: self._writable(name, value) for name, value in self.values.items()}
        for (a_name, a), (b_name, b) in combinations(self.views.items(), 2):
            if _native.overlap(a, b):
                raise InputError(f"into[{a_name!r}] and into[{b_name!r}] overlap in memory")

    @staticmethod
    def _writable(name: str, value: object) -> View:
        try:
            view = _native.writable(value)
            if not view.device.on_host and not transfers.is_driven(view):
                cause = drivers.absence(view.device) or "results can be written on the CPU and on CUDA only"
                raise ArgumentError(f"it is on {view.device}, and {cause}")
        except ArgumentError as error:
            raise InputError(f"into[{name!r}]: {error}") from None
        except TensorwayError as error:
            raise located(error, f"into[{name!r}]") from error.__cause__
        return view

    def clear_of(self, feeds: dict[Any, Any], device: Device) -> dict[str, View]:
        """Those that a runtime on that device may write while it still reads its inputs."""
        inputs = []
        for leaf in containers.tensors_in(feeds):
            with suppress(UnsupportedError):  # strings and sequences
                inputs.append(_native.describe(leaf)[0])
        return {
            name: view
            for name, view in self.views.items()
            if (view.device.on_host or view.device == device)
            and not any(_native.overlap(view, each) for each in inputs)
        }

    def fill(self, positions: Mapping[str, int], results: list[Any]) -> None:
        """Puts each buffer in its result's place. It copies only once all results are known to fit."""
        pending = []
        for name, view in self.views.items():
            if not _native.is_tensor(results[positions[name]]):
                raise InputError(f"into[{name!r}]: the output is not a tensor")
            result = _native.read(results[positions[name]])
            if (result.dtype, result.shape) != (view.dtype, view.shape):
                raise InputError(
                    f"into[{name!r}] is {view.dtype}{list(view.shape)}, but the output is "
                    f"{result.dtype}{list(result.shape)}"
                )
            if view.size and result.address != view.address:
                tracing.check(f"into[{name!r}]", [_ELSEWHERE], view.nbytes)
                pending.append((result, view))
        for result, view in pending:
            _native.copy_into(result, view, writes.STORAGE, _ELSEWHERE)
        for name, value in self.values.items():
            results[positions[name]] = value
