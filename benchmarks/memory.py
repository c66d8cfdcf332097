"""Growth of the resident size over a million round trips. Linux only."""

import os
from pathlib import Path

import numpy as np
from timing import print_machine, table

import tensorway as tw

ROUTES = [("torch", "numpy"), ("ort", "numpy"), ("torch", "ort"), ("torch", "ort", "tensorway", "numpy")]


def resident_kib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") // 1024


def growth(route, chained):
    x = np.ones(16, np.float32)
    for trips in (10_000, 1_000_000):  # the first pass warms the allocators up
        before = resident_kib()
        for _ in range(trips):
            x = x if chained else np.ones(16, np.float32)
            for target in route:
                x = tw.convert(x, target)
    return resident_kib() - before


def main():
    print_machine()
    rows = [[" → ".join(route), growth(route, False), growth(route, True)] for route in ROUTES]
    table(["round trip", "growth from fresh arrays, KiB", "growth when chained, KiB"], rows)


if __name__ == "__main__":
    main()
