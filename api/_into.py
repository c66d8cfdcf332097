"""`Model.run(into=...)`: results written into the caller's buffers."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from itertools import combinations
from typing import Any

import numpy as np

from tensorway.core import _native, containers, copies, handoff, shapes
from tensorway.core._native import Trait, View
from tensorway.core.errors import InputError, TensorwayError, UnsupportedError, located
from tensorway.core.reasons import Reason, reasons_for

_UNWRITABLE = Trait.READ_ONLY | Trait.PRODUCER_COPY | shapes.ENCODINGS & ~Trait.UNPACKED
_ELSEWHERE = Reason("the runtime did not write this output in place", "into")


def _overlap(a: View, b: View) -> bool:
    (a_start, a_end), (b_start, b_end) = _native.span(a), _native.span(b)
    if max(a_start, b_start) >= min(a_end, b_end) or a.device != b.device:
        return False
    if (_native.traits(a) | _native.traits(b)) & Trait.PACKED:
        return True
    return bool(np.shares_memory(_native.to_ndarray(a), _native.to_ndarray(b)))


class Destinations:
    """The caller's buffers by output name, checked before the model runs."""

    def __init__(self, into: Mapping[str, Any]) -> None:
        self.values = dict(into)
        self.views = {name: self._writable(name, value) for name, value in self.values.items()}
        for (a_name, a), (b_name, b) in combinations(self.views.items(), 2):
            if _overlap(a, b):
                raise InputError(f"into[{a_name!r}] and into[{b_name!r}] overlap in memory")

    @staticmethod
    def _writable(name: str, value: object) -> View:
        try:
            if not containers.is_tensor(value) or isinstance(value, np.generic):
                raise InputError(f"a {type(value).__name__} is not a tensor that can be written to")
            view = handoff.borrow(value).view
            if view.readonly and view.size:
                raise InputError("it is read-only")
            if problems := reasons_for(view, _UNWRITABLE):
                raise InputError(f"it cannot be written to: {'; '.join(problems)}")
            if not view.device.on_host:
                raise InputError(f"it is on {view.device}, and results can be written on the CPU only")
            if shapes.may_overlap_itself(view):
                raise InputError("its elements overlap in memory, as in a broadcast view")
        except TensorwayError as error:
            raise located(error, f"into[{name!r}]") from error.__cause__
        return view

    def clear_of(self, feeds: dict[Any, Any]) -> dict[str, View]:
        """Those that the runtime may write while it still reads its inputs."""
        inputs = []
        for leaf in containers.tensors_in(feeds):
            with suppress(UnsupportedError):  # strings and sequences
                inputs.append(handoff.borrow(leaf).view)
        return {
            name: view
            for name, view in self.views.items()
            if not any(_overlap(view, each) for each in inputs)
        }

    def fill(self, results: Mapping[str, Any]) -> None:
        """Copies the results that are elsewhere, once all of them are known to fit."""
        pending = []
        for name, view in self.views.items():
            if not containers.is_tensor(results[name]):
                raise InputError(f"into[{name!r}]: the output is not a tensor")
            result = handoff.borrow(results[name]).view
            if (result.dtype, result.shape) != (view.dtype, view.shape):
                raise InputError(
                    f"into[{name!r}] is {view.dtype}{list(view.shape)}, but the output is "
                    f"{result.dtype}{list(result.shape)}"
                )
            if view.size and result.address != view.address:
                copies.check(f"into[{name!r}]", [_ELSEWHERE], view.nbytes)
                pending.append((result, view))
        for result, view in pending:
            _native.copy_values(result, view, range(view.rank))
            copies.record([_ELSEWHERE], view.nbytes)
