"""These tests run on a GPU, or with --simulated-gpu on a simulated driver. With neither they skip."""

import gc
import os

import pytest
from cuda.bindings import driver as cu

import tensorway as tw
from tensorway.adapters.cuda import pools
from tensorway.adapters.cuda.events import Event
from tensorway.core.devices import drivers

from support import gpu, simulator

# A paused stream holds up the others in its hardware queue, and JAX would take most of the memory.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(scope="session")
def _driver(request):
    if request.config.getoption("--simulated-gpu"):
        from support.simulator import cupy_runtime

        simulator.install()
        cupy_runtime.install()
        assert drivers.absence(tw.Device("cuda")) is None
    elif missing := drivers.absence(tw.Device("cuda")):
        pytest.skip(missing)
    gpu.call(cu.cuCtxPushCurrent, gpu.call(cu.cuDevicePrimaryCtxRetain, 0))
    gc.freeze()  # each test ends with a collection
    return drivers.find(tw.Device("cuda"))


@pytest.fixture
def driver(_driver):
    """After the test, all queued work has run and none of it has faulted."""
    yield _driver
    gc.collect()
    _driver.reaper.drain()
    if not gpu.is_simulated():
        gpu.call(cu.cuCtxSynchronize)
        return
    with simulator.machine.lock:
        simulator.machine.finish(simulator.machine.everything())
        faults, simulator.machine.faults = simulator.machine.faults, []
    assert not faults


@pytest.fixture
def calls(driver, monkeypatch):
    """The name of each function of the driver's that tensorway calls, itself or through cuda.core."""
    made = []

    class Recorder:
        def __getattr__(self, name):
            if name.startswith("cu") and name[2].isupper():
                made.append(name)
            return getattr(cu, name)

    def recorded(function, name):
        return lambda *arguments: made.append(name) or function(*arguments)

    for module in ("contexts", "driver", "events", "kernel", "pinned", "pools"):
        monkeypatch.setattr(f"tensorway.adapters.cuda.{module}.cu", Recorder())
    monkeypatch.setattr(Event, "precede", recorded(Event.precede, "cuStreamWaitEvent"))
    monkeypatch.setattr(pools, "_buffer", recorded(pools._buffer, "cuMemAllocFromPoolAsync"))
    return made


@pytest.fixture(params=gpu.FRAMEWORKS)
def framework(request, driver):
    return gpu.FRAMEWORKS[request.param]()


@pytest.fixture
def ort_on_cuda(driver, monkeypatch):
    """A build for the CPU holds CUDA memory just as one for CUDA does. It only cannot compute on it."""
    tw.backend("ort")
    monkeypatch.setattr(
        "tensorway.adapters.ort.backend.get_available_providers", lambda: ["CUDAExecutionProvider"]
    )


@pytest.fixture
def jax_on_cuda(driver):
    if tw.Device("cuda") not in tw.backend("jax").devices():
        pytest.skip("JAX has no GPU")
