"""tensorway convert"""

from __future__ import annotations

import re
from pathlib import Path

import click

from tensorway._cli import exporting, options
from tensorway._cli.terminal import progress, say, show_json, show_tensors, tensor_rows
from tensorway._files.casting import floating
from tensorway._files.converting import Surgery, convert_file
from tensorway._files.selection import Selection
from tensorway._names import counted
from tensorway.core.copy.reasons import size_in_words
from tensorway.core.errors import TensorwayError
from tensorway.core.types.dtypes import DType
from tensorway.core.types.info import TensorInfo


def _floating(context: click.Context, option: click.Parameter, name: str | None) -> DType | None:
    try:
        return None if name is None else floating(name)
    except TensorwayError as error:
        raise click.BadParameter(str(error)) from None


def _size(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    found = re.fullmatch(r"(\d{1,19}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if not found or not float(found[1]):
        raise click.BadParameter(f"write a size, as in 2GB or 500MiB, not {text!r}")
    return float(found[1]) * float(1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")


@click.command()
@click.argument("src", type=options.PATH)
@click.argument("dst", type=click.Path(readable=False))  # a Path would drop a folder's last slash
@options.selecting
@click.option("--dequantize", is_flag=True, help="Apply float8 weights' scales, and decode GGUF's blocks.")
@click.option(
    "--dtype", metavar="DTYPE", callback=_floating, help="Cast the floating tensors, as in bfloat16."
)
@click.option("--keep-dtype", metavar="GLOB", multiple=True, help="Do not cast the names that match.")
@click.option(
    "--layout", metavar="FROM->TO", help="Reorder the tensors that have these axes, as in 'NHWC->NCHW'."
)
@click.option("--drop-tied", is_flag=True, help="Keep only the first name of tied weights.")
@click.option("--max-shard-size", metavar="SIZE", callback=_size, help="Write shards, as in 2GB.")
@click.option("--dry-run", is_flag=True, help="List what would be written, and write nothing.")
@options.raw
@options.trusted
@options.as_json
def convert(
    src: Path,
    dst: str,
    selection: Selection,
    dequantize: bool,
    dtype: DType | None,
    keep_dtype: tuple[str, ...],
    layout: str | None,
    drop_tied: bool,
    max_shard_size: float | None,
    dry_run: bool,
    raw: TensorInfo | None,
    trusted: bool,
    as_json: bool,
) -> None:
    """Rewrite a tensor file in the format that DST's extension names, or as safetensors in a folder.

    SRC may be DST. The options apply in the order below. A .pt2 program is exported to an .onnx DST.
    """
    if exporting.is_export(src, dst):
        return exporting.export(src, dst, trusted, as_json)
    surgery = Surgery(selection, dequantize, dtype, keep_dtype, layout, drop_tied, max_shard_size)
    with progress("Converting") as advance:
        done = convert_file(src, dst, surgery, raw, advance, dry_run)
    tensors = tensor_rows(done.contents)
    nbytes = sum(each["nbytes"] for each in tensors)
    if as_json:
        result = {
            "source": str(src),
            "destination": str(done.path),
            "tensors": len(tensors),
            "nbytes": nbytes,
        }
        counts = {"cast": done.cast, "dequantized": done.dequantized, "reordered": done.reordered}
        show_json(result | counts | {"notes": done.notes} | ({"planned": tensors} if dry_run else {}))
        return
    if dry_run:
        show_tensors(tensors)
    parts = [counted(len(tensors), "tensor"), size_in_words(nbytes)]
    parts += [f"{done.dequantized:,} dequantized"] * dequantize
    parts += [f"{done.cast:,} cast to {dtype}"] * bool(dtype)
    parts += [f"{done.reordered:,} reordered"] * bool(layout)
    say(f"{done.path}: {', '.join(parts)}" + " (a dry run: nothing was written)" * dry_run)
    for note in done.notes:
        say(f"note: {note}", fg="yellow")
