import gc
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

from tensorway.core import _native

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
# The tests run side by side, so a library's idle threads must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# The Makefile installs no bytecode, so without this each fresh interpreter would compile PyTorch again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
pytest.register_assert_rewrite("support")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=200,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--simulated-gpu", action="store_true", help="run the GPU tests on a simulated driver")


def pytest_collection_finish():
    """Otherwise each garbage collection would walk through every framework and every test."""
    gc.collect()
    gc.freeze()


_workers = []


@pytest.hookimpl(optionalhook=True)
def pytest_testnodeready(node):
    node.nodemanager.EXIT_TIMEOUT = 300  # after which a worker is killed
    _workers.append(node.gateway)


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session):
    """A crash or a hang at exit fails a run in one process, but pytest-xdist ignores it in a worker."""
    for worker in _workers:
        if code := worker._io.wait():
            print(f"\nWorker {worker.id} exited with {code}.")
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


@pytest.fixture(params=_native.instruction_sets())
def instruction_set(request):
    """Runs a test on each path of the kernel that this CPU has."""
    _native.use_instruction_set(request.param)
    yield request.param
    _native.use_instruction_set(_native.instruction_sets()[-1])
