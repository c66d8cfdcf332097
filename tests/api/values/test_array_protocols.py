"""Values that may make new memory when NumPy asks for theirs."""

import h5py
import numpy as np
import pytest
import xarray as xr
from PIL import Image

import tensorway as tw

PIXELS = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)


@pytest.mark.parametrize("target", ["numpy", "torch", "ort"])
def test_a_pillow_image_is_one_copy_and_is_reported(target, monkeypatch):
    image, made, tobytes = Image.fromarray(PIXELS), [], Image.Image.tobytes
    monkeypatch.setattr(Image.Image, "tobytes", lambda *given: made.append(1) or tobytes(*given))
    with tw.trace_copies() as copies:
        assert tw.as_tensor(tw.convert(image, target)).tolist() == PIXELS.tolist()
    assert ([each.nbytes for each in copies], made) == ([24], [1])
    assert str(tw.explain(image, target)).startswith("copies 24 bytes: a PIL.Image.Image gives")
    with tw.no_copies(), pytest.raises(tw.CopyRequiredError):
        tw.convert({"image": image}, target)
    with pytest.raises(tw.ArgumentError, match="new memory"):
        tw.as_tensor(PIXELS).copy_to(image)


def test_a_one_bit_image_reaches_pytorch_as_true_bools():
    mask = tw.convert(Image.new("1", (2, 1), 1), "torch")
    assert (~mask).tolist() == [[False, False]]
    assert mask.numpy().tobytes() == b"\1\1"


def test_an_interface_on_memory_that_its_object_keeps_is_shared():
    class Held:
        def __init__(self, wrap):
            self.data, self.wrap = bytearray(2), wrap

        @property
        def __array_interface__(self):
            return {"version": 3, "shape": (2,), "typestr": "|u1", "data": self.wrap(self.data)}

    for wrap in (lambda data: data, memoryview, lambda data: np.frombuffer(data, np.uint8)):
        held = Held(wrap)
        tw.convert(held, "torch", copy=False)[1] = 7
        assert held.data == b"\0\7"
    assert tw.explain(Held(bytes), "numpy").copies


def test_xarray_proves_that_it_shares():
    array = xr.DataArray(np.zeros((2, 3)))
    tw.convert(array.T, "torch", copy=False)[2, 0] = 5
    assert float(array[0, 2]) == 5
    assert tw.convert([array], "torch")[0] is array


def test_an_h5py_dataset_is_a_copy(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        dataset = file.create_dataset("x", data=PIXELS)
        with tw.trace_copies() as copies:
            assert tw.convert(dataset, "torch").tolist() == PIXELS.tolist()
        assert [each.nbytes for each in copies] == [24]
        with pytest.raises(tw.CopyRequiredError, match="__array__"):
            tw.convert(dataset, "numpy", copy=False)
    with pytest.raises(tw.ExchangeError, match="failed to give an array"):
        tw.as_tensor(dataset)


def giving(method):
    return type("Giving", (), {"__array__": method})()


def test_an_array_method_is_a_copy_unless_it_proves_otherwise():
    assert not tw.explain(giving(lambda self, copy=None: PIXELS[1:]), "numpy").copies
    assert tw.explain(giving(lambda self, copy=None: PIXELS.copy()[1:]), "numpy").copies
    assert tw.explain(giving(lambda self: PIXELS), "numpy").copies
    assert not np.shares_memory(tw.convert(giving(lambda self: PIXELS), "numpy", copy=True), PIXELS)


def test_an_array_method_must_give_a_plain_array():
    with pytest.raises(tw.UnsupportedError, match="mask"):
        tw.as_tensor(giving(lambda self: np.ma.masked_array([1], [True])))
    with pytest.raises(tw.ExchangeError, match="gave a list"):
        tw.as_tensor(giving(lambda self: [1]))
