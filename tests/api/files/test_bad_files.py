"""A bad file gets one line that names the cause."""

import io
import json
import os
import pickle
import struct
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

import tensorway as tw
from tensorway._files import formats

from support import models
from support.command import refusal, tensorway

VALUES = np.arange(600, dtype=np.float32)
NAMES = ["x.npy", "x.npz", "x.safetensors", "x.pt", "x.pb", "x.onnx"]
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 90405214\n"


def write_good(path):
    if path.endswith(".onnx"):
        weight = numpy_helper.from_array(VALUES, "x")
        onnx.save(models.model([], [], [models.tensor("x", [600])], [weight]), path)
    else:
        tw.save(path, {"x": VALUES})
    return Path(path).read_bytes()


def assert_refused(path, words):
    with pytest.raises(tw.FileError, match=words) as caught:
        tw.load(path)
    assert "\n" not in str(caught.value)
    assert str(caught.value).startswith("cannot read '")


@pytest.mark.parametrize("path", NAMES)
def test_a_file_cut_anywhere_is_refused(path):
    whole = write_good(path)
    for length in {*range(12, len(whole), 53), *range(len(whole) - 4, len(whole))}:
        Path(path).write_bytes(whole[:length])
        assert_refused(path, "truncated")


@pytest.mark.parametrize("path", NAMES)
@pytest.mark.filterwarnings("ignore")
def test_a_file_with_a_byte_changed_loads_or_is_refused(path):
    whole, refused = write_good(path), 0
    for at in range(0, 128):
        Path(path).write_bytes(whole[:at] + b"\xff" + whole[at + 1 :])
        try:
            tw.load(path)
        except tw.FileError:
            refused += 1
    assert refused


@pytest.mark.parametrize("path", [*NAMES, "x.bin", "x.safetensors.index.json"])
@pytest.mark.parametrize(
    ("data", "words"), [(POINTER, "Git LFS"), (b"", "empty"), (b"<!DOCTYPE html>", "web page")]
)
def test_a_stand_in_for_the_file_is_named(path, data, words):
    Path(path).write_bytes(data)
    assert_refused(path, words)


def test_a_file_that_holds_no_tensors_is_told_what_it_is():
    with zipfile.ZipFile("x.pt", "w") as archive:
        archive.writestr("x/archive_format", "pt2")
    Path("notes.txt").write_text("a few words")
    assert_refused("x.pt", "should be .pt2")
    assert_refused("notes.txt", "neither its content nor its extension")


@pytest.mark.parametrize(
    "tensors",
    [
        '"a":{"dtype":"U8","shape":[4],"data_offsets":[0,4]},"b":{"dtype":"U8","shape":[6],"data_offsets":[2,8]}',
        '"a":{"dtype":"U8","shape":[8],"data_offsets":[0,8]},"a":{"dtype":"I8","shape":[8],"data_offsets":[0,8]}',
        '"a":{"dtype":"U8","shape":[4],"data_offsets":[4,8]}',
        '"a":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}',
        '"a":{"dtype":"U8","shape":[7],"data_offsets":[0,8]}',
        '"a":{"dtype":"U8","shape":[-2,-4],"data_offsets":[0,8]}',
        '"a":{"dtype":"U8","shape":[8],"data_offsets":[0,8]},"__metadata__":{"n":1}',
    ],
)
def test_a_safetensors_header_must_account_for_each_byte_once(tensors):
    Path("x.safetensors").write_bytes(
        struct.pack("<Q", len(tensors) + 2) + f"{{{tensors}}}".encode() + bytes(8)
    )
    assert_refused("x.safetensors", "header is wrong")


def npy_claiming(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return file.getvalue() + bytes(8)


def test_a_header_that_claims_too_much_is_refused_before_allocating():
    Path("x.npy").write_bytes(npy_claiming((2**40,)))
    with zipfile.ZipFile("x.npz", "w") as archive:
        archive.writestr("x.npy", npy_claiming((2**40,)))
    header = json.dumps({"x": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}).encode()
    Path("x.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(8))
    Path("long.safetensors").write_bytes(struct.pack("<Q", 2**60) + header)
    onnx.save_tensor(onnx.TensorProto(dims=[2**40], data_type=1, raw_data=bytes(8)), "x.pb")
    onnx.save_tensor(onnx.TensorProto(dims=[2**40], data_type=22, int32_data=[1]), "typed.pb")
    for path in os.listdir():
        assert_refused(path, "claims|header is wrong")


def rezip(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, change(name, data))


def test_a_checkpoint_whose_record_is_short_does_not_read_its_neighbour():
    torch.save({"a": torch.zeros(100), "b": torch.ones(1000)}, "x.pt")
    rezip("x.pt", lambda name, data: data[:40] if name.endswith("data/0") else data)
    assert_refused("x.pt", "truncated|damaged")


def test_an_npy_file_of_several_arrays_is_not_read_as_its_first():
    with open("x.npy", "wb") as file:
        np.save(file, VALUES)
        np.save(file, VALUES)
    assert_refused("x.npy", "several arrays")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.filterwarnings("ignore")
def test_no_pickle_runs():
    Path("plain.pt").write_bytes(pickle.dumps(MakesAFolder()))
    np.save("x.npy", np.array([MakesAFolder()]))
    np.savez("x.npz", x=np.array([MakesAFolder()]))
    for path in os.listdir():
        assert_refused(path, "could run code")
    for zipped in (True, False):
        torch.save({"x": MakesAFolder()}, "x.pt", _use_new_zipfile_serialization=zipped)
        with pytest.warns(UserWarning, match="skipped 'x' .*mkdir"):
            assert tw.load("x.pt") == {}
    assert not os.path.exists("ran")


def test_a_checkpoint_that_unfolds_without_end_is_refused():
    loop, fan = [torch.ones(1)], [torch.ones(1)]
    loop.append(loop)
    for _ in range(40):
        fan = [fan, fan]
    torch.save(loop, "loop.pt")
    torch.save(fan, "fan.pt")
    assert_refused("loop.pt", "contain themselves")
    assert_refused("fan.pt", "more than 2,000,000")


def test_bfloat16_that_numpy_saved_without_its_dtype_is_explained():
    np.save("x.npy", VALUES.astype(tw.bfloat16.numpy))
    assert_refused("x.npy", "bfloat16")


@pytest.mark.parametrize(
    ("places", "words"),
    [
        ({"x": "../a.safetensors"}, "own folder"),
        ({"x": "m.safetensors.index.json"}, "own folder"),
        ({"x": "gone.safetensors"}, "gone.safetensors.*no such file"),
        ({"x": "a.safetensors", "y": "a.safetensors"}, "no such tensor"),
        ({"y": "a.safetensors"}, "index lacks"),
        (None, "weight_map"),
    ],
)
def test_an_index_must_match_its_shards(places, words):
    write_good("a.safetensors")
    Path("m.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_refused("m.safetensors.index.json", words)


@pytest.mark.parametrize(
    ("location", "words"),
    [("../secret", "outside"), ("link", "outside"), ("gone", "missing"), ("short", "truncated")],
)
def test_external_data_must_be_whole_and_in_the_models_folder(location, words):
    os.mkdir("model")
    VALUES.tofile("secret")
    VALUES[:5].tofile("model/short")
    os.symlink("../secret", "model/link")
    weight = onnx.TensorProto(name="x", dims=[600], data_type=1, data_location=onnx.TensorProto.EXTERNAL)
    weight.external_data.add(key="location", value=location)
    Path("model/m.onnx").write_bytes(models.model([], [], [], [weight]).SerializeToString())
    assert_refused("model/m.onnx", words)


def test_a_model_error_blames_the_files_kind_only_when_that_is_the_cause():
    write_good("x.safetensors")
    with pytest.raises(tw.ModelError, match="holds tensors and not a model"):
        tw.Model("x.safetensors")
    os.rename("x.safetensors", "weights.onnx")
    with pytest.raises(tw.ModelError, match=r"should be \.safetensors"):
        tw.Model("weights.onnx")
    Path("model.bin").write_bytes(models.unary("NoSuchOperator").SerializeToString())
    with pytest.raises(tw.ModelError, match="NoSuchOperator"):
        tw.Model("model.bin")


def test_a_missing_file_is_a_file_not_found_error():
    with pytest.raises(FileNotFoundError, match="no such file"):
        tw.load("x.npz")


@pytest.mark.parametrize("verb", [["inspect"], ["run"], ["compare", "good.onnx"]], ids=lambda verb: verb[0])
def test_a_bad_model_gets_one_line_from_every_command(verb):
    whole = write_good("good.onnx")
    Path("pointer.onnx").write_bytes(POINTER)
    Path("cut.onnx").write_bytes(whole[:100])
    assert "git lfs pull" in refusal(*verb, "pointer.onnx")
    assert "truncated" in refusal(*verb, "cut.onnx")
    assert "no such file" in refusal(*verb, "gone.onnx")


def test_a_shard_is_read_once_however_the_index_spells_it():
    tw.save("a.safetensors", {"x": VALUES, "y": VALUES})
    places = {"x": "a.safetensors", "y": ".//./a.safetensors"}
    Path("m.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert formats.read(Path("m.safetensors.index.json")).files[1:] == [Path("a.safetensors")]


@pytest.mark.parametrize(
    ("name", "values"),
    [("ids.bin", np.int64([101, 8827, 102, 0])), ("frame", np.uint8([8, 10, 58, 9, 11, 60]))],
)
def test_a_raw_dump_is_not_taken_for_a_format_by_its_first_values(name, values):
    values.tofile(name)
    np.save("same.npy", values)
    tensorway("compare", name, "same.npy", "--raw", f"{values.dtype}[{values.size}]")
