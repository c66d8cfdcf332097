"""How every command tells a model from a tensor file, and opens it."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import click

from tensorway._files import formats
from tensorway._files.identify import mistaken_identity
from tensorway._model import Model, sources
from tensorway.core.models import runtimes
from tensorway.core.models.runtime import ValueInfo

_Command = TypeVar("_Command", bound=Callable[..., Any])


def _settings(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> dict[str, Any] | None:
    settings: dict[str, Any] = {}
    for text in texts:
        name, equals, settings[name] = text.partition("=")
        if not (name and equals):
            raise click.BadParameter(f"write a name and a value, as in num_threads=4, not {text!r}")
        with suppress(ValueError, RecursionError):
            settings[name] = json.loads(settings[name])
    return settings or None


def option(
    flag: str = "--option", name: str = "settings", whose: str = "the"
) -> Callable[[_Command], _Command]:
    return click.option(
        flag,
        name,
        metavar="NAME=VALUE",
        multiple=True,
        callback=_settings,
        help=f"An option of {whose} runtime, such as LiteRT's signature. The value is JSON or text.",
    )


def is_model(path: Path, is_raw: bool = False) -> bool:
    """Whether the file is one for Model, which takes ONNX under any name. is_raw: --raw was given for it."""
    if runtimes.file_owner(path) or formats.format_of(path) is formats.ONNX:
        return True
    if is_raw or not path.is_file():
        return False
    # That function finds no fault with a file of the kind that it is told to expect.
    is_onnx = mistaken_identity(str(path), ".onnx") is None and mistaken_identity(str(path), "") is not None
    return is_onnx or (formats.format_of(path) is None and mistaken_identity(str(path), ".onnx") is None)


def open_model(
    path: Path,
    runtime: str | None = None,
    device: str = "cpu",
    cast_inputs: bool = False,
    trusted: bool = False,
    settings: dict[str, Any] | None = None,
    ignore_extra: bool = False,
) -> Model:
    sources.runtime_for(path, runtime, trusted).silence()
    return Model(
        path,
        runtime,
        device,
        cast_inputs=cast_inputs,
        options=settings,
        trusted=trusted,
        ignore_extra=ignore_extra,
    )


ignore_extra = click.option("--ignore-extra", is_flag=True, help="Drop the inputs that a model lacks.")


def quant_of(info: ValueInfo) -> dict[str, Any]:
    """What `inspect` adds to the row of a quantized input or output."""
    fields = ("scale", "zero_point", "axis")
    return {"quant": {name: getattr(info.quant, name) for name in fields}} if info.quant else {}


def quant_in_words(row: dict[str, Any]) -> str:
    if not (quant := row.get("quant")):
        return ""
    if quant["axis"] is not None:
        return f" (a scale for each index of axis {quant['axis']})"
    return f" (scale {quant['scale']:.6g}, zero point {quant['zero_point']})"
