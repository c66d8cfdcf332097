"""Streams and memory by the driver's own means, and each framework's way to them. Real or simulated."""

import ctypes
import threading
from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest
from cuda.bindings import driver as cu

import tensorway as tw

from support import simulator


def call(function, *arguments):
    status, *results = function(*arguments)
    assert not status, (function.__name__, status, simulator.machine.faults)
    return results[0] if results else None


def is_simulated():
    return simulator.is_installed()


def there(array):
    return tw.as_tensor(array).to("cuda")


class Stream:
    """Non-blocking, so that nothing orders it by itself."""

    def __init__(self):
        self.ptr = int(call(cu.cuStreamCreate, 1))

    def __cuda_stream__(self):
        return 0, self.ptr

    def __del__(self):
        cu.cuStreamDestroy(self.ptr)


class Memory:
    def __init__(self, size):
        self.address = int(call(cu.cuMemAlloc, size))

    def free(self):
        call(cu.cuMemFree, self.address)


@cache
def _scratch():
    return Memory(1 << 30)


def stall(stream):
    """Holds the stream's next work up for a millisecond or more. A simulated one is always late."""
    for _ in range(0 if is_simulated() else 4):
        call(cu.cuMemsetD8Async, _scratch().address, 0, 1 << 30, stream)


def fill(address, byte, size, stream):
    call(cu.cuMemsetD8Async, address, byte, size, stream)


def finish(stream):
    call(cu.cuStreamSynchronize, stream)


def read(address, size, stream):
    """As a kernel on that stream would see it."""
    data = np.zeros(size, np.uint8)
    call(cu.cuMemcpyDtoHAsync, data.ctypes.data, address, size, stream)
    finish(stream)
    return data


@contextmanager
def paused(stream):
    """No later work on the stream runs until the block ends."""
    if is_simulated():
        queue = simulator.machine.streams[stream]
        queue.pending.append(None)
        queue.paused = True
        try:
            yield
        finally:
            with simulator.machine.lock:
                queue.paused = False
                simulator.machine.lock.notify_all()
        return
    flag = ctypes.c_uint32.from_address(int(call(cu.cuMemHostAlloc, 4, cu.CU_MEMHOSTALLOC_DEVICEMAP)))
    flag.value = 0
    call(cu.cuStreamWaitValue32, stream, ctypes.addressof(flag), cu.cuuint32_t(1), 0)
    # A call that waits for the whole device must fail the test, not hang it.
    timer = threading.Timer(10, setattr, (flag, "value", 1))
    timer.start()
    try:
        yield
        assert not flag.value, "something waited for the paused stream"
    finally:
        timer.cancel()
        flag.value = 1


@contextmanager
def capturing(stream, mode="GLOBAL"):
    """Captures a graph on the stream, and fails if anything has spoiled it by the end of the block."""
    call(cu.cuStreamBeginCapture, stream, getattr(cu.CUstreamCaptureMode, f"CU_STREAM_CAPTURE_MODE_{mode}"))
    try:
        yield
    finally:
        status, _ = cu.cuStreamEndCapture(stream)
    assert not status, "the capture was spoiled"


def simulated_machine():
    """For a test that needs another GPU than the one at hand."""
    if not is_simulated():
        pytest.skip("only the simulator can be that GPU")
    return simulator.machine


class Torch:
    name = "torch"

    def __init__(self):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("PyTorch has no GPU")
        self.torch = torch

    def stream(self):
        stream = self.torch.cuda.Stream()
        return stream, stream.cuda_stream

    def adopt_stream(self, handle):
        return self.torch.cuda.ExternalStream(handle)

    def on(self, stream):
        return self.torch.cuda.stream(stream)

    def empty(self, size):
        return self.torch.empty(size, dtype=self.torch.uint8, device="cuda")

    def address(self, value):
        return value.data_ptr()

    def release_cache(self):
        self.torch.cuda.empty_cache()


class Cupy:
    name = "cupy"

    def __init__(self):
        import cupy

        self.cupy = cupy

    def stream(self):
        stream = self.cupy.cuda.Stream(non_blocking=True)
        return stream, stream.ptr

    def adopt_stream(self, handle):
        return self.cupy.cuda.ExternalStream(handle)

    def on(self, stream):
        return stream

    def empty(self, size):
        return self.cupy.empty(size, np.uint8)

    def address(self, value):
        return value.data.ptr

    def release_cache(self):
        if not is_simulated():
            self.cupy.get_default_memory_pool().free_all_blocks()


FRAMEWORKS = {"torch": Torch, "cupy": Cupy}


def require(name, request):
    """Skips the test unless that backend can hold CUDA memory here."""
    if name in FRAMEWORKS:
        FRAMEWORKS[name]()
    elif name != "tensorway":
        request.getfixturevalue(f"{name}_on_cuda")
