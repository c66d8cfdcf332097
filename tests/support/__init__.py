"""What the tests share. What gives an expected value never calls tensorway."""

import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_python(code, *, cwd=None):
    """Runs code in a fresh interpreter, which must exit cleanly, and returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, cwd=cwd)
    assert result.returncode == 0, result.stderr
    assert "leaked" not in result.stderr
    assert "Exception ignored" not in result.stderr
    return result.stdout.strip()
