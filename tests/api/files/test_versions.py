"""A load gives one whole version of a file or a set of shards, whatever else goes on."""

import builtins
import errno
import os
import re
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import tensorway as tw
from tensorway._files import system

from support import models

INDEX = "model.safetensors.index.json"


def save(path, version):
    """Versions differ in their values, and in the length of a header."""
    if path.endswith(".json"):
        tw.save(path, {name: np.full(4, version) for name in "abc"}, max_shard_bytes=32)
    else:
        tw.save(path, {"x" * (1 + 70 * version): np.full(4 + version, version)})


def version_of(path, **keywords):
    loaded = tw.load(path, "numpy", **keywords)
    (version,) = set(np.concatenate(list(loaded.values())).tolist())
    assert [len(each) for each in loaded.values()] in ([4 + version], [4, 4, 4])
    return version


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("path", ["x.safetensors", "x.npy", "x.npz", "x.pt", INDEX, "m.bin.index.json"])
def test_a_save_after_any_open_of_a_load_mixes_nothing(path, mmap, monkeypatch):
    real = open

    def open_then_save(*arguments, **keywords):
        file = real(*arguments, **keywords)
        if next(opens) == turn:
            save(path, 1)
        return file

    for turn in range(4):  # noqa: B007 - open_then_save reads it
        save(path, 0)
        opens = count()
        with monkeypatch.context() as patch:
            patch.setattr(builtins, "open", open_then_save)
            if path.endswith(".json"):
                with pytest.raises(tw.FileError, match="Try again"):
                    tw.load(path, mmap=mmap)
            else:
                assert version_of(path, mmap=mmap) == 0


def test_two_writers_and_a_reader_never_mix_shards():
    save(INDEX, 0)
    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(lambda n: [save(INDEX, n) for _ in range(15)], n) for n in (1, 2)]
        while not all(each.done() for each in writers):
            try:  # noqa: SIM105
                version_of(INDEX)
            except tw.FileError:
                pass
        for each in writers:
            each.result()
    assert version_of(INDEX) in (1, 2)
    assert len(os.listdir()) == 4


def states_of_a_save(monkeypatch):
    """Copies of the folder after each rename, which is what a kill at that point would leave."""
    os.mkdir("live")
    save(f"live/{INDEX}", 0)
    rename, states = os.replace, []

    def rename_and_copy(source, target):
        rename(source, target)
        states.append(shutil.copytree("live", f"killed-{len(states)}"))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", rename_and_copy)
        save(f"live/{INDEX}", 1)
    return states


def test_after_a_kill_the_error_says_how_to_get_a_whole_version(monkeypatch):
    first, *middle, last = states_of_a_save(monkeypatch)
    assert (version_of(f"{first}/{INDEX}"), version_of(f"{last}/{INDEX}"), len(middle)) == (0, 1, 7)
    for folder in middle:
        for path in (folder, f"{folder}/{INDEX}"):
            with pytest.raises(tw.FileError, match="was killed") as caught:
                tw.load(path)
        source, target = re.search(r"move the files in '(.+)' into '(.+)'", str(caught.value)).groups()
        for file in Path(source).iterdir():
            file.replace(Path(target, file.name))
        assert version_of(folder) == 1


def test_the_next_save_mends_what_a_kill_left_even_if_it_fails(monkeypatch):
    states = states_of_a_save(monkeypatch)
    monkeypatch.setattr(Path, "write_text", lambda *_: os.close(-1))
    for folder in states:
        with pytest.raises(tw.FileError):
            save(f"{folder}/{INDEX}", 2)
        assert version_of(folder) == (folder != states[0])
        assert len(os.listdir(folder)) == 4


def test_a_formats_own_library_can_save_over_what_was_loaded():
    values = np.arange(100_000.0)
    torch.save({"x": torch.tensor(values)}, "x.pt")
    torch.save(tw.load("x.pt", "torch"), "x.pt")
    np.save("x.npy", values)
    np.save("x.npy", tw.load("x.npy", "numpy")["x"])
    values.tofile("x.raw")
    tw.load("x.raw", "numpy", info=tw.TensorInfo.create_nd(values.shape, "float64"))["x"].tofile("x.raw")
    for found in (torch.load("x.pt")["x"], np.load("x.npy"), np.fromfile("x.raw")):
        np.testing.assert_array_equal(found, values)


def test_a_file_that_is_rewritten_in_place_during_a_load_is_refused(monkeypatch):
    np.save("x.npy", np.zeros(9000))
    header = np.lib.format.read_array_header_1_0
    monkeypatch.setattr(
        np.lib.format,
        "read_array_header_1_0",
        lambda file: (header(file), np.save("x.npy", np.ones(9001)))[0],
    )
    with pytest.raises(tw.FileError, match="changed it"):
        tw.load("x.npy")


def is_mapped(path):
    return os.path.abspath(path) in Path("/proc/self/maps").read_text()


def test_what_is_mapped_by_default(monkeypatch):
    for path in ("x.npy", "x.safetensors"):
        tw.save(path, np.zeros(2**21 + 1))
    for path, mmap, memory, expected in [
        ("x.npy", None, 2**30, False),
        ("x.npy", None, 2**24, True),
        ("x.npy", False, 2**24, False),
        ("x.safetensors", None, 2**30, True),
        ("x.safetensors", False, 2**30, False),
    ]:
        monkeypatch.setattr(system, "memory_size", lambda size=memory: size)
        loaded = tw.load(path, mmap=mmap)
        assert is_mapped(path) == expected
        del loaded
        assert not is_mapped(path)


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("path", ["x.safetensors", "x.npy", "x.npz", "x.pt", INDEX])
def test_loaded_tensors_hold_no_descriptor(path, mmap):
    save(path, 0)
    before = set(os.listdir("/proc/self/fd"))
    loaded = [tw.load(path, mmap=mmap) for _ in range(3)]
    assert set(os.listdir("/proc/self/fd")) <= before
    assert all(loaded)


def test_a_system_error_is_not_called_damage():
    save("x.safetensors", 0)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(tw.FileError) as caught:
            tw.load("x.safetensors")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert str(caught.value) == "cannot read 'x.safetensors': Too many open files"
    assert caught.value.errno == errno.EMFILE


@pytest.mark.parametrize(("mmap", "expected"), [(None, True), (False, False)])
def test_mmap_holds_for_a_models_external_data(mmap, expected, monkeypatch):
    monkeypatch.setattr("tensorway._files.onnx_files.fits_in_memory", lambda _: False)
    weight = onnx.numpy_helper.from_array(np.ones(600), "w")
    onnx.save(models.model([], [], [], [weight]), "m.onnx", save_as_external_data=True, location="m.data")
    loaded = tw.load("m.onnx", mmap=mmap)
    assert (is_mapped("m.data"), loaded["w"].shape) == (expected, (600,))
