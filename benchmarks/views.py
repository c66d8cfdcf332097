"""Tensor's views beside the same views in PyTorch."""

import numpy as np
import torch
from timing import nanoseconds, print_machine, table

import tensorway as tw

VIEWS = {
    "`reshape`": ("{}.reshape((4, -1))", ["t.view(4, -1)", "t.reshape(4, -1)"]),
    "`select_roi`, on one axis": (
        "{}.select_roi((0, 0, 1, 0), (4, 3, 2, width))",
        ["t.narrow(2, 1, 2)", "t[:, :, 1:3]"],
    ),
    "`select_roi`, on two": (
        "{}.select_roi((0, 0, 1, 1), (4, 3, 2, 2))",
        ["t[:, :, 1:3, 1:3]", "t.narrow(2, 1, 2).narrow(3, 1, 2)"],
    ),
    "`select_batch`": ("{}.select_batch(2)", ["t[2:3]", "t.narrow(0, 2, 1)"]),
}


def main():
    print_machine()
    small, large = np.zeros((4, 3, 4, 4), np.float32), np.zeros((4, 3, 2048, 2048), np.float32)
    names = {"t": torch.from_numpy(small), "x": tw.as_tensor(small), "large": tw.as_tensor(large), "width": 4}
    names["labelled"] = names["x"].reshape(small.shape, layout="NCHW")
    rows = []
    for name, (code, peers) in VIEWS.items():
        ours, labelled, on_large = map(code.format, ("x", "labelled", "large"))
        assert eval(ours, names).address == eval(peers[0], names).data_ptr()
        assert np.shares_memory(eval(on_large, names).numpy(), large)
        time = nanoseconds([ours, labelled, on_large, *peers], names)
        best = min(time[peer] for peer in peers)
        ratios = (time[ours] / best, time[labelled] / best, time[on_large] / time[ours])
        rows.append([name, f"{time[ours]:.0f}", *(f"{ratio:.2f}×" for ratio in ratios)])
    table(["view", "ns", "over PyTorch", "with axis labels", "200 MB over 768 B"], rows)


if __name__ == "__main__":
    main()
