"""A toy tensor library: dense elements in a buffer of bytes."""

import struct
from math import prod


class Buffer:
    def __init__(self, data, shape, code):
        """`code` is the struct module's for one element."""
        self.data, self.shape, self.code = data, tuple(shape), code

    def flat(self):
        return list(struct.unpack(f"{prod(self.shape)}{self.code}", self.data))
