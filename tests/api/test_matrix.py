"""Every dtype, memory layout and direction among the three frameworks."""

import pytest

import tensorway as tw

from support.agreement import converted_cell
from support.frameworks import (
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
from support.layouts import LAYOUTS, ORT_SHAPES, SHAPE, exists, read_only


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
    result, forced = converted_cell(x, target, copies, read, expected)
    assert isinstance(result, TYPES[target])
    assert not getattr(result, "requires_grad", False)
    if copies:
        assert address(result) % 64 == 0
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
