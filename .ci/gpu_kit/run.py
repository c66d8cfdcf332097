"""Installs the kit without a network, runs the GPU's benchmarks and tests, and writes one report.

It changes nothing in the Python that runs it, which must have PyTorch, CuPy, JAX, cuda-bindings and ONNX
Runtime. It exits with 0 only if nothing failed and every test had its turn.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

KIT = Path(__file__).resolve().parent
BENCHMARKS = {"hand_offs": 40, "transfers": 40, "normalize": 80}  # the seconds that each may take
DRIVER = "import tensorway as tw; print(tw.zeros(1, device='cuda'))"
VERSIONS = """
import importlib.metadata as m, re, sys
print("Python", sys.version)
names = {each.name for each in m.distributions()}
for name in sorted(filter(re.compile("tensorway|torch$|cupy|jax|cuda|onnx|numpy|.*nvrtc").match, names)):
    print(name, m.version(name))
"""


class Run:
    def __init__(self, report, seconds, scratch):
        self.report, self.scratch, self.start = report, scratch, time.monotonic()
        self.deadline = self.start + seconds
        self.sections, self.failures = {}, []

    def left(self):
        return self.deadline - time.monotonic()

    def command(self, *words, limit):
        """The exit status and the output. A command that runs too long is ended, with its children."""
        with tempfile.TemporaryFile() as log:
            try:
                options = {"stdout": log, "stderr": log, "cwd": KIT, "start_new_session": True}
                process = subprocess.Popen(list(map(str, words)), **options)
            except OSError as error:
                return "not started", str(error)
            try:
                status = process.wait(max(min(limit, self.left()), 0))
            except subprocess.TimeoutExpired:
                status = "out of time"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            log.seek(0)
            return status, log.read().decode(errors="replace")

    def step(self, title, *words, limit, matters=True):
        status, output = self.command(*words, limit=limit)
        if status and matters:
            self.failures.append(f"{title} ({status})")
        self.write(title, _block(output[-8000:]))
        return not status

    def write(self, title, text):
        """The report is whole after each step, in case the run is ended from outside."""
        self.sections[title] = text
        commit = (KIT / "COMMIT").read_text().strip()
        verdict = f"Failed: {'; '.join(self.failures)}." if self.failures else "Nothing has failed."
        head = f"# tensorway {commit}\n\n{verdict} It has run for {time.monotonic() - self.start:.0f} s.\n"
        body = "".join(f"\n## {name}\n\n{each}\n" for name, each in self.sections.items())
        self.report.write_text(head + body)
        print(f"{time.monotonic() - self.start:4.0f} s  {title}", flush=True)

    def install(self):
        wheels, site, plan = KIT / "wheels", self.scratch / "site", self.scratch / "plan.json"
        pip = [sys.executable, next(wheels.glob("pip-*.whl")) / "pip", "--isolated", "install", "--no-index"]
        pip += ["--break-system-packages"]  # it installs into a folder of its own
        wanted = ["--find-links", wheels, "-r", "requirements.txt"]
        if not self.step("Install", *pip, "--dry-run", "--report", plan, *wanted, limit=60):
            return False
        lacking = [each["download_info"]["url"] for each in json.loads(plan.read_text())["install"]]
        os.environ["PYTHONPATH"] = os.pathsep.join(map(str, (site, KIT)))
        sys.path.insert(0, str(site))
        ours = wheels.glob("tensorway-*.whl")
        return self.step(
            "Install", *pip, "--no-deps", "--no-compile", "--target", site, *ours, *lacking, limit=60
        )

    def tests(self, arguments):
        import progress

        journal, deaths = self.scratch / "journal", []
        journal.touch()
        os.environ[progress.JOURNAL] = str(journal)
        pytest = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "-p",
            "progress",
            "-p",
            "no:cacheprovider",
        ]
        pytest += ["--continue-on-collection-errors", "tests/adapters/cuda", *arguments]
        while True:
            before = progress.outcomes(journal)
            status, output = self.command(*pytest, limit=self.left())
            running = [
                name for name, (outcome, _) in progress.outcomes(journal).items() if outcome == "started"
            ]
            for name in running:
                outcome = "not run" if status == "out of time" else "crashed"
                progress.note(journal, name, outcome, f"The process ended with {status}.\n{output[-6000:]}")
            found = progress.outcomes(journal)
            if not running and status not in (0, 1, "out of time"):
                deaths.append(f"Outside any test, pytest ended with {status}.\n\n{_block(output[-6000:])}")
            counts = Counter(outcome for outcome, _ in found.values())
            is_last = found == before or not counts["not run"] or self.left() <= 0
            if is_last and (deaths or not counts["passed"] or set(counts) - {"passed", "skipped"}):
                self.failures.append("Tests")
            self.write("Tests", "\n\n".join([_summary(found, counts), *deaths]))
            if is_last:
                return


def _block(text):
    return f"````\n{text.strip()}\n````"


def _summary(found, counts):
    parts = [", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()) or "None was found."]
    missed = Counter(
        details if outcome == "skipped" else f"Not run: {name.partition('[')[0]}"
        for name, (outcome, details) in found.items()
        if outcome in ("skipped", "not run")
    )
    parts.append("\n".join(f"- {count} × {reason}" for reason, count in missed.most_common()))
    for name, (outcome, details) in found.items():
        if outcome in ("failed", "crashed"):
            parts.append(f"### {outcome}: {name}\n\n{_block(details[-6000:])}")
    return "\n\n".join(parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--seconds", type=float, default=560, help="for the whole run (default: %(default)s)")
    options, arguments = parser.parse_known_args()
    is_simulated = "--simulated-gpu" in arguments
    # Other plugins of the machine's could reorder or break the tests, and JAX would take most of the memory.
    os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    os.environ["PYTHONUNBUFFERED"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        run = Run(options.report.resolve(), options.seconds, Path(scratch))
        if is_simulated:
            run.write(
                "A rehearsal", "The tests ran on the simulated driver, which shows nothing about a GPU."
            )
        run.step("GPU", "nvidia-smi", limit=10, matters=not is_simulated)
        if run.install():
            run.step("Versions", sys.executable, "-c", VERSIONS, limit=20)
            if not is_simulated:  # without a driver the tests only skip
                run.step("Driver", sys.executable, "-c", DRIVER, limit=30)
            for name, limit in BENCHMARKS.items():
                run.step(f"Benchmark: {name}", sys.executable, "benchmarks/gpu.py", name, limit=limit)
            run.tests(arguments)
    print(f"{'Failed: ' + '; '.join(run.failures) if run.failures else 'Passed'}. See {run.report}.")
    return bool(run.failures)


if __name__ == "__main__":
    sys.exit(main())
