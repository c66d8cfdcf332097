"""NVIDIA's driver, through cuda.core and cuda-bindings: memory, streams and the kernel."""

from tensorway.adapters.cuda.driver import open_driver

__all__ = ["open_driver"]
