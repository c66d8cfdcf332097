"""split: each caller's rows of a batch's outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from tensorway.core import _native
from tensorway.core._native import Placement
from tensorway.core.backends import registry
from tensorway.core.backends.neutral import TENSORS
from tensorway.core.errors import ArgumentError, InputError, TensorwayError, located, type_name
from tensorway.core.types import dtypes
from tensorway.core.types.outputs import Outputs
from tensorway.serving._batching import columns as _columns
from tensorway.serving._batching.collating import Batch
from tensorway.serving._batching.columns import Path

_CONTAINERS = (dict, tuple, Outputs, Mapping)
_NUMBERS = {each.numpy for each in dtypes.ALL}


def _readable(value: Any, targets: Sequence[str]) -> Any:
    """A tensor in the form that is quickest to cut, and loses nothing on the way to the targets."""
    tensor = _native.hand_off(value, TENSORS)
    metadata, stays = tensor._metadata, targets.count(TENSORS.name)
    if metadata and metadata.quant and stays < len(targets):
        raise InputError("it is quantized, and its scale would be lost. Call astype('float32') first.")
    if (metadata and (metadata.format or metadata.quant)) or not _native.is_on_host(tensor):
        return tensor
    # Only a Tensor keeps labels, but packed rows may start inside a byte.
    return tensor if stays and metadata and tensor.dtype.bits >= 8 else tensor.numpy()


def cut(value: Any, where: Placement, trim: bool, targets: Sequence[str], is_implied: bool) -> list[Any]:
    """Each request's part of one output, in that request's target framework."""
    if type(value) is not np.ndarray or value.dtype not in _NUMBERS:
        if isinstance(value, np.ndarray) and value.dtype.kind in "OSUT":
            return [value[index] for index in where.indices(value.shape, trim)]
        if not _native.is_tensor(value):
            return _cut_list(value, where, trim)
        value = _readable(value, targets)
    if type(value) is np.ndarray:
        parts = where.cut(value, trim)
        if targets.count("numpy") == len(targets):
            return parts
    else:
        parts = [value[*index, ...] for index in where.indices(value.shape, trim)]
    return list(map(_native.deliver, parts, targets, repeat(is_implied)))


def _cut_list(value: object, where: Placement, trim: bool) -> list[Any]:
    if not isinstance(value, list):
        raise InputError(f"a {type_name(value)} has no rows")
    if any(map(_native.is_tensor, value)):
        # Taken for rows, the list that session.run gives would show each caller the others' data.
        raise InputError("a list of tensors may be rows or outputs. Pass outputs as a tuple, and stack rows.")
    return [value[rows] for (rows,) in where.indices((len(value),), trim)]


def by_request(
    outputs: Any, count: int, cut_one: Callable[[Path, Any], list[Any]], path: Path = ()
) -> list[Any]:
    """For each request, the outputs' containers around its parts."""
    if type(outputs) is np.ndarray or not isinstance(outputs, _CONTAINERS):
        try:
            return cut_one(path, outputs)
        except TensorwayError as error:
            place = f"output {_columns.name_of(path)!r}" if path else "the output"
            raise located(error, place) from error.__cause__
    if len(path) > _native.MAX_DEPTH:
        raise InputError(f"the outputs are nested more than {_native.MAX_DEPTH} deep, or contain themselves")
    items: dict[Any, Any] = dict(enumerate(outputs) if isinstance(outputs, tuple) else outputs.items())
    parts = [by_request(value, count, cut_one, (*path, name)) for name, value in items.items()]
    results = zip(*parts, strict=True) if parts else repeat((), count)
    if isinstance(outputs, Outputs):
        positions = {name: position for position, name in enumerate(items)}
        return [Outputs(positions, list(each)) for each in results]
    if isinstance(outputs, tuple):
        return list(map(getattr(outputs, "_make", tuple), results))
    return [dict(zip(items, each)) for each in results]  # noqa: B905 - the keyword costs more than the dict


def _paths(outputs: Any) -> list[Path]:
    found: list[Path] = []
    by_request(outputs, 0, lambda path, _: found.append(path) or [])  # type: ignore[func-returns-value]
    return found


def _followed(batch: Batch, path: Path, name: object) -> Placement:
    """Where inputs have lengths of their own: the placement of the one named, or of the output's namesake."""
    padded = batch._padded or {}
    if name is None and path in padded:
        return padded[path]
    choices = {padded[each] for each in (padded if name is None else _columns.chosen([name], padded, "trim"))}
    if len(choices) > 1:
        raise InputError(
            f"the inputs {list(map(_columns.name_of, padded))} differ in their lengths. Say whose it has, "
            "with trim={output: input}."
        )
    return choices.pop()


def split(
    outputs: Any,
    batch: Batch,
    *,
    trim: bool | str | Iterable[Any] | Mapping[Any, Any] = False,
    returns: str | None = None,
) -> list[Any]:
    """Each request's own rows of the outputs, as views in that request's framework.

    outputs: a tensor, or dicts, tuples and Outputs of them at any depth. Each result has the same form.
    trim: the outputs that are padded as the inputs were, to be cut to each request's length; or True for all.
        Where inputs have lengths of their own, a dict that gives each such output's input.
    returns: one framework for every result.
    """
    if not isinstance(batch, Batch):
        raise ArgumentError(f"split takes the outputs and then collate's Batch, not a {type_name(batch)}")
    where, padded = batch._placement, batch._padded or {}
    targets = where.frameworks if returns is None else [registry.backend(returns).name] * len(where.rows)
    named = {} if type(trim) is bool else _columns.chosen(trim, _paths(outputs), "trim")

    def cut_one(path: Path, value: Any) -> list[Any]:
        is_trimmed, placement = trim is True or path in named, where
        if is_trimmed and len(padded) > 1 and len(set(padded.values())) > 1:
            name = trim[named[path]] if isinstance(trim, Mapping) else None
            placement = _followed(batch, path, name)
        return cut(value, placement, is_trimmed, targets, returns is None)

    return by_request(outputs, len(targets), cut_one)
