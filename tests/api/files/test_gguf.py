"""GGUF files that the gguf package wrote, against what it reads from them."""

import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

import tensorway as tw

from support.surgery import convert, inspect
from support.systems import is_mapped

KINDS = gguf.GGMLQuantizationType
VALUES = np.random.default_rng(0).standard_normal((3, 512), np.float32)


def write(tensors, path="x.gguf", **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_token_list(["a", "bé"])
    writer.add_token_scores([0.5, 1.0])
    writer.add_array("nested", [[1], [2, 3]])
    writer.add_block_count(2)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path).read_bytes()


def write_mixed():
    return write({"q": (gguf.quantize(VALUES, KINDS.Q8_0), KINDS.Q8_0), "norm": (VALUES[0], None)})


@pytest.mark.parametrize("order", gguf.GGUFEndian)
def test_plain_tensors(order):
    arrays = {dtype: (10 * VALUES).astype(dtype) for dtype in ("f2", "f4", "f8", "i1", "i2", "i4", "i8")}
    write({name: (each.copy(), None) for name, each in arrays.items()}, endianess=order)
    for name, found in tw.load("x.gguf", "numpy").items():
        np.testing.assert_array_equal(found, arrays.pop(name), strict=True)
    assert not arrays


def test_bfloat16():
    write({"w": (gguf.quantize(VALUES, KINDS.BF16), KINDS.BF16)})
    np.testing.assert_array_equal(
        tw.load("x.gguf", "numpy")["w"], VALUES.astype(tw.bfloat16.numpy), strict=True
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_block_type_is_decoded_as_the_package_does(monkeypatch):
    monkeypatch.setattr("tensorway._files.pieces.ELEMENTS", 1024)
    random, tensors = np.random.default_rng(0), {}
    for kind in set(gguf.quants._type_traits) - {KINDS.BF16}:
        shape = gguf.quant_shape_to_byte_shape((2, 3, 256), kind)
        tensors[kind.name] = random.integers(0, 256, shape, np.uint8), kind
    write(tensors)
    expected = {
        each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader("x.gguf").tensors
    }
    assert convert("x.gguf x.safetensors --dequantize")["dequantized"] == len(tensors) > 20
    np.testing.assert_equal(load_file("x.safetensors"), expected)
    np.testing.assert_equal(tw.load("x.gguf", "numpy", dequantize=True), expected)


def test_inspect_and_compare_see_the_weights_shape_and_values():
    write_mixed()
    found = inspect(Path("x.gguf").rename("sha256-0f3a"))
    assert found["tensors"][0] == {"name": "q", "dtype": "Q8_0", "shape": [3, 512], "nbytes": 3 * 16 * 34}
    assert found["metadata"] == {"general.architecture": "llama", "llama.block_count": "2"}
    assert "tokenizer.ggml.tokens" in found["left_out"]
    assert tw.compare({"q": VALUES, "norm": VALUES[0]}, "sha256-0f3a", atol=0.02).ok
    assert not tw.compare({"q": VALUES, "norm": VALUES[0]}, "sha256-0f3a").ok


def test_blocks_never_pass_for_values():
    write_mixed()
    blocks = gguf.GGUFReader("x.gguf").tensors[0].data
    with pytest.warns(UserWarning, match="uint8 bytes.*dequantize=True"):
        np.testing.assert_array_equal(tw.load("x.gguf", "numpy")["q"], blocks, strict=True)
    assert "decoded for the cast" in convert("x.gguf x.safetensors --dtype float16")["notes"][-1]
    np.testing.assert_array_equal(
        load_file("x.safetensors")["q"], gguf.dequantize(blocks, KINDS.Q8_0).astype("f2")
    )


def test_an_unknown_type_does_not_block_the_others():
    known = struct.pack("<QQI", 512, 3, KINDS.Q8_0)
    Path("x.gguf").write_bytes(write_mixed().replace(known, struct.pack("<QQI", 512, 3, 999)))
    with pytest.warns(UserWarning, match="skipped 'q'.*999"):
        assert list(tw.load("x.gguf")) == ["norm"]


def test_a_cut_file_or_a_false_count_is_refused():
    whole = write_mixed()
    damaged = [whole[:length] for length in (*range(4, 330, 7), len(whole) - 1)]
    for kind in (gguf.GGUFValueType.STRING, gguf.GGUFValueType.FLOAT32):
        damaged.append(whole.replace(struct.pack("<IQ", kind, 2), struct.pack("<IQ", kind, 2**60)))
    for data in [*damaged, whole[:8] + struct.pack("<Q", 2**60) + whole[16:]]:
        Path("x.gguf").write_bytes(data)
        with pytest.raises(tw.FileError, match="truncated"):
            tw.load("x.gguf", dequantize=True)
        assert not is_mapped("x.gguf")
