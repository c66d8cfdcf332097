"""Spares the tests that export what PyTorch would do again for each."""

import json
from functools import cache

import pytest
from click.testing import CliRunner

from tensorway._cli import tensorway


def as_json_here(*arguments):
    """Runs a command in this process, which has PyTorch loaded."""
    result = CliRunner().invoke(tensorway, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@cache
def _operators(read):
    return read()


@pytest.fixture(scope="module", autouse=True)
def operators_read_once():
    """Each export parses onnxscript's 500 operators anew, which is most of a tiny model's time."""
    from torch.onnx._internal._lazy_import import onnxscript_apis

    read = onnxscript_apis.get_torchlib_ops
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(onnxscript_apis), "get_torchlib_ops", lambda: _operators(read))
        yield
