"""Parses JSON from a stranger, once it is seen to be neither too deep nor too costly."""

from __future__ import annotations

import json
import re
import reprlib
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tensorway.serving._errors import MessageTooLargeError, ProtocolError
from tensorway.serving._protocol.limits import Limits

_Kind = TypeVar("_Kind")

MAX_DEPTH = 3 + 64  # the message, its list of tensors and a tensor, around data of the highest rank
_CHUNK = 2**18
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_STEP = np.zeros(256, np.int8)
_STEP[list(b"[{")], _STEP[list(b"]}")] = 1, -1
_LONG_DATA = re.compile(rb'"data"\s*:\s*\[[^"{}]{16,}\]')
_ADVICE = "If binary data follows the JSON, Inference-Header-Content-Length must give the JSON's length."
_WORDS = {dict: "an object", list: "an array", str: "a string", int: "an integer", bool: "true or false"}


class Constant(float):
    """NaN or Infinity, spelled out; unlike a number that only overflowed."""


_CONSTANTS = {word: Constant(word) for word in ("NaN", "Infinity", "-Infinity")}
_DECODER = json.JSONDecoder(parse_constant=_CONSTANTS.get)
_SPACE = " \t\n\r"


def shown(value: object) -> str:
    return reprlib.repr(value)


def field(record: dict[str, Any], name: str, kind: type[_Kind]) -> _Kind:
    value = record.get(name)
    if type(value) is not kind:
        found = f"not {shown(value)}" if name in record else "and is missing"
        raise ProtocolError(f'"{name}" must be {_WORDS[kind]}, {found}')
    return value


def optional(record: dict[str, Any], name: str, kind: type[_Kind]) -> _Kind | None:
    return None if record.get(name) is None else field(record, name, kind)


def _check_structure(text: bytes | bytearray, limits: Limits) -> None:
    # Brackets inside strings are counted too, so this errs only toward the exact count below.
    if len(text) <= limits.items and len(text) <= _CHUNK:
        brackets = text.count(b"[") + text.count(b"{")
        if brackets <= MAX_DEPTH and brackets <= limits.tensors:
            return
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    depth = quotes = arrays = objects = 0
    for start in range(0, len(text), _CHUNK):
        codes = np.frombuffer(text[start : start + _CHUNK].translate(None, _NOT_STRUCTURE), np.uint8)
        is_quote = codes == ord('"')
        outside = codes[np.logical_xor.accumulate(is_quote) == bool(quotes % 2)]
        steps = _STEP[outside]
        if depth + steps.cumsum().max(initial=0) > MAX_DEPTH:
            raise ProtocolError(f"the JSON is nested more than {MAX_DEPTH} deep")
        depth += int(steps.sum())
        quotes += int(np.count_nonzero(is_quote))
        arrays += int(np.count_nonzero(outside == ord("[")))
        objects += int(np.count_nonzero(outside == ord("{")))
        limits._check("items", max(arrays, quotes // 2), "the JSON has {} arrays or strings, or more")
        # Each input and each output is an object with another for its parameters.
        if objects > 4 * limits.tensors + 2:
            raise MessageTooLargeError(
                f"the JSON has {objects} objects or more, too many for {limits.tensors} tensors "
                "(Limits.tensors)"
            )


def _outline(text: bytes | bytearray, limits: Limits) -> object:
    """The document with [{"count": n}] for each long run of numbers, at a small part of the cost."""
    short, runs = _LONG_DATA.subn(
        lambda run: b'"data":[{"count":%d}]' % (text.count(b",", *run.span()) + 1), text
    )
    # What is left has a comma for each string and array, and for the shapes. More are stray numbers.
    if short.count(b",") > (most := 2 * limits.items + 128 * limits.tensors):
        between_strings = short.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2]
        if sum(part.count(b",") for part in between_strings) > most:
            raise MessageTooLargeError(f"the JSON has over {most} values outside numeric data (Limits.items)")
    try:
        return _DECODER.decode(short.decode()) if runs else None
    except ValueError:  # the full parse says where
        return None


def parse(
    text: bytes | bytearray | memoryview,
    limits: Limits,
    check_outline: Callable[[dict[str, Any], Limits], None],
) -> dict[str, Any]:
    """A long text is first judged by its outline, as its numbers take ten times their size once parsed."""
    if isinstance(text, memoryview):
        text = text.tobytes()
    _check_structure(text, limits)
    if len(text) > _CHUNK or 32 * len(text) > limits.json_bytes:
        if len(text) > _CHUNK and text[-64:].rstrip()[-1:] not in (b"}", b""):
            raise ProtocolError(f'the body is not JSON, or is cut: it does not end with "}}". {_ADVICE}')
        if isinstance(outline := _outline(text, limits), dict):
            check_outline(outline, limits)
    try:
        stripped = text.decode().strip(_SPACE)
        document, end = _DECODER.raw_decode(stripped)
        if end < len(stripped):
            raise json.JSONDecodeError("Extra data", stripped, end)
    except ValueError as error:
        raise ProtocolError(f"the body is not JSON ({error}). {_ADVICE}") from None
    if type(document) is not dict:
        raise ProtocolError(f"the body must be a JSON object, not {shown(document)}")
    return document
