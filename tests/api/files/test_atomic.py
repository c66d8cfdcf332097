"""Whatever goes wrong, a file that was there stays as it was, and nothing is left behind."""

import itertools
import os
import signal
import stat
from pathlib import Path

import numpy as np
import pytest

import tensorway as tw
from tensorway._files import system
from tensorway._files.atomic import staged

from support.command import refusal, tensorway
from support.systems import WINDOWS, needs_links, needs_posix_files

TARGETS = ["x.npy", "x.npz", "x.safetensors", "x.pt", "x.pb", "x.raw", "x.safetensors.index.json"]
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"
if WINDOWS:  # which has no such limit, so the error comes as the new file is flushed
    FULL_DISK = "import os\ndef full(_): raise OSError(27, os.strerror(27))\nos.fsync = full"


def snapshot():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize("path", TARGETS)
def test_running_out_of_room_changes_nothing(path):
    np.save("large.npy", np.ones(100_000))
    tw.save(path, {"x": np.arange(3)})
    before = snapshot()
    assert "File too large" in refusal("convert", "large.npy", path, before=FULL_DISK)
    assert snapshot() == before


@pytest.mark.parametrize(
    ("name", "code"), [("SIGINT", 130), ("SIGTERM", 143), *[("SIGBREAK", 149)] * WINDOWS]
)
def test_a_signal_in_the_middle_of_writing_changes_nothing(name, code):
    tw.save("x.safetensors", {"a": np.ones(9), "b": np.ones(9)})
    before = snapshot()
    after_the_first_tensor = f"""
import signal
from tensorway._files import system
system.evict = lambda *_: signal.raise_signal(signal.{name})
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


@pytest.mark.parametrize("failing_rename", range(1, 9))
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


def test_a_set_that_cannot_be_put_back_is_kept(monkeypatch):
    path, rename, renames = "m.safetensors.index.json", os.replace, []
    tw.save(path, {"a": np.zeros(4)})

    def only_thrice(source, target):
        renames.append(source)
        rename(source, target) if len(renames) <= 3 else os.close(-1)

    monkeypatch.setattr(os, "replace", only_thrice)
    with pytest.raises(tw.FileError):
        tw.save(path, {"a": np.ones(4)})
    for folder, value in (("old", 0), ("ready", 1)):
        (kept,) = Path().glob(f".tensorway-*/*/{folder}")
        assert tw.load(kept)["a"].tolist() == [value] * 4


@pytest.mark.parametrize("call", ["mkdir", "replace", "unlink", "rmdir"])
def test_ctrl_c_at_any_step_leaves_one_version_and_no_folder(call, monkeypatch):
    path, real = "m.safetensors.index.json", getattr(os, call)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupting(*arguments, **keywords):
        real(*arguments, **keywords)
        if next(calls) >= first:  # and again, as an impatient user does
            signal.raise_signal(signal.SIGINT)

    steps = 1 if WINDOWS and call == "unlink" else 3  # there, the system removes the old shards
    for first in range(steps):  # noqa: B007 - interrupting reads it
        tw.save(path, {name: np.zeros(4) for name in "ab"}, max_shard_bytes=32)
        names, calls = sorted(os.listdir()), itertools.count()
        with monkeypatch.context() as patch:
            patch.setattr(os, call, interrupting)
            with pytest.raises(KeyboardInterrupt):
                tw.save(path, {name: np.ones(4) for name in "ab"}, max_shard_bytes=32)
        assert sorted(os.listdir()) == names
        assert len({each.tolist()[0] for each in tw.load(path).values()}) == 1
    signal.signal(signal.SIGINT, handler)


def test_a_save_removes_its_own_old_shards_and_no_others():
    tensors = {name: np.zeros(4) for name in "abc"}
    for path in ("model.safetensors.index.fp16.json", "big-model.safetensors.index.json"):
        tw.save(path, tensors, max_shard_bytes=32)
    others = set(os.listdir())
    tw.save("model.safetensors.index.json", tensors, max_shard_bytes=32)
    tw.save("model.safetensors.index.json", tensors)
    assert set(os.listdir()) == others | {"model.safetensors.index.json", "model-00001-of-00001.safetensors"}


@needs_links
def test_a_link_in_a_hubs_cache_is_replaced_and_its_blob_spared():
    os.makedirs("snapshots/abc")
    os.mkdir("blobs")
    tw.save("x.safetensors", {"x": np.ones(3)})
    blob, link = Path("x.safetensors").rename("blobs/0f3a"), Path("snapshots/abc/model.safetensors")
    link.symlink_to("../../blobs/0f3a")
    before = blob.read_bytes()
    tensorway("convert", link, link, "--dtype", "float16")
    assert (blob.read_bytes(), link.is_symlink()) == (before, False)
    assert tw.load(link)["x"].dtype == tw.float16


@pytest.mark.parametrize("path", ["x.npy", "x.safetensors.index.json"])
@needs_posix_files
def test_a_save_keeps_the_owner(path):
    # Only root can give a file away. Others can give it to any of their groups.
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), max([os.getegid(), *os.getgroups()]))
    tw.save(path, {"x": np.zeros(1)})
    for name in os.listdir():
        os.chown(name, *owner)
    tw.save(path, {"x": np.ones(1)})
    assert {(os.stat(name).st_uid, os.stat(name).st_gid) for name in os.listdir()} == {owner}


@needs_links
def test_a_link_in_place_of_the_hidden_folder_is_not_followed():
    with staged(Path("x.npy")) as temporary:
        temporary.touch()
        (hidden,) = Path().glob(".tensorway-*")
    os.makedirs("precious/data")
    hidden.symlink_to("precious")
    with pytest.raises(tw.FileError, match="in the way"):
        tw.save("x.npy", np.ones(1))
    assert os.listdir("precious") == ["data"]


@needs_posix_files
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
    with pytest.raises(tw.FileError, match="a folder"):
        tw.save("folder.npy", np.ones(1))


@needs_posix_files
def test_a_pipe_is_neither_replaced_nor_read():
    os.mkfifo("pipe.npy")
    with pytest.raises(tw.FileError, match="not a regular file"):
        tw.save("pipe.npy", np.ones(1))
    with pytest.raises(tw.FileError, match="not a regular file"):
        tw.load("pipe.npy")


@needs_links
def test_a_link_to_a_link_in_a_hubs_cache_spares_the_blob_too():
    os.makedirs("snapshots/abc")
    os.mkdir("blobs")
    tw.save("blobs/0f3a.npy", np.zeros(1))
    os.symlink("../../blobs/0f3a.npy", "snapshots/abc/x.npy")
    os.symlink("snapshots/abc/x.npy", "mine.npy")
    tw.save("mine.npy", np.ones(1))
    assert (np.load("mine.npy").tolist(), np.load("snapshots/abc/x.npy").tolist()) == ([1], [0])


@pytest.mark.parametrize("call", ["fsync", "replace"])
@pytest.mark.parametrize("path", ["x.npz", "x.safetensors.index.json"])
def test_a_signals_handler_can_save_during_a_save_to_the_same_path(path, call, monkeypatch):
    number = signal.SIGBREAK if WINDOWS else signal.SIGUSR1

    def save(value, names):
        options = {"max_shard_bytes": 32} if path.endswith("json") else {}
        tw.save(path, {name: np.full(4, value) for name in names}, **options)

    def signalling(*arguments):
        real(*arguments)
        if next(calls) == (call == "replace" and path.endswith("json")):
            signal.raise_signal(number)

    save(0, "ab")
    real, calls, saved = getattr(os, call), itertools.count(), []
    monkeypatch.setattr(os, call, signalling)
    if WINDOWS:  # a wait would never end, so it fails instead
        monkeypatch.setattr("time.sleep", pytest.fail)
    else:
        from fcntl import LOCK_EX, LOCK_NB, flock

        monkeypatch.setattr(system, "lock", lambda descriptor: not flock(descriptor, LOCK_EX | LOCK_NB))
    handler = signal.signal(number, lambda *_: saved.append(save(2, "abc")))
    try:
        save(1, "ab")
    finally:
        signal.signal(number, handler)
    # The save that ends last wins.
    expected = dict.fromkeys("ab", 1) if call == "fsync" else dict.fromkeys("abc", 2)
    assert (len(saved), {name: each.tolist()[0] for name, each in tw.load(path).items()}) == (1, expected)
    assert len(os.listdir()) == 1 + len(expected) * path.endswith("json")
