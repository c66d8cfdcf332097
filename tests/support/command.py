"""Runs the command line as a user would, in a process of its own."""

import json
import subprocess
import sys


def command(*arguments, before=""):
    """`before` is Python code that runs first in the same process."""
    # A shell's background job, which a test run may be, starts with Ctrl-C ignored.
    before = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{before}"
    code = f"{before}\nimport runpy\nrunpy.run_module('tensorway', run_name='__main__')"
    return [sys.executable, "-c", code, *map(str, arguments)]


def tensorway(*arguments, code=0, before=""):
    result = subprocess.run(command(*arguments, before=before), capture_output=True, text=True, timeout=300)
    result.stderr = result.stderr.replace("Failed to create DXGI factory.\n", "")  # ORT's, under Wine
    assert result.returncode == code, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result


def as_json(*arguments, **keywords):
    return json.loads(tensorway(*arguments, "--json", **keywords).stdout)


def refusal(*arguments, code=3, before=""):
    """The one line that a failed command prints."""
    result = tensorway(*arguments, code=code, before=before)
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    return line


def without(*packages):
    return f"import sys; sys.modules.update(dict.fromkeys({packages!r}))"
