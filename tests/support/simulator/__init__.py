"""The part of CUDA's driver API that tensorway and its tests call, on simulated GPUs.

The real cuda-bindings loads it in place of libcuda, so every call is marshalled as it would be for a GPU.
It shows the logic to be right by CUDA's documented rules. It shows nothing about a real driver or its speed.
"""

import ctypes
import itertools
import struct
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import ExitStack
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint64
from importlib.resources import files
from pathlib import Path

from support.simulator.machine import CAPACITY, DEVICES, Capture, Fault, Machine, Queue

INVALID_VALUE, OUT_OF_MEMORY, NOT_READY, NOT_SUPPORTED = 1, 2, 600, 801
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED = 900, 901
_GLOBAL, _RELAXED = 0, 2  # capture modes
_CONTEXTS = 0xC0000  # a context's handle is this plus its device

machine = Machine()
_FUNCTIONS = {}
_handles = itertools.count(0x100000, 16)
_events, _pools, _libraries, _kernels, _active = {}, {}, {}, {}, set()
_names = {}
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
    """cuda.core refuses a driver that lacks a function, so those that are not simulated exist and fault."""

    def missing():
        raise Fault("it is not simulated")

    if name.decode() not in _FUNCTIONS:
        missing.__name__ = name.decode()
        _api("")(missing)
    return ctypes.cast(_FUNCTIONS[name.decode()], ctypes.c_void_p).value


class _Refusal(Exception):
    """An error that CUDA documents, and that a caller may handle. It holds the status."""


def _api(signature):
    """p is a pointer, a handle or a size, i an int, u an unsigned and s a string."""
    kinds = [{"p": c_size_t, "i": c_int, "u": c_uint, "s": c_char_p}[letter] for letter in signature]

    def define(function):
        def call(*arguments, is_finalizing=sys.is_finalizing):
            if is_finalizing():  # cuda.core destroys what is left
                return 0
            with machine.lock:
                try:
                    return machine.errors.get(function.__name__) or function(*arguments) or 0
                except _Refusal as refusal:
                    return refusal.args[0]
                except Exception:
                    machine.faults.append(f"{function.__name__}: {traceback.format_exc()}")
                    return INVALID_VALUE

        _FUNCTIONS[function.__name__] = ctypes.CFUNCTYPE(c_int, *kinds)(call)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_FUNCTIONS[function.__name__]))  # it outlives this module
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


def _spoil(queues):
    """A call that conflicts with captures fails, and so do they."""
    if captures := [each.capture for each in queues if each.capture]:
        for capture in captures:
            capture.is_valid = False
        raise _Refusal(CAPTURE_UNSUPPORTED)


def _unsafe_in_captures():
    """The rule of cuThreadExchangeStreamCaptureMode, for a call that is no part of any capture."""
    mode = getattr(_thread, "mode", _GLOBAL)
    _spoil(
        queue
        for queue in machine.queues
        if queue.capture and _RELAXED not in (mode, queue.capture.mode)
        if queue.capture.thread == threading.get_ident() or mode == queue.capture.mode == _GLOBAL
    )


def _enqueue(stream, blocks, work):
    def step():
        with ExitStack() as stack:
            for block in set(blocks):
                stack.enter_context(block.opened())
            work()

    _queue(stream).pending.append(step)


def _local(address, size=1):
    block = machine.block_at(address, size)
    if _current() not in block.reached_by:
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
    _give(
        out,
        {75: machine.architecture // 10, 76: machine.architecture % 10, 115: machine.has_pools}[attribute],
        c_int,
    )


@_api("pii")
def cuDeviceCanAccessPeer(out, device, peer):
    _give(out, machine.has_peers and device != peer, c_int)


@_api("ip")
def cuGetErrorName(status, out):
    from cuda.bindings.driver import CUresult

    name = _names.setdefault(status, ctypes.create_string_buffer(CUresult(status).name.encode()))
    _give(out, ctypes.addressof(name))


@_api("ip")
def cuGetErrorString(status, out):
    cuGetErrorName(status, out)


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
def cuCtxGetCurrent(out):
    _give(out, _CONTEXTS + _current() if getattr(_thread, "contexts", None) else 0)


@_api("p")
def cuCtxSetCurrent(context):
    _thread.contexts = getattr(_thread, "contexts", [])[:-1] + [context - _CONTEXTS] * bool(context)


@_api("p")
def cuCtxGetDevice(out):
    _give(out, _current(), c_int)


# Captures. The work that they would record is not simulated, only what spoils them.


@_api("p")
def cuThreadExchangeStreamCaptureMode(mode):
    given = c_int.from_address(mode)
    given.value, _thread.mode = getattr(_thread, "mode", _GLOBAL), given.value


@_api("pi")
def cuStreamBeginCapture(stream, mode):
    _queue(stream).capture = Capture(mode, threading.get_ident())


@_api("pp")
def cuStreamIsCapturing(stream, out):
    capture = _queue(stream).capture
    _give(out, 0 if capture is None else 1 if capture.is_valid else 2, c_int)


@_api("pp")
def cuStreamEndCapture(stream, graph):
    capture, _queue(stream).capture = _queue(stream).capture, None
    return 0 if capture.is_valid else CAPTURE_INVALIDATED


# Streams and events


@_api("pu")
def cuStreamCreate(out, flags):
    machine.queues.append(Queue(_current()))
    _new(out, machine.streams, machine.queues[-1])


@_api("pui")
def cuStreamCreateWithPriority(out, flags, priority):
    cuStreamCreate(out, flags)


@_api("pp")
def cuCtxGetStreamPriorityRange(least, greatest):
    _give(least, 0, c_int)
    _give(greatest, -5, c_int)


@_api("pp")
def cuStreamGetCtx(stream, out):
    _give(out, _CONTEXTS + (_current() if stream < 3 else machine.streams[stream].device))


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
    _spoil([_queue(stream)])  # in CUDA, the first query of such an event does that
    _record(event, _current(), [_queue(stream).mark()])


@_api("pp")
def cuCtxRecordEvent(context, event):
    _spoil(each for each in machine.queues if each.device == context - _CONTEXTS)
    _record(event, context - _CONTEXTS, machine.everything(context - _CONTEXTS))


@_api("ppu")
def cuStreamWaitEvent(stream, event, flags):
    _queue(stream).pending.append(_events[event][1])


@_api("p")
def cuEventQuery(event):
    _unsafe_in_captures()
    return NOT_READY if machine.is_blocked(_events[event][1]) else 0


@_api("p")
def cuEventSynchronize(event):
    _unsafe_in_captures()
    machine.finish(_events[event][1])


# Memory


@_api("pp")
def cuMemPoolCreate(out, properties):
    kind, _, place, device = struct.unpack("4i", ctypes.string_at(properties, 16))
    assert (kind, place) == (1, 1)
    if not machine.has_pools:
        return NOT_SUPPORTED
    _new(out, _pools, [device])  # and then the peers that may reach it
    return 0


@_api("p")
def cuMemPoolDestroy(pool):
    pass


@_api("ppp")
def cuMemPoolSetAccess(pool, descriptions, count):
    for place, peer, access in struct.iter_unpack("3i", ctypes.string_at(descriptions, 12 * count)):
        assert (place, bool(access and not machine.has_peers)) == (1, False)
        _pools[pool][1:] = [each for each in _pools[pool][1:] if each != peer] + [peer] * (access == 3)


@_api("ppp")
def cuMemPoolGetAccess(out, pool, location):
    _give(out, 3 * (c_int.from_address(location + 4).value in _pools[pool]), c_int)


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
    assert _queue(stream).device == _pools[pool][0]
    if status := cuMemAlloc(out, size):
        return status
    machine.blocks[c_uint64.from_address(out).value].reached_by = _pools[pool]
    return 0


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
    if not machine.has_pools:
        return NOT_SUPPORTED
    _spoil([queue])  # a capture frees only what it allocated
    _unsafe_in_captures()
    queue.pending.append(lambda: machine.free(block))
    machine.is_blocked([queue.mark()])  # as early as CUDA may
    return 0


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


@_api("ppppuppu")
def cuLibraryLoadData(out, image, *options):
    assert ctypes.string_at(image, 4) == b"\x7fELF"
    _new(out, _libraries, None)


@_api("p")
def cuLibraryUnload(library):
    del _libraries[library]


@_api("pps")
def cuLibraryGetKernel(out, library, name):
    _new(out, _kernels, (library, [int(each) for each in name.split(b"_")[2:]]))


@_api("puuuuuuuppp")
def cuLaunchKernel(function, blocks, y, z, threads, threads_y, threads_z, shared, stream, parameters, extra):
    library, variant = _kernels[function]
    assert (library in _libraries, y, z, threads_y, threads_z) == (True, 1, 1, 1, 1)
    assert blocks
    assert 0 < threads <= 1024
    job = ctypes.string_at(c_size_t.from_address(parameters).value, _library.job_size(variant[6]))

    def work():
        (c_int * 8).in_dll(_library, "variant")[:] = variant
        _library.launch(job, blocks, threads)

    _enqueue(stream, [_local(address) for address in struct.unpack_from("8Q", job) if address], work)
