"""Stand-ins for CuPy's streams and allocator, which need a real driver. Its arrays stay real."""

import threading

import cupy
from cuda.bindings import driver as cu

from support import gpu
from support.simulator.machine import DEVICES


class _State(threading.local):
    def __init__(self):
        self.streams = [_Stream(0)]
        self.devices = [0]


class _Stream:
    def __init__(self, ptr, keeper=None):
        self.ptr, self.keeper = ptr, keeper

    def __enter__(self):
        _state.streams.append(self)
        return self

    def __exit__(self, *error):
        _state.streams.pop()


class _ExternalStream(_Stream):
    pass


def _stream(non_blocking):
    stream = gpu.Stream()
    return _Stream(stream.ptr, stream)


class _Device:
    def __init__(self, index):
        self.index = index

    def __enter__(self):
        _state.devices.append(self.index)

    def __exit__(self, *error):
        _state.devices.pop()


class _Allocation:
    """As in CuPy's pool, a block may be reused at once on the stream that allocated it."""

    def __init__(self, size):
        self.stream, self.context = (
            _state.streams[-1],
            gpu.call(cu.cuDevicePrimaryCtxRetain, _state.devices[-1]),
        )
        gpu.call(cu.cuCtxPushCurrent, self.context)
        status, self.pointer = cu.cuMemAlloc(max(size, 1))
        gpu.call(cu.cuCtxPopCurrent)
        if status:
            raise cupy.cuda.memory.OutOfMemoryError(size, 0, 0)

    def __del__(self):
        if self.pointer and cu.cuCtxPushCurrent:
            cu.cuCtxPushCurrent(self.context)
            cu.cuMemFreeAsync(self.pointer, self.stream.ptr)
            cu.cuCtxPopCurrent()


def _allocate(size):
    owner = _Allocation(size)
    return cupy.cuda.MemoryPointer(
        cupy.cuda.UnownedMemory(int(owner.pointer), size, owner, _state.devices[-1]), 0
    )


_state = _State()


def install():
    cupy.cuda.Stream, cupy.cuda.ExternalStream, cupy.cuda.Device = _stream, _ExternalStream, _Device
    cupy.cuda.get_current_stream = lambda index=0: _state.streams[0 if index else -1]
    cupy.cuda.runtime.getDeviceCount = lambda: DEVICES
    cupy.cuda.runtime.getDevice = lambda: _state.devices[-1]
    cupy.cuda.set_allocator(_allocate)
