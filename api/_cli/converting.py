"""tensorway convert"""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

import click

from tensorway._cli import options
from tensorway._cli.terminal import progress, say, show_json
from tensorway._files.converting import convert_file
from tensorway._names import counted
from tensorway.core.copy.reasons import size_in_words
from tensorway.core.errors import TensorwayError
from tensorway.core.types import dtypes
from tensorway.core.types.dtypes import DType
from tensorway.core.types.info import TensorInfo


def _floating(context: click.Context, option: click.Parameter, name: str | None) -> DType | None:
    try:
        dtype = None if name is None else dtypes.dtype(name)
    except TensorwayError as error:
        raise click.BadParameter(str(error)) from None
    if dtype is not None and dtype not in dtypes.FLOATS:
        raise click.BadParameter(f"{dtype} is not a floating dtype, and such a cast is no quantization")
    return dtype


@click.command()
@click.argument("src", type=options.PATH)
@click.argument("dst", type=options.PATH)
@click.option(
    "--dtype", metavar="DTYPE", callback=_floating, help="Cast the floating tensors, as in bfloat16."
)
@click.option(
    "--layout", metavar="FROM->TO", help="Reorder the tensors that have these axes, as in 'NHWC->NCHW'."
)
@options.raw
@options.as_json
def convert(
    src: Path, dst: Path, dtype: DType | None, layout: str | None, raw: TensorInfo | None, as_json: bool
) -> None:
    """Rewrite a tensor file in the format that DST's extension names. SRC may be DST."""
    with progress("Converting") as advance:
        done = convert_file(src, dst, dtype, layout, raw, advance)
    if as_json:
        show_json({"source": str(src), "destination": str(dst)} | asdict(done))
        return
    changes = (f", {done.cast:,} cast to {dtype}" if dtype else "") + (
        f", {done.reordered:,} reordered" if layout else ""
    )
    say(f"{dst}: {counted(done.tensors, 'tensor')}, {size_in_words(done.nbytes)}{changes}")
    for note in done.notes:
        say(f"note: {note}", fg="yellow")
