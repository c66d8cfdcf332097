"""How the kernel's time and memory grow with the data, and where a second thread pays. Linux only."""

from pathlib import Path

import numpy as np
from timing import nanoseconds, print_machine, table

import tensorway as tw

# Source shape and dtype, result shape, dtype and labels, for n images.
WORK = {
    "cast": lambda n: ((n, 1000, 1000, 3), "float32", (n, 1000, 1000, 3), "bfloat16", "NHWC"),
    "transpose": lambda n: ((n, 1000, 3000, 1), "float32", (n, 3000, 1000, 1), "float32", "NWHC"),
    "cast and transpose": lambda n: ((n, 1000, 1000, 3), "uint8", (n, 3, 1000, 1000), "float32", "NCHW"),
}


def kib(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def pair(shape, dtype, result_shape, result_dtype, layout):
    source, result = (
        tw.empty(shape, dtype, layout="NHWC"),
        tw.empty(result_shape, result_dtype, layout=layout),
    )
    for tensor in (source, result):
        np.frombuffer(tensor.buffer, np.uint8).fill(1)
    return source, result


def main():
    print_machine()
    rows = []
    for name, work in WORK.items():
        (small, small_out), (large, large_out) = pair(*work(10)), pair(*work(100))
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = kib("VmRSS")
        large.cast_to(large_out)
        extra = kib("VmHWM") - before
        calls = ["small.cast_to(small_out)", "large.cast_to(large_out)"]
        time = nanoseconds(calls, locals().copy(), rounds=7)
        rows.append([name, f"{time[calls[1]] / time[calls[0]]:.1f}×", extra])
    table(
        [
            "work",
            "time for 300 M elements over 30 M",
            f"extra peak memory on {tw.get_num_threads()} threads, KiB",
        ],
        rows,
    )

    rows = []
    for mebibytes in (2, 4, 8, 24):
        names = {
            "tw": tw,
            "a": np.ones(mebibytes * 2**20 // 6 + 1, np.float32),
            "threads": tw.core._native.set_thread_count,
        }
        calls = [f"threads({count}, 1); tw.cast(a, 'float16')" for count in (1, 2)]
        time = nanoseconds(calls, names)
        rows.append([mebibytes, f"{time[calls[0]] / 1000:.0f}", f"{time[calls[1]] / time[calls[0]]:.2f}×"])
    table(["MiB read and written", "one thread, µs", "with two allowed"], rows)


if __name__ == "__main__":
    main()
