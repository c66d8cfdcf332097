"""Copies, casts and transpositions beside the fastest of NumPy, PyTorch, OpenCV and ml_dtypes.

Each is timed into new memory, and into a buffer that the caller has.

python benchmarks/kernel.py [--chart docs/kernel.svg] [--only WORD] [--instructions avx2]
"""

import argparse
import os

import cv2
import numpy as np
import torch
from kernel_cases import CASES, check
from timing import nanoseconds, print_machine, table

import tensorway as tw
from tensorway.core import _native


def use_threads(count):
    for setter in (tw.set_num_threads, torch.set_num_threads, cv2.setNumThreads):
        setter(count)


def measure(case, spellings, rounds=15):
    """Our time, the fastest peer and its time, and the floor's time."""
    read, written = case.names["a"].nbytes, case.names["out"].nbytes
    # The floor moves as many bytes on one thread, between buffers that exist: a copy, or else a fill.
    moved = (read + written) // 2
    names = case.names | {"floor_from": np.ones(moved, np.uint8), "floor_to": np.ones(moved, np.uint8)}
    floor = "np.copyto(floor_to, floor_from)"
    if written >= 4 * read:
        names["floor_to"], floor = np.ones(written, np.uint8), "floor_to.fill(1)"
    # Peers that are far behind are dropped after a short trial.
    trial = nanoseconds(list(spellings.peers.values()), names, rounds=3)
    close = {name: code for name, code in spellings.peers.items() if trial[code] < 1.5 * min(trial.values())}
    time = nanoseconds([spellings.ours, *close.values(), floor], names, rounds)
    peer = min(close, key=lambda name: time[close[name]])
    return time[spellings.ours], peer, time[close[peer]], time[floor]


def compare(case, spellings, cores):
    """A row's cells from the floor on, and its ratios on one thread and on every core."""
    cells, ratios = [], []
    for threads in (1, cores):
        use_threads(threads)
        ours, peer, theirs, floor = measure(case, spellings)
        ratios.append(ours / theirs)
        cells = cells or [f"{floor / 1e6:.2f}"]
        cells += [f"{ours / 1e6:.2f}", f"**{ours / theirs:.2f}×** {peer}"]
    return cells, ratios


def draw(rows, path, cores):
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(8, 6), layout="constrained")
    at = np.arange(len(rows))
    for shift, column, label in ((-0.2, 2, "one thread"), (0.2, 3, f"{cores} threads")):
        axes.barh(at + shift, [row[column] for row in rows], 0.4, label=label)
    axes.vlines([row[1] for row in rows], at - 0.45, at + 0.45, color="black", label="target")
    axes.set(
        yticks=at, yticklabels=[row[0] for row in rows], xlabel="tensorway's time over the fastest peer's"
    )
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", help="write the chart to this file")
    parser.add_argument("--only", default="", help="run the rows with this in their name")
    parser.add_argument(
        "--instructions", choices=_native.instruction_sets(), default=_native.instruction_sets()[-1]
    )
    arguments = parser.parse_args()
    _native.use_instruction_set(arguments.instructions)
    print_machine()
    print(f"OpenCV {cv2.__version__}; the kernel uses {arguments.instructions}")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()

    new_rows, into_rows, bars = [], [], []
    for name, new_target, into_target, make in CASES:
        if arguments.only not in name:
            continue
        case = make()
        check(case)
        cells, ratios = compare(case, case.new, cores)
        new_rows.append([name, f"{new_target}×", *cells])
        bars.append((name, new_target, *ratios))
        into_rows.append(
            [name, f"{into_target}×" if into_target else "", *compare(case, case.into, cores)[0]]
        )
    by_threads = [column for n in (1, cores) for column in (f"{n} thr., ms", "over the fastest")]
    for title, rows in (("into new memory", new_rows), ("into a buffer", into_rows)):
        table([title, "target", "floor, ms", *by_threads], rows)
    if arguments.chart:
        draw(bars, arguments.chart, cores)


if __name__ == "__main__":
    main()
