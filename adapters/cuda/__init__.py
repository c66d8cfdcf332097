"""NVIDIA's driver, through cuda-bindings: memory, streams and the kernel, for every framework alike."""

from tensorway.adapters.cuda.driver import open_driver

__all__ = ["open_driver"]
