"""A pytest plugin that journals each test as it goes, so that a new process can go on where one died."""

import faulthandler
import json
import os
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

JOURNAL = "TENSORWAY_KIT_JOURNAL"
TEST_SECONDS = 60
# These two are too large for the kit, and hold nothing on a GPU. Each is a parameter of some tests.
_OPTIONAL = {"openvino": "openvino", "arrow": "pyarrow"}
_stderr = os.dup(2)  # pytest captures the real one while a test runs


def outcomes(journal):
    """The last outcome of each test, and its details."""
    lines = Path(journal).read_text().splitlines(keepends=True)
    return {name: rest for name, *rest in (json.loads(line) for line in lines if line.endswith("\n"))}


def note(journal, name, outcome, details=""):
    with open(journal, "a") as file:
        file.write(json.dumps([name, outcome, details]) + "\n")


def _note(*entry):
    note(os.environ[JOURNAL], *entry)


def pytest_collectreport(report):
    if report.failed:
        _note(report.nodeid, "failed", report.longreprtext)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Each test's first case runs before any test's second, so a run that is cut short has tried them all."""
    known, seen, turns = outcomes(os.environ[JOURNAL]), Counter(), {}
    for item in items:
        seen[function := item.nodeid.partition("[")[0]] += 1
        if item.nodeid not in known:
            _note(item.nodeid, "not run")
        if known.get(item.nodeid, ["not run"])[0] == "not run":
            turns[item] = seen[function]
    items[:] = sorted(turns, key=turns.get)


def pytest_runtest_logstart(nodeid):
    _note(nodeid, "started")
    faulthandler.dump_traceback_later(TEST_SECONDS, exit=True, file=_stderr)


def pytest_runtest_setup(item):
    for value in getattr(getattr(item, "callspec", None), "params", {}).values():
        if isinstance(value, str) and value in _OPTIONAL and not find_spec(_OPTIONAL[value]):
            pytest.skip(f"{_OPTIONAL[value]} is not installed")


_reports = []


def pytest_runtest_logreport(report):
    _reports.append(report)
    if report.when != "teardown":
        return
    faulthandler.cancel_dump_traceback_later()
    failures = [each.longreprtext for each in _reports if each.failed]
    skips = [str(each.longrepr[-1]) for each in _reports if isinstance(each.longrepr, tuple)]
    outcome = "failed" if failures else "skipped" if any(each.skipped for each in _reports) else "passed"
    _note(report.nodeid, outcome, "\n".join(failures or skips))
    _reports.clear()
    if report.failed:  # a fault ruins the CUDA context for the rest of the process, and teardown meets it
        os._exit(1)
