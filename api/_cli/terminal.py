"""What the commands print. Results go to standard output, and progress to standard error."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import click

from tensorway._files.contents import Contents
from tensorway._names import printable, table
from tensorway.core.copy.reasons import size_in_words

JSON_FORMAT = 1


class Exit(IntEnum):
    MISMATCH = 1
    USAGE = 2
    FAILED = 3
    NOT_INSTALLED = 4
    INTERRUPTED = 130
    CLOSED_PIPE = 141


def say(*lines: str, **style: Any) -> None:
    """Never through Rich's markup, which would read a name such as "[bold]" as a command."""
    text = "\n".join(map(printable, lines))
    click.echo(click.style(text, **style) if style else text)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    first, *rest = table(header, rows)
    say(first, bold=True)
    say(*rest, "")


def shape_in_words(shape: Iterable[object] | None) -> str:
    return "any" if shape is None else f"[{', '.join('?' if each is None else str(each) for each in shape)}]"


def tensor_rows(contents: Contents) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "dtype": entry.blocks.name if entry.blocks else str(entry.dtype),
            "shape": entry.shape,
            "nbytes": (entry.blocks.stored if entry.blocks else entry).nbytes,
        }
        for name, entry in contents.entries.items()
    ]


def show_tensors(tensors: Iterable[dict[str, Any]]) -> None:
    rows = ((t["name"], t["dtype"], shape_in_words(t["shape"]), size_in_words(t["nbytes"])) for t in tensors)
    show_table(("tensor", "dtype", "shape", "size"), rows)


def show_json(result: dict[str, Any]) -> None:
    click.echo(json.dumps({"format": JSON_FORMAT} | result, indent=2, allow_nan=False))


@contextmanager
def progress(doing: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal. It pulses until it is told how much of a total is done."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    # Imported here, as it would otherwise add a third to every command's start.
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns = (*Progress.get_default_columns()[:3], TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(doing, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
