"""What PyTorch's tracers and autograd make of our calls."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import tensorway as tw

from support import models

pytestmark = pytest.mark.filterwarnings("ignore")
RELU = tw.Model(models.unary("Relu", (1, 2, 1)))


def into_buffer(x):
    out = torch.empty(1, 2, 1)
    tw.as_tensor(x).copy_to(out)
    return out


# Each with what it does, in PyTorch's own words.
CALLS = {
    "cast": (lambda x: tw.cast(x, "float16") + 1, lambda x: x.half() + 1),
    "round trip": (lambda x: tw.convert(tw.convert(x, "numpy") * 2, "torch"), lambda x: x * 2),
    "container": (lambda x: tw.convert([x], "torch", "float64")[0], lambda x: x.double()),
    "reshape": (lambda x: tw.reshape(x, (2,)) * 2, lambda x: x.reshape(2) * 2),
    "to_device": (lambda x: tw.to_device(x, "cpu") * 2, lambda x: x * 2),
    "normalize": (lambda x: tw.normalize(x, 1, 2, layout="HWC"), lambda x: (x - 1) / 2),
    "write": (into_buffer, torch.clone),
    "methods": (
        lambda x: tw.as_tensor(x).astype("float64").permute([1, 0, 2]).clone().torch(),
        lambda x: x.double().permute(1, 0, 2),
    ),
    "model": (lambda x: RELU(x)[0], torch.relu),
    "layer": (RELU.as_torch().forward, torch.relu),
}


def as_module(function):
    return type("Module", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()


TRANSFORMS = {
    "jit.trace": lambda f, x: torch.jit.trace(lambda x: f(x), x, check_trace=False),
    "make_fx": lambda f, x: make_fx(lambda x: f(x))(x),
    "make_fx, pre-dispatch": lambda f, x: make_fx(lambda x: f(x), pre_dispatch=True)(x),
    "symbolic_trace": lambda f, x: torch.fx.symbolic_trace(as_module(f)),
    "export": lambda f, x: torch.export.export(as_module(f), (x,), strict=False).module(),
    "vmap": lambda f, x: lambda x: torch.vmap(f)(x[None])[0],
    "functionalize": lambda f, x: torch.func.functionalize(f),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize(("call", "meaning"), CALLS.values(), ids=CALLS)
def test_under_a_tracer_a_call_is_right_or_refused(transform, call, meaning):
    later = torch.tensor([[[3.0], [-5.0]]])
    try:
        found = transform(call, torch.ones(1, 2, 1))(later)
    except tw.UnsupportedError as error:
        assert "trac" in str(error)  # noqa: PT017
    else:
        torch.testing.assert_close(found, meaning(later))


def test_under_compile_every_call_is_right():
    compiled = torch.compile(lambda x: [call(x) for call, _ in CALLS.values()], backend="eager")
    for x in (torch.ones(1, 2, 1), torch.tensor([[[3.0], [-5.0]]])):
        torch.testing.assert_close(compiled(x), [meaning(x) for _, meaning in CALLS.values()])


def test_a_mode_that_only_watches_is_no_tracer():
    with FlopCounterMode(display=False):
        assert tw.convert(torch.ones(2), "numpy").tolist() == [1, 1]


NEW = np.full((1, 2, 1), 2, np.float32)
WRITES = {
    "out": lambda buffer: tw.normalize(NEW, 0, 1, layout="HWC", out=buffer),
    "copy_to": tw.as_tensor(NEW).copy_to,
    "cast_to": tw.as_tensor(NEW).cast_to,
    "copy_to a Tensor": lambda buffer: tw.as_tensor(NEW).copy_to(tw.as_tensor(buffer)),
    "set_data": lambda buffer: tw.as_tensor(buffer).set_data(NEW),
    "set_zero": lambda buffer: tw.Tensor(array=buffer.detach()).set_zero(),
    "a view": lambda buffer: tw.as_tensor(buffer[0]).reshape(2)[1:].set_data([2]),
    "from_buffer": lambda buffer: tw.Tensor.from_buffer(
        tw.TensorInfo.create_nd(1, "float32"), buffer
    ).set_zero(),
    "with an info": lambda buffer: tw.Tensor(tw.as_tensor(NEW).info, buffer).permute([2, 1, 0]).set_zero(),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("tracked", [False, True])
def test_autograd_notices_a_write_to_what_it_saved(write, tracked):
    buffer, weight = torch.ones(1, 2, 1, requires_grad=tracked), torch.ones(1, requires_grad=True)
    loss = (buffer * weight).sum()
    write(buffer)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_reading_and_a_refused_write_leave_the_version_alone():
    buffer = torch.ones(2, dtype=torch.int8)
    tensor = tw.as_tensor(buffer)
    tensor.clone().set_zero()
    with pytest.raises(tw.ArgumentError):
        tensor.set_data([1, 300])
    assert buffer._version == 0


def test_an_inference_tensor_can_be_written():
    with torch.inference_mode():
        buffer = torch.ones(2)
    tw.as_tensor(buffer).set_zero()
    assert buffer.tolist() == [0, 0]


def test_a_tensor_keeps_no_graph_alive():
    saved = torch.ones(2, requires_grad=True)
    tensor, alive = tw.as_tensor(saved * saved), weakref.ref(saved)
    del saved
    gc.collect()
    assert alive() is None
    assert tensor.tolist() == [1, 1]


def test_a_pytorch_tensor_may_hold_its_own_handle():
    tensor = torch.ones(2)
    tensor.handle, alive = tw.as_tensor(tensor), weakref.ref(tensor)
    del tensor
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("call", [lambda x: tw.cast(x, "float32"), lambda x: tw.reshape(x, -1)])
def test_a_call_that_changes_nothing_in_the_example_is_not_traced_as_nothing(call):
    with pytest.raises(tw.UnsupportedError, match="tracing"):
        torch.jit.trace(lambda x: call(x) + 1, torch.ones(4))


@pytest.mark.parametrize(
    "share",
    [
        lambda x: tw.Tensor.from_buffer(tw.TensorInfo.create_nd(8, "uint8"), x),
        lambda x: tw.Tensor(tw.TensorInfo.create_nd(8, "uint8"), x),
        lambda x: tw.Tensor.from_planes([x, bytes(4)], 4, 2, "NV12"),
    ],
)
def test_pytorch_cannot_free_memory_that_a_constructor_shares(share):
    memory = torch.ones(8, dtype=torch.uint8)
    tensor = share(memory)
    with pytest.raises(RuntimeError, match="not resizable"):
        memory.resize_(10**6)
    assert tensor.numpy().ravel()[0] == 1
