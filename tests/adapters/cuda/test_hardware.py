"""GPUs that differ: without pools, with peers, or of an architecture that NVRTC does not know."""

import functools
import json

import numpy as np
import pytest
from cuda.bindings import driver as cu

import tensorway as tw
from tensorway.adapters.cuda import pools

from support import ROOT, gpu, run_python

pytestmark = pytest.mark.usefixtures("driver")


def on_machine(settings, code):
    """In a process of its own, since what a GPU can do is asked once."""
    gpu.simulated_machine()
    start = f"""
        import sys; sys.path.insert(0, {str(ROOT / "tests")!r})
        import json, warnings, numpy as np, tensorway as tw
        from support import simulator
        simulator.install()
        vars(simulator.machine).update({settings!r})
    """
    return json.loads(run_python(start + code))


def test_a_gpu_without_pools_allocates_and_frees():
    code = """
        values = tw.as_tensor(np.arange(3.0)).to("cuda").astype("int8").to_host().tolist()
        for _ in range(3):
            tw.empty(600 << 20, "uint8", device="cuda")  # of 1 GiB
        print(json.dumps([values, simulator.machine.faults]))
    """
    assert on_machine({"has_pools": False}, code) == [[0, 1, 2], []]


def test_an_architecture_that_nvrtc_dropped_is_named_from_the_start():
    code = """
        from tensorway._cli.doctor import _gpus
        with warnings.catch_warnings(record=True) as caught:
            tensor = tw.as_tensor(np.arange(3.0)).to("cuda")
        try:
            tensor.astype("int8")
        except tw.DeviceError as error:
            causes = [str(caught[0].message), _gpus("cuda")["faults"][0], str(error)]
        print(json.dumps([causes, tensor.clone().to_host().tolist()]))
    """
    causes, moved = on_machine({"architecture": 35}, code)
    assert all("sm_35" in each and "nvidia-cuda-nvrtc-cu12" in each for each in causes)
    assert moved == [0, 1, 2]


def test_a_peer_reads_our_memory_directly(driver):
    if len(driver.devices()) < 2 or not gpu.call(cu.cuDeviceCanAccessPeer, 1, 0):
        pytest.skip("there is no second GPU that can reach the first")
    first, second = gpu.there(np.arange(4, dtype=np.uint8)), tw.zeros(4, "uint8", device="cuda:1")
    gpu.call(cu.cuCtxPushCurrent, gpu.call(cu.cuDevicePrimaryCtxRetain, 1))
    try:
        gpu.call(cu.cuMemcpyDtoDAsync, second.address, first.address, 4, 1)
    finally:
        gpu.call(cu.cuCtxPopCurrent)
    assert second.to_host().tolist() == [0, 1, 2, 3]


def test_gpus_that_cannot_reach_each_other_still_exchange_tensors(monkeypatch):
    monkeypatch.setattr(gpu.simulated_machine(), "has_peers", False)
    monkeypatch.setattr(pools, "_pool", functools.cache(pools._pool.__wrapped__))
    assert gpu.there(np.arange(3)).to("cuda:1").to_host().tolist() == [0, 1, 2]
