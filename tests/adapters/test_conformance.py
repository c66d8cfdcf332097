"""Every backend on the host passes the public suite. tests/cuda does the same on a GPU."""

import pytest

from tensorway.testing import CHECKS, check_backend

from support.frameworks import read


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", ["numpy", "torch", "ort", "tensorway"])
def test_conformance(name, check):
    check_backend(name, check, read=None if name == "tensorway" else read)
