"""Converting 2 GB checkpoints from float32 to bfloat16, and inspecting one. Linux only.

Each contender is a process of its own, with every core, timed from its start to its exit.
It needs 4 GB in the temporary folder. Name `training`, `larger` or `safetensors` to run only those parts.
"""

import hashlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from timing import table

ROUNDS = 5

# A decoder's weights: 500 million float32 values in 109 tensors.
MAKE = """
import sys, numpy as np
from safetensors.numpy import save_file
shapes = {"embed": (32000, 1536)}
for n in range(12):
    shapes |= {f"layers.{n}.attention.{part}": (1536, 1536) for part in "qkvo"}
    shapes |= {f"layers.{n}.mlp.{part}": (6144, 1536) for part in ("gate", "up", "down")}
    shapes |= {f"layers.{n}.norm{part}": (1536,) for part in "12"}
random = np.random.default_rng(0)
save_file({name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}, sys.argv[1])
"""
# A decoder of 167 million values in 146 tensors, with Adam's two moments. At a larger scale the file has
# holes in place of values, which take no room.
MAKE_TRAINING = """
import argparse, contextlib, sys, torch
scale = int(sys.argv[2])
shapes = {"embed": (32000, 768), "head": (32000, 768)}
for n in range(16):
    shapes |= {f"layers.{n}.attention.{part}": (768, 768) for part in "qkvo"}
    shapes |= {f"layers.{n}.mlp.{part}": (2176, 768) for part in ("gate", "up", "down")}
    shapes |= {f"layers.{n}.norm{part}": (768,) for part in "12"}
def new(shape):
    return torch.randn(shape) if scale == 1 else torch.empty(scale * shape[0], *shape[1:])
moments = [{"step": torch.tensor(9.0), "exp_avg": new(s), "exp_avg_sq": new(s)} for s in shapes.values()]
tree = {"state_dict": {f"module.{name}": new(shape) for name, shape in shapes.items()}, "epoch": 3}
tree |= {"optimizer": {"state": dict(enumerate(moments))}, "args": argparse.Namespace(lr=0.1)}
with contextlib.nullcontext() if scale == 1 else torch.serialization.skip_data():
    torch.save(tree, sys.argv[1])
"""
SURGERY = ("--select", "state_dict", "--rename", r"^module\.=", "--dtype", "bfloat16")
TORCH_LOAD = """
import sys, torch
from safetensors.torch import save_file
state = torch.load(sys.argv[1], weights_only=False, mmap=sys.argv[3] == "mmap")["state_dict"]
tensors = {name.removeprefix("module."): each.to(torch.bfloat16) for name, each in state.items()}
save_file(tensors, sys.argv[2], {"format": "pt"})
"""
TENSORWAY = """
import runpy, sys
sys.modules["torch"] = None  # importing it now fails, as if it were not installed
runpy.run_module("tensorway", run_name="__main__")
"""
LOAD_FILE = """
import sys, torch
from safetensors.torch import load_file, save_file
save_file({name: each.to(torch.bfloat16) for name, each in load_file(sys.argv[1]).items()}, sys.argv[2])
"""
ONE_AT_A_TIME = """
import sys, torch
from safetensors import safe_open
from safetensors.torch import save_file
with safe_open(sys.argv[1], "pt", backend="pread") as file:
    save_file({name: file.get_tensor(name).to(torch.bfloat16) for name in file.keys()}, sys.argv[2])
"""


def measure(code, *arguments):
    """Seconds, peak resident MB and MB read from the disk."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-c", code, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        raise SystemExit(f"failed: {code}")
    return seconds, usage.ru_maxrss * 1024 / 1e6, usage.ru_inblock * 512 / 1e6


def digest(path):
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def race(contenders, result):
    runs, digests = {name: [] for name in contenders}, set()
    for _ in range(ROUNDS):
        for name, command in contenders.items():
            runs[name].append(measure(*command))
            digests.add(digest(result))
            result.unlink()
    if len(digests) != 1:
        raise SystemExit("the contenders wrote different files")
    figures = {name: [median(column) for column in zip(*each, strict=True)] for name, each in runs.items()}
    peers = list(figures.values())[1:]
    fastest, leanest = min(each[0] for each in peers), min(each[1] for each in peers)
    rows = [
        [name, f"{seconds:.2f}", f"{seconds / fastest:.2f}×", f"{peak:.0f}", f"{peak / leanest:.2f}×"]
        for name, (seconds, peak, _) in figures.items()
    ]
    table(["convert", "seconds", "of the fastest peer", "peak MB", "of the leanest peer"], rows)


def inspect(source):
    measure(TENSORWAY, "inspect", source)  # so that Python's own files are cached
    with open(source, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    seconds, peak, read = measure(TENSORWAY, "inspect", source)
    row = ["`tensorway inspect`, PyTorch blocked", f"{seconds:.2f}", f"{peak:.0f}", f"{read:.1f}"]
    table(["with the file out of the cache", "seconds", "peak MB", "MB read from the disk"], [row])


def make(code, source, *arguments):
    measure(code, source, *arguments)
    os.sync()
    print(f"\n{source.name}, {source.stat().st_size / 1e9:.2f} GB")


def training(folder, result):
    make(MAKE_TRAINING, source := folder / "training.pt", "1")
    contenders = {
        "`tensorway convert`, PyTorch blocked": (TENSORWAY, "convert", source, result, *SURGERY),
        "PyTorch, `torch.load`": (TORCH_LOAD, source, result, "read"),
        "PyTorch, `torch.load(mmap=True)`": (TORCH_LOAD, source, result, "mmap"),
    }
    race(contenders, result)


def larger(folder, result):
    make(MAKE_TRAINING, source := folder / "larger.pt", "10")
    _, peak, _ = measure(TENSORWAY, "convert", source, result, *SURGERY)
    table(["each tensor ten times as large", "peak MB"], [["`tensorway convert`", f"{peak:.0f}"]])


def safetensors(folder, result):
    make(MAKE, source := folder / "float32.safetensors")
    contenders = {
        "`tensorway convert`, PyTorch blocked": (TENSORWAY, "convert", source, result, "--dtype", "bfloat16"),
        "PyTorch, `load_file` and `save_file`": (LOAD_FILE, source, result),
        "PyTorch, one tensor at a time by `pread`": (ONE_AT_A_TIME, source, result),
    }
    race(contenders, result)
    inspect(source)


def main():
    # Not in this process, whose size with PyTorch in it would be the least peak of each that it starts.
    subprocess.run([sys.executable, "-c", "import timing; timing.print_machine()"], cwd=Path(__file__).parent)
    print(f"Times are medians of {ROUNDS} runs, in which all contenders wrote the same bytes.")
    for part in (training, larger, safetensors):
        if part.__name__ in sys.argv or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder:
                part(Path(folder), Path(folder, "bfloat16.safetensors"))


if __name__ == "__main__":
    main()
