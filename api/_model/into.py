"""`Model.run(into=...)`: results written into the caller's buffers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import combinations
from math import gcd
from operator import itemgetter
from typing import Any

from tensorway.core import _native
from tensorway.core._native import View
from tensorway.core.copy import tracing
from tensorway.core.copy.reasons import Reason
from tensorway.core.devices import drivers, transfers
from tensorway.core.errors import ArgumentError, InputError, TensorwayError, UnsupportedError, located
from tensorway.core.exchange import containers
from tensorway.core.models.runtime import copy_of
from tensorway.core.tensors import writes
from tensorway.core.tensors.tensor import Tensor
from tensorway.core.types.device import Device
from tensorway.core.types.quant import Quant

_ELSEWHERE = Reason("the runtime did not write this output in place", "into")
_IN_THE_WAY = Reason("the output lies on an input that another output is written to", "into")
_Span = tuple[int, int, Any]
"""A view's first address, the one after its last, and its key."""


class Destinations:
    """The caller's buffers by output name, checked before the model runs."""

    def __init__(self, into: Mapping[str, Any]) -> None:
        self.values = dict(into)
        self.views = {name: self._writable(name, value) for name, value in self.values.items()}
        for first, second in _neighbours(self.views):
            if _native.overlap(self.views[first], self.views[second]):
                raise InputError(f"into[{first!r}] and into[{second!r}] overlap in memory")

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

    def clear_of(self, feeds: dict[Any, Any], device: Device) -> dict[str, Tensor]:
        """Those that a runtime on that device may write while it still reads its inputs."""
        inputs = {}
        for at, leaf in enumerate(containers.tensors_in(feeds)):
            with suppress(UnsupportedError):  # strings and sequences
                inputs[at] = _native.describe(leaf)[0]
        on_inputs = self._overlapping(inputs)
        return {
            name: _native.to_tensor(view)
            for name, view in self.views.items()
            if (view.device.on_host or view.device == device) and name not in on_inputs
        }

    def _overlapping(self, others: dict[int, View]) -> set[str | int]:
        """The keys of each buffer and each of the others that overlap one another."""
        views: dict[Any, View] = dict((*self.views.items(), *others.items()))
        return {
            key
            for pair in _neighbours(views)
            if (pair[0] in others) != (pair[1] in others) and _native.overlap(*map(views.__getitem__, pair))
            for key in pair
        }

    def require_quant(self, name: str, quant: Quant | None) -> None:
        """Stored integers are written as they are, so a buffer with another Quant would misread them."""
        own = _quant(self.views[name])
        if quant and own not in (None, quant):
            raise InputError(f"into[{name!r}] has {own}, but the output has {quant}")

    def mark_written(self) -> None:
        """Tells each buffer's framework, so that autograd notices if it had saved the old values."""
        for view in self.views.values():
            _native.mark_written(view)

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
            self.require_quant(name, _quant(result))
            if view.size and result.address != view.address:
                tracing.check(f"into[{name!r}]", [_ELSEWHERE], view.nbytes)
                pending.append((result, view))
        if len(pending) > 1:  # one copy could overwrite what a later one reads
            in_the_way = self._overlapping({at: result for at, (result, _) in enumerate(pending)})
            pending = [
                (copy_of(result, _IN_THE_WAY) if at in in_the_way else result, view)
                for at, (result, view) in enumerate(pending)
            ]
        for result, view in pending:
            _native.copy_into(result, view, writes.STORAGE, _ELSEWHERE)
        for name, value in self.values.items():
            results[positions[name]] = value


def _quant(view: View) -> Quant | None:
    return view._metadata.quant if view._metadata else None


def _neighbours(views: Mapping[Any, View]) -> Iterator[tuple[Any, Any]]:
    """The keys of each two views that may overlap, found without trying every pair."""
    for group in _groups([(*_native.span(view), key) for key, view in views.items() if view.size]):
        for part in _groups(_folded(group, views)) if len(group) > 2 else [group]:
            yield from combinations((key for _, _, key in part), 2)


def _groups(spans: list[_Span]) -> Iterator[list[_Span]]:
    """The runs of ranges that meet one another."""
    group: list[_Span] = []
    reach = 0
    for span in sorted(spans, key=itemgetter(0)):
        if group and span[0] >= reach:
            yield group
            group = []
        group.append(span)
        reach = max(reach, span[1])
    yield group


def _folded(group: list[_Span], views: Mapping[Any, View]) -> list[_Span]:
    """Where each lies within one row, if all are interleaved as the columns of a matrix are."""
    outer = [
        max(
            ((abs(step), n) for step, n in zip(view.stride or (), view.shape, strict=False) if n > 1),
            default=(0, 1),
        )
        for view in (views[key] for _, _, key in group)
    ]
    row, folded = gcd(*(step for step, _ in outer)) or 1, []
    for (start, end, key), (step, length) in zip(group, outer, strict=True):
        first = (start - group[0][0]) % row
        folded.append((first, first + end - start - step * (length - 1), key))
    return folded if all(end <= row for _, end, _ in folded) else group
