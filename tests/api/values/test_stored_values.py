"""Unusual memory, on its way into a file."""

import numpy as np
import pytest
import torch

import tensorway as tw


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.safetensors", "x.pt"])
@pytest.mark.parametrize("size", [2, 1 << 21])
def test_a_file_holds_bools_as_0_or_1(tmp_path, name, size):
    tw.save(tmp_path / name, {"x": np.full(size, 255, np.uint8).view(bool)})
    assert tw.load(tmp_path / name, "numpy")["x"].tobytes() == b"\1" * size


def test_a_file_holds_separate_planes_as_one_dense_frame(tmp_path):
    tw.save(tmp_path / "x.npy", tw.Tensor.from_planes([bytes(range(8)), bytes([8, 9, 10, 11])], 4, 2, "NV12"))
    assert np.load(tmp_path / "x.npy").tolist() == np.arange(12).reshape(1, 3, 4).tolist()


def test_a_raw_dump_may_have_a_name_that_checkpoints_have_too(tmp_path):
    (tmp_path / "x.th").write_bytes(b"\1\2")
    assert tw.load(tmp_path / "x.th", info=tw.TensorInfo.create_nd(2, "uint8"))["x"].tolist() == [1, 2]


def test_tensors_in_a_set_are_not_lost_in_silence(tmp_path):
    torch.save({"w": torch.ones(1), "seen": {torch.ones(1)}}, tmp_path / "x.pt")
    with pytest.warns(UserWarning, match="seen.*a set"):
        assert list(tw.load(tmp_path / "x.pt")) == ["w"]
