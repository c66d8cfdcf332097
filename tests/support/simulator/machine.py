"""Two simulated GPUs. They check what CUDA checks, and make every race go the wrong way.

Work on a stream runs only when something waits for it, so a consumer that is not ordered reads stale data
every time. Device memory is protected, so the host crashes if it reads there.
"""

import ctypes
import mmap
import threading
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass

DEVICES, CAPACITY = 2, 1 << 30

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.mprotect.argtypes = _libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class Fault(Exception):
    """What a real GPU would answer with an error, or with undefined behaviour."""


class Block:
    """An allocation. Its addresses are never reused, and it ends near a page that is never readable."""

    def __init__(self, size, device):
        self.size, self.device, self.freed = size, device, False
        self.reached_by = [device]
        padded = -(-size // 256) * 256
        self.length = -(-padded // mmap.PAGESIZE) * mmap.PAGESIZE
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self.pages = _libc.mmap(None, self.length + mmap.PAGESIZE, 0, flags, -1, 0)
        self.address = self.pages + self.length - padded
        with self.opened():
            ctypes.memset(self.address, 0xA5, min(size, 1 << 24))

    @contextmanager
    def opened(self):
        if self.freed:
            raise Fault(f"the memory at {self.address:#x} was freed while a stream still had work on it")
        _libc.mprotect(self.pages, self.length, mmap.PROT_READ | mmap.PROT_WRITE)
        try:
            yield
        finally:
            _libc.mprotect(self.pages, self.length, 0)

    def free(self):
        self.freed = True
        _libc.madvise(self.pages, self.length, mmap.MADV_DONTNEED)


@dataclass
class Capture:
    mode: int
    thread: int
    is_valid: bool = True


class Queue:
    """A stream."""

    def __init__(self, device):
        self.device, self.pending, self.done, self.paused = device, deque(), 0, False
        self.capture = None

    def mark(self):
        return self, self.done + len(self.pending)


class Machine:
    def __init__(self):
        self.lock = threading.Condition()
        self.streams = {}
        self.defaults = [Queue(device) for device in range(DEVICES)]
        self.queues = list(self.defaults)
        self.blocks = {}
        self.pinned = {}
        self.faults = []
        self.errors = {}  # the status with which a function fails, by its name
        self.architecture, self.has_pools, self.has_peers = 90, True, True

    def block_at(self, address, size=1):
        for block in reversed(self.blocks.values()):
            if block.address <= address and address + size <= block.address + block.size:
                return block
        raise Fault(f"{size} bytes at {address:#x} are not in a live allocation")

    def is_pinned(self, address, size=1):
        return any(start <= address and address + size <= start + n for start, n in self.pinned.items())

    def allocate(self, size, device):
        """None if the device is full."""
        if size + self.in_use(device) > CAPACITY:
            return None
        block = Block(size, device)
        self.blocks[block.address] = block
        return block

    def in_use(self, device):
        return sum(each.size for each in self.blocks.values() if each.device == device and not each.freed)

    def free(self, block):
        block.free()
        del self.blocks[block.address]

    def is_blocked(self, marks):
        """Runs the work up to these marks, as far as no paused stream is in the way."""
        for queue, count in marks:
            while queue.done < count:
                step = queue.pending[0]
                if queue.paused or (isinstance(step, list) and self.is_blocked(step)):
                    return True
                queue.pending.popleft()
                queue.done += 1
                try:
                    if callable(step):
                        step()
                except Fault as fault:
                    self.faults.append(str(fault))
        return False

    def finish(self, marks):
        if not self.lock.wait_for(lambda: not self.is_blocked(marks), timeout=20):
            raise Fault("the host waits for a stream that is paused")

    def everything(self, device=None):
        self.queues = [
            q for q in self.queues if q.pending or q in self.defaults or q in self.streams.values()
        ]
        return [queue.mark() for queue in self.queues if device in (None, queue.device)]
