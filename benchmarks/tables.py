"""A float table to PyTorch beside its library's own way, and what checking bools costs.

python benchmarks/tables.py
"""

import os
import warnings

os.environ["POLARS_MAX_THREADS"] = "1"

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import torch
from timing import nanoseconds, print_machine, table

import tensorway as tw

ROWS, COLUMNS = 1_000_000, 20


def tables():
    random = np.random.default_rng(0)
    columns = {f"c{index}": random.random(ROWS, np.float32) for index in range(COLUMNS)}
    # Each with the library's own way: to any order, and to dense rows, as a model needs them.
    cases = [
        ("polars", pl.DataFrame(columns), "x.to_numpy()", "x.to_numpy(order='c')"),
        (
            "Arrow",
            pa.record_batch(columns),
            "x.to_tensor(row_major=False).to_numpy()",
            "x.to_tensor().to_numpy()",
        ),
        ("pandas, a block for each column", pd.DataFrame(columns, copy=False), "x.to_numpy()", None),
        ("pandas, one block", pd.DataFrame(columns), "x.to_numpy(copy=True)", None),
    ]
    rows = []
    for name, value, own, dense in cases:
        dense = dense or "np.ascontiguousarray(x.to_numpy())"
        names, row = globals() | {"x": value}, [name, f"`{own}`"]
        for statements in (
            ["tw.convert(x, 'torch')", f"torch.from_numpy({own})"],
            ["tw.convert(x, 'torch', layout='RC->RC')", f"torch.from_numpy({dense})"],
        ):
            assert torch.equal(*(eval(each, names) for each in statements))
            ours, theirs = nanoseconds(statements, names, rounds=15).values()
            row += [f"{ours / 1e6:.1f}", f"{ours / theirs:.2f}×"]
        rows.append(row)
    table(["table", "its own way", "ms", "over its own way", "in dense rows, ms", "over its own way"], rows)


def bools():
    rows = []
    for size in (512, 1 << 20, 1 << 26):
        names = globals() | {"mask": np.ones(size, bool), "raw": np.ones(size, np.uint8)}
        statements = ["tw.convert(mask, 'torch')", "tw.convert(raw, 'torch')", "mask.copy()"]
        checked, unchecked, copied = nanoseconds(statements, names, rounds=30).values()
        rows.append(
            [f"{size:,}", f"{(checked - unchecked) / 1000:.2f}", f"{(checked - unchecked) / copied:.2f}×"]
        )
    table(["bools", "the check, µs", "over a copy"], rows)


if __name__ == "__main__":
    print_machine()
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    tw.set_num_threads(1)
    tables()
    bools()
