"""What differs between systems. Every test runs on all of them, with NumPy alone."""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorway as tw

from support import run_python
from support.command import command

NAME = "Zoë's 模型 (1)"
STEPS = (0, 1, 0xFFF, 0x1000, 0x1001)


@pytest.mark.parametrize("path", ["x.npy", "x.npz", "x.safetensors", "x.safetensors.index.json"])
def test_saving_over_a_mapped_file_keeps_its_tensors_and_leaves_nothing(path):
    def load():
        return tw.load(path, "numpy", mmap=True)["x"]

    tw.save(path, {"x": np.zeros(100_000)})
    names, versions = sorted(os.listdir()), []
    for _ in range(3):
        versions.append(load())
        tw.save(path, {"x": versions[-1] + 1})
    assert [each.mean() for each in (*versions, load())] == [0, 1, 2, 3]
    versions.clear()
    assert sorted(os.listdir()) == names


@pytest.mark.parametrize("ending", [".npz", ".safetensors", ".safetensors.index.json"])
def test_a_path_may_have_spaces_and_any_letters(ending):
    os.mkdir(NAME)
    path = Path(NAME, NAME + ending)
    tw.save(path, {NAME: np.arange(3)})
    loaded = tw.load(str(path), "numpy", mmap=True)
    tw.save(path, {NAME: loaded[NAME] * 2})
    assert tw.load(path)[NAME].tolist() == [0, 2, 4]


@pytest.mark.parametrize("encoding", ["cp1252", "cp437", "utf-8"])
def test_the_command_prints_any_name_in_any_encoding(encoding):
    tw.save(f"{NAME}.npz", {NAME: np.arange(3)})
    variables = os.environ | {"PYTHONIOENCODING": encoding}
    result = subprocess.run(command("inspect", f"{NAME}.npz"), capture_output=True, env=variables)
    assert result.returncode == 0, result.stderr
    assert NAME.encode(encoding, "backslashreplace") in result.stdout


def test_a_load_waits_for_a_file_that_a_save_has_moved_aside(monkeypatch):
    tw.save("x.npy", np.zeros(2))
    rename, loads = os.replace, []
    monkeypatch.setattr("tensorway._files.system.replace_at_once", lambda *_: False)

    def replace(source, destination):
        rename(source, destination)
        if Path(destination).parent.name == "old":
            loads.append(pool.submit(tw.load, "x.npy", "numpy"))
            time.sleep(0.05)

    monkeypatch.setattr(os, "replace", replace)
    with ThreadPoolExecutor(1) as pool:
        tw.save("x.npy", np.ones(2))
    assert [each.result()["x"].tolist() for each in loads] == [[1, 1]]


def test_old_shards_go_if_the_disk_takes_their_name_for_the_new_ones():
    tw.save("Model.safetensors.index.json", {"a": np.ones(2), "b": np.ones(2)}, max_shard_bytes=16)
    ignores_case, old = os.path.exists("model.safetensors.index.json"), set(os.listdir())
    tw.save("model.safetensors.index.json", {"a": np.ones(2)})
    new = {"model.safetensors.index.json", "model-00001-of-00001.safetensors"}
    assert (len(old), set(os.listdir())) == (3, new if ignores_case else new | old)


def test_a_name_with_a_backslash_is_kept_or_refused(tmp_path):
    path, tensors = tmp_path / "x.npz", {"a\\b": np.ones(2)}
    if os.name == "nt":
        with pytest.raises(tw.UnsupportedError, match="cannot hold the name"):
            tw.save(path, tensors)
    else:
        tw.save(path, tensors)
        assert list(tw.load(path)) == list(tensors)


@pytest.mark.parametrize(
    "shard", ["/x.safetensors", *["\\x.safetensors", "D:x.safetensors"] * (os.name == "nt")]
)
def test_an_index_may_name_no_root_and_no_drive(tmp_path, shard):
    index = tmp_path / "x.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(tw.FileError, match="not a shard in the index's own folder"):
        tw.load(index)


def test_a_spawned_process_takes_and_returns_tensors():
    tensor = tw.as_tensor(np.arange(2**21, dtype=np.float32) % 100).reshape((2, -1))  # enough for threads
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        result = pool.submit(tw.cast, tensor, "int8").result()
        with pytest.raises(tw.TensorwayError, match="int7"):
            pool.submit(tw.cast, tensor, "int7").result()
    assert np.array_equal(result.numpy(), tensor.numpy().astype(np.int8))


def test_a_shared_pool_works_on_linux_and_elsewhere_says_so_on_use():
    code = """
        from tensorway.serving import SharedMemoryError, SharedPool
        try:
            SharedPool(2**20).close()
        except SharedMemoryError as error:
            print(error)
    """
    refusal = f"a SharedPool needs Linux, not {sys.platform}"
    assert run_python(code) == ("" if sys.platform == "linux" else refusal)


def with_gaps(rows):
    """The kernel cannot merge these rows, so each ends in its loop for the last few elements."""
    return np.pad(rows, ((0, 0), (0, 1)))[:, :-1]


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("length", [7, 8, 29, 2**16])
def test_float16_has_the_same_bits_on_every_cpu(length):
    """NumPy gives the numbers. A NaN becomes quiet, and keeps its sign and the top of its payload."""
    codes = np.resize(np.arange(2**16, dtype=np.uint32), (-(-(2**16) // length), length))
    halves = with_gaps(codes.astype(np.uint16)).view(np.float16)
    with np.errstate(all="ignore"):
        numbers = halves.astype(np.float32).view(np.uint32)
    wide = np.where(np.isnan(halves), codes >> 15 << 31 | codes << 13 | 0x7FC00000, numbers)
    assert np.array_equal(tw.cast(halves, "float32").view(np.uint32), wide)

    # Each value, the tie above it, and their neighbours; less the quiet bit, which makes NaNs signal.
    for bits in (each + np.uint32(step) for each in (wide, wide & ~np.uint32(1 << 22)) for step in STEPS):
        floats = with_gaps(bits).view(np.float32)
        with np.errstate(all="ignore"):
            numbers = floats.astype(np.float16).view(np.uint16)
        narrow = np.where(np.isnan(floats), bits >> 31 << 15 | bits >> 13 & 0x3FF | 0x7E00, numbers)
        assert np.array_equal(tw.cast(floats, "float16").view(np.uint16), narrow)
