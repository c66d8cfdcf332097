"""A detector's padded, quantized output from an NPU, turned into a float PyTorch tensor in one pass."""

import tensorway as tw

# Three anchors on an 80×80 grid. Each has 85 int8 values, in a row that is padded to 128 bytes.
INFO = tw.TensorInfo.create_nd(
    [1, 3, 80, 80, 85],
    "int8",
    stride=[2457600, 819200, 10240, 128, 1],
    quant=tw.Quant(1 / 256, zero_point=-128),
)


def run_npu():
    """The output buffer: all scores are zero, but for anchor 1 at row 20, column 30."""
    buffer = bytearray([0x80]) * INFO.mem_size
    buffer[819200 + 20 * 10240 + 30 * 128 + 4] = 96
    return buffer


def main():
    output = tw.Tensor.from_buffer(INFO, run_npu())
    with tw.trace_copies() as copies:
        values = tw.convert(output, "torch", dtype="float32")
    print(f"{output}\nbecame {values.dtype}{list(values.shape)} in {len(copies)} pass")

    confidence = values[0, ..., 4]
    for anchor, row, column in (confidence > 0.5).nonzero().tolist():
        print(f"anchor {anchor}, row {row}, column {column}: {confidence[anchor, row, column]}")


if __name__ == "__main__":
    main()
