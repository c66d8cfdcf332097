"""LiteRT: its .tflite models on the CPU. It takes and gives NumPy arrays, so it needs no backend."""

from tensorway.adapters.litert.loading import RUNTIME

__all__ = ["RUNTIME"]
