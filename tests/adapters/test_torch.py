import gc
import warnings

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import tensorway as tw


def shrunk(nbytes):
    x = torch.ones(100)[50:]
    x.untyped_storage().resize_(nbytes)
    return x


def fake():
    with FakeTensorMode():
        return torch.ones(2)


REFUSED = {
    "sparse_coo": lambda: torch.eye(2).to_sparse(),
    "sparse_csr": lambda: torch.eye(2).to_sparse_csr(),
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
    "ragged": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
    "MaskedTensor": lambda: torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False])),
    "FakeTensor": fake,
    "meta": lambda: torch.ones(2, device="meta"),
    "torch.int4": lambda: torch.empty(2, dtype=torch.int4),
    "torch.uint2": lambda: torch.empty(2, dtype=torch.uint2),
    "torch.complex32": lambda: torch.empty(2, dtype=torch.complex32),
    "freed": lambda: shrunk(0),
    "shrunk": lambda: shrunk(240),
    "no memory|no data": lambda: torch._efficientzerotensor(2),
}


@pytest.mark.parametrize("word", REFUSED)
@pytest.mark.parametrize("function", [tw.as_tensor, tw.from_dlpack, lambda x: tw.convert(x, "numpy")])
def test_a_tensor_that_is_not_its_memory_is_refused_by_name(word, function):
    with warnings.catch_warnings(action="ignore"):
        x = REFUSED[word]()
    with pytest.raises(tw.UnsupportedError, match=word):
        function(x)


def test_a_tensor_inside_vmap_is_refused():
    with pytest.raises(tw.UnsupportedError, match="vmap"):
        torch.vmap(lambda row: tw.convert(row, "numpy"))(torch.ones(2, 2))


@pytest.mark.parametrize("function", [tw.as_tensor, tw.from_dlpack])
def test_the_imaginary_part_of_a_conjugate_keeps_its_sign(function):
    assert function(torch.tensor([1 + 2j, 3 - 4j]).conj().imag).tolist() == [-2, 4]


def test_memory_outlives_a_module_that_replaces_its_weights():
    layer = torch.nn.Linear(512, 512)
    expected = layer.weight.detach().clone().numpy()
    weight = tw.convert(layer.weight, "numpy")
    layer.half()
    gc.collect()
    _ = [torch.zeros(512, 512) for _ in range(4)]
    np.testing.assert_array_equal(weight, expected)


def test_a_tensor_keeps_the_shape_that_its_source_had():
    x = torch.arange(6).reshape(2, 3)
    tensor = tw.as_tensor(x)
    x.t_().unsqueeze_(0)
    assert tensor.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_result_that_moves_to_shared_memory_is_imported_from_its_new_place():
    x = tw.as_tensor(np.zeros(1000, np.float32)).torch()
    x.share_memory_().fill_(3)
    array = tw.convert(x, "numpy")
    del x
    assert array.sum() == 3000


def test_a_subclass_with_plain_memory_is_shared():
    class Image(torch.Tensor):
        pass

    x = torch.ones(3).as_subclass(Image)
    tw.convert(x, "numpy")[0] = 5
    assert x[0] == 5


def test_channels_last_survives_a_round_trip():
    x = torch.ones(2, 3, 1, 1).contiguous(memory_format=torch.channels_last)
    assert tw.as_tensor(x).torch().stride() == x.stride()


def test_a_read_only_memory_map_is_never_handed_over_writable(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(4))
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    tw.convert(mapped, "torch").zero_()
    assert mapped.sum() == 4
    with pytest.raises(tw.CopyRequiredError, match=r"read-only.*will_not_write=True"):
        tw.convert(mapped, "torch", copy=False)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_tensor_is_described_passed_on_and_fetched():
    x = tw.convert(np.arange(6.0)[::-1], "torch", device="cuda")
    tensor = tw.as_tensor(x)
    assert (tensor.device, tensor.torch().data_ptr()) == ("cuda:0", x.data_ptr())
    assert tw.convert(tensor, "numpy", device="cpu", dtype="int8").tolist() == [5, 4, 3, 2, 1, 0]
    with pytest.raises(tw.DeviceError, match="device='cpu'"):
        tensor.numpy()


@pytest.mark.parametrize("target", ["numpy", "ort", "tensorway"])
@pytest.mark.parametrize(
    ("dtype", "grad"), [(torch.float32, False), (torch.bfloat16, False), (torch.float32, True)]
)
def test_shared_memory_cannot_be_resized_away(target, dtype, grad):
    x = torch.ones(4, dtype=dtype, requires_grad=grad)
    shared = tw.convert(x, target)
    with pytest.raises(RuntimeError, match="not resizable"):
        torch.zeros(8, dtype=dtype, out=x.detach().resize_(0))
    assert tw.as_tensor(shared).tolist() == [1] * 4


def test_a_tensor_that_was_only_copied_or_explained_can_still_be_resized():
    x = torch.ones(2, 2).T
    tw.explain(x, "numpy"), tw.convert(x, "ort"), tw.cast(x, "int8"), tw.convert(x, "torch")
    assert x.untyped_storage().resizable()


def test_a_view_beyond_a_storage_of_its_own_size_is_refused():
    x = torch.ones(8)
    view = x[4:]
    x.untyped_storage().resize_(16)
    with pytest.raises(tw.UnsupportedError, match="past the end"):
        tw.convert(view, "numpy")


def test_an_uninitialized_parameter_is_refused():
    with pytest.raises(tw.UnsupportedError, match="not initialized"):
        tw.convert(torch.nn.UninitializedParameter(), "numpy")
