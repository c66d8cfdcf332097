"""Fuzzes Tensor.from_following. Run it under AddressSanitizer with `make fuzz`."""

import struct
import sys
import tempfile
import zlib
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tensorway"]):
    import tensorway as tw

SEEDS = [
    tw.TensorInfo.create_nd((2, 3), "int8", (8, 1), layout="NC", quant=tw.Quant([1, 2], [1, -2], axis=0)),
    tw.TensorInfo.create_nd((3, 1, 2), "float32", (-16, 8, 4)),
    tw.TensorInfo.create_nd((3, 3), "int4", quant=tw.Quant(0.25)),
    tw.TensorInfo.create_nd((0, 3), "bool"),
    tw.TensorInfo.create_yuv(1, 2, 2, "YUV444SP", pitch=4),
    tw.TensorInfo.create_yuv(2, 2, 2, "NV12"),
    tw.TensorInfo.create_packed([3], "float16", "NC1HWC0", expand_dims="1011", c0=2),
    tw.TensorInfo.create_packed([2, 3], "uint8", "FRACTAL_NZ", c0=2),
    tw.TensorInfo.create_packed([2, 3, 1, 1], "uint2", "FRACTAL_Z", c0=4),
]


def use(block):
    try:
        tensor = tw.Tensor.from_following(block)
    except tw.ExchangeError:
        return
    assert tensor.buffer.size <= len(block)
    # Every element is read and written, so that the sanitizer sees any that lies outside.
    # An empty tensor's other axes may be too long for a wider dtype.
    assert tensor.to_format("ND").astype("complex128" if tensor.size else tensor.dtype).shape == tensor.shape
    tensor.clone().copy_to(tensor)
    tensor.set_zero()
    assert tw.Tensor.from_following(block).info == tensor.info


def test_one(data):
    use(bytearray(data))
    # With the checksum mended, a mutation reaches the checks behind it.
    if len(data) >= 24:
        mended = bytearray(data)
        struct.pack_into("<I", mended, 12, zlib.crc32(data[16 : struct.unpack_from("<Q", data, 16)[0]]))
        use(mended)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, info in enumerate(SEEDS):
            Path(corpus, str(number)).write_bytes(tw.Tensor.create_following(info).buffer)
        atheris.Setup([*sys.argv, corpus], test_one)
        atheris.Fuzz()
