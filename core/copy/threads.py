"""How many threads a large copy may use."""

from contextlib import suppress
from pathlib import Path

from tensorway.core import _native
from tensorway.core.errors import ArgumentError
from tensorway.core.types.shapes import integer

_MAX = 1024
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # cgroup v2, v1


def cpu_quota(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """A container sees all of its host's CPUs, but is throttled beyond this many."""
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = (int(word) for name in names for word in (cgroup / name).read_text().split())
            if quota > 0:
                return min(-(-quota // period), _MAX)
    return _MAX


def set_num_threads(count: int | None) -> None:
    """Sets the most threads that one copy uses. None means the CPUs that the process may use."""
    if count is not None and not 1 <= integer(count, "thread count") <= _MAX:
        raise ArgumentError(f"the thread count must be from 1 to {_MAX}, or None, not {count}")
    _native.set_thread_count(int(count or 0), cpu_quota())


def get_num_threads() -> int:
    return _native.thread_count()


set_num_threads(None)
