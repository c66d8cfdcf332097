"""Times rivals in turns, so that a machine that speeds up or slows down affects them all alike."""

import os
import platform
import timeit
from importlib.metadata import version
from pathlib import Path

ROUNDS = 60
ROUND_SECONDS = 0.004


def nanoseconds(statements, names):
    """Each statement's time per call, result freed, in its fastest round."""
    timers = {statement: timeit.Timer(statement, globals=names) for statement in statements}
    calls = {}
    for statement, timer in timers.items():
        timer.timeit(3)
        calls[statement] = max(1, int(ROUND_SECONDS / (timer.timeit(20) / 20)))
    best = dict.fromkeys(timers, float("inf"))
    for _ in range(ROUNDS):
        for statement, timer in timers.items():
            best[statement] = min(best[statement], timer.timeit(calls[statement]) / calls[statement] * 1e9)
    return best


def table(header, rows):
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")


def print_machine():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())
    packages = ", ".join(f"{name} {version(name)}" for name in ("numpy", "torch", "onnxruntime"))
    print(f"{cpu}, {os.cpu_count()} cores; Python {platform.python_version()}, {packages}")
