"""Whatever goes wrong, a file that was there stays as it was, and nothing is left behind."""

import os
import stat
from pathlib import Path

import numpy as np
import pytest

import tensorway as tw

from support.command import refusal, tensorway

TARGETS = ["x.npy", "x.npz", "x.safetensors", "x.pt", "x.pb", "x.raw", "x.safetensors.index.json"]
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"


def snapshot():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize("path", TARGETS)
def test_running_out_of_room_changes_nothing(path):
    np.save("large.npy", np.ones(100_000))
    tw.save(path, {"x": np.arange(3)})
    before = snapshot()
    assert "File too large" in refusal("convert", "large.npy", path, before=FULL_DISK)
    assert snapshot() == before


@pytest.mark.parametrize(("name", "code"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_a_signal_in_the_middle_of_writing_changes_nothing(name, code):
    tw.save("x.safetensors", {"a": np.ones(9), "b": np.ones(9)})
    before = snapshot()
    after_the_first_tensor = f"""
import mmap, signal
class Interrupting(mmap.mmap):
    def madvise(self, *arguments):
        signal.raise_signal(signal.{name})
mmap.mmap = Interrupting
"""
    tensorway(
        "convert",
        "x.safetensors",
        "x.safetensors",
        "--dtype",
        "fp16",
        code=code,
        before=after_the_first_tensor,
    )
    assert snapshot() == before


@pytest.mark.parametrize("failing_rename", range(1, 7))
def test_shards_are_replaced_all_or_none(failing_rename, monkeypatch):
    path, rename, renames = "m.safetensors.index.json", os.replace, []
    tw.save(path, {name: np.zeros(4) for name in "abc"}, max_shard_bytes=32)
    os.remove("m-00002-of-00003.safetensors")
    before = snapshot()

    def interrupted(source, target):
        renames.append(source)
        if len(renames) == failing_rename:
            raise KeyboardInterrupt
        rename(source, target)

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tw.save(path, {name: np.ones(4) for name in "abc"}, max_shard_bytes=32)
    assert snapshot() == before


def test_old_shards_that_cannot_be_put_back_are_kept(monkeypatch):
    path, rename = "m.safetensors.index.json", os.replace
    tw.save(path, {"a": np.zeros(4)})

    def only_once(source, target):
        monkeypatch.setattr(os, "replace", lambda *_: os.close(-1))
        rename(source, target)

    monkeypatch.setattr(os, "replace", only_once)
    with pytest.raises(tw.FileError):
        tw.save(path, {"a": np.ones(4)})
    (kept,) = Path().glob(".tensorway-*/old/*")
    assert tw.load(kept)["a"].tolist() == [0] * 4


def test_permissions_and_links_are_those_of_a_plain_write():
    Path("plain").touch()
    tw.save("x.safetensors", {"x": np.zeros(1)})
    assert os.stat("x.safetensors").st_mode == os.stat("plain").st_mode
    os.chmod("x.safetensors", 0o640)
    os.symlink("x.safetensors", "link.safetensors")
    tw.save("link.safetensors", {"x": np.ones(1)})
    assert os.path.islink("link.safetensors")
    assert tw.load("x.safetensors")["x"].tolist() == [1]
    assert stat.S_IMODE(os.stat("x.safetensors").st_mode) == 0o640


def test_what_is_not_a_file_is_not_replaced():
    os.mkdir("folder.npy")
    os.mkfifo("pipe.npy")
    for path, words in (("folder.npy", "a folder"), ("pipe.npy", "not a regular file")):
        with pytest.raises(tw.FileError, match=words):
            tw.save(path, np.ones(1))
    with pytest.raises(tw.FileError, match="not a regular file"):
        tw.load("pipe.npy")
