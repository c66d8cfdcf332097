"""Dropping memory while a CUDA graph is being captured, and after errors."""

import sys
import threading
import types
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from cuda.bindings import driver as cu

import tensorway as tw
from tensorway.adapters.cuda import reaper

from support import gpu

pytestmark = pytest.mark.usefixtures("driver")

SIZE = 1024


class Loan:
    """Memory that a consumer may be using, on a stream that tensorway cannot name."""

    def __init__(self):
        self.stream, self.released, memory = gpu.Stream(), threading.Event(), gpu.Memory(SIZE)
        info = tw.TensorInfo.create_nd([SIZE], "uint8")
        self.tensor = tw.Tensor.wrap(
            memory.address, info, device="cuda", release=lambda _, event=self.released: event.set()
        )
        self.tensor.__dlpack__(stream=self.stream.ptr)

    def drop(self):
        del self.tensor


def on_another_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def test_the_device_wide_event_spoils_any_capture():
    stream, event = gpu.Stream(), gpu.call(cu.cuEventCreate, 2)
    with pytest.raises(AssertionError, match="spoiled"), gpu.capturing(stream.ptr, "THREAD_LOCAL"):
        (status,) = cu.cuCtxRecordEvent(gpu.call(cu.cuCtxGetCurrent), event)
    assert status == cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED


def test_dropping_under_a_frameworks_capture_spoils_nothing_and_loses_nothing(framework, driver, monkeypatch):
    monkeypatch.setattr(reaper, "_RETRY_SECONDS", 0.01)
    loan, (stream, handle) = Loan(), framework.stream()
    with framework.on(stream):
        made_there = tw.as_tensor(framework.empty(SIZE)).clone()
    ours = tw.zeros(1 << 20, "uint8", device="cuda")
    dropped = [made_there, ours.to_host(), ours, tw.convert(ours.clone(), framework.name)]
    del made_there, ours
    driver.reaper.drain()  # the simulator's CuPy frees on the stream, where the real one only caches
    with framework.on(stream), gpu.capturing(handle):
        dropped.clear()
        loan.drop()
        assert not loan.released.wait(0.1)
    tw.empty(1, device="cuda")
    assert loan.released.wait(10)


def test_a_write_that_would_spoil_a_capture_is_refused(framework):
    loan, (stream, handle) = Loan(), framework.stream()
    with framework.on(stream), gpu.capturing(handle), pytest.raises(tw.DeviceError, match="being captured"):
        loan.tensor.set_zero()


@pytest.mark.parametrize("then", ["a call", "time"])
def test_with_jax_another_thread_leaves_the_event_to_the_main_one(then, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax_plugins", sys.modules.get("jax_plugins", types.ModuleType("stub")))
    monkeypatch.setattr(reaper, "_RETRY_SECONDS", 60)
    loan, xlas, values = Loan(), gpu.Stream(), np.ones(1 << 20, np.uint8)
    gpu.there(values).to_host()  # starts the pools

    def prefetch():
        loan.drop()
        gpu.there(values).to_host()

    with gpu.capturing(xlas.ptr, "THREAD_LOCAL"):
        on_another_thread(prefetch)
    assert not loan.released.is_set()
    if then == "a call":
        tw.empty(1, device="cuda")
    else:
        monkeypatch.setattr(reaper, "_RETRY_SECONDS", 0.01)
        on_another_thread(Loan().drop)
    assert loan.released.wait(10)


def test_memory_in_use_is_kept_when_an_unseen_capture_fails_the_event(monkeypatch):
    monkeypatch.setattr(reaper, "_RETRY_SECONDS", 0.01)
    loan, unseen = Loan(), gpu.Stream()
    with gpu.paused(loan.stream.ptr):
        with suppress(AssertionError), gpu.capturing(unseen.ptr, "THREAD_LOCAL"):
            loan.drop()
        assert not loan.released.wait(0.1)
    assert loan.released.wait(10)


@pytest.mark.parametrize("function", ["cuEventCreate", "cuCtxRecordEvent", "cuEventQuery"])
def test_no_error_counts_as_finished_work(function, monkeypatch):
    machine, loan = gpu.simulated_machine(), Loan()
    monkeypatch.setattr(reaper, "_RETRY_SECONDS", 0.01)
    with monkeypatch.context() as failing:
        failing.setitem(machine.errors, function, int(cu.CUresult.CUDA_ERROR_UNKNOWN))
        loan.drop()
        assert not loan.released.wait(0.1)
    assert loan.released.wait(10)


def test_memory_that_waited_out_one_capture_is_not_freed_into_the_next(driver):
    machine, stream = gpu.simulated_machine(), gpu.Stream()
    tensor = tw.from_dlpack(tw.zeros(SIZE, "uint8", device="cuda"), stream=stream)
    dropped = tensor.clone()
    address = dropped.address
    with gpu.capturing(stream.ptr):
        del dropped
    with ExitStack() as pause:
        pause.enter_context(gpu.paused(stream.ptr))
        driver.reaper.catch_up()
        with gpu.capturing(stream.ptr):
            pause.close()
            driver.reaper.drain()
    for _ in range(2):
        driver.reaper.drain()
    assert address not in machine.blocks
