"""The part of CUDA's driver API that tensorway and its tests call, on simulated GPUs.

The real cuda-bindings loads it in place of libcuda, so every call is marshalled as it would be for a GPU.
It shows the logic to be right by CUDA's documented rules. It shows nothing about a real driver or its speed.
"""

import ctypes
import itertools
import struct
import subprocess
import tempfile
import threading
import traceback
from contextlib import ExitStack
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint64
from importlib.resources import files
from pathlib import Path

from support.simulator.machine import CAPACITY, DEVICES, Fault, Machine, Queue

INVALID_VALUE, OUT_OF_MEMORY, NOT_READY = 1, 2, 600
_CONTEXTS = 0xC0000  # a context's handle is this plus its device

machine = Machine()
_FUNCTIONS = {}
_handles = itertools.count(0x100000, 16)
_events, _pools, _modules, _kernels, _active = {}, {}, {}, {}, set()
_thread = threading.local()
_library = None


def is_installed():
    return _library is not None


def install():
    """Before the first call into cuda-bindings."""
    global _library
    with tempfile.TemporaryDirectory() as folder:
        includes = [f"-I{files('tensorway.adapters')}/cuda", f"-I{files('tensorway.core')}/native/kernel"]
        # A misaligned access traps, as it does on a GPU.
        flags = "-std=c++17 -O1 -shared -fPIC -ffp-contract=off -fno-strict-aliasing -Wl,-soname,libcuda.so.1"
        flags += " -fsanitize=alignment -fsanitize-undefined-trap-on-error"
        source = Path(__file__).with_name("libcuda.cpp")
        subprocess.run(["g++", *flags.split(), *includes, source, "-o", f"{folder}/libcuda.so.1"], check=True)
        _library = ctypes.CDLL(f"{folder}/libcuda.so.1", ctypes.RTLD_GLOBAL)
    ctypes.c_void_p.in_dll(_library, "find_function").value = ctypes.cast(_find, ctypes.c_void_p).value


@ctypes.CFUNCTYPE(ctypes.c_void_p, c_char_p)
def _find(name):
    return ctypes.cast(_FUNCTIONS.get(name.decode()), ctypes.c_void_p).value


def _api(signature):
    """p is a pointer, a handle or a size, i an int, u an unsigned and s a string."""
    kinds = [{"p": c_size_t, "i": c_int, "u": c_uint, "s": c_char_p}[letter] for letter in signature]

    def define(function):
        def call(*arguments):
            with machine.lock:
                try:
                    return function(*arguments) or 0
                except Exception:
                    machine.faults.append(f"{function.__name__}: {traceback.format_exc()}")
                    return INVALID_VALUE

        _FUNCTIONS[function.__name__] = ctypes.CFUNCTYPE(c_int, *kinds)(call)
        return function

    return define


def _give(pointer, value, kind=c_uint64):
    kind.from_address(pointer).value = value


def _new(pointer, table, value):
    table[handle := next(_handles)] = value
    _give(pointer, handle)


def _current():
    if not getattr(_thread, "contexts", None):
        raise Fault("no context is current")
    return _thread.contexts[-1]


def _queue(handle):
    """Each stream that is made is non-blocking, and the default ones are one."""
    queue = machine.defaults[_current()] if handle < 3 else machine.streams.get(handle)
    if queue is None or queue.device != _current():
        raise Fault(f"the stream {handle:#x} was destroyed, or is another device's")
    return queue


def _enqueue(stream, blocks, work):
    def step():
        with ExitStack() as stack:
            for block in set(blocks):
                stack.enter_context(block.opened())
            work()

    _queue(stream).pending.append(step)


def _local(address, size=1):
    block = machine.block_at(address, size)
    if block.device != _current():
        raise Fault(f"the memory at {address:#x} is another device's")
    return block


# Devices and contexts


@_api("u")
def cuInit(flags):
    pass


@_api("p")
def cuDriverGetVersion(out):
    _give(out, 13000, c_int)


@_api("p")
def cuDeviceGetCount(out):
    _give(out, DEVICES, c_int)


@_api("pi")
def cuDeviceGet(out, index):
    _give(out, range(DEVICES)[index], c_int)


@_api("pii")
def cuDeviceGetAttribute(out, attribute, device):
    _give(out, {75: 9, 76: 0}[attribute], c_int)


@_api("pi")
def cuDevicePrimaryCtxRetain(out, device):
    _active.add(device)
    _give(out, _CONTEXTS + device)


@_api("ipp")
def cuDevicePrimaryCtxGetState(device, flags, active):
    _give(active, device in _active, c_int)


@_api("p")
def cuCtxPushCurrent(context):
    _thread.contexts = [*getattr(_thread, "contexts", ()), context - _CONTEXTS]


@_api("p")
def cuCtxPopCurrent(out):
    _give(out, _CONTEXTS + _thread.contexts.pop())


@_api("p")
def cuThreadExchangeStreamCaptureMode(mode):
    pass


# Streams and events


@_api("pu")
def cuStreamCreate(out, flags):
    machine.queues.append(Queue(_current()))
    _new(out, machine.streams, machine.queues[-1])


@_api("p")
def cuStreamDestroy(stream):
    del machine.streams[stream]


@_api("p")
def cuStreamSynchronize(stream):
    machine.finish([_queue(stream).mark()])


@_api("pu")
def cuEventCreate(out, flags):
    _new(out, _events, [_current(), []])


@_api("p")
def cuEventDestroy(event):
    del _events[event]


def _record(event, device, marks):
    if _events[event][0] != device:
        raise Fault("the event is another device's")
    _events[event][1] = marks


@_api("pp")
def cuEventRecord(event, stream):
    _record(event, _current(), [_queue(stream).mark()])


@_api("pp")
def cuCtxRecordEvent(context, event):
    _record(event, context - _CONTEXTS, machine.everything(context - _CONTEXTS))


@_api("ppu")
def cuStreamWaitEvent(stream, event, flags):
    _queue(stream).pending.append(_events[event][1])


@_api("p")
def cuEventQuery(event):
    return NOT_READY if machine.is_blocked(_events[event][1]) else 0


@_api("p")
def cuEventSynchronize(event):
    machine.finish(_events[event][1])


# Memory


@_api("pp")
def cuMemPoolCreate(out, properties):
    kind, _, place, device = struct.unpack("4i", ctypes.string_at(properties, 16))
    assert (kind, place) == (1, 1)
    _new(out, _pools, device)


@_api("pip")
def cuMemPoolSetAttribute(pool, attribute, value):
    assert pool in _pools


@_api("pp")
def cuMemPoolTrimTo(pool, size):
    assert pool in _pools


@_api("pp")
def cuMemGetInfo(free, total):
    _give(free, CAPACITY - machine.in_use(_current()))
    _give(total, CAPACITY)


@_api("pppp")
def cuMemAllocFromPoolAsync(out, size, pool, stream):
    assert _queue(stream).device == _pools[pool]
    return cuMemAlloc(out, size)


@_api("pp")
def cuMemAlloc(out, size):
    assert size
    if (block := machine.allocate(size, _current())) is None:
        return OUT_OF_MEMORY
    _give(out, block.address)
    return 0


@_api("pp")
def cuMemFreeAsync(address, stream):
    block, queue = machine.blocks[address], _queue(stream)
    queue.pending.append(lambda: machine.free(block))
    machine.is_blocked([queue.mark()])  # as early as CUDA may


@_api("p")
def cuMemFree(address):
    machine.finish(machine.everything(_current()))
    machine.free(machine.blocks[address])


@_api("ppu")
def cuMemHostRegister(address, size, flags):
    _current()
    assert not machine.is_pinned(address)
    machine.pinned[address] = size


@_api("p")
def cuMemHostUnregister(address):
    del machine.pinned[address]


@_api("uppp")
def cuPointerGetAttributes(count, names, outs, address):
    block = next((b for b in machine.blocks.values() if b.address <= address < b.address + b.size), None)
    answers = {2: 2, 9: block.device} if block else {2: int(machine.is_pinned(address)), 9: 0}
    for name, out in zip(
        (c_int * count).from_address(names), (c_size_t * count).from_address(outs), strict=True
    ):
        _give(out, answers[name], c_int)


@_api("pupp")
def cuMemsetD8Async(address, byte, size, stream):
    _enqueue(stream, [_local(address, size)], lambda: ctypes.memset(address, byte & 255, size))


def _copy(to, given, size, stream, blocks):
    # Even ordinary memory is copied late, as it may be where the GPU shares the host's page tables.
    _enqueue(stream, blocks, lambda: ctypes.memmove(to, given, size))


@_api("pppp")
def cuMemcpyHtoDAsync(to, given, size, stream):
    _copy(to, given, size, stream, [_local(to, size)])


@_api("pppp")
def cuMemcpyDtoHAsync(to, given, size, stream):
    _copy(to, given, size, stream, [_local(given, size)])


@_api("pppp")
def cuMemcpyDtoDAsync(to, given, size, stream):
    _copy(to, given, size, stream, [_local(to, size), _local(given, size)])


@_api("pppppp")
def cuMemcpyPeerAsync(to, to_context, given, given_context, size, stream):
    blocks = [machine.block_at(to, size), machine.block_at(given, size)]
    assert [_CONTEXTS + each.device for each in blocks] == [to_context, given_context]
    _copy(to, given, size, stream, blocks)


# Kernels


@_api("pp")
def cuModuleLoadData(out, image):
    assert ctypes.string_at(image, 4) == b"\x7fELF"
    _new(out, _modules, _current())


@_api("pps")
def cuModuleGetFunction(out, module, name):
    _new(out, _kernels, (_modules[module], [int(each) for each in name.split(b"_")[2:]]))


@_api("puuuuuuuppp")
def cuLaunchKernel(function, blocks, y, z, threads, threads_y, threads_z, shared, stream, parameters, extra):
    device, variant = _kernels[function]
    assert (device, y, z, threads_y, threads_z) == (_current(), 1, 1, 1, 1)
    assert blocks
    assert 0 < threads <= 1024
    job = ctypes.string_at(c_size_t.from_address(parameters).value, _library.job_size(variant[6]))

    def work():
        (c_int * 8).in_dll(_library, "variant")[:] = variant
        _library.launch(job, blocks, threads)

    _enqueue(stream, [_local(address) for address in struct.unpack_from("8Q", job) if address], work)
