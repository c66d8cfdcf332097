"""OpenVINO: its tensors, and its models on the CPU."""

from tensorway.adapters.openvino.backend import BACKEND
from tensorway.adapters.openvino.loading import RUNTIME

__all__ = ["BACKEND", "RUNTIME"]
