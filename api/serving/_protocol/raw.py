"""Triton's raw binary request: the body is the data of the model's only input, and has no JSON."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING

import numpy as np

from tensorway.core import _native
from tensorway.core._native import View
from tensorway.core.errors import located
from tensorway.serving._errors import ProtocolError
from tensorway.serving._protocol import elements as _elements
from tensorway.serving._protocol import entries as _entries
from tensorway.serving._protocol.limits import Limits
from tensorway.serving._protocol.messages import JSON_LENGTH, InferenceRequest

if TYPE_CHECKING:
    from tensorway._model import Model
    from tensorway.core.models.runtime import ValueInfo

_WHAT = f"a raw binary request ({JSON_LENGTH}: 0)"


def only_input(model: Model | None) -> ValueInfo:
    if model is None:
        raise ProtocolError(f"{_WHAT} is not supported: the decoder was given no model=")
    required = [each for each in model.inputs if not each.optional]
    if len(required) != 1:
        raise ProtocolError(f"{_WHAT} needs a model with one input, and this one has {len(required)}")
    if required[0].dtype not in _elements.NAMES or not (
        required[0].dtype or _elements.is_string(required[0])
    ):
        raise ProtocolError(f"{_WHAT} needs an input with one of the protocol's datatypes, not {required[0]}")
    return required[0]


def _shape(value: ValueInfo, size: int) -> list[int]:
    """One free length follows from the size. Beside another, the number of rows is 1."""
    declared = value.shape or (None,)
    shape = [each if isinstance(each, int) else 1 for each in declared]
    free = [axis for axis, each in enumerate(declared) if not isinstance(each, int)]
    if value.dtype is None:
        if prod(shape) != 1:
            raise ProtocolError(f"the body is one string, but the input is {value}")
    elif len([axis for axis in free if axis]) > 1:
        raise ProtocolError(f"the size cannot tell the shape, as {value} has several dynamic axes")
    elif free:
        shape[free[-1]] = size // (prod(shape) * value.dtype.bits // 8 or 1) or 1
    return shape


def request(raw: View, value: ValueInfo, limits: Limits) -> InferenceRequest:
    try:
        datatype, shape = _elements.NAMES[value.dtype], _shape(value, raw.size)
        dtype, count = _entries.measure(datatype, shape, limits)
        if dtype and not _entries.fits(raw.size, dtype, count):
            raise _entries.size_error(datatype, shape, f"the body has {raw.size}")
        tensor = (
            _elements.from_binary(raw, 0, raw.size, dtype, shape)
            if dtype
            else np.array([_native.to_ndarray(raw).tobytes()], object).reshape(shape)
        )
    except ProtocolError as error:
        raise located(error, _WHAT) from None
    return InferenceRequest(inputs={value.name: tensor}, parameters={"binary_data_output": True})
