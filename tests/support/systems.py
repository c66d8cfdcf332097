"""Asks each system in its own way, and marks the tests of what docs/platforms.md says that one lacks."""

import ctypes
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

WINDOWS = sys.platform == "win32"
WINE = WINDOWS and hasattr(ctypes.WinDLL("ntdll"), "wine_get_version")


def _makes_links():
    """Windows lets only some accounts, and Wine 8 reports success but makes none."""
    with tempfile.TemporaryDirectory() as folder, suppress(OSError):
        os.symlink("target", Path(folder, "link"))
        return Path(folder, "link").is_symlink()
    return False


needs_pool = pytest.mark.skipif(sys.platform != "linux", reason="a SharedPool needs Linux")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc or namespaces")
needs_fork = pytest.mark.skipif(WINDOWS, reason="Windows has no fork")
needs_posix_files = pytest.mark.skipif(WINDOWS, reason="Windows has no owners, modes, FIFOs or ptys")
needs_holes = pytest.mark.skipif(WINDOWS, reason="Windows fills a file that is made longer with zeros")
needs_links = pytest.mark.skipif(WINDOWS and not _makes_links(), reason="cannot make symbolic links")

if WINDOWS:
    import _winapi

    _kernel32, _PROCESS = ctypes.WinDLL("kernel32"), ctypes.c_void_p(-1)


def is_mapped(path):
    path = os.path.abspath(path)
    if WINDOWS:  # a mapping holds its file open, so nobody else can have the file alone
        try:
            _winapi.CloseHandle(_winapi.CreateFile(path, _winapi.GENERIC_READ, 0, 0, 3, 0, 0))
        except PermissionError:
            return True
        return False
    if sys.platform == "darwin":
        return path in subprocess.check_output(["lsof", "-p", str(os.getpid())], text=True)
    return path in Path("/proc/self/maps").read_text()


def descriptors():
    found = set()
    for each in range(1024):
        with suppress(OSError):
            os.fstat(each)
            found.add(each)
    return found


@contextmanager
def no_descriptor_left():
    with ExitStack() as undo:
        if WINDOWS:
            with suppress(OSError):
                while True:
                    undo.callback(os.close, os.dup(2))
        else:
            import resource

            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            undo.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        yield


@contextmanager
def on_one_cpu():
    """Gives the number of CPUs that were allowed before."""
    with ExitStack() as undo:
        if WINDOWS:
            mask, every = ctypes.c_size_t(), ctypes.c_size_t()
            assert _kernel32.GetProcessAffinityMask(_PROCESS, ctypes.byref(mask), ctypes.byref(every))
            undo.callback(_kernel32.SetProcessAffinityMask, _PROCESS, mask)
            assert _kernel32.SetProcessAffinityMask(_PROCESS, ctypes.c_size_t(mask.value & -mask.value))
            yield mask.value.bit_count()
        else:
            allowed = os.sched_getaffinity(0)
            undo.callback(os.sched_setaffinity, 0, allowed)
            os.sched_setaffinity(0, [min(allowed)])
            yield len(allowed)


# Code for a fresh interpreter, each on one line. peak() is the most memory that it has held, in KiB.
if WINDOWS:
    PEAK = (
        "import ctypes; peak = lambda c=(ctypes.c_size_t * 9)(): ctypes.windll.psapi.GetProcessMemoryInfo("
        "ctypes.c_void_p(-1), c, 72) and c[1] // 1024"
    )
    FORBID = (
        "import ctypes; forbid = lambda at, size: ctypes.windll.kernel32.VirtualProtect("
        "ctypes.c_void_p(at), size, 1, ctypes.byref(ctypes.c_uint32()))"
    )
else:
    PEAK = "peak = lambda: int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    FORBID = "import ctypes; forbid = lambda at, n: not ctypes.CDLL(None).mprotect(ctypes.c_void_p(at), n, 0)"
if sys.platform == "darwin":
    PEAK = "import resource; peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024"
