"""Every dtype, memory layout and direction among the three frameworks."""

import numpy as np
import pytest
import torch

import tensorway as tw

from support.frameworks import (
    COMPLEX,
    HAS,
    SUB_BYTE,
    TYPES,
    address,
    assert_same,
    make,
    np_dtype,
    poke,
    read,
    sample,
)

SHAPE = (4, 6)


def read_only(array):
    array.flags.writeable = False
    return array


def unaligned(array):
    result = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result


def field(array):
    records = np.zeros(array.shape, [("value", array.dtype), ("tag", np.uint8)])
    records["value"] = array
    return records["value"]


def big_endian(array):
    parts = 2 if array.dtype.name in COMPLEX else 1
    swapped = array.view(f"u{array.itemsize // parts}").byteswap()
    return swapped.view(array.dtype.newbyteorder(">"))


# For each layout: how to make it from a dense value, and the targets that must get a copy.
NUMPY = {
    "dense": (lambda x: x, ""),
    "offset": (lambda x: x[1:], ""),
    "transposed": (lambda x: x.T, "ort"),
    "gapped": (lambda x: x[:, ::3], "ort"),
    "reversed": (lambda x: x[::-1], "torch ort"),
    "reversed unit axis": (lambda x: x[:1][::-1], ""),
    "broadcast": (lambda x: np.ndarray(SHAPE, x.dtype, x.view("u1"), strides=(0, x.itemsize)), "ort"),
    "0-d": (lambda x: x[1, 1, ...], ""),
    "empty": (lambda x: x[:0], ""),
    "empty reversed": (lambda x: x[::-1, ::-1][:0], ""),
    "read-only": (read_only, "torch ort"),
    "unaligned": (unaligned, "torch ort"),
    "big-endian": (big_endian, "numpy torch ort"),
    "field": (field, "torch ort"),
}
TORCH = {
    **{name: NUMPY[name] for name in ("dense", "offset", "transposed", "gapped", "empty")},
    "broadcast": (lambda x: x[:1].expand(4, -1), "ort"),
    "0-d": (lambda x: x[1, 1], ""),
    "grad": (lambda x: x.requires_grad_(), ""),
    "parameter": (torch.nn.Parameter, ""),
    "conjugate": (torch.conj, "numpy torch ort"),
    "negative": (torch._neg_view, "numpy torch ort"),
    "negative conjugate": (lambda x: torch._neg_view(x.conj()), "numpy torch ort"),
}
ORT = {name: (lambda x: x, "") for name in ("dense", "0-d", "empty")}
LAYOUTS = {"numpy": NUMPY, "torch": TORCH, "ort": ORT}
ORT_SHAPES = {"dense": SHAPE, "0-d": (), "empty": (0, 6)}

DIFFERENTIABLE = ["float16", "bfloat16", "float32", "float64", *COMPLEX]


def exists(layout, name):
    if layout in ("unaligned", "big-endian"):
        return np_dtype(name).itemsize > 1
    if layout in ("grad", "parameter"):
        return name in DIFFERENTIABLE
    if layout == "negative":
        return name in [*DIFFERENTIABLE, "uint8", "int8", "int16", "int32", "int64"]
    return "conjugate" not in layout or name in COMPLEX


def must_copy(source, layout, name, target):
    if "empty" in layout:
        return False
    if name in SUB_BYTE:
        if "numpy" in (source, target):
            return source != target
        return layout in ("transposed", "gapped", "broadcast")
    if layout == "field" and np_dtype(name).itemsize == 1:
        return target == "ort"
    return target in LAYOUTS[source][layout][1]


CELLS = [
    (source, layout, name, target)
    for source, layouts in LAYOUTS.items()
    for layout in layouts
    for name in HAS[source]
    if exists(layout, name)
    for target in TYPES
]


@pytest.mark.parametrize(("source", "layout", "name", "target"), CELLS)
def test_cell(source, layout, name, target):
    array = sample(name, ORT_SHAPES[layout] if source == "ort" else SHAPE)
    x = LAYOUTS[source][layout][0](make(source, array))
    expected = array if layout == "big-endian" else read(x)
    unpaired = target == "torch" and name in SUB_BYTE and (not expected.shape or expected.shape[-1] % 2)
    if name not in HAS[target] or unpaired:
        for function in (tw.convert, tw.explain):
            with pytest.raises(tw.UnsupportedError, match=name):
                function(x, target)
        return

    copies = must_copy(source, layout, name, target)
    explanation = tw.explain(x, target)
    with tw.trace_copies() as trace:
        result = tw.convert(x, target)

    assert isinstance(result, TYPES[target])
    assert not getattr(result, "requires_grad", False)
    assert_same(read(result), expected)
    assert explanation.copies is copies
    assert [(each.reason, each.nbytes) for each in trace] == [
        ("; ".join(explanation.reasons), explanation.nbytes)
    ] * copies
    if copies:
        assert address(result) % 64 == 0
        with pytest.raises(tw.CopyRequiredError, match="copy=None"):
            tw.convert(x, target, copy=False)
        with tw.no_copies(), pytest.raises(tw.CopyRequiredError, match="no_copies"):
            tw.convert(x, target)
    else:
        with tw.no_copies():
            assert_same(read(tw.convert(x, target, copy=False)), expected)

    forced = tw.convert(x, target, copy=True)
    assert_same(read(forced), expected)
    if expected.size:
        before = read(x).tobytes()
        poke(forced)
        assert read(x).tobytes() == before
        poke(result)
        assert (read(x).tobytes() == before) is copies


@pytest.mark.parametrize("target", ["torch", "ort"])
@pytest.mark.parametrize("name", ["float32", "bool", "bfloat16", "float8_e5m2"])
def test_will_not_write_shares_read_only_memory_which_comes_back_read_only(target, name):
    array = read_only(sample(name, SHAPE))
    assert not tw.explain(array, target, will_not_write=True).copies
    shared = tw.convert(array, target, will_not_write=True, copy=False)
    assert address(shared) == address(array)
    assert not tw.convert(shared, "numpy").flags.writeable


def test_will_not_write_lifts_no_other_obstacle():
    array = read_only(sample("float32", SHAPE))[::-1]
    assert [reason.kind for reason in tw.explain(array, "torch", will_not_write=True).reasons] == [
        "negative_stride"
    ]
    assert_same(read(tw.convert(array, "torch", will_not_write=True)), read(array))
