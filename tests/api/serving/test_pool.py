"""SharedPool within one process. test_pool_processes.py has the rest."""

import copy
import gc
import math
import os
import pickle
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tensorway as tw
from tensorway import serving
from tensorway.serving import SharedPool
from tensorway.serving._pool.segment import Segment

from support import frameworks, run_python
from support.frameworks import DTYPES, assert_same, sample
from support.systems import needs_pool

pytestmark = needs_pool


@pytest.fixture
def pool():
    with SharedPool(4096, timeout=0) as pool:
        yield pool


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("framework", ["numpy", "torch", "ort"])
def test_put_takes_every_dtype_and_copies_once(pool, framework):
    for name in frameworks.HAS[framework]:
        values = sample(name, (3, 4))
        with tw.no_copies(), tw.trace_copies() as copies:
            tensor = through_pickle(pool.put(frameworks.make(framework, values)))
        assert len(copies) == 1
        assert tensor.address % 64 == 0
        assert_same(tensor.numpy(), values)


def test_put_resolves_strides_and_encodings(pool):
    values = np.arange(12, dtype=">i4").reshape(3, 4)[::-1, ::2]
    assert pool.put(values).tolist() == [[8, 10], [4, 6], [0, 2]]
    assert pool.put(torch.tensor([1 + 2j]).conj().imag).tolist() == [-2]
    assert pool.put([[1, 2]]).tolist() == [[1, 2]]
    assert through_pickle(pool.put(2.5)).tolist() == 2.5
    assert through_pickle(pool.put(np.ones((0, 3)))).shape == (0, 3)


def test_put_maps_over_containers(pool):
    message = through_pickle(pool.put({"ids": torch.arange(3), "more": [np.ones(2)], "id": "a"}))
    assert (message["ids"].tolist(), message["more"][0].tolist(), message["id"]) == ([0, 1, 2], [1, 1], "a")
    assert pool.available == 4096 - 128


@pytest.mark.parametrize("protocol", range(2, 6))
def test_a_handle_is_small_and_opens_on_the_same_memory(protocol):
    with SharedPool(2**20) as pool:
        tensor = pool.put(np.zeros((512, 512), np.float32))
        handle = pickle.dumps(tensor, protocol)
        assert len(handle) < 400
        pickle.loads(handle).torch(copy=False)[5, 5] = 7
        assert tensor.numpy()[5, 5] == 7


def test_views_pickle_as_handles_too(pool):
    tensor = pool.put(np.arange(24).reshape(4, 6))
    sealed = tensor.numpy()[1:]
    sealed.flags.writeable = False
    for view in (tensor[::-2, 1:4], tw.as_tensor(tensor.torch().T), tw.as_tensor(sealed)):
        back = through_pickle(view)
        assert (back.address, back.info, back.readonly) == (view.address, view.info, view.readonly)
        assert back.tolist() == view.tolist()


@pytest.mark.parametrize(
    "info",
    [
        tw.TensorInfo.create_nd((2, 3), "int8", layout="NC", quant=tw.Quant([0.5, 2], [1, 0], axis=0)),
        tw.TensorInfo.create_nd((2, 3), "float32", (-32, 4)),
        tw.TensorInfo.create_image(1, 5, 2, "RGB8", row_alignment=32),
        tw.TensorInfo.create_yuv(1, 4, 2, "NV12", pitch=8),
        tw.TensorInfo.create_packed((1, 3, 2, 2), "float16", "NC1HWC0", layout="NCHW"),
    ],
)
def test_the_whole_info_survives(pool, info):
    tensor = pool.empty(info)
    assert through_pickle(tensor).info == info
    assert through_pickle(pool.put(tensor)).info == info.ascontiguous()


def test_empty_takes_a_shape_and_a_dtype(pool):
    assert pool.empty((2, 3), "int16").info == tw.TensorInfo.create_nd((2, 3), "int16")


def test_gaps_do_not_show_an_earlier_message(pool):
    pool.put(np.full(4096, 255, np.uint8))
    assert not any(bytes(pool.empty(tw.TensorInfo.create_nd((4, 2), "uint8", (16, 1))).buffer))


@pytest.mark.parametrize("framework", ["numpy", "torch", "ort", "tensorway"])
def test_a_view_in_any_framework_keeps_its_slot(pool, framework):
    view = tw.convert(pool.put(np.ones(4096, np.uint8))[10:20], framework, copy=False)
    with pytest.raises(serving.PoolFullError):
        pool.put(np.zeros(1, np.uint8))
    assert tw.as_tensor(view).tolist() == [1] * 10
    del view
    assert pool.available == 4096


def test_each_unopened_handle_keeps_the_slot(pool):
    tensor = pool.put(np.arange(512))
    first, second = pickle.dumps(tensor), pickle.dumps(tensor)
    del tensor
    assert pickle.loads(first).tolist() == pickle.loads(second).tolist() == list(range(512))
    assert pool.available == 4096


def test_a_handle_opens_again_while_its_slot_is_held(pool):
    tensor = pool.put(np.arange(512))
    opened, waiting = pickle.dumps(tensor), pickle.dumps(tensor)
    for _ in range(3):
        assert pickle.loads(opened).address == tensor.address
    del tensor
    assert pool.available == 0
    assert pickle.loads(waiting).tolist() == list(range(512))


@pytest.mark.parametrize("reuse", ["none", "whole", "tail"])
def test_a_stale_handle_raises(pool, reuse):
    before = pool.empty(64, "uint8")
    handle = pickle.dumps(pool.put(np.ones(1024, np.uint8)))
    pickle.loads(handle)
    if reuse == "tail":
        del before
    later = [pool.put(np.full(1024, 2, np.uint8)) for _ in range(2 * (reuse != "none"))]
    handles = list(map(pickle.dumps, later))
    with pytest.raises(serving.StaleHandleError, match="gone back"):
        pickle.loads(handle)
    assert all(pickle.loads(each).tolist() == [2] * 1024 for each in handles)


def test_a_lost_handle_gives_its_slot_back_only_when_the_pool_needs_it():
    with SharedPool(128, timeout=0, handle_ttl=0.05) as pool:
        slow = pickle.dumps(pool.put(np.full(64, 1, np.uint8)))
        time.sleep(0.06)
        lost = pickle.dumps(pool.put(np.full(64, 2, np.uint8)))
        assert pickle.loads(slow).tolist() == [1] * 64
        whole = pool.put(np.full(128, 3, np.uint8), timeout=math.inf)
        with pytest.raises(serving.StaleHandleError):
            pickle.loads(lost)
        assert whole.tolist() == [3] * 128


def test_a_full_pool_waits_and_then_raises(pool):
    held = [pool.empty(4096, "uint8")]
    start = time.monotonic()
    with pytest.raises(TimeoutError, match=r"no room for 64 bytes .* 0 bytes are free"):
        pool.empty(1, timeout=0.1)
    assert time.monotonic() - start >= 0.1
    threading.Timer(0.05, held.clear).start()
    assert pool.put(np.arange(3), timeout=60).tolist() == [0, 1, 2]


def test_a_tensor_larger_than_the_pool_is_refused_without_a_wait(pool):
    with pytest.raises(serving.PoolFullError, match="whole pool"):
        pool.empty(4097, "uint8", timeout=math.inf)


def test_slots_never_overlap_and_any_gap_is_found():
    chance, live = random.Random(0), []
    with SharedPool(64 * 200, timeout=0) as pool:
        base = pool.empty(1).address
        for number in range(3000):
            if live and chance.random() < 0.4:
                _, size, value, kept = live.pop(chance.randrange(len(live)))
                assert (pickle.loads(kept) if isinstance(kept, bytes) else kept).tolist() == [
                    value
                ] * size * 16
                del kept
                continue
            size, used = chance.randint(1, 6), ["-"] * 200
            for start, length in [each[:2] for each in live]:
                used[start : start + length] = "x" * length
            assert pool.available == 64 * used.count("-")
            if "-" * size not in "".join(used):
                with pytest.raises(serving.PoolFullError):
                    pool.empty(size * 16)
                continue
            tensor = pool.put(np.full(size * 16, number, np.int32))
            kept = pickle.dumps(tensor) if number % 2 else tensor
            live.append(((tensor.address - base) // 64, size, number, kept))
            del tensor, kept


def test_threads_and_the_garbage_collector_share_a_pool():
    def work(number):
        for _ in range(200):
            cycle = [through_pickle(pool.put(np.full(16, number)))]
            cycle.append(cycle)
            assert cycle[0].tolist() == [number] * 16

    with SharedPool(2**20) as pool, ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
        gc.collect()
        assert pool.available == 2**20


def test_a_slot_stays_locked_while_threads_open_and_drop_it(pool):
    def work(handles):
        for handle in handles:
            tensor = pickle.loads(handle)
            assert segment._file.locked((tensor.address - segment.base, 2**40))
            del tensor

    segment, tensor = pool._segment, pool.put(np.arange(512))
    handles = [[pickle.dumps(tensor) for _ in range(300)] for _ in range(4)]
    del tensor
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, handles))
    assert pool.available == 4096


def test_tensors_outlive_their_pool_and_handles_do_not():
    with SharedPool(2**16) as pool:
        dropped, kept = pool.empty(5000, "uint8"), pool.put(np.arange(2000))
        handle = pickle.dumps(kept)
        del dropped
    assert pool.closed
    assert kept.tolist() == list(range(2000))
    with pytest.raises(serving.StaleHandleError, match="closed"):
        pickle.loads(handle)
    by_value = through_pickle(kept)
    assert (by_value.tolist(), by_value.address == kept.address) == (list(range(2000)), False)
    with pytest.raises(tw.ClosedError):
        pool.put(np.ones(1))
    pool.close()


def test_closing_ends_a_wait(pool):
    held = pool.empty(4096, "uint8")
    threading.Timer(0.05, pool.close).start()
    with pytest.raises(tw.ClosedError):
        pool.empty(1, timeout=60)
    assert held.size == 4096


def test_a_copy_of_a_tensor_is_outside_the_pool(pool):
    copies = [make(pool.put(np.arange(3))) for make in (copy.copy, copy.deepcopy, tw.Tensor.clone)]
    stored = pickle.dumps(copies)
    assert pool.available == 4096
    assert [each.tolist() for each in pickle.loads(stored)] == [[0, 1, 2]] * 3


def test_pools_leave_no_descriptors_open():
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(20):
        with SharedPool(64) as pool:
            through_pickle(pool.put(np.ones(1)))
    assert len(os.listdir("/proc/self/fd")) == before


def test_a_mount_that_is_too_small_is_an_error_at_once():
    mount = os.statvfs("/dev/shm")
    with pytest.raises(OSError, match=r"cannot reserve .* in /dev/shm: it has .* free") as caught:
        SharedPool(mount.f_blocks * mount.f_frsize + 1)
    assert isinstance(caught.value, serving.SharedMemoryError)


def test_memory_that_cannot_be_reserved_is_an_error_at_once():
    code = """
        import resource
        from tensorway import serving
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, 2**22))
        try:
            serving.SharedPool(2**23)
        except serving.SharedMemoryError as error:
            print(error)
    """
    assert "cannot reserve" in run_python(code)


@pytest.mark.parametrize(
    "call",
    [
        lambda pool: SharedPool(0),
        lambda pool: SharedPool(1.5),
        lambda pool: SharedPool(64, timeout=-1),
        lambda pool: SharedPool(64, handle_ttl=math.nan),
        lambda pool: SharedPool(64, directory="/no/such/folder"),
        lambda pool: pool.put("text"),
        lambda pool: pool.put({"a": np.ones(1), "b": np.array(["text"])}),
        lambda pool: pool.put(np.ones(1), timeout="1"),
        lambda pool: pool.empty(np.ones(2, int)),
        lambda pool: pool.empty(None),
        lambda pool: pool.empty((-1,)),
        lambda pool: pool.empty(tw.zeros(1).info, "int8"),
    ],
)
def test_bad_arguments_are_refused_and_take_no_slot(pool, call):
    with pytest.raises(tw.TensorwayError):
        call(pool)
    gc.collect()
    assert pool.available == 4096


def test_every_dtype_can_be_written_in_place(pool):
    for name in DTYPES:
        tensor = pool.empty((3, 5), name)
        tw.as_tensor(sample(name, (3, 5))).copy_to(tensor)
        assert_same(through_pickle(tensor).numpy(), sample(name, (3, 5)))


def test_a_signal_handler_that_calls_the_pool_from_within_its_call_is_refused(pool, monkeypatch):
    kept = pool.put(np.arange(8))
    previous = signal.signal(signal.SIGUSR1, lambda *_: pool.put(np.ones(8)))
    try:
        with monkeypatch.context() as patch:
            patch.setattr(Segment, "_room", lambda *_: signal.raise_signal(signal.SIGUSR1))
            with pytest.raises(serving.SharedMemoryError, match="from within its own call"):
                pool.put(np.zeros(8))
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert pool.available == 4096 - 64
    assert (pool.put(np.ones(8)).tolist(), kept.tolist()) == ([1] * 8, list(range(8)))
