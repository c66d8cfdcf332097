"""Every backend on the host passes the public suite. tests/cuda does the same on a GPU."""

from functools import partial

import numpy as np
import pytest
import torch

from tensorway.testing import CHECKS, check_backend

from support.frameworks import make, read


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", ["numpy", "torch", "ort", "tensorway"])
def test_conformance(name, check):
    makers = {
        "numpy": np.asarray,
        "torch": lambda array: torch.from_numpy(array.copy("K")),
        "ort": partial(make, "ort"),
    }
    check_backend(name, check, make=makers.get(name), read=None if name == "tensorway" else read)
