import numpy as np
import pytest
import torch

import tensorway as tw

from support.frameworks import DTYPES, HAS, SUB_BYTE, np_dtype, onnx_number, torch_dtype


@pytest.mark.parametrize("name", DTYPES)
def test_every_spelling_gives_the_one_instance(name):
    dtype = getattr(tw, name)
    spellings = [dtype, name, name.upper(), np_dtype(name), np_dtype(name).type, onnx_number(name)]
    spellings += [torch_dtype(name)] if name in HAS["torch"] else []
    assert all(tw.dtype(spelling) is dtype for spelling in spellings)
    assert (str(dtype), dtype.numpy) == (name, np_dtype(name))
    assert dtype.bits == SUB_BYTE.get(name, 8 * np_dtype(name).itemsize)


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("fp16", "float16"),
        ("tensor(float)", "float32"),
        ("tensor(double)", "float64"),
        (np.longlong, "int64"),
        (bool, "bool"),
    ],
)
def test_other_names(spelling, name):
    assert tw.dtype(spelling).name == name


@pytest.mark.parametrize(
    "spelling", ["f16", "i8", "tensor(string)", 0, 8, True, None, str, 1.5, "datetime64", torch.qint8, [1]]
)
def test_an_unknown_dtype_is_refused(spelling):
    with pytest.raises(tw.UnsupportedError, match="unknown dtype"):
        tw.dtype(spelling)


def test_float_alone_is_ambiguous():
    with pytest.raises(tw.UnsupportedError, match="ambiguous"):
        tw.dtype("float")


def test_a_dtype_equals_its_other_spellings_but_not_its_number():
    assert [tw.float32 == other for other in ("fp32", np.float32, np.dtype("f4"), torch.float32)] == [
        True
    ] * 4
    assert [tw.float32 == other for other in (1, None, "float64", tw.int32)] == [False] * 4
