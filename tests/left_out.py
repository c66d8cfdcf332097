"""A pytest plugin. It skips a test that stops for want of a package in TENSORWAY_LEFT_OUT or of a pool,
or at a known fault of QEMU."""

import os
import re
import sys
from collections.abc import Generator

import pytest

_NAMES = os.environ["TENSORWAY_LEFT_OUT"].replace(" ", "|") or "(?!)"
# The test's own import, one in a process that it starts, or tensorway's.
_MISSING = re.compile(rf"^E .*No module named '({_NAMES})\b", re.MULTILINE)


def _judged(report: pytest.CollectReport | pytest.TestReport) -> None:
    text = report.longreprtext
    if report.failed and (found := _MISSING.search(text)):
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"{found[1]} is left out here")
    elif report.failed and f"SharedMemoryError: a SharedPool needs Linux, not {sys.platform}" in text:
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, "a SharedPool needs Linux")
    elif report.failed and "qemu_plugin_vcpu_init_hook: assertion failed" in text:
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, "QEMU starts no thread after a fork")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    _judged(report := (yield))
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    _judged(report := (yield))
    return report
