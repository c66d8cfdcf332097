"""One Model on OpenVINO, called from several threads."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier, Event
from types import SimpleNamespace

import numpy as np
import openvino as ov
import pytest
from openvino import opset13 as ops

import tensorway as tw
from tensorway.adapters.openvino import requests

from support.interrupts import interrupted_everywhere

ONE = np.ones(1, np.float32)
any_streams = pytest.mark.parametrize("streams", [1, 2])


def compiled(streams, *lengths, operator=ops.negative):
    inputs = [ops.parameter([length], ov.Type.f32) for length in lengths]
    model = ov.Model([operator(each) for each in inputs], inputs)
    settings = {"EXECUTION_MODE_HINT": "ACCURACY", "NUM_STREAMS": streams, "ENABLE_HYPER_THREADING": True}
    result = ov.Core().compile_model(model, "CPU", settings)
    assert result.get_property("NUM_STREAMS") == streams, "this test needs two cores"
    return result


class Watched:
    """Wraps the real requests, and calls `during` inside each run."""

    def __init__(self, monkeypatch, during=lambda: time.sleep(0.002)):
        self.running, self.made_beside, self.ran_beside = set(), [], []
        self.make, self.during = requests._new_request, during
        monkeypatch.setattr(requests, "_new_request", self)

    def __call__(self, model):
        self.made_beside.append(len(self.running))
        request = self.make(model)

        def run(method, *arguments):
            self.ran_beside.append(len(self.running))
            self.running.add(request)
            try:
                self.during()
                return method(*arguments)
            finally:
                self.running.remove(request)

        names = ("get_output_tensor", "query_state", "start_async")
        return SimpleNamespace(
            infer=partial(run, request.infer),
            wait=partial(run, request.wait),
            **{name: getattr(request, name) for name in names},
        )


@any_streams
def test_threads_get_their_own_results(streams):
    model = tw.Model(compiled(streams, -1))
    inputs = [np.full(1 + number % 7, number, np.float32) for number in range(300)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model, inputs))
    assert [each[0].tolist() for each in results] == [(-each).tolist() for each in inputs]


@any_streams
@pytest.mark.parametrize(("length", "operator"), [(-1, ops.negative), (1, ops.non_zero)])
def test_no_request_is_made_beside_a_run_on_a_dynamic_shape(monkeypatch, streams, length, operator):
    """The crash that would follow is too rare to wait for in a test."""
    watched, shared = Watched(monkeypatch), compiled(streams, length, operator=operator)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda model: model(ONE), [tw.Model(shared), tw.Model(shared)] * 50))
    assert set(watched.made_beside) == {0}
    assert any(watched.ran_beside) is (streams > 1)


def test_calls_on_static_shapes_do_not_wait_for_each_other(monkeypatch):
    Watched(monkeypatch, Barrier(4, timeout=60).wait)
    with ThreadPoolExecutor(4) as pool:
        assert [each[0].item() for each in pool.map(tw.Model(compiled(2, 1)), [ONE] * 4)] == [-1] * 4


def test_a_slow_call_holds_up_no_quick_one(monkeypatch):
    inside, done = Event(), Event()

    def stall_the_first():
        if not inside.is_set():
            inside.set()
            done.wait(60)

    Watched(monkeypatch, stall_the_first)
    model = tw.Model(compiled(2, -1))
    with ThreadPoolExecutor(2) as pool:
        slow = pool.submit(model, ONE)
        inside.wait(60)
        quick = pool.submit(lambda: [model(ONE)[0].item() for _ in range(100)])
        assert (quick.result(30), slow.done()) == ([-1] * 100, False)
        done.set()


@any_streams
def test_large_outputs_stay_the_callers_and_any_copy_is_traced(streams):
    model, large = tw.Model(compiled(streams, -1)), np.ones(2**16, np.float32)
    with tw.no_copies(), tw.trace_copies() as copies:
        results = [model(x)[0] for number in range(5) for x in (number * large, number * ONE)]
    assert [set(each) for each in results] == [{-number} for number in range(5) for _ in "ab"]
    assert len(copies) == (5 if streams == 1 else 10)


@any_streams
def test_a_call_within_a_call_runs(monkeypatch, streams):
    """As from a signal handler."""
    pending, results = [ONE], []
    Watched(monkeypatch, lambda: pending and results.append(model(pending.pop())[0].item()))
    model = tw.Model(compiled(streams, -1))
    assert (model(2 * ONE)[0].item(), results) == (-2, [-1])


@any_streams
def test_an_interrupted_call_holds_up_no_other_thread(streams):
    model = tw.Model(compiled(streams, -1))
    with ThreadPoolExecutor(1) as pool:
        for _ in interrupted_everywhere(lambda: model(ONE)):
            assert pool.submit(model, ONE).result(60)[0].item() == -1
