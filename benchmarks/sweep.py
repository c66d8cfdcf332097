"""Odd sizes, dtypes, strides and permutations beside the fastest peer, on one thread. It lists the worst.

python benchmarks/sweep.py [--instructions avx2]
"""

import argparse
import random
import warnings
from contextlib import suppress
from itertools import permutations, product
from statistics import geometric_mean
from time import thread_time

import cv2
import numpy as np
import torch
from kernel import use_threads
from timing import nanoseconds, print_machine, table

import tensorway as tw
from tensorway.core import _native

DTYPES = [
    "bool",
    "int8",
    "uint8",
    "int16",
    "int32",
    "int64",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "float8_e4m3fn",
]
WIDTHS = ["uint8", "int16", "float32", "float64"]
VIEWS = {
    "BGR to RGB": lambda a: a[..., ::-1],
    "mirrored": lambda a: a[:, ::-1],
    "upside down": lambda a: a[::-1],
    "cropped": lambda a: a[3:-3, 5:-5],
    "every other pixel": lambda a: a[::2, ::2],
    "one channel": lambda a: a[..., 1],
    "two channels": lambda a: a[..., :2],
    "broadcast": lambda a: np.broadcast_to(a[..., :1], a.shape),
    "big-endian": lambda a: a.view(a.dtype.newbyteorder(">")),
}
OPENCV = {
    "BGR to RGB": "cv2.cvtColor(whole, cv2.COLOR_BGR2RGB)",
    "mirrored": "cv2.flip(whole, 1)",
    "one channel": "cv2.extractChannel(whole, 1)",
}


def sample(shape, dtype):
    return np.random.default_rng(0).uniform(1, 100, shape).astype(tw.dtype(dtype).numpy)


def casts():
    for size, (source, target) in product((1001, 300_007), permutations(DTYPES, 2)):
        yield f"{source} → {target}, {size}", sample(size, source), target, {}


def transpositions():
    pick = random.Random(0)
    shapes = [(37, 41), (513, 1031), (2049, 2051), (100_003, 5), (5, 100_003), (1024, 1024), (7, 3, 10_007)]
    shapes += [(481, 643, 3), (3, 481, 643), (481, 643, 4), (61, 67, 71), (50_021, 2, 3), (5, 37, 29, 31)]
    shapes += [(9, 12, 131, 64), (3, 5, 7, 11, 13, 17), (2,) * 16]
    for shape, dtype in product(shapes, WIDTHS):
        orders = {tuple(pick.sample(range(len(shape)), len(shape))) for _ in range(6)}
        for order in sorted(orders - {tuple(range(len(shape)))}):
            whole, target = sample(shape, dtype), pick.choice([dtype, dtype, "float32"])
            more = {"whole": whole}
            if order in ((1, 0), (1, 0, 2)) and target == dtype and (len(shape) == 2 or shape[2] <= 4):
                more["opencv"] = "cv2.transpose(whole)"
            yield f"{dtype}{list(shape)} by {order} → {target}", whole.transpose(order), target, more


def views():
    for (name, view), dtype, widens in product(VIEWS.items(), WIDTHS[:3], (False, True)):
        whole = sample((481, 643, 3), dtype)
        more = {"whole": whole} | ({"opencv": OPENCV[name]} if name in OPENCV and not widens else {})
        yield f"{name}, {dtype}{' → float64' * widens}", view(whole), "float64" if widens else dtype, more


def compare(a, target, more):
    names = {"tw": tw, "torch": torch, "cv2": cv2, "a": a, "kind": tw.dtype(target).numpy, **more}
    peers = {"NumPy": "a.astype(kind, 'C')"}
    with suppress(tw.CopyRequiredError):
        names |= {"t": tw.convert(a, "torch", copy=False, will_not_write=True), "to": getattr(torch, target)}
        peers["PyTorch"] = "t.to(to, memory_format=torch.contiguous_format, copy=True)"
    with suppress(KeyError, cv2.error):
        eval(more["opencv"], names)
        peers["OpenCV"] = more["opencv"]
    ours = f"tw.convert(a, 'numpy', dtype={target!r}, copy=True)"
    for rounds in (9, 60):  # among hundreds of short trials some are unlucky, so a slow one is timed again
        time = nanoseconds([ours, *peers.values()], names, rounds, clock=thread_time)
        peer = min(peers, key=lambda name: time[peers[name]])
        if time[ours] <= 1.25 * time[peers[peer]]:
            break
    return time[ours] / time[peers[peer]], peer, time[ours]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--instructions", default=_native.instruction_sets()[-1])
    _native.use_instruction_set(parser.parse_args().instructions)
    warnings.simplefilter("ignore")
    use_threads(1)
    print_machine()
    summary, slow = [], []
    for group in (casts, transpositions, views):
        results = sorted(((*compare(*case), name) for name, *case in group()), reverse=True)
        ratios = [ratio for ratio, *_ in results]
        over = [each for each in results if each[0] > 1.25]
        worst = f"{ratios[0]:.2f}× {results[0][1]}: {results[0][3]}"
        summary.append([group.__name__, len(results), f"{geometric_mean(ratios):.2f}×", len(over), worst])
        slow += [[name, f"{time / 1000:.1f}", f"{ratio:.2f}× {peer}"] for ratio, peer, time, name in over]
    table(["group", "cases", "geometric mean", "over 1.25×", "the worst"], summary)
    if slow:
        table(["case", "µs", "over the fastest"], slow)


if __name__ == "__main__":
    main()
