import struct
import zlib

import numpy as np
import pytest

import tensorway as tw
from tensorway import Quant, Tensor, TensorInfo

from support import ROOT, run_python

STORED = ROOT / "tests/core/stored/format-1.block"
STORED_INFO = TensorInfo.create_nd(
    (2, 3), "int8", (8, 1), layout="NC", quant=Quant([0.5, 0.1], [1, -2], axis=0)
)
INFOS = [
    STORED_INFO,
    TensorInfo.create_nd((), "complex128"),
    TensorInfo.create_nd((0, 3), "bool"),
    TensorInfo.create_nd((3, 3), "int4", quant=Quant(0.25, -1)),
    TensorInfo.create_nd((2, 3), "float32", (-16, 4)),
    TensorInfo.create_yuv(2, 6, 4, "YUV444SP", pitch=8),
    TensorInfo.create_packed([20], "bfloat16", "NC1HWC0", expand_dims="1011", c0=8),
]


@pytest.mark.parametrize("info", INFOS, ids=repr)
def test_a_block_opens_whole_and_without_a_copy(info):
    tensor = Tensor.create_following(info)
    tensor.set_data(np.ones(info.storage_shape, info.dtype.numpy))
    assert (tensor.buffer.address % 64, (tensor.buffer.size - info.mem_size) % 64) == (0, 0)
    block = bytearray(tensor.buffer) + bytes(100)  # shared memory comes in whole pages
    opened = Tensor.from_following(block)
    assert (opened.info, opened.tolist(), bytes(opened.buffer)) == (
        info,
        tensor.tolist(),
        bytes(tensor.buffer),
    )
    opened.set_zero()
    assert not Tensor.from_following(block).to_format("ND").numpy().any()
    assert Tensor.from_following(bytes(block)).readonly


def test_what_format_1_stored_opens_in_another_process():
    tensor = Tensor.from_following(STORED.read_bytes())
    assert (tensor.info, tensor.tolist()) == (STORED_INFO, [[1, 2, 3], [-4, -5, -6]])
    code = f"""
        import mmap, tensorway as tw
        with open({str(STORED)!r}, "rb") as file:
            print(tw.Tensor.from_following(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)).tolist())
    """
    assert run_python(code) == "[[1, 2, 3], [-4, -5, -6]]"


def test_the_bytes_are_as_documented():
    body = struct.pack("<QQQIiH5Bx", 128, 16, 0, 2, 0, 3, 2, 2, 2, 2, 0)
    body += struct.pack("<4q2d2i", 2, 3, 8, 1, 0.5, 0.1, 1, -2) + b"NCND"
    body = body.ljust(112, b"\0")
    header = b"\x89TWAY\r\n\x1a" + struct.pack("<II", 1, zlib.crc32(body)) + body
    assert bytes(Tensor.create_following(STORED_INFO).buffer) == header + bytes(16)


def test_every_cut_and_every_flipped_header_bit_is_refused():
    block = STORED.read_bytes()
    for length in range(len(block)):
        with pytest.raises(tw.ExchangeError, match=r"cut short|not a following block"):
            Tensor.from_following(block[:length])
    for bit in range(128 * 8):
        damaged = bytearray(block)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(tw.ExchangeError):
            Tensor.from_following(damaged)


@pytest.mark.parametrize(
    ("offset", "code", "value", "words"),
    [
        (8, "I", 2, "newer"),
        (16, "Q", 2**63, "impossible"),
        (24, "Q", 2**64 - 1, "cut short"),
        (24, "Q", 8, "not that of"),
        (32, "Q", 16, "c0"),
        (40, "I", 2**32 - 1, "impossible"),
        (44, "i", 7, "axis 7"),
        (48, "H", 99, "unknown dtype"),
        (64, "q", -1, "negative"),
        (64, "q", 2**62, "overflow"),
        (72, "q", 0, "overlap"),
        (72, "q", 1000, "not that of"),
        (88, "d", float("nan"), "scale"),
        (112, "B", 0xFF, "layout"),
    ],
)
def test_a_right_checksum_earns_no_trust(offset, code, value, words):
    block = bytearray(STORED.read_bytes())
    struct.pack_into(f"<{code}", block, offset, value)
    struct.pack_into("<I", block, 12, zlib.crc32(block[16:128]))
    with pytest.raises(tw.ExchangeError, match=words):
        Tensor.from_following(block)


def test_an_empty_block_with_a_vast_axis_costs_nothing():
    block = bytes(Tensor.create_following(TensorInfo.create_nd((0, 2**57), "bool")).buffer)
    tensor = Tensor.from_following(block)
    assert tensor.clone().shape == (0, 2**57)
    with pytest.raises(tw.ArgumentError, match="overflow"):
        tensor.astype("complex128")
