"""Finds out whether batching changes a model's answers, by running some requests alone too."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorway.core import _native
from tensorway.core.errors import TensorwayError
from tensorway.core.tensors import writes
from tensorway.core.types import dtypes
from tensorway.core.types.outputs import Outputs
from tensorway.serving import _text
from tensorway.serving._batching.joint_runs import Call, RowsError, run_on_copies, run_together
from tensorway.serving._batching.padding import Padding, unbatchable

if TYPE_CHECKING:
    from tensorway._model import Model

_PROBE_LENGTH = 8
_MOST_PROBE_ELEMENTS = 2**24
_OUTLIER = 5000
"""Values from this size on, such as masked logits, say nothing of the rounding of the others."""


def difference(batched: Any, alone: Any) -> str | None:
    """How an answer from a batch differs from the one that its request gets alone, beyond rounding."""
    if isinstance(alone, Mapping | Outputs):
        if not isinstance(batched, Mapping | Outputs) or batched.keys() != alone.keys():
            return "has other keys"
        return next(filter(None, (difference(batched[key], value) for key, value in alone.items())), None)
    if isinstance(alone, list | tuple):
        if not isinstance(batched, list | tuple) or len(batched) != len(alone):
            return "has another length"
        return next(filter(None, map(difference, batched, alone)), None)
    if isinstance(alone, float) and isinstance(batched, float):  # a probability in a map
        return None if np.isclose(batched, alone, 1e-3, 1e-5, equal_nan=True) else "has other values"
    if _text.is_text(alone) or not _native.is_tensor(alone) or not _native.is_tensor(batched):
        return None if np.array_equal(batched, alone) else "has other values"
    ours, theirs = _native.read(batched), _native.read(alone)
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return f"is {ours.dtype}{list(ours.shape)} instead of {theirs.dtype}{list(theirs.shape)}"
    a, b = writes.as_numbers(ours), writes.as_numbers(theirs)
    if theirs.dtype not in dtypes.FLOATS | dtypes.COMPLEX:
        return None if np.array_equal(a, b) else "has other values"
    if theirs.dtype.bits < 32:
        a, b = a.astype(np.float32), b.astype(np.float32)
    # Kernels sum in another order for another size.
    share = 1e-3 if theirs.dtype.bits >= 32 else 5e-2
    with np.errstate(all="ignore"):
        sizes = abs(b)
        wrong = ~np.isclose(a, b, share, share * sizes[sizes < _OUTLIER].max(initial=0), equal_nan=True)
        return f"differs by up to {abs(a[wrong] - b[wrong]).max():.3g}" if wrong.any() else None


def changed(model: Model, calls: list[Call], answers: list[Outputs]) -> str | None:
    """What the batch changed for its first, last or shortest request. Raises what the model raises."""
    shortest = min(range(len(calls)), key=lambda index: (calls[index].size, calls[index].lengths))
    for index in {0, len(calls) - 1, shortest}:
        alone = run_on_copies(model, calls[index])
        for name, value in alone.items():
            found = difference(answers[index].get(name), value)
            # An output that is random differs between any two runs, so only its shape tells anything.
            if found and (
                found.startswith("is ") or not difference(run_on_copies(model, calls[index])[name], value)
            ):
                return f"in a batch, output {name!r} {found}"
    return None


def probe(model: Model, padding: Padding) -> None:
    """Refuses a model that mixes the rows of made-up requests. It may well reject such requests instead."""
    random = np.random.default_rng(0)
    requests: list[dict[str, Any]] = [{}, {}]
    for value in model.inputs:
        if value.optional:
            continue
        if value.dtype is None or not value.shape:
            return
        shape = [1, *(each if isinstance(each, int) else _PROBE_LENGTH for each in value.shape[1:])]
        if np.prod(shape, dtype=float) > _MOST_PROBE_ELEMENTS:
            return
        for index, request in enumerate(requests):
            # 0 and 1 are good ids and masks. A mask of zeros alone would let rounding decide the answer.
            numbers = random.random(shape, np.float32) + (index if value.dtype in dtypes.FLOATS else 0.5)
            numbers.reshape(-1)[: len(shape) > 1] = 1
            whole = numbers if value.dtype in dtypes.FLOATS else numbers.astype(np.uint8)
            request[value.name] = whole.astype(value.dtype.numpy)
    try:
        calls = [Call(model, padding, request, None) for request in requests]
        if calls[0].key is None:
            return
        cause = changed(model, calls, run_together(model, padding, calls))
    except RowsError as error:
        cause = str(error)
    except TensorwayError:
        return
    if cause:
        raise unbatchable(f"it mixes the rows of its inputs ({cause}; check=False would allow that)")


class Schedule:
    """Picks the 1st, 2nd, 4th, 8th ... batch of each kind for a check, so that checks soon cost nothing."""

    def __init__(self) -> None:
        self._passed: Counter[Hashable] = Counter()

    def due(self, calls: list[Call]) -> list[Hashable]:
        """The kinds that this batch must be checked for. It counts the batch for its other kinds."""
        first, last = calls[0], calls[-1]
        lengths = zip(*[call.lengths for call in calls], strict=True) if first.lengths else ()
        padded = tuple([len(set(each)) > 1 for each in lengths])
        # A flag or an optional input may take the model down another path.
        flags = [each for each in first.settings.items() if isinstance(each[1], bool | None)]
        path = frozenset([*first.arrays, *first.settings, *flags])
        kinds: list[Hashable] = [(name, padded, path) for name in first.outputs or [""]]
        # Requests that are all the same would hide a mean over the rows.
        if not all(map(self._passed.__contains__, kinds)) and all(
            np.array_equal(array, last.arrays[name]) for name, array in first.arrays.items()
        ):
            kinds = [(kind, "alike") for kind in kinds]
        due = [kind for kind in kinds if not self._passed[kind] & (self._passed[kind] + 1)]
        self.count([kind for kind in kinds if kind not in due])
        return due

    def count(self, kinds: list[Hashable]) -> None:
        for kind in kinds:
            self._passed[kind] += 1
