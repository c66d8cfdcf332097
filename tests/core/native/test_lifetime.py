"""Memory is released exactly once, after its last view, on any thread and at any time."""

import itertools
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorway as tw

from support import capsules, run_python
from support.capsules import Producer
from support.systems import PEAK

TARGETS = ["numpy", "torch", "ort", "tensorway"]


@pytest.mark.parametrize("order", list(itertools.permutations(TARGETS)))
def test_the_last_view_in_any_framework_releases_once(order):
    producer = Producer(np.ones(4, np.float32))
    views = [producer]
    for target in order:
        views.append(tw.convert(views[-1], target))
    while len(views) > 1:
        assert producer.releases == 0
        del views[1]
    assert (producer.exports, producer.releases) == (1, 1)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", [(4,), (0,), ()])
@pytest.mark.parametrize("dtype", [np.float32, np.bool_])
def test_a_hand_off_leaks_no_reference(target, shape, dtype):
    array = np.ones(shape, dtype)
    before = sys.getrefcount(array)
    for _ in range(10):
        tw.convert(tw.convert(array, target), "numpy")
        tw.explain(array, target)
        tw.as_tensor(array).__dlpack__()
        tw.as_tensor(array).__dlpack__(max_version=(1, 0))
    assert sys.getrefcount(array) == before


def test_a_deleter_runs_on_another_thread_without_the_gil():
    producers = [Producer(np.ones(4, np.float32)) for _ in range(400)]
    exports = [capsules.consume(tw.from_dlpack(each).__dlpack__()) for each in producers]
    assert not any(each.releases for each in producers)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(capsules.release, exports))
    assert {each.releases for each in producers} == {1}


def test_threads_that_share_and_drop_one_tensor_release_it_once():
    producer = Producer(np.ones(4, np.float32))
    start = threading.Barrier(4)

    def churn(x):
        start.wait()
        for target in TARGETS * 500:
            x = tw.convert(x, target)
        return x.tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(churn, [tw.from_dlpack(producer)] * 4)) == [[1, 1, 1, 1]] * 4
    assert producer.releases == 1


def test_a_release_while_an_exception_propagates_keeps_the_exception():
    producer = Producer(np.ones(4, np.float32))
    with pytest.raises(ZeroDivisionError):
        print(tw.from_dlpack(producer), 1 / 0)
    assert producer.releases == 1


@pytest.mark.parametrize("route", [r for size in (2, 3) for r in itertools.permutations(TARGETS, size)])
def test_chained_round_trips_hold_on_to_nothing(route):
    x = np.ones(4, np.float32)
    seen = []
    for target in route * 50:
        x = tw.convert(x, target)
        if target != "tensorway":
            seen.append(weakref.ref(x.untyped_storage() if target == "torch" else x))
    assert sum(each() is not None for each in seen) <= 3


def test_a_million_round_trips_leave_the_resident_size_flat():
    code = f"""
        {PEAK}
        import os, numpy as np, tensorway as tw
        trips = 50_000 if "LD_PRELOAD" in os.environ else 1_000_000
        x = np.ones(4, np.float32)
        for count in (20_000, trips):
            before = peak()
            for _ in range(count):
                x = tw.convert(tw.as_tensor(tw.convert(tw.convert(x, "torch"), "ort")), "numpy")
        print(peak() - before)
    """
    assert int(run_python(code)) < 2048


def test_a_long_chain_through_other_libraries_is_released_without_recursion():
    code = """
        import weakref, numpy as np, tensorway as tw
        x = np.ones(4)
        alive = weakref.ref(x)
        for _ in range(100_000):
            x = np.from_dlpack(tw.as_tensor(x))
        del x
        print(alive())
    """
    assert run_python(code) == "None"


def test_exiting_with_live_views_is_clean():
    code = """
        import sys, numpy as np, torch, tensorway as tw
        sources = [np.ones(4), torch.ones(4), tw.zeros(4).ort(), tw.zeros(4), bytearray(4)]
        views = [tw.convert(x, to) for x in sources for to in ("numpy", "torch", "ort", "tensorway")]
        views += [tw.as_tensor(x).__dlpack__() for x in sources]
        views.append(views)
        sys.kept = torch.kept = np.kept = views
        print(len(views))
    """
    assert run_python(code) == "26"


def test_exiting_while_daemon_threads_copy_is_clean():
    code = """
        import threading, time, numpy as np, tensorway as tw
        def work():
            x = np.ones(1 << 16)
            while True:
                np.from_dlpack(tw.as_tensor(tw.cast(x, "float16")))
        for _ in range(4):
            threading.Thread(target=work, daemon=True).start()
        time.sleep(0.2)
        print("done")
    """
    assert [run_python(code) for _ in range(3)] == ["done"] * 3
