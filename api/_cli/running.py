"""tensorway run"""

from __future__ import annotations

import math
import time
from pathlib import Path
from typing import Any

import click
import numpy as np

from tensorway._cli import models, options
from tensorway._cli.terminal import progress, say, show_json, show_table
from tensorway._compare import calls
from tensorway._compare.difference import Array, dtype_of
from tensorway._files import formats, save
from tensorway._files.atomic import check_writable
from tensorway.core.types import dtypes
from tensorway.core.types.info import TensorInfo

_FIGURES = ("min", "max", "mean", "non_finite")


@click.command()
@click.argument("model", type=options.PATH)
@click.argument("inputs", type=options.PATH, nargs=-1)
@click.option("--runtime", help="What runs the model; by default its own.")
@models.option()
@options.device
@click.option("-o", "--out", type=options.PATH, help="Save the outputs in this tensor file.")
@options.cast_inputs
@models.ignore_extra
@options.seed
@options.dim
@options.raw
@options.trusted
@options.as_json
def run(
    model: Path,
    inputs: tuple[Path, ...],
    runtime: str | None,
    settings: dict[str, Any] | None,
    device: str,
    out: Path | None,
    cast_inputs: bool,
    ignore_extra: bool,
    seed: int | None,
    lengths: dict[str, int],
    raw: TensorInfo | None,
    trusted: bool,
    as_json: bool,
) -> None:
    """Run a model on INPUTS, or else on seeded random inputs."""
    if out is not None:
        formats.for_writing(out)
        check_writable(out)
    with progress("Running"):
        loaded = models.open_model(model, runtime, device, cast_inputs, trusted, settings, ignore_extra)
        values, notes = options.inputs_for([loaded], inputs, raw, seed, lengths)
        start = time.perf_counter()
        results = loaded.run(values, returns="numpy")
        seconds = time.perf_counter() - start
        arrays = calls.arrays(dict(results.items()), notes)
        notes += [
            f"{each.name} holds the stored integers of {each.quant}." for each in loaded.outputs if each.quant
        ]
        if out is not None:
            save(out, arrays)
    outputs = [_summary(name, array) for name, array in arrays.items()]
    if as_json:
        show_json(
            {
                "runtime": loaded.runtime,
                "device": str(loaded.device),
                "seconds": seconds,
                "outputs": outputs,
                "notes": notes,
            }
        )
        return
    rows = (
        [
            each["name"],
            each["dtype"],
            each["shape"],
            *("-" if each[key] is None else f"{each[key]:.6g}" for key in _FIGURES),
        ]
        for each in outputs
    )
    show_table(("output", "dtype", "shape", "min", "max", "mean", "not finite"), rows)
    say(
        *notes,
        f"Ran on {loaded.runtime}, {loaded.device}, in {1e3 * seconds:.1f} ms."
        + (f" Saved {out}." if out else ""),
    )


def _summary(name: str, array: Array) -> dict[str, Any]:
    dtype = dtype_of(array)
    summary = {"name": name, "dtype": str(dtype or "string"), "shape": list(array.shape)} | dict.fromkeys(
        _FIGURES
    )
    if dtype is not None and dtype not in dtypes.COMPLEX:
        finite = array[np.isfinite(array)].astype(np.float64)
        summary["non_finite"] = array.size - finite.size
        for key in ("min", "max", "mean") if finite.size else ():
            figure = float(getattr(finite, key)())
            summary[key] = figure if math.isfinite(figure) else None
    return summary
