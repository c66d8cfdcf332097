"""One Model on OpenVINO, called from several threads."""

import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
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
        self.running, self.made_beside, self.ran_beside, self.waiting = set(), [], [], []
        self.make, self.during = requests._new_request, during
        monkeypatch.setattr(requests, "_new_request", self)

    def __call__(self, model):
        self.made_beside.append(len(self.running))
        self.waiting.append(len(self.made_beside) - len(self.ran_beside))
        request = self.make(model)

        def infer(*arguments):
            self.ran_beside.append(len(self.running))
            self.running.add(request)
            try:
                self.during()
                request.infer(*arguments)
            finally:
                self.running.remove(request)

        names = ("get_output_tensor", "input_tensors", "output_tensors", "query_state")
        return SimpleNamespace(infer=infer, **{name: getattr(request, name) for name in names})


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


@any_streams
def test_a_lone_caller_leaves_no_spare_request(monkeypatch, streams):
    watched, model = Watched(monkeypatch), tw.Model(compiled(streams, -1))
    for _ in range(3):
        model(ONE)
    assert watched.waiting == [1, 1, 1]


def test_large_requests_are_made_no_faster_than_they_are_used(monkeypatch):
    large = np.ones(2**22, np.float32)
    watched, model = Watched(monkeypatch), tw.Model(compiled(2, -1, large.size))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: model(ONE, large)[0], range(12)))
    assert max(watched.waiting) <= 4


@any_streams
def test_a_call_within_a_call_runs(monkeypatch, streams):
    """As from a signal handler."""
    model, pending, results = tw.Model(compiled(streams, -1)), [ONE], []
    Watched(monkeypatch, lambda: pending and results.append(model(pending.pop())[0].item()))
    assert (model(2 * ONE)[0].item(), results) == (-2, [-1])


@any_streams
def test_an_interrupted_call_holds_up_no_other_thread(streams):
    model = tw.Model(compiled(streams, -1))
    with ThreadPoolExecutor(1) as pool:
        for _ in interrupted_everywhere(lambda: model(ONE)):
            assert pool.submit(model, ONE).result(60)[0].item() == -1
