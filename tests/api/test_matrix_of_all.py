"""The rest of the matrix: every cell with JAX, OpenVINO or Arrow at either end."""

from functools import partial

import numpy as np
import pyarrow as pa
import pytest

import tensorway as tw

from support import arrow_values, frameworks, jax_values, layouts, models, openvino_values
from support.agreement import converted_cell
from support.frameworks import SUB_BYTE, assert_same, poke_at, sample

OTHERS = {"jax": jax_values, "openvino": openvino_values, "arrow": arrow_values}
HAS = frameworks.HAS | {name: module.DTYPES for name, module in OTHERS.items()}
TYPES = frameworks.TYPES | {name: module.TYPE for name, module in OTHERS.items()}
IMMUTABLE = ("jax", "arrow")
SHAPES = {"dense": layouts.SHAPE, "0-d": (), "empty": (0, 6), "offset": layouts.SHAPE}
OWN_LAYOUTS = {
    "jax": ["dense", "0-d", "empty"],
    "openvino": ["dense", "0-d", "empty"],
    "arrow": ["dense", "offset", "empty"],
}
GAPPED = ("transposed", "gapped", "reversed", "broadcast", "field")


@pytest.fixture(autouse=True)
def _wide_dtypes():
    with jax_values.x64(True):
        yield


def read(framework, value):
    return OTHERS.get(framework, frameworks).read(value)


def address(framework, value):
    return OTHERS.get(framework, frameworks).address(value)


def make(source, layout, name):
    if source in OTHERS:
        value = OTHERS[source].make(sample(name, SHAPES[layout]))
        return value[1:] if layout == "offset" else value
    array = sample(name, layouts.ORT_SHAPES[layout] if source == "ort" else layouts.SHAPE)
    # On a 64-byte boundary, so that the cell does not depend on the allocator.
    value = layouts.placed(array) if source == "numpy" else frameworks.make(source, array)
    return layouts.LAYOUTS[source][layout][0](value)


def must_copy(source, layout, name, target, value):
    if "empty" in layout or source == target:
        return False
    if layout in ("big-endian", "negative", "conjugate", "negative conjugate"):
        return True
    if (name == "bool" and "arrow" in (source, target)) or (name in SUB_BYTE and "jax" in (source, target)):
        return True
    if name in SUB_BYTE and "numpy" in (source, target):
        return True
    if target in OTHERS and layout in GAPPED:
        return True
    if target == "jax":
        return address(source, value) % 64 != 0
    if layout == "unaligned":
        return True
    return (layout == "read-only" or source in IMMUTABLE) and target in ("torch", "ort", "openvino")


CELLS = [
    (source, layout, target)
    for source, names in (layouts.LAYOUTS | OWN_LAYOUTS).items()
    for layout in names
    for target in TYPES
    if source in OTHERS or target in OTHERS
]


@pytest.mark.parametrize(("source", "layout", "target"), CELLS)
def test_cells(source, layout, target):
    names = [name for name in HAS[source] if layouts.exists(layout, name)]
    assert names
    for name in names:
        try:
            check_cell(source, layout, name, target)
        except BaseException as error:
            error.add_note(f"dtype: {name}")
            raise


def check_cell(source, layout, name, target):
    x = make(source, layout, name)
    expected = sample(name, layouts.SHAPE) if layout == "big-endian" else read(source, x)
    unpaired = target == "torch" and name in SUB_BYTE and not expected.shape
    if name not in HAS[target] or unpaired or (target == "arrow" and not expected.shape):
        for function in (tw.convert, tw.explain):
            with pytest.raises(tw.UnsupportedError, match=f"{name}|rank 0"):
                function(x, target)
        return

    copies = must_copy(source, layout, name, target, x)
    result, forced = converted_cell(x, target, copies, partial(read, target), expected)
    assert isinstance(result, TYPES[target])
    if not copies and source in IMMUTABLE and target == "numpy" and expected.size:
        assert not result.flags.writeable
    if expected.size and not (source == "jax" and name in SUB_BYTE):
        poke_at(address(source, x) + (source == "arrow" and name == "bool"))  # a slice starts within byte 0
        assert_same(read(target, forced), expected)
        if not copies:
            assert address(target, result) == address(source, x)
        assert (read(target, result).tobytes() == expected.tobytes()) is copies


def test_a_models_output_that_jax_or_arrow_cannot_hold_comes_in_numpy_unless_it_was_asked_for():
    model = tw.Model(models.unary("Size", result=models.INT64).SerializeToString())
    with jax_values.x64(False):
        for value, name in (
            (jax_values.make(np.ones(3, "f4")), "jax"),
            (pa.array(np.ones(3, "f4")), "arrow"),
        ):
            assert_same(model(value).y, np.array(3))
            with pytest.raises(tw.UnsupportedError, match="output 'y'"):
                model.run(value, returns=name)


def test_a_tables_other_columns_are_left_alone_and_the_table_is_refused_with_advice():
    table = pa.table({"id": [1, 2], "text": ["a", "b"]})
    columns = tw.convert({name: table[name] for name in table.column_names}, "numpy")
    assert (columns["id"].tolist(), columns["text"].to_pylist()) == ([1, 2], ["a", "b"])
    with pytest.raises(tw.UnsupportedError, match=r"column 'text'.*Encode"):
        tw.as_tensor(table)


def test_a_batch_that_jax_cannot_hold_comes_in_numpy():
    with jax_values.x64(False):
        requests = [
            {"x": jax_values.make(np.ones((1, n), "f4")), "ids": np.ones((1, n), "i8")} for n in (2, 3)
        ]
        batch = tw.serving.collate(requests, mask_dtype="int64")
        assert isinstance(batch.inputs["x"], jax_values.TYPE)
        assert (batch.inputs["ids"].dtype, batch.mask.tolist()) == (np.int64, [[1, 1, 0], [1, 1, 1]])
        assert tw.serving.split(batch.mask, batch)[0].dtype == np.int64


def test_a_prng_key_in_a_container_is_left_alone():
    key = jax_values.jax.random.key(0)
    assert tw.convert({"key": key}, "numpy")["key"] is key


@pytest.mark.parametrize("name", OTHERS)
def test_a_list_of_a_frameworks_tensors_is_read_by_its_backend(name):
    rows = [sample("int64", (2, 3), seed) + 2**60 for seed in range(2)]
    assert_same(tw.as_tensor([OTHERS[name].make(row) for row in rows]).numpy(), np.stack(rows))
    with pytest.raises(tw.UnsupportedError, match="1 null"):
        tw.as_tensor([pa.array([1, None])])
