"""OpenVINO's tensors."""

import gc
import weakref

import numpy as np
import openvino as ov
import pytest
import torch
from openvino import opset13

import tensorway as tw
from tensorway.testing import CHECKS, check_backend

from support import run_python
from support.frameworks import np_dtype
from support.interrupts import interrupted_everywhere
from support.openvino_values import DTYPES, ELEMENTS, address, converted, make, read


def grid():
    return np.arange(24, dtype=np.float32).reshape(4, 6).copy()


@pytest.mark.parametrize("check", CHECKS)
def test_conformance(check):
    check_backend("openvino", check, read=read)


@pytest.mark.parametrize("name", DTYPES)
def test_an_element_type_names_its_dtype(name):
    assert tw.dtype(ELEMENTS[name]).name == name


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (1,), (3, 5)], ids=str)
@pytest.mark.parametrize("name", DTYPES)
def test_values_cross_both_ways_in_any_shape(name, shape):
    array = np.resize(np.array([1, 2, 1, 1, 2, 2, 1]), shape).astype(np_dtype(name))
    for found in (tw.convert(make(array), "numpy"), read(tw.convert(array, "openvino"))):
        assert (found.dtype, found.shape, found.tolist()) == (array.dtype, shape, array.tolist())


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_a_dtype_that_numpy_lacks_is_shared_with_its_meaning(name):
    source = torch.tensor([1.5, -2.0, 0.25]).to(getattr(torch, name))
    value = tw.convert(source, "openvino", copy=False)
    assert converted(value, ov.Type.f32).data.tolist() == [1.5, -2.0, 0.25]
    back = tw.convert(value, "torch", copy=False)
    assert (back.dtype, back.data_ptr()) == (source.dtype, source.data_ptr())


@pytest.mark.parametrize("name", [name for name in DTYPES if ELEMENTS[name].bitwidth < 8])
def test_every_packed_byte_means_what_it_does_to_openvino(name):
    element = ELEMENTS[name]
    value = ov.Tensor(element, ov.Shape([256 * 8 // element.bitwidth]))
    value.data.view(np.uint8)[:] = np.arange(256)
    tensor = tw.as_tensor(value)
    assert tensor.address == address(value) == address(tw.convert(tensor, "openvino", copy=False))
    assert tensor.numpy().astype(np.float32).tolist() == converted(value, ov.Type.f32).data.tolist()


@pytest.mark.parametrize("shape", [(), (2, 3)], ids=str)
def test_writes_show_on_both_sides(shape):
    array = np.zeros(shape, np.float32)
    value = tw.convert(array, "openvino")
    assert type(value) is ov.Tensor
    value.data[...] = 3
    assert (array == 3).all()
    own = make(array)
    tw.convert(own, "torch").fill_(5)
    assert (own.data == 5).all()


def test_a_strided_array_is_copied_once_and_all_three_say_so():
    array = grid().T
    assert tw.explain(array, "openvino").copies == 1
    with pytest.raises(tw.CopyRequiredError, match="not contiguous"):
        tw.convert(array, "openvino", copy=False)
    with tw.trace_copies() as copies:
        value = tw.convert(array, "openvino")
    assert len(copies) == 1
    assert value.data.tolist() == array.tolist()


def test_read_only_memory_is_copied_unless_promised_and_then_comes_back_read_only():
    array = np.frombuffer(bytes(16), np.float32)
    assert address(tw.convert(array, "openvino")) != array.ctypes.data
    value = tw.convert(array, "openvino", will_not_write=True)
    assert address(value) == array.ctypes.data
    assert tw.as_tensor(value).readonly
    assert tw.as_tensor(ov.Tensor(value, [1], [3])).readonly


def test_a_view_keeps_alive_the_array_that_openvino_shares():
    array = grid()
    alive = weakref.ref(array)
    view = tw.convert(ov.Tensor(array, shared_memory=True), "torch")
    del array
    assert alive() is not None
    del view
    assert alive() is None


@pytest.mark.parametrize(("begin", "end"), [([1, 1], [3, 4]), ([2, 0], [4, 6])], ids=["gapped", "dense"])
def test_a_region_of_lent_memory_is_shared_and_keeps_it_alive(begin, end):
    array = grid()
    alive = weakref.ref(array)
    parent = tw.convert(array, "openvino")
    view = tw.convert(ov.Tensor(parent, begin, end), "numpy", copy=False)
    view[0, 0] = -1
    assert array[tuple(begin)] == -1
    del array, parent
    gc.collect()
    assert alive() is not None
    del view
    assert alive() is None


@pytest.mark.parametrize("name", ["float32", "bfloat16"])
def test_a_gapped_region_of_unknown_memory_is_copied_and_all_three_say_so(name):
    array = grid().astype(np_dtype(name))
    parent = make(array)
    region = ov.Tensor(parent, [1, 1], [3, 4])
    assert tw.explain(region, "numpy").copies == 1
    with pytest.raises(tw.CopyRequiredError, match="region"):
        tw.convert(region, "numpy", copy=False)
    with tw.trace_copies() as copies:
        found = tw.convert(region, "numpy")
    parent.data[...] = 0
    assert len(copies) == 1
    assert found.tolist() == array[1:3, 1:4].tolist()
    assert tw.convert(region, "openvino", copy=False) is region


def test_the_alias_that_a_request_gives_back_keeps_lent_memory_alive():
    parameter = opset13.parameter([4, 6], ov.Type.f32)
    request = (
        ov.Core()
        .compile_model(ov.Model([opset13.relu(parameter)], [parameter]), "CPU")
        .create_infer_request()
    )
    array = grid()
    alive = weakref.ref(array)
    lent = tw.convert(array, "openvino")
    request.set_input_tensor(lent)
    view = tw.as_tensor(request.get_input_tensor())
    del array, lent, request
    assert alive() is not None
    assert view.tolist() == grid().tolist()


def test_set_shape_cannot_move_lent_memory_or_change_a_view():
    array = grid()
    value = tw.convert(array, "openvino")
    before = tw.as_tensor(value)
    with pytest.raises(RuntimeError):
        value.set_shape([400, 6])
    value.set_shape([2, 3])
    assert before.shape == (4, 6)
    assert tw.convert(value, "numpy").tolist() == [[0, 1, 2], [3, 4, 5]]


def test_round_trips_build_no_chain_of_owners():
    value = tw.convert(grid(), "openvino")
    first = weakref.ref(value)
    for _ in range(3):
        value = tw.convert(tw.convert(value, "numpy"), "openvino")
    assert first() is None
    assert value.data.tolist() == grid().tolist()


@pytest.mark.parametrize("name", ["u1", "nf4", "string"])
def test_an_element_type_that_tensorway_lacks_is_refused_by_name(name):
    with pytest.raises(tw.UnsupportedError, match=f"holds {name} elements"):
        tw.as_tensor(ov.Tensor(getattr(ov.Type, name), ov.Shape([8])))
    with pytest.raises(tw.UnsupportedError):
        tw.dtype(getattr(ov.Type, name))


def test_a_remote_tensor_is_refused():
    # A real one needs a GPU; its class is all that is looked at.
    with pytest.raises(tw.UnsupportedError, match="not in the host's memory"):
        tw.as_tensor(ov.RemoteTensor.__new__(ov.RemoteTensor))


def test_an_interrupt_leaves_no_loan_behind():
    sources = []

    def lend_and_drop():
        source = grid()
        sources.append(weakref.ref(source))
        tw.convert(source, "openvino")

    for _ in interrupted_everywhere(lend_and_drop):
        assert sources[-1]() is None


def test_the_interpreter_exits_cleanly_with_memory_on_loan():
    run_python("""
        import numpy as np, tensorway as tw
        kept = [tw.convert(np.ones(3), "openvino")]
        kept += [tw.as_tensor(kept[0]), kept]
    """)


def test_a_copy_outlives_its_python_object_inside_a_request():
    parameter = ov.opset13.parameter([10**6], np.float32)
    request = (
        ov.Core()
        .compile_model(ov.Model([ov.opset13.negative(parameter)], [parameter]), "CPU")
        .create_infer_request()
    )
    for _ in range(2):
        request.set_input_tensor(tw.convert(np.ones(10**6, np.float32), "openvino", copy=True))
        others = [tw.convert(np.full(10**6, 5, np.float32), "numpy", copy=True) for _ in range(3)]
        assert (set(request.infer()[0]), len(others)) == ({-1}, 3)
