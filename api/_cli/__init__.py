"""The tensorway command."""

from __future__ import annotations

import errno
import io
import os
import signal
import sys
import traceback
import warnings
from typing import NoReturn

import click

from tensorway._cli.comparing import compare
from tensorway._cli.converting import convert
from tensorway._cli.doctor import doctor
from tensorway._cli.inspecting import inspect
from tensorway._cli.running import run
from tensorway._cli.terminal import Exit
from tensorway._names import printable
from tensorway.core.errors import ArgumentError, MissingFrameworkError, TensorwayError, gist


@click.group(
    commands=[inspect, convert, run, compare, doctor],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="tensorway", prog_name="tensorway")
def tensorway() -> None:
    """Inspect, convert, run and compare tensor files and models.

    \b
    Exit codes:
      0    success
      1    compare found a mismatch, or doctor a fault
      2    the command line is wrong
      3    a file, a model or an input is at fault
      4    a package that is needed is not installed
      130  interrupted
    """


def _fail(message: str, code: int) -> NoReturn:
    click.echo(f"error: {printable(' '.join(message.split(chr(10))).strip())}", err=True)
    sys.exit(code)


def _is_closed_pipe(error: Exception) -> bool:
    is_invalid = isinstance(error, OSError) and error.errno == errno.EINVAL and not error.filename
    return isinstance(error, BrokenPipeError) or (is_invalid and os.name == "nt")  # as Windows reports it


def main() -> None:
    # An exception, unlike the signal's default, lets a half-written output be removed.
    for each in (signal.SIGTERM, getattr(signal, "SIGBREAK", signal.SIGTERM)):  # Ctrl-Break, on Windows
        signal.signal(each, lambda number, _: sys.exit(128 + number))
    if not sys.warnoptions:
        warnings.simplefilter("ignore")  # the frameworks' are addressed to programmers
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Not Click's own main, which ends with 1, our mismatch, on Ctrl-C and on a closed pipe.
    try:
        with tensorway.make_context("tensorway", sys.argv[1:]) as context:
            tensorway.invoke(context)
    except click.exceptions.Exit as end:
        sys.exit(end.exit_code)
    except click.ClickException as error:
        error.show()
        sys.exit(Exit.USAGE)
    except KeyboardInterrupt:
        _fail("interrupted", Exit.INTERRUPTED)
    except MissingFrameworkError as error:
        _fail(str(error), Exit.NOT_INSTALLED)
    except TensorwayError as error:
        _fail(str(error), Exit.USAGE if isinstance(error, ArgumentError) else Exit.FAILED)
    except (MemoryError, OSError) as error:
        if _is_closed_pipe(error):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it once more
            sys.exit(Exit.CLOSED_PIPE)
        _fail(gist(error), Exit.FAILED)
    except Exception:
        traceback.print_exc()  # a fault of ours, which must not pass for a mismatch
        sys.exit(Exit.FAILED)
