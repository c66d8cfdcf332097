"""Hand-offs, transfers and normalize on a GPU, beside PyTorch and CuPy. Without one it measures nothing.

Name some of hand_offs, transfers and normalize to run only those.
"""

import sys

import torch
from timing import nanoseconds, print_machine, table

import tensorway as tw

MIB = 1 << 20


def compared(rows, label, target, ours, peers, names, **options):
    time = nanoseconds([ours, *peers], names, **options)
    for peer in peers:
        shown = [f"{time[each] / 1000:.1f}" for each in (ours, peer)]
        rows.append(
            [
                label,
                *shown,
                f"{time[ours] / time[peer]:.2f}×",
                target if peer is peers[0] else "",
                f"`{peer}`",
            ]
        )


def hand_offs(rows):
    import cupy

    names = {
        "tw": tw,
        "torch": torch,
        "cupy": cupy,
        "t": torch.ones(2, 3).cuda(),
        "c": cupy.empty((2, 3), "f4"),
    }
    compared(
        rows,
        "torch → cupy",
        "0.5×",
        "tw.convert(t, 'cupy')",
        ["cupy.from_dlpack(t)", "cupy.asarray(t)"],
        names,
    )
    peers = ["torch.from_dlpack(c)", "torch.as_tensor(c, device='cuda')"]
    compared(rows, "cupy → torch", "0.5×", "tw.convert(c, 'torch')", peers, names)
    with torch.cuda.stream(torch.cuda.Stream()):
        compared(
            rows, "torch → cupy, two streams", "", "tw.convert(t, 'cupy')", ["cupy.from_dlpack(t)"], names
        )
        compared(rows, "cupy → torch, two streams", "", "tw.convert(c, 'torch')", peers[:1], names)


def transfers(rows):
    host = torch.ones(256 * MIB, dtype=torch.uint8)
    names = {"tw": tw, "host": host, "device": host.cuda(), "pinned": host.pin_memory()}
    names["wait"] = torch.cuda.synchronize
    peers = ["device.cpu()", "pinned.copy_(device)"]
    compared(rows, "256 MiB to the host", "0.1×", "tw.as_tensor(device).to_host()", peers, names, rounds=20)
    peers = ["host.cuda(); wait()", "pinned.cuda(); wait()"]
    compared(
        rows, "256 MiB to the device", "0.67×", "tw.to_device(host, 'cuda'); wait()", peers, names, rounds=20
    )


def normalize(rows):
    frames = torch.randint(0, 256, (32, 1080, 1920, 3), dtype=torch.uint8, device="cuda")
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    means, stds = (torch.tensor(each, device="cuda").view(3, 1, 1) for each in (mean, std))

    def eager(x):
        x = x.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        return x.mul_(1 / 255).sub_(means).div_(stds)

    names = {
        "tw": tw,
        "x": frames,
        "mean": mean,
        "std": std,
        "eager": eager,
        "compiled": torch.compile(eager),
    }
    names |= {"out": eager(frames), "wait": torch.cuda.synchronize}
    torch.testing.assert_close(tw.normalize(frames, mean, std, scale=1 / 255), names["out"])
    ours = "tw.normalize(x, mean, std, scale=1 / 255)"
    # Ten calls for each wait, so that the host's part overlaps the GPU's, as it does in a pipeline.
    ours, *peers = (
        f"[None for _ in range(10) if {call} is None]; wait()"
        for call in (ours, "eager(x)", "compiled(x)", "out.fill_(0)")
    )
    compared(rows, "normalize 32 1080p frames, ten times", "0.25×", ours, peers, names, rounds=20)


def main():
    if not torch.cuda.is_available():
        print("There is no GPU, so nothing was measured.", file=sys.stderr)
        return
    import cupy

    print_machine()
    print(f"{torch.cuda.get_device_name()}, CuPy {cupy.__version__}, {tw.get_num_threads()} threads")
    parts = {measure.__name__: measure for measure in (hand_offs, transfers, normalize)}
    for name in sys.argv[1:] or parts:
        rows = []
        parts[name](rows)
        table(["work", "tensorway, µs", "peer, µs", "ratio", "target", "peer"], rows)


if __name__ == "__main__":
    main()
