import os

import pytest
from hypothesis import HealthCheck, settings

from tensorway.core import _native

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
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
    parser.addoption("--simulated-gpu", action="store_true", help="run tests/cuda on a simulated driver")


@pytest.fixture(params=_native.instruction_sets())
def instruction_set(request):
    """Runs a test on each path of the kernel that this CPU has."""
    _native.use_instruction_set(request.param)
    yield request.param
    _native.use_instruction_set(_native.instruction_sets()[-1])
