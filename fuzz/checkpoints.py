"""Fuzzes the reader of PyTorch's checkpoints. Run it under AddressSanitizer with `make fuzz`."""

import subprocess
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tensorway"]):
    import tensorway as tw
    from tensorway._files import formats

# In a process of its own, so that this one never has PyTorch.
SEEDS = """
import argparse, collections, pathlib, sys, zipfile, numpy as np, torch
grid = torch.arange(24.0).reshape(2, 3, 4)
trees = [
    {"w": grid, "view": grid[1, ::2].T, "wide": grid[0, 0].expand(3, 4), "negated": torch._neg_view(grid)},
    {"p": torch.nn.Parameter(grid), "args": argparse.Namespace(lr=0.1, w=grid), "size": grid.shape},
    [np.arange(6).reshape(2, 3).T, np.float32(1), np.str_("a"), 1j],
    [{1, (2, b"3")}, collections.Counter("ab"), bytearray(2)],
    [grid.to(torch.float8_e5m2), grid.byte().view(torch.float4_e2m1fn_x2).mT],
    torch.nn.Sequential(torch.nn.Linear(4, 6, bias=False)),
]
for number, tree in enumerate(trees):
    for protocol in (2, 5):
        path = pathlib.Path(sys.argv[1], f"{number}-{protocol}")
        torch.save(tree, f"{path}.old", pickle_protocol=protocol, _use_new_zipfile_serialization=False)
        torch.save(tree, f"{path}.zip", pickle_protocol=protocol)
        path.write_bytes(zipfile.ZipFile(f"{path}.zip").read(f"{path.name}/data.pkl"))
"""
FORBIDDEN = {"os.system", "os.exec", "os.posix_spawn", "subprocess.Popen", "pickle.find_class"}
events = []


def use(path, mmap):
    try:
        contents = formats.read(path, mmap=mmap)
    except tw.FileError:
        return
    finally:
        path.unlink()  # ext4 would flush a file that is written over, which is far slower
    for entry in contents.entries.values():
        if entry.is_tensor and entry.nbytes < 1 << 20:
            # Every element is read, so that the sanitizer sees any that lies outside.
            assert sum(map(len, entry.pieces())) == entry.nbytes
    contents.close()


def test_one(data):
    events.clear()
    FILE.write_bytes(data)
    use(FILE, len(data) % 2 == 0)
    # As the pickle of a sound archive, a mutation reaches the checks behind the archive's.
    with zipfile.ZipFile(FILE, "w") as archive:
        archive.writestr("x/data.pkl", data)
        for key in "01":
            archive.writestr(f"x/data/{key}", bytes(range(96)))
    use(FILE, False)
    assert not events
    assert "torch" not in sys.modules


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus, tempfile.TemporaryDirectory() as work:
        FILE = Path(work, "x.pt")
        subprocess.run([sys.executable, "-c", SEEDS, corpus], check=True)
        warnings.simplefilter("ignore")
        sys.addaudithook(lambda event, _: event in FORBIDDEN and events.append(event))
        atheris.Setup([*sys.argv, "-timeout=30", corpus], test_one)
        atheris.Fuzz()
