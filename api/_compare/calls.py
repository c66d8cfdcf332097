"""Gives two models the same inputs, however each names and nests them, and flattens what they return."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from tensorway._compare import runners
from tensorway._compare.copying import fresh as fresh
from tensorway._compare.difference import Array, as_array
from tensorway._model import Model
from tensorway._names import flatten, some
from tensorway.core import _native
from tensorway.core.backends.neutral import TENSORS
from tensorway.core.errors import ArgumentError, InputError
from tensorway.core.exchange import nesting
from tensorway.core.types import dtypes
from tensorway.core.types.info import TensorInfo

_FIRST_LENGTH, _OTHER_LENGTH = 2, 16


def random_inputs(model: Model, seed: int = 0, lengths: Mapping[str, int] | None = None) -> dict[str, Any]:
    """Normal floats, and integers of 0 and 1, which are valid as indices. A mask is all ones."""
    generator, chosen = np.random.default_rng(seed), dict(lengths or {})
    wanted = [each for each in model.inputs if not each.optional]
    symbols = {length for each in wanted for length in each.shape or () if isinstance(length, str)}
    if unknown := chosen.keys() - symbols:
        raise ArgumentError(
            f"the model has no dimension {some(unknown)}. It has: {some(sorted(symbols), 20) or 'none'}"
        )
    inputs = {}
    for info in wanted:
        if info.dtype is None or info.shape is None:
            raise InputError(f"cannot make up a value for the input {info}. Pass inputs.")
        shape = []
        for axis, length in enumerate(info.shape):
            default = _OTHER_LENGTH if axis else _FIRST_LENGTH
            if isinstance(length, str):
                length = chosen.setdefault(length, default)
            shape.append(default if length is None else length)
        values: Array
        if "mask" in info.name.lower():
            values = np.ones(shape, np.uint8)
        elif info.dtype in dtypes.FLOATS | dtypes.COMPLEX:
            values = generator.standard_normal(shape, np.float32)
        else:
            values = generator.integers(0, 256 if info.dtype is dtypes.uint8 else 2, shape, np.uint8)
        if info.quant:  # real values over its range, so that a float model can take them too
            limits = np.iinfo(info.dtype.numpy)
            stored = generator.integers(limits.min, limits.max, shape, info.dtype.numpy, endpoint=True)
            described = TensorInfo.create_nd(shape, info.dtype, quant=info.quant)
            inputs[info.name] = _native.as_tensor(stored).view(described)
            continue
        inputs[info.name] = _native.hand_off(values, TENSORS, dtype=info.dtype)
    return inputs


def is_declared(model: Model) -> bool:
    """Whether the model says what each input is, as a module does not."""
    return bool(model.inputs) and all(each.type for each in model.inputs)


def bind(model: Model, inputs: object) -> dict[Any, Any]:
    """The inputs by the model's names and in its order."""
    values = runners.bind(model, tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,))
    return {each.name: values[each.name] for each in model.inputs if each.name in values} | values


def named(arguments: Mapping[Any, Any]) -> dict[str, Any]:
    """What lands in `*args` is keyed by its position."""
    return {key if isinstance(key, str) else f"input_{key}": value for key, value in arguments.items()}


def opened(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """The leaves by dotted name. An object, such as a cache, is opened if one of `names` lies inside it."""
    leaves: dict[str, Any] = {}
    for name, leaf in flatten(values).items():
        is_object = not _native.is_tensor(leaf) and any(each.startswith(f"{name}.") for each in names)
        leaves |= (is_object and nesting.tensors({name: leaf})) or {name: leaf}
    return leaves


def share_inputs(models: list[Model], inputs: object, notes: list[str]) -> list[dict[Any, Any]]:
    """Each model's inputs. One model binds them as a call would, and the other follows it."""
    leader, follower = sorted(models, key=is_declared)
    if isinstance(inputs, Mapping) and not _accepts(leader, inputs) and _accepts(follower, inputs):
        leader, follower = follower, leader
    values = bind(leader, inputs)
    runners.check_names(leader, values)
    others = values if _accepts(follower, values) else _translated(values, follower, notes)
    return [values if model is leader else others for model in models]


def _accepts(model: Model, values: Mapping[Any, Any]) -> bool:
    try:
        runners.check_names(model, dict(values))
    except InputError:
        return False
    return True


def _translated(values: dict[Any, Any], model: Model, notes: list[str]) -> dict[Any, Any]:
    names = [each.name for each in model.inputs]
    tensors = {name: each for name, each in opened(named(values), names).items() if _native.is_tensor(each)}
    required = [each.name for each in model.inputs if not each.optional]
    if required and all(name in tensors or name in values for name in required):
        if unused := [name for name in tensors if name not in names]:
            notes.append(f"Only one of the models takes {some(unused)}.")
        return {name: value for name, value in (values | tensors).items() if name in names}
    if tensors.keys().isdisjoint(names):
        given = bind(model, tuple(tensors.values()))
        if len(given) > 1:
            pairs = ", ".join(f"{ours} with {theirs}" for ours, theirs in zip(tensors, given, strict=True))
            notes.append(f"Inputs were paired by position: {pairs}.")
        return given
    return values  # the model's own check then names what is missing


def call(model: Model, values: dict[Any, Any]) -> dict[str, Any]:
    """The model's outputs, from inputs that it cannot spoil."""
    return runners.call(model, fresh(values, model.device))


def arrays(results: object, notes: list[str], declared: Collection[str] = ()) -> dict[str, Array]:
    """What can be compared in nested results, by dotted name. `declared` are the other model's outputs."""
    if isinstance(results, Mapping):
        results = opened({name: _columns(value) for name, value in results.items()}, declared)
    found, opaque = {}, []
    for name, value in flatten(results, "tensor").items():
        if _native.is_tensor(value) or isinstance(value, int | float | complex | str | list | tuple):
            found[name] = as_array(name, value)
        elif value is not None:
            opaque.append(name)
    if opaque:
        notes.append(f"Not tensors, and so not compared: {some(opaque)}.")
    return found


def _columns(value: Any) -> Any:
    """A classifier's list of {label: score}, which ONNX holds in float32, as one array for each label."""
    rows: list[Any] = value if isinstance(value, list) and value else [None]
    if all(
        type(row) is dict and row.keys() == rows[0].keys() and {float} >= set(map(type, row.values()))
        for row in rows
    ):
        return {label: np.array([row[label] for row in rows], np.float32) for label in rows[0]}
    return value
