"""Runs convert and inspect in the test's own process, which is far quicker than starting one."""

import json
import shlex

from click.testing import CliRunner

from tensorway._cli import tensorway


def _run(verb, line):
    arguments = [verb, *shlex.split(str(line)), "--json"]
    return json.loads(
        CliRunner().invoke(tensorway, arguments, standalone_mode=False, catch_exceptions=False).stdout
    )


def convert(line):
    return _run("convert", line)


def inspect(line):
    return _run("inspect", line)
