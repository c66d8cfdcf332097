"""Times rivals in turns, so that a machine that speeds up or slows down affects them all alike."""

import os
import platform
import time
import timeit
from importlib import import_module
from pathlib import Path
from statistics import median

ROUND_SECONDS = 0.002


def nanoseconds(statements, names, rounds=150, clock=time.perf_counter):
    """Each statement's time per call, with the freeing of its result.

    The first is given by its fastest round. The others are scaled from it by their median ratio to
    it within a round, which holds steady when the machine's speed does not.
    """
    timers = {statement: timeit.Timer(statement, timer=clock, globals=names) for statement in statements}
    calls = {}
    for statement, timer in timers.items():
        timer.timeit(2)
        trials = 20 if timer.timeit(1) < ROUND_SECONDS / 20 else 1
        calls[statement] = max(1, int(ROUND_SECONDS / (timer.timeit(trials) / trials)))
    rounds = [
        {s: timer.timeit(calls[s]) / calls[s] * 1e9 for s, timer in timers.items()} for _ in range(rounds)
    ]
    first = statements[0]
    best = min(times[first] for times in rounds)
    return {s: best * median(times[s] / times[first] for times in rounds) for s in statements}


def table(header, rows):
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")


def print_machine():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())
    packages = ", ".join(
        f"{name} {import_module(name).__version__}" for name in ("numpy", "torch", "onnxruntime")
    )
    print(f"{cpu}, {os.cpu_count()} cores; Python {platform.python_version()}, {packages}")
