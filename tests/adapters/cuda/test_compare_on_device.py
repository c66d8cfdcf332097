"""compare, with inputs and models on a GPU."""

import numpy as np
import pytest
import torch

import tensorway as tw

from support import gpu, models

pytestmark = pytest.mark.usefixtures("driver")

SIZE = 256
COPY = models.unary("Abs", source=2, result=2)  # on uint8


class _Recording(torch.nn.Module):
    def forward(self, x):
        self.seen = x.device.type, x.tolist()
        return x.zero_() + 7


def test_inputs_on_the_device_reach_models_on_the_host_in_stream_order(framework):
    module, (stream, handle) = _Recording(), framework.stream()
    with framework.on(stream):
        value = framework.empty(SIZE)
        gpu.stall(handle)
        gpu.fill(framework.address(value), 7, SIZE, handle)
        assert tw.compare(module, COPY, value, layers=True).ok
    assert module.seen == ("cpu", [7] * SIZE)
    assert set(gpu.read(framework.address(value), SIZE, handle)) == {7}


def test_a_tensor_on_the_device_is_moved_for_both_sides():
    report = tw.compare(models.unary("Abs"), models.unary("Neg"), gpu.there(np.float32([-1, 2])), layers=True)
    assert (report.outputs["y"].max_abs_error, report.first_divergence.max_abs_index) == (4, (1,))


def test_a_convolution_on_the_device_matches_its_copy_on_the_host():
    gpu.Torch()
    here, there = (torch.nn.Conv2d(64, 64, 3) for _ in range(2))
    there.cuda().load_state_dict(here.state_dict())
    assert tw.compare(here, there, torch.randn(8, 64, 32, 32, device="cuda")).ok
    assert torch.backends.cudnn.allow_tf32


def test_a_module_on_the_device_is_exported_and_checked(tmp_path):
    gpu.Torch()
    module, example = torch.nn.Conv2d(64, 64, 3).cuda().eval(), torch.randn(2, 64, 16, 16, device="cuda")
    assert tw.export_onnx(module, example, tmp_path / "model.onnx").ok
