"""tensorway compare"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from tensorway import _compare
from tensorway._cli import models, options
from tensorway._cli.terminal import Exit, progress, say, show_json
from tensorway._files import formats
from tensorway._files.atomic import check_writable
from tensorway.core.errors import ArgumentError, NoSuchFileError
from tensorway.core.types.info import TensorInfo


@click.command()
@click.argument("a", type=options.PATH)
@click.argument("b", type=options.PATH)
@click.argument("inputs", type=options.PATH, nargs=-1)
@click.option("--layers", is_flag=True, help="Compare every layer, and name the first that diverges.")
@click.option("--html", metavar="PAGE", type=options.PATH, help="Save the report as a web page.")
@click.option("--rtol", type=float, help="Relative tolerance; by default the dtype's.")
@click.option("--atol", type=float, help="Absolute tolerance; by default the dtype's.")
@click.option("--only", metavar="NAME", multiple=True, help="Compare only this output or tensor of A.")
@click.option("--ignore-dtype", is_flag=True, help="Let the dtypes differ.")
@click.option("--runtime-a", metavar="NAME", help="What runs A; by default its own runtime.")
@click.option("--runtime-b", metavar="NAME", help="What runs B, which may be the same file as A.")
@models.option("--option-a", "settings_a", "A's")
@models.option("--option-b", "settings_b", "B's")
@options.device
@options.cast_inputs
@models.ignore_extra
@options.seed
@options.dim
@options.raw
@options.trusted
@options.as_json
def compare(
    a: Path,
    b: Path,
    inputs: tuple[Path, ...],
    layers: bool,
    html: Path | None,
    rtol: float | None,
    atol: float | None,
    only: tuple[str, ...],
    ignore_dtype: bool,
    runtime_a: str | None,
    runtime_b: str | None,
    settings_a: dict[str, Any] | None,
    settings_b: dict[str, Any] | None,
    device: str,
    cast_inputs: bool,
    ignore_extra: bool,
    seed: int | None,
    lengths: dict[str, int],
    raw: TensorInfo | None,
    trusted: bool,
    as_json: bool,
) -> None:
    """Compare two models or two tensor files. A is the reference. Exits with 1 on a mismatch."""
    if html is not None:
        if html.suffix.lower() not in (".html", ".htm"):
            raise ArgumentError(f"--html takes a path that ends in .html, not {str(html)!r}")
        check_writable(html)
    if missing := next((each for each in (a, b) if not each.exists()), None):
        raise NoSuchFileError(f"cannot read {str(missing)!r}: there is no such file")
    given = [(a, runtime_a, settings_a), (b, runtime_b, settings_b)]
    stored = [
        not (runtime or settings or models.is_model(each, bool(raw and not inputs)))
        and (_compare.holds_tensors(each) or bool(raw and not inputs and not formats.format_of(each)))
        for each, runtime, settings in given
    ]
    sides: list[Any] = [a, b]
    values: object = inputs or None
    notes: list[str] = []
    with progress("Comparing"):
        if all(stored):
            sides = [options.read(each, raw) for each in sides]
        elif any(stored):
            raise ArgumentError(
                f"cannot compare {a} with {b}: pass two models, or two sets of tensors. To check a model "
                "against stored results, run it and compare its outputs."
            )
        else:
            sides = [
                models.open_model(each, runtime, device, cast_inputs, trusted, settings, ignore_extra)
                for each, runtime, settings in given
            ]
            values, notes = options.inputs_for(sides, inputs, raw, seed, lengths)
        report = _compare.compare(
            sides[0], sides[1], values, rtol, atol, layers, outputs=only or None, check_dtype=not ignore_dtype
        )
    first, second = (f"{each} on {runtime}" if runtime else str(each) for each, runtime, _ in given)
    report = replace(report, reference=first, candidate=second, notes=(*notes, *report.notes))
    if html is not None:
        report.save(html)
    if as_json:
        show_json(report.to_dict())
    else:
        *lines, verdict = str(report).split("\n")
        say(*lines)
        say(verdict, bold=True, fg="green" if report.ok else "red")
    if not report.ok:
        raise click.exceptions.Exit(Exit.MISMATCH)
