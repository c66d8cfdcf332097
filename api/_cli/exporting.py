"""tensorway convert, for a PyTorch program."""

from __future__ import annotations

from pathlib import Path

import click
from click.core import ParameterSource

from tensorway._cli.terminal import say, show_json
from tensorway._export.saved_programs import export_saved

_OWN = ("src", "dst", "trusted", "as_json")


def is_export(src: Path, dst: str | Path) -> bool:
    return (src.suffix.lower(), Path(dst).suffix.lower()) == (".pt2", ".onnx")


def export(src: Path, dst: str | Path, trusted: bool, as_json: bool) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        given = context.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE
        if given and option.name not in _OWN:
            raise click.UsageError(f"{option.opts[0]} is for tensor files, and {str(src)!r} is a program")
    report = export_saved(src, Path(dst), trusted)
    if as_json:
        show_json({"source": str(src), "destination": str(dst), "notes": list(report.notes)})
    else:
        say(f"{dst}: exported, and checked in ONNX Runtime", *report.notes)
