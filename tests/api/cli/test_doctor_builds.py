import json
from importlib import import_module

import pytest
from click.testing import CliRunner

doctor = import_module("tensorway._cli.doctor")


@pytest.mark.parametrize("others", [[], ["onnxruntime-gpu"]])
def test_doctor_spots_two_builds_of_onnx_runtime(others, tmp_path, monkeypatch):
    for name in others:
        folder = tmp_path / f"{name.replace('-', '_')}-1.0.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(doctor, "ADAPTERS", [each for each in doctor.ADAPTERS if each.name == "ort"])
    result = CliRunner().invoke(doctor.doctor, ["--json"])
    error = json.loads(result.stdout)["frameworks"][0]["error"] or ""
    assert ("onnxruntime and onnxruntime-gpu overwrite" in error, result.exit_code != 0) == (
        bool(others),
    ) * 2
