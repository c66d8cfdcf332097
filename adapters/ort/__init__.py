"""ONNX Runtime: its OrtValues and its sessions."""

from tensorway.adapters.ort.backend import BACKEND
from tensorway.adapters.ort.loading import RUNTIME

__all__ = ["BACKEND", "RUNTIME"]
