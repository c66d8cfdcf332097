"""A toy inference engine. A model is JSON, {"weights": rows, "bias": row}, for y = x @ weights + bias."""

import json
import struct

from . import Buffer


class Session:
    def __init__(self, path):
        with open(path, "rb") as file:
            model = json.load(file)
        self.weights, self.bias = model["weights"], model["bias"]
        self.arena = bytearray()

    def infer(self, x):
        """As in many engines, the result lies in memory that the next call overwrites."""
        (count, width), values, size = x.shape, x.flat(), 4 * len(self.bias)
        if len(self.arena) != count * size:
            self.arena = bytearray(count * size)
        for row in range(count):
            features = values[row * width : (row + 1) * width]
            sums = [
                bias
                + sum(value * weights[column] for value, weights in zip(features, self.weights, strict=True))
                for column, bias in enumerate(self.bias)
            ]
            struct.pack_into(f"{len(sums)}f", self.arena, row * size, *sums)
        return Buffer(memoryview(self.arena), (count, len(self.bias)), "f")
