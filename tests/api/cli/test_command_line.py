import argparse
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import tensorway as tw

from support import models
from support.command import as_json, command, refusal, tensorway, without
from support.systems import PEAK, WINE, needs_holes, needs_posix_files

NO_FRAMEWORKS = without("torch", "onnxruntime", "onnx")
GRID = np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4)


@needs_holes
def test_inspect_lists_a_terabyte_without_reading_it_or_any_framework():
    header = json.dumps({"w": {"dtype": "F32", "shape": [2**19, 2**19], "data_offsets": [0, 2**40]}}).encode()
    Path("huge.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate("huge.safetensors", 8 + len(header) + 2**40)  # a hole, which takes no room
    assert as_json("inspect", "huge.safetensors", before=NO_FRAMEWORKS) == {
        "format": 1,
        "file": "huge.safetensors",
        "tensors": [{"name": "w", "dtype": "float32", "shape": [2**19, 2**19], "nbytes": 2**40}],
        "metadata": {},
        "left_out": [],
    }
    os.remove("huge.safetensors")


def test_inspect_shows_a_models_signature():
    onnx.save(models.sum_and_product(), "m.onnx")
    lines = [line.split(maxsplit=2) for line in tensorway("inspect", "m.onnx").stdout.splitlines()]
    assert ["b", "float32", "[batch, 3]"] in lines
    assert ["product", "float32", "[batch, 3]"] in lines
    assert as_json("inspect", "m.onnx", "--tensors")["tensors"] == []


def on_a_terminal(*arguments):
    ours, theirs = os.openpty()
    with subprocess.Popen(
        command(*arguments), stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):  # noqa: PT012 - which is how a terminal ends
            while True:
                shown += os.read(ours, 4096)
    os.close(ours)
    return shown.decode()


@needs_posix_files
def test_a_terminal_gets_a_progress_bar_and_names_that_stay_text():
    name = "[bold red]\x1b]0;title\x07" + "long" * 60
    tw.save("x.safetensors", {name: GRID}, metadata={"note": "\x1b[2J"})
    shown = on_a_terminal("inspect", "x.safetensors")
    assert "[bold red]\\x1b]0;title\\x07" + "long" * 60 in shown
    assert "\x1b[2J" not in shown
    assert "100%" in on_a_terminal("convert", "x.safetensors", "x.npz")


def test_convert_casts_floats_only_as_pytorch_would_and_without_it():
    torch.manual_seed(0)
    tensors = {
        "w": torch.randn(1500, 1500),
        "half": torch.randn(3).half(),
        "ids": torch.arange(3),
        "on": torch.ones(1).bool(),
    }
    safetensors.torch.save_file(tensors, "m.safetensors", {"format": "pt"})
    cast = {name: each.bfloat16() if each.is_floating_point() else each for name, each in tensors.items()}
    done = as_json("convert", "m.safetensors", "m.safetensors", "--dtype", "bf16", before=NO_FRAMEWORKS)
    assert (done["tensors"], done["cast"], done["notes"]) == (4, 2, [])
    assert Path("m.safetensors").read_bytes() == safetensors.torch.save(cast, {"format": "pt"})


@pytest.mark.parametrize("path", ["out.npz", "out.safetensors", "out.pt"])
def test_convert_reorders_the_tensors_of_that_rank(path):
    np.savez("in.npz", x=np.asfortranarray(GRID.astype(">f4")), bias=np.ones(3, ">f8"))
    tensorway("convert", "in.npz", path, "--layout", "NHWC->NCHW", "--dtype", "float16")
    found = tw.load(path, "numpy")
    np.testing.assert_array_equal(found["x"], GRID.transpose(0, 3, 1, 2).astype("f2"), strict=True)
    np.testing.assert_array_equal(found["bias"], np.ones(3, "f2"), strict=True)


def test_a_converted_checkpoint_keeps_its_structure_and_ties_or_says_what_it_lost():
    weight = torch.rand(3, 2)
    torch.save({"model": {"embed": weight, "head": weight.detach()}, "epoch": 3}, "c.pt")
    assert "left out: 'epoch'" in tensorway("convert", "c.pt", "c.safetensors").stdout
    tensorway("convert", "c.pt", "c.pt", "--dtype", "float16")
    stored = torch.load("c.pt")
    torch.testing.assert_close(stored, {"model": {"embed": weight.half(), "head": weight.half()}, "epoch": 3})
    assert stored["model"]["embed"].data_ptr() == stored["model"]["head"].data_ptr()


def test_a_training_checkpoint_is_inspected_and_converted_without_pytorch():
    weight = torch.rand(3, 2)
    torch.save({"model": {"module.w": weight}, "args": argparse.Namespace(lr=0.1), "epoch": 3}, "c.pth.tar")
    assert (
        "skipped: 'args' (argparse.Namespace)"
        in tensorway("inspect", "c.pth.tar", before=NO_FRAMEWORKS).stdout
    )
    surgery = ["--select", "model", "--rename", r"^module\.=", "--dtype", "bf16"]
    assert as_json("convert", "c.pth.tar", "out", *surgery, before=NO_FRAMEWORKS)["notes"] == []
    torch.testing.assert_close(safetensors.torch.load_file("out/model.safetensors"), {"w": weight.bfloat16()})


@pytest.mark.skipif(WINE, reason="Wine keeps the pages that a process gives back")
@pytest.mark.parametrize(
    "header", [{"descr": "<f4", "fortran_order": True}, {"descr": ">f4", "fortran_order": False}]
)
def test_any_npy_file_is_streamed(header):
    with open("x.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, header | {"shape": (6000, 7000)})
        file.truncate(file.tell() + 168_000_000)
    report = f"{PEAK}; import atexit; atexit.register(lambda: print(peak()))"
    shown = tensorway("convert", "x.npy", "y.npy", before=report).stdout
    assert 0 < int(shown.split()[-1]) < 120_000
    assert np.load("y.npy", mmap_mode="r").shape == (6000, 7000)
    os.remove("x.npy")
    os.remove("y.npy")


def test_shards_are_converted_in_place():
    path = "m.safetensors.index.json"
    tw.save(path, {"a": GRID, "b": GRID, "c": GRID + 1}, max_shard_bytes=200)
    before = sorted(os.listdir())
    tensorway("convert", path, path, "--dtype", "float16")
    assert sorted(os.listdir()) == before
    found = safetensors.numpy.load_file("m-00002-of-00002.safetensors")["c"]
    np.testing.assert_array_equal(found, (GRID + 1).astype("f2"), strict=True)


def test_convert_warns_of_values_that_the_dtype_cannot_reach():
    np.savez("x.npz", big=np.float32([1, 1e6]), mask=np.float32([-np.inf, np.nan, 1]))
    (note,) = as_json("convert", "x.npz", "y.npz", "--dtype", "float16")["notes"]
    assert note.endswith("in 'big'")


def test_a_raw_dump_is_described_on_the_command_line():
    GRID.tofile("dump.bin")
    tensorway("convert", "dump.bin", "x.npy", "--raw", "float32[1, 2, 3, 4]")
    np.testing.assert_array_equal(np.load("x.npy"), GRID, strict=True)
    tensorway("compare", "x.npy", "dump.bin", "--raw", "fp32[1,2,3,4]")


def test_run_takes_inputs_by_name_or_by_position():
    onnx.save(models.sum_and_product(), "m.onnx")
    a, b = np.float32([[1, 2, 3]]), np.float32([[4, 5, 6]])
    np.savez("both.npz", b=b, a=a)
    np.save("first.npy", a)
    np.save("second.npy", b)
    torch.save({"a": torch.tensor(a), "b": torch.tensor(b)}, "both.pt")
    for files in (["both.npz"], ["both.pt"], ["first.npy", "second.npy"]):
        result = as_json("run", "m.onnx", *files, "-o", "out.npz")
        np.testing.assert_equal(dict(np.load("out.npz")), {"sum": a + b, "product": a * b})
        assert [result["outputs"][0][key] for key in ("name", "min", "max", "mean")] == ["sum", 5, 9, 7]


def test_random_inputs_follow_the_seed():
    onnx.save(models.unary("Identity"), "m.onnx")
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        assert (
            f"seed {seed}"
            in tensorway("run", "m.onnx", "--seed", seed, "--dim", "n=7", "-o", f"{name}.npy").stdout
        )
    assert np.load("a.npy").shape == (7,)
    assert np.load("a.npy").tolist() == np.load("b.npy").tolist() != np.load("c.npy").tolist()


def test_compare_exits_with_1_on_a_mismatch_and_still_writes_its_page():
    onnx.save(models.unary("Sin"), "a.onnx")
    onnx.save(models.unary("Tanh"), "b.onnx")
    assert "OK" in tensorway("compare", "a.onnx", "a.onnx").stdout
    report = as_json("compare", "a.onnx", "b.onnx", "--layers", "--html", "r.html", code=1)
    assert report["first_divergence"] == "y"
    assert "<svg" in Path("r.html").read_text()
    tensorway("compare", "a.onnx", "b.onnx", "--atol", "2")


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("convert x.npy y.npy --dtype bfloat16", 3, "'x' is bfloat16"),
        ("convert x.npy y.npy --layout HW->WH", 2, "no tensor has that many"),
        ("convert x.npy y.npy --layout NCHW", 2, "cannot read the layout"),
        ("convert x.npy y.txt", 3, "can be saved as"),
        ("run m.onnx x.npy", 3, "input 'x' has rank 4"),
        ("run m.onnx --device cuda", 3, "cannot run on cuda"),
        ("run m.onnx --runtime torch", 3, "torch runtime"),
        ("run m.onnx --dim batch=2", 2, "no dimension 'batch'"),
        ("run fails.onnx", 3, "the model failed"),
        ("compare m.onnx x.npy", 2, "two models, or two sets"),
        ("compare x.npy x.npy --html x.npy", 2, "ends in .html"),
    ],
)
def test_a_mistake_gets_one_line_and_its_exit_code(arguments, code, words):
    np.save("x.npy", GRID)
    onnx.save(models.unary("Relu"), "m.onnx")
    onnx.save(models.unary("Squeeze", opset=11, axes=[0], shape=[None]), "fails.onnx")
    assert words in refusal(*arguments.split(), code=code)
    assert sorted(os.listdir()) == ["fails.onnx", "m.onnx", "x.npy"]


def test_usage_errors_help_and_version():
    assert "not a floating dtype" in tensorway("convert", "a.npy", "b.npy", "--dtype", "int8", code=2).stderr
    assert "Exit codes" in tensorway("--help").stdout
    assert tw.__version__ in tensorway("--version").stdout


@pytest.mark.parametrize(
    ("package", "path", "extra"),
    [("safetensors", "y.safetensors", "safetensors"), ("torch", "y.pt", "torch"), ("onnx", "y.pb", "onnx")],
)
def test_a_missing_package_names_its_extra(package, path, extra):
    np.save("x.npy", GRID)
    assert f"tensorway[{extra}]" in refusal("convert", "x.npy", path, code=4, before=without(package))


def test_doctor_tries_each_hand_off():
    found = as_json("doctor")
    assert {each["name"]: each["version"] for each in found["frameworks"]}["torch"] == torch.__version__
    results = {(each["source"], each["target"]): each["results"] for each in found["hand_offs"]}
    assert len(results) >= 6 * 5
    assert results["torch", "ort"] == {
        "float32": "shares",
        "bfloat16": "shares",
        "transposed": "copies",
        "reversed": None,
        "read-only": None,
    }
    assert results["numpy", "torch"]["reversed"] == "copies"


def test_doctor_tells_an_absent_framework_from_a_broken_one():
    assert "tensorway[torch]" in tensorway("doctor", before=NO_FRAMEWORKS).stdout
    Path("onnxruntime.py").write_text("raise OSError('libcudnn is missing')")
    assert "broken: libcudnn is missing" in tensorway("doctor", code=1, before=without("torch")).stdout


def test_doctor_names_a_broken_plugin():
    Path("bad-1.dist-info").mkdir()
    Path("bad-1.dist-info/METADATA").write_text("Name: bad\nVersion: 1\n")
    Path("bad-1.dist-info/entry_points.txt").write_text("[tensorway.backends]\nbad = absent:Backend\n")
    assert "broken: cannot load the plugin 'bad'" in tensorway("doctor", code=1, before=NO_FRAMEWORKS).stdout


def test_a_hubs_bin_converted_in_place_stays_a_checkpoint(tmp_path):
    path = tmp_path / "learned.bin"
    torch.save({"emb": torch.ones(2, 3)}, path)
    tensorway("convert", path, path, "--dtype", "float16")
    assert torch.load(path)["emb"].dtype == torch.float16


def test_an_index_keeps_its_metadata_and_is_not_preferred_to_a_whole_file(tmp_path):
    path = tmp_path / "model.safetensors.index.json"
    tw.save(path, {"w": np.ones(2, np.float32)})
    path.write_text(json.dumps(json.loads(path.read_text()) | {"metadata": {"total_parameters": 2}}))
    tensorway("convert", path, path, "--dtype", "float16")
    assert json.loads(path.read_text())["metadata"] == {"total_parameters": 2, "total_size": 4}
    assert "total_parameters" in str(as_json("convert", path, tmp_path / "model.safetensors")["notes"])
    assert "Name one" in refusal("inspect", tmp_path)


def test_a_small_checkpoint_cannot_claim_any_size(tmp_path):
    torch.save({"w": torch.zeros(1).expand(10**6, 10**6)}, tmp_path / "w.pt")
    with pytest.raises(tw.FileError, match="repeat"):
        tw.load(tmp_path / "w.pt")
