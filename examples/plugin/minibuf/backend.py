"""minibuf's backend. tensorway imports it when it first meets a Buffer, or the name "minibuf"."""

import tensorway as tw

from . import Buffer

CODES = {tw.bool: "?", tw.uint8: "B", tw.int8: "b", tw.int32: "i", tw.int64: "q", tw.float32: "f"}
DTYPES = {code: dtype for dtype, code in CODES.items()}


class MinibufBackend:
    name = "minibuf"
    dtypes = tuple(CODES)
    refuses = ("not_dense",)  # a memoryview can be unaligned, and stays read-only

    def owns(self, value):
        return isinstance(value, Buffer)

    def to_tensor(self, value):
        info = tw.TensorInfo.create_nd(value.shape, DTYPES[value.code])
        return tw.Tensor.from_buffer(info, value.data)

    def from_tensor(self, tensor):
        data = memoryview(tensor.reshape(-1).reshape([tensor.nbytes], "uint8"))  # it keeps the memory alive
        return Buffer(data, tensor.shape, CODES[tensor.dtype])
