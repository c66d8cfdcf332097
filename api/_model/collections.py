"""Inputs that are sequences or maps, whose types are spelled as ONNX spells them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorway.core._native import Feeder
from tensorway.core.errors import InputError, type_name
from tensorway.core.models.text import strings
from tensorway.core.types import dtypes


def is_collection(declared: str) -> bool:
    return "seq(tensor(" in declared or "map(" in declared


def checked(declared: str, value: Any, feeder: Feeder) -> Any:
    """A list of tensors as the feeder gives them, a dict, or a list of dicts."""
    kind = declared[len("optional(") : -1] if declared.startswith("optional(") else declared
    if kind.startswith("seq(tensor("):
        if not isinstance(value, list | tuple):
            raise InputError(f"expected a list for {kind}, got a {type_name(value)}")
        dtype = dtypes.SPELLINGS.get(kind[len("seq(") : -1])
        return [strings(item) if dtype is None else feeder.feed(item, dtype) for item in value]
    if kind.startswith("map(") and not isinstance(value, Mapping | list):
        raise InputError(f"expected a dict for {kind}, got a {type_name(value)}")
    for row in value if isinstance(value, list) else [value]:
        if isinstance(row, Mapping) and "map(string" in kind:
            strings(list(row))
        if isinstance(row, Mapping) and "tensor(string)" in kind:
            strings(list(row.values()))
    return dict(value) if isinstance(value, Mapping) else value
