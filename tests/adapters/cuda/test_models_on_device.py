"""Model(device="cuda")."""

import numpy as np
import onnxruntime
import pytest
import torch
from cuda.bindings import driver as cu
from onnxruntime.capi import _pybind_state as capi

import tensorway as tw

from support import gpu, models

pytestmark = pytest.mark.usefixtures("driver")

SIZE = 256
IDENTITY = models.unary("Abs", source=2, result=2).SerializeToString()  # on uint8


class _Binding:
    def __init__(self):
        self.devices, self.output = [], None

    def bind_ortvalue_input(self, name, value):
        self.input = value

    def bind_ortvalue_output(self, name, value):
        self.output = value

    def bind_output(self, name, *device):
        self.output = tw.empty(SIZE, "uint8", device=tw.Device(*device)).ort()

    def get_outputs_as_ortvaluevector(self):
        outputs = capi.OrtValueVector()
        outputs.push_back(self.output._get_c_value())
        return outputs


class _StandIn(onnxruntime.InferenceSession):
    """Copies its input as the CUDA provider computes: on a stream of its own, which it then waits for."""

    def get_providers(self):
        return ["CUDAExecutionProvider", "CPUExecutionProvider"]

    def get_provider_options(self):
        return {"CUDAExecutionProvider": {"device_id": "0"}}

    def io_binding(self):
        return _Binding()

    def run_with_iobinding(self, binding):
        stream = gpu.Stream()
        gpu.call(cu.cuMemcpyDtoDAsync, binding.output.data_ptr(), binding.input.data_ptr(), SIZE, stream.ptr)
        gpu.finish(stream.ptr)


class _Copying(torch.nn.Module):
    def forward(self, x):
        return x.clone()


@pytest.fixture(params=["stand-in", "ort", "module", "program"])
def model(request):
    if request.param == "stand-in":
        request.getfixturevalue("ort_on_cuda")
        return tw.Model(_StandIn(IDENTITY, providers=["CPUExecutionProvider"]), device="cuda")
    if request.param == "ort":
        if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            pytest.skip("ONNX Runtime has no CUDA provider")
        return tw.Model(IDENTITY, device="cuda")
    example = gpu.Torch().empty(SIZE)
    source = _Copying() if request.param == "module" else torch.export.export(_Copying(), (example,))
    return tw.Model(source, device="cuda")


def test_inputs_and_outputs_stay_on_the_device_in_the_callers_order(model, framework):
    stream, handle = framework.stream()
    with framework.on(stream), tw.no_copies(), tw.trace_copies() as copies:
        value, outputs = framework.empty(SIZE), []
        for byte in range(5 if gpu.is_simulated() else 100):
            gpu.stall(handle)
            gpu.fill(framework.address(value), byte, SIZE, handle)
            outputs.append(model(value)[0])
    assert copies == []
    assert {type(each) for each in outputs} == {type(value)}
    assert [set(gpu.read(framework.address(each), SIZE, handle)) for each in outputs] == [
        {byte} for byte in range(len(outputs))
    ]


def test_an_input_may_be_overwritten_as_soon_as_the_call_returns(model, framework):
    stream, handle = framework.stream()
    with framework.on(stream):
        value = framework.empty(SIZE)
        gpu.fill(framework.address(value), 1, SIZE, handle)
        tensor = tw.as_tensor(value)
    gpu.stall(1)
    (output,) = model(tensor)
    gpu.fill(framework.address(value), 2, SIZE, handle)
    gpu.finish(handle)
    assert (output.device, set(output.to_host().tolist())) == ("cuda:0", {1})


def test_outputs_reach_a_buffer_on_the_device_or_a_framework_on_the_host(model):
    values = np.arange(SIZE, dtype=np.uint8)
    x, name = tw.as_tensor(values).to("cuda"), model.outputs[0].name if model.outputs else "output"
    for buffer in (tw.zeros(SIZE, "uint8", device="cuda"), tw.zeros(2 * SIZE, "uint8", device="cuda")[::2]):
        assert model.run(x, into={name: buffer})[0] is buffer
        assert buffer.to_host().tolist() == values.tolist()
    assert model.run(x, returns="numpy")[0].tolist() == model(values)[0].tolist() == values.tolist()


def test_a_model_on_the_cpu_refuses_device_inputs_and_fills_device_buffers():
    model, values = tw.Model(IDENTITY), np.arange(SIZE, dtype=np.uint8)
    with pytest.raises(tw.InputError, match="input 'x': it is on cuda:0"):
        model(tw.as_tensor(values).to("cuda"))
    buffer = tw.empty(SIZE, "uint8", device="cuda")
    model.run(values, into={"y": buffer})
    assert buffer.to_host().tolist() == values.tolist()


def test_a_session_on_another_gpu_is_refused():
    with pytest.raises(tw.DeviceError, match="provider is on cuda:0"):
        tw.Model(_StandIn(IDENTITY, providers=["CPUExecutionProvider"]), device="cuda:1")
