"""Model on a .pt2 file."""

from pathlib import Path

import numpy as np
import pytest
import torch

import tensorway as tw

from support.command import refusal, without
from support.exporting import as_json_here


class Scale(torch.nn.Module):
    def forward(self, x, *, by):
        return {"scaled": x.mul_(by), "total": x.sum()}


@pytest.fixture
def path():
    shapes = {"x": {0: torch.export.Dim("n")}, "by": None}
    program = torch.export.export(Scale(), (torch.ones(2, 3),), {"by": torch.ones(3)}, dynamic_shapes=shapes)
    torch.export.save(program, "scale.pt2")
    return Path("scale.pt2").rename("Échelle 1.PT2")


def test_a_trusted_program_declares_and_checks_its_inputs(path):
    model = tw.Model(path, trusted=True)
    (x, by), (scaled, total) = model.inputs, model.outputs
    assert (x.name, x.dtype, x.shape[1], str(by)) == ("x", tw.float32, 3, "by: float32[3]")
    assert (scaled.shape, str(total)) == (x.shape, "total: float32[]")
    assert model(np.ones((4, 3), np.float32), [1, 2, 3]).total == 24
    with pytest.raises(tw.InputError, match="axis 1 must have length 3"):
        model(torch.ones(2, 2), torch.ones(3))


def test_a_program_cannot_write_to_read_only_memory(path):
    data = np.ones(6, np.float32).tobytes()
    x = np.frombuffer(data, np.float32).reshape(2, 3)
    assert tw.Model(path, trusted=True)(x, [2, 2, 2]).total == 12
    assert x.sum() == 6


@pytest.mark.parametrize("keywords", [{}, {"runtime": "torch"}, {"trusted": "no"}])
def test_an_untrusted_program_is_not_opened(path, keywords):
    with pytest.raises(tw.ModelError, match="trusted=True"):
        tw.Model(path, **keywords)
    with pytest.raises(tw.ModelError, match="trusted=True"):
        tw.compare(path, path)


def test_another_extension_is_no_way_round_the_trust(path):
    for name in ("renamed.onnx", "renamed.pt"):
        Path(name).write_bytes(path.read_bytes())
        for call in (tw.Model, tw.load):
            with pytest.raises(tw.TensorwayError, match=r"should be \.pt2"):
                call(name)
        with pytest.raises(tw.UnsupportedError):
            tw.Model(name, "torch")


def test_the_command_line_needs_trusted(path):
    for arguments in (["inspect", path], ["run", path], ["compare", path, path]):
        assert "--trusted" in refusal(*arguments, before=without("torch"))
    assert [each["name"] for each in as_json_here("inspect", path, "--trusted")["inputs"]] == ["x", "by"]
    assert as_json_here("compare", path, path, "--trusted")["ok"]
    path.write_bytes(path.read_bytes()[:900])
    assert "truncated" in refusal("run", path, "--trusted")
