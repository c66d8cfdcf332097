"""Uses NumPy alone, so that it also runs under ThreadSanitizer."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorway as tw
from tensorway.core.copy import threads

from support import run_python
from support.systems import needs_linux, on_one_cpu

IMAGE = np.random.default_rng(0).integers(0, 256, (701, 1003, 3), np.uint8)
FLOATS = np.random.default_rng(0).standard_normal((3, 37, 131, 149), np.float32)
QUANT = tw.Quant(np.linspace(0.1, 1, 37), axis=1)
WORK = [
    lambda: tw.normalize(IMAGE, [1, 2, 3], [4, 5, 6], reverse_channels=True),
    lambda: tw.normalize(IMAGE, [1, 2, 3], [4, 5, 6], layout="HWC", dtype="float16"),
    lambda: tw.convert(IMAGE[..., ::-1], "numpy", copy=True),
    lambda: tw.convert(FLOATS, "numpy", layout="NCHW->NHWC"),
    lambda: tw.cast(FLOATS, "float8_e4m3fn"),
    lambda: tw.as_tensor(FLOATS).to_format("NC1HWC0").numpy(),
    lambda: tw.as_tensor(FLOATS).astype("int4").buffer,
    lambda: tw.as_tensor(FLOATS).astype("int4", quant=QUANT).buffer,
    lambda: tw.as_tensor(FLOATS[..., :128, :148]).permute((0, 1, 3, 2)).astype("int2").buffer,
]


def done(work):
    result = work()
    return result.tobytes() if isinstance(result, np.ndarray) else bytes(result)


@pytest.fixture(autouse=True)
def _default_count():
    yield
    tw.set_num_threads(None)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("work", WORK)
def test_the_bits_do_not_depend_on_the_thread_count(work):
    results = set()
    for count in (1, 2, 3, 8):
        tw.set_num_threads(count)
        results.add(done(work))
    assert len(results) == 1


def test_callers_on_many_threads_each_get_their_own_result():
    tw.set_num_threads(4)
    expected = list(map(done, WORK))
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(done, WORK * 4)) == expected * 4


def test_closing_a_tensor_during_its_copy_is_safe():
    with ThreadPoolExecutor(1) as pool:
        for _ in range(20):
            tensor = tw.as_tensor(FLOATS, copy=True)
            copy = pool.submit(tensor.astype, "float64")
            time.sleep(0)
            tensor.close()
            assert isinstance(copy.exception(), tw.ClosedError) or (copy.result().numpy() == FLOATS).all()


@needs_linux
def test_threads_start_only_for_large_work_then_sleep_and_start_anew_after_fork():
    code = """
        import os, time, warnings, numpy as np, tensorway as tw
        warnings.simplefilter("ignore")
        def started_by(size):
            before = set(os.listdir("/proc/self/task"))
            assert tw.cast(np.ones(size, np.float32), "int16").all()
            return set(os.listdir("/proc/self/task")) - before
        def states(tasks):
            return {open(f"/proc/self/task/{task}/stat").read().split()[2] for task in tasks}
        tw.set_num_threads(3)
        small, large = started_by(10_000), started_by(10_000_000)
        deadline = time.monotonic() + 60
        while states(large) != {"S"} and time.monotonic() < deadline:
            time.sleep(0.01)
        if os.fork() == 0:
            os._exit(len(started_by(10_000_000)))
        print(len(small), len(large), *states(large), os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(code) == "0 2 S 2"


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no affinity")
def test_the_default_is_the_cpus_that_the_process_may_use():
    with on_one_cpu() as allowed:
        assert tw.get_num_threads() == 1
    assert tw.get_num_threads() == min(allowed, threads.cpu_quota())


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 1024),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1024),
    ],
)
def test_a_containers_quota_is_read(tmp_path, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert threads.cpu_quota(tmp_path) == expected


@pytest.mark.parametrize("count", [0, -1, 2.0, "2", 10**6])
def test_a_bad_count_is_refused(count):
    with pytest.raises(tw.ArgumentError, match="thread count"):
        tw.set_num_threads(count)
