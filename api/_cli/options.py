"""The options that several commands share, and the models and inputs that they stand for."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import click

from tensorway._compare import calls
from tensorway._files import formats
from tensorway._files.contents import Contents
from tensorway._files.selection import Selection
from tensorway._model import Model
from tensorway._names import some
from tensorway.core.errors import ArgumentError, InputError, TensorwayError
from tensorway.core.types.info import TensorInfo

PATH = click.Path(readable=False, path_type=Path)


def _raw(context: click.Context, option: click.Parameter, text: str | None) -> TensorInfo | None:
    if text is None:
        return None
    found = re.fullmatch(r"(\w+)\[((?:\d{1,19},)*\d{0,19})\]", text.replace(" ", ""))
    if not found:
        raise click.BadParameter(f"write a dtype and a shape, as in 'float32[1,3,224,224]', not {text!r}")
    try:
        return TensorInfo.create_nd([int(each) for each in found[2].split(",") if each], found[1])
    except TensorwayError as error:
        raise click.BadParameter(str(error)) from None


def _lengths(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> dict[str, int]:
    lengths = {}
    for text in texts:
        if not (found := re.fullmatch(r"(.+)=(\d{1,9})", text)):
            raise click.BadParameter(f"write a name and a length, as in batch=4, not {text!r}")
        lengths[found[1]] = int(found[2])
    return lengths


def _renames(
    context: click.Context, option: click.Parameter, texts: Sequence[str]
) -> list[tuple[re.Pattern[str], str]]:
    rules = []
    for text in texts:
        expression, _, replacement = text.rpartition("=")  # the last, as a lookahead has one too
        if not expression:
            raise click.BadParameter(
                f"write a regular expression and new text, as in '^module\\.=', not {text!r}"
            )
        try:
            pattern = re.compile(expression)
            pattern.sub(replacement, "")  # checks the groups that it names
        except (re.error, IndexError) as error:
            raise click.BadParameter(f"{text!r}: {error}") from None
        rules.append((pattern, replacement))
    return rules


def selecting(command: Callable[..., None]) -> Callable[..., None]:
    """The options that choose and name tensors. The command gets them as one `selection`."""

    @click.option(
        "--select", metavar="NAME", help="Take one subtree, such as state_dict, without its prefix."
    )
    @click.option("--include", metavar="GLOB", multiple=True, help="Take only the names that match.")
    @click.option("--exclude", metavar="GLOB", multiple=True, help="Leave out the names that match.")
    @click.option(
        "--rename",
        metavar="REGEX=TEXT",
        multiple=True,
        callback=_renames,
        help="Replace a part of the names.",
    )
    @wraps(command)
    def with_selection(select: str | None, include: Any, exclude: Any, rename: Any, **others: Any) -> None:
        command(selection=Selection(select, include, exclude, rename), **others)

    return with_selection


as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
trusted = click.option("--trusted", is_flag=True, help="Allow .pt2 and TorchScript, which can run code.")
raw = click.option(
    "--raw",
    metavar="DTYPE[SHAPE]",
    callback=_raw,
    help="What a raw dump holds, as in 'float32[1,3,224,224]'.",
)
device = click.option("--device", default="cpu", show_default=True, help="Where to run.")
cast_inputs = click.option("--cast-inputs", is_flag=True, help="Cast the inputs to the model's dtypes.")
seed = click.option("--seed", type=click.IntRange(0), help="The seed of random inputs.  [default: 0]")
dim = click.option(
    "--dim",
    "lengths",
    metavar="NAME=LENGTH",
    multiple=True,
    callback=_lengths,
    help="A dynamic length of random inputs.",
)


def read(path: Path, info: TensorInfo | None) -> Contents:
    """--raw describes the raw dumps among a command's files."""
    return formats.read(path, info if formats.format_of(path) in (None, formats.RAW) else None)


def inputs_for(
    models: Sequence[Model],
    files: Sequence[Path],
    info: TensorInfo | None,
    seed: int | None,
    lengths: dict[str, int],
) -> tuple[object, list[str]]:
    """The inputs, and what to tell the user about them."""
    if not files:
        # An ONNX model has the names that people gave the dimensions, and a program has its own.
        known = (m for m in models if lengths.keys() <= {n for each in m.inputs for n in each.shape or ()})
        inputs = calls.random_inputs(next(known, models[-1]), seed or 0, lengths)
        shapes = ", ".join(f"{name}: {each.dtype}{list(each.shape)}" for name, each in inputs.items())
        return inputs, [f"The inputs were random, with seed {seed or 0} ({shapes})."]
    if seed is not None or lengths:
        raise ArgumentError("--seed and --dim are for random inputs, and input files were given")
    stored = [read(path, info) for path in files]
    entries = [item for contents in stored for item in contents.entries.items()]
    names = [name for name, _ in entries]
    values: list[Any] = [entry.read() for _, entry in entries]
    declared = {each.name for model in models for each in model.inputs}
    numbered = names == [f"arr_{at}" for at in range(len(names))]  # from numpy.savez(path, a, b)
    if declared.isdisjoint(names) and (len(names) == 1 or all(each.anonymous for each in stored) or numbered):
        return tuple(values), []
    if len(set(names)) < len(names):
        raise InputError(
            f"more than one file holds {some({name for name in names if names.count(name) > 1})}"
        )
    return dict(zip(names, values, strict=True)), []
