"""Copies, casts and transpositions beside the fastest of NumPy, PyTorch, OpenCV and ml_dtypes.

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


def measure(case, rounds):
    """Our time, the fastest peer and its time, and the floor's time."""
    check(case)
    result = tw.as_tensor(eval(case.ours, case.names))
    # The floor moves as many bytes on one thread, between buffers that exist: a copy, or else a fill.
    moved = (case.source_bytes + result.mem_size) // 2
    names = case.names | {"floor_from": np.ones(moved, np.uint8), "floor_to": np.ones(moved, np.uint8)}
    floor = "np.copyto(floor_to, floor_from)"
    if result.mem_size >= 4 * case.source_bytes:
        names["floor_to"], floor = np.ones(result.mem_size, np.uint8), "floor_to.fill(1)"
    # Peers that are far behind are dropped after a short trial.
    trial = nanoseconds(list(case.peers.values()), names, rounds=3)
    close = {name: code for name, code in case.peers.items() if trial[code] < 1.5 * min(trial.values())}
    time = nanoseconds([case.ours, *close.values(), floor], names, rounds)
    peer = min(close, key=lambda name: time[close[name]])
    return time[case.ours], peer, time[close[peer]], time[floor]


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

    rows, bars = [], []
    for name, target, make, large, small in CASES:
        if arguments.only not in name:
            continue
        row, ratios = [name, f"{target}×"], []
        for threads in (1, cores):
            use_threads(threads)
            ours, peer, theirs, floor = measure(make(large), 15)
            ratios.append(ours / theirs)
            row += [f"{floor / 1e6:.2f}"] * (threads == 1) + [
                f"{ours / 1e6:.2f}",
                f"**{ours / theirs:.2f}×** {peer}",
            ]
        ours, peer, theirs, _ = measure(make(small), 40)
        rows.append([*row, f"**{ours / theirs:.2f}×** {peer}"])
        bars.append((name, target, *ratios))
    by_threads = [column for n in (1, cores) for column in (f"{n} thr., ms", "over the fastest")]
    table(["work", "target", "floor, ms", *by_threads, "64 elements (target 1.5×)"], rows)
    if arguments.chart:
        draw(bars, arguments.chart, cores)


if __name__ == "__main__":
    main()
