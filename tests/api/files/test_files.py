"""Each format against its own library, in both directions."""

import inspect
import json
import mmap
import os
import sys
import zipfile
from contextlib import nullcontext
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from onnx import numpy_helper

import tensorway as tw
from tensorway._names import flatten

from support import models, run_python
from support.systems import WINDOWS, is_mapped, needs_links

GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4)

READERS = {
    "x.npy": lambda path: np.load(path),
    "x.npz": lambda path: np.load(path)["x"],
    "x.safetensors": lambda path: safetensors.numpy.load_file(path)["x"],
    "x.pt": lambda path: torch.load(path)["x"].numpy(),
    "x.pb": lambda path: numpy_helper.to_array(onnx.load_tensor(path)),
}
AWKWARD = {
    "dense": (GRID, GRID),
    "transposed": (torch.tensor(GRID).permute(2, 0, 1), GRID.transpose(2, 0, 1)),
    "fortran": (np.asfortranarray(GRID), GRID),
    "big-endian": (GRID.astype(">f4"), GRID),
    "reversed with gaps": (GRID[::-1, :, ::2], GRID[::-1, :, ::2]),
    "broadcast": (torch.ones(1).expand(2, 3), np.ones((2, 3), np.float32)),
    "negated": (torch.tensor([1j, 2j]).conj().imag, np.float32([-1, -2])),
    "parameter": (torch.nn.Parameter(torch.tensor(GRID)), GRID),
    "read-only": (np.frombuffer(GRID.tobytes(), np.float32), GRID.ravel()),
    "ort": (tw.convert(GRID, "ort"), GRID),
    "scalar": (np.int64(7), np.array(7)),
    "empty": (np.zeros((0, 3), np.int16), np.zeros((0, 3), np.int16)),
    "list": ([1, 2], np.array([1, 2])),
}


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("path", READERS)
@pytest.mark.parametrize("kind", AWKWARD)
def test_an_awkward_tensor_is_saved_as_its_values(kind, path):
    value, expected = AWKWARD[kind]
    with tw.no_copies():
        tw.save(path, {"x": value})
    assert_same(READERS[path](path), expected)
    assert_same(tw.load(path, "numpy")["x"], expected)
    assert os.listdir() == [path]


@settings(max_examples=60)
@given(st.data(), st.sampled_from(list(READERS)))
def test_any_view_of_any_plain_dtype_survives(data, path):
    dtype = data.draw(st.sampled_from(["?", "i1", "u2", ">i4", "i8", "f2", ">f8", "c8"]))
    array = data.draw(arrays.arrays(dtype, arrays.array_shapes(min_dims=0, min_side=0, max_side=4)))
    view = array.transpose(data.draw(st.permutations(range(array.ndim))))
    tw.save(path, {"x": view})
    assert_same(READERS[path](path), view.astype(view.dtype.newbyteorder("=")))


@pytest.mark.parametrize("kind", ["fortran", "big-endian", "scalar", "empty"])
def test_numpy_files_are_read_as_numpy_wrote_them(kind):
    value, expected = AWKWARD[kind]
    np.save("x.npy", value)
    np.savez("x.npz", x=value)
    np.savez_compressed("small.npz", x=value)
    for path in ("x.npy", "x.npz", "small.npz"):
        assert_same(tw.load(path, "torch")["x"].numpy(), expected)


@pytest.mark.parametrize(
    "name", ["bfloat16", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"]
)
def test_narrow_floats_match_safetensors_byte_for_byte(name):
    tensors = {
        "w": torch.arange(16, dtype=torch.uint8).reshape(2, 8).view(getattr(torch, name)),
        "i": torch.arange(3),
    }
    safetensors.torch.save_file(tensors, "theirs.safetensors", {"format": "pt"})
    loaded = tw.load("theirs.safetensors")
    assert loaded["w"].torch().dtype == tensors["w"].dtype
    tw.save("ours.safetensors", loaded, metadata={"format": "pt"})
    assert Path("ours.safetensors").read_bytes() == Path("theirs.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("path", "dtype"),
    [
        ("x.npy", "bfloat16"),
        ("x.npz", "float8_e5m2"),
        ("x.safetensors", "complex128"),
        ("x.safetensors", "int4"),
        ("x.pt", "int4"),
    ],
)
def test_a_dtype_that_the_format_lacks_is_refused_by_name(path, dtype):
    with pytest.raises(tw.UnsupportedError, match=f"'w'.*{dtype}"):
        tw.save(path, {"w": tw.zeros(2, dtype)})
    assert os.listdir() == []


@pytest.mark.parametrize("path", ["x.npy", "x.safetensors", "x.pt"])
def test_a_mapped_tensor_is_shared_and_writing_to_it_spares_the_file(path):
    tw.save(path, {"x": GRID})
    shared = nullcontext() if WINDOWS else torch.serialization.set_default_mmap_options(mmap.MAP_SHARED)
    with tw.no_copies(), shared:
        tensor = tw.load(path, "torch", mmap=True)["x"]
    assert is_mapped(path)
    tensor.zero_()
    assert_same(READERS[path](path), GRID)


@pytest.mark.parametrize("path", READERS)
def test_saving_over_a_loaded_file_spares_its_tensors(path):
    tw.save(path, {"x": GRID})
    loaded = tw.load(path, "numpy")
    tw.save(path, {"x": loaded["x"][1]})
    assert_same(loaded["x"], GRID)
    assert_same(READERS[path](path), GRID[1])


def test_tied_weights_keep_both_names_and_stay_tied_where_they_can():
    weight = torch.tensor(GRID)
    tensors = {"embed": weight, "head": weight.detach(), "bits": weight.view(torch.int32), "row": weight[0]}
    for path in ("x.safetensors", "x.npz", "x.pt"):
        tw.save(path, tensors)
        torch.testing.assert_close(tw.load(path, "torch"), tensors, rtol=0, atol=0)
    stored = torch.load("x.pt")
    assert stored["embed"].data_ptr() == stored["head"].data_ptr()


def test_a_small_view_does_not_drag_its_storage_into_a_checkpoint():
    tw.save("x.pt", {"corner": torch.zeros(1000, 1000)[0, :2], "column": torch.zeros(1000, 1000)[:2, 0]})
    assert os.path.getsize("x.pt") < 4000


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("path", ["x.pth", "pytorch_model.bin"])
def test_a_nested_checkpoint_gets_dotted_names(path, zipped):
    tree = {"model": {"w": torch.tensor(GRID).mT}, "state": {0: [torch.ones(1)]}, "epoch": 3, "loss": [0.5]}
    torch.save(tree, path, _use_new_zipfile_serialization=zipped)
    loaded = tw.load(path, "numpy")
    assert list(loaded) == ["model.w", "state.0.0"]
    assert_same(loaded["model.w"], GRID.swapaxes(1, 2))


def test_a_checkpoint_that_was_zipped_again_is_not_mapped_as_garbage():
    torch.save({"x": torch.tensor(GRID)}, "plain.pt")
    with zipfile.ZipFile("plain.pt") as old, zipfile.ZipFile("x.pt", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_same(tw.load("x.pt", "numpy")["x"], GRID)


def test_shards_are_what_safetensors_and_the_index_say():
    tensors = {f"w{n}": GRID + n for n in range(5)}
    tw.save("model.safetensors.index.json", tensors, max_shard_bytes=200)
    index = json.loads(Path("model.safetensors.index.json").read_text())
    assert index["metadata"] == {"total_size": 480}
    assert index["weight_map"]["w4"] == "model-00003-of-00003.safetensors"
    for name, file in index["weight_map"].items():
        assert_same(safetensors.numpy.load_file(file)[name], tensors[name])
    for path in ("model.safetensors.index.json", "."):
        np.testing.assert_equal(tw.load(path, "numpy"), tensors)


def weights_model():
    weights = [
        numpy_helper.from_array(GRID, "/layer/w"),
        numpy_helper.from_array(np.array([1, -2, 3], ml_dtypes.int4), "packed"),
        onnx.helper.make_tensor("typed", onnx.TensorProto.BFLOAT16, [2], [1.5, -2.0]),
    ]
    return models.model([], [], [models.tensor("/layer/w", GRID.shape)], weights)


@pytest.mark.parametrize("external", [False, True])
def test_onnx_initializers_are_read_wherever_they_lie(external):
    onnx.save(weights_model(), "m.onnx", save_as_external_data=external, location="m.data", size_threshold=0)
    assert os.path.exists("m.data") == external
    loaded = tw.load("m.onnx")
    assert_same(loaded["/layer/w"].numpy(), GRID)
    assert (loaded["packed"].dtype, loaded["packed"].tolist()) == (tw.int4, [1, -2, 3])
    assert (loaded["typed"].dtype, loaded["typed"].tolist()) == (tw.bfloat16, [1.5, -2.0])


@needs_links
def test_external_data_is_found_through_a_hub_caches_links():
    for folder in ("blobs", "snapshot"):
        os.mkdir(folder)
    onnx.save(
        weights_model(), "blobs/m.onnx", save_as_external_data=True, location="m.data", size_threshold=0
    )
    for name in ("m.onnx", "m.data"):
        os.symlink(f"../blobs/{name}", f"snapshot/{name}")
    assert_same(tw.load("snapshot/m.onnx", "numpy")["/layer/w"], GRID)


def test_a_pb_file_holds_packed_dtypes_as_onnx_does():
    tw.save("x.pb", {"q": np.array([1, -2, 3], ml_dtypes.int4)})
    assert numpy_helper.to_array(onnx.load_tensor("x.pb")).tolist() == [1, -2, 3]
    assert list(tw.load("x.pb")) == ["q"]


def test_a_raw_dump_is_read_as_its_info_says():
    tw.save("dump.raw", GRID.T)
    assert Path("dump.raw").read_bytes() == GRID.T.tobytes()
    GRID.tofile("frame.dat")
    padded = tw.TensorInfo.create_nd((6, 3), "float32", (16, 4))
    assert_same(tw.load("frame.dat", "numpy", info=padded)["frame"], GRID.reshape(6, 4)[:, :3])
    for length in (23, 25):
        with pytest.raises(tw.FileError, match=f"has 96 bytes.*takes {4 * length}"):
            tw.load("frame.dat", info=tw.TensorInfo.create_nd([length], "float32"))
    with pytest.raises(tw.FileError, match="info="):
        tw.load("dump.raw")


@pytest.mark.parametrize("path", READERS)
def test_a_packed_tensor_is_saved_with_its_padding(path):
    info = tw.TensorInfo.create_packed((1, 2, 3, 4), "float32", "NC1HWC0", layout="NCHW", c0=4)
    storage = np.pad(GRID.transpose(1, 2, 0), [(0, 0), (0, 0), (0, 2)])[None, None]
    storage.tofile("x.raw")
    loaded = tw.load("x.raw", info=info)
    assert loaded["x"].info == info
    tw.save(path, loaded)
    assert_same(READERS[path](path), storage)


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_records_keep_their_field_names():
    records = np.array([(1, 2.5)], [("名", "i4"), ("b", "f4")])
    np.save("x.npy", records)
    assert_same(np.asarray(tw.load("x.npy")["x"]), records)
    assert tw.compare("x.npy", records).ok


def test_text_beside_tensors_passes_through_the_formats_that_hold_it():
    np.savez("x.npz", labels=["cat", "dög"], x=GRID)
    loaded = tw.load("x.npz", "torch")
    tw.save("again.npz", loaded)
    tw.save("labels.pb", {"labels": loaded["labels"]})
    assert (
        np.load("again.npz")["labels"].tolist() == tw.load("labels.pb")["labels"].tolist() == ["cat", "dög"]
    )
    with pytest.raises(tw.UnsupportedError, match="'labels' is <U3"):
        tw.save("x.safetensors", loaded)


@pytest.mark.parametrize(
    "extension", [".NPY", ".Npz", ".SAFETENSORS", ".PT", ".PB", ".SAFETENSORS.INDEX.JSON"]
)
def test_capitals_spaces_and_accents_in_a_path(extension):
    os.mkdir("mes modèles")
    path = f"mes modèles/été 1{extension}"
    tw.save(path, {"été 1": GRID})
    assert os.path.isfile(path)
    assert_same(tw.load(Path(path), "numpy")["été 1"], GRID)


@pytest.mark.parametrize("path", ["x.npz", "x.safetensors", "x.pt", "x.safetensors.index.json"])
def test_any_name_stays_a_name(path):
    names = ["file", "allow_pickle", "", "/a/b", "a.npy", "a", "__MACOSX/._a", "<b>\x1b[31m\n", "名前"]
    tw.save(path, {name: np.array(at) for at, name in enumerate(names)})
    assert {name: each.tolist() for name, each in tw.load(path).items()} == {
        n: at for at, n in enumerate(names)
    }
    assert all(each.startswith("x") for each in os.listdir())


@pytest.mark.parametrize(
    ("path", "tensors", "keywords", "words"),
    [
        ("x.npz", {"../up": GRID}, {}, "cannot hold the name"),
        ("x.npz", {"a\0b": GRID}, {}, "cannot hold the name"),
        ("x.safetensors", {"__metadata__": GRID}, {}, "for itself"),
        ("x.npy", {"a": GRID, "b": GRID}, {}, "one tensor, not 2"),
        ("x.npz", {"a.b": GRID, "a": {"b": GRID}}, {}, "both be named 'a.b'"),
        ("x.npz", {"a": None}, {}, "'a'.*not a tensor"),
        ("x.npz", {"a": np.ma.masked_array([1], [True])}, {}, "masked"),
        ("x.npz", torch.nn.ReLU(), {}, "dict of tensors"),
        ("x.npz", {"a": GRID}, {"metadata": {"a": "b"}}, "no metadata"),
        ("x.safetensors", {"a": GRID}, {"metadata": {"a": 1}}, "strings"),
        ("x.safetensors", {"a": GRID}, {"max_shard_bytes": 5}, "index.json"),
        ("x.onnx", {"a": GRID}, {}, "can be saved as"),
        ("nowhere/x.npz", {"a": GRID}, {}, "no folder"),
    ],
)
def test_what_cannot_be_saved_is_refused_and_leaves_nothing(path, tensors, keywords, words):
    with pytest.raises(tw.TensorwayError, match=words):
        tw.save(path, tensors, **keywords)
    assert os.listdir() == []


@pytest.mark.parametrize("real", ["x.npy", "x.npz", "x.safetensors", "x.pt", "x.safetensors.index.json"])
def test_a_format_is_known_by_its_content(real):
    tw.save(real, {"x": GRID})
    for label in {"x", "x.th", "x.pth.tar", "x.bin", "x.weights", "x.onnx", *READERS} - {real}:
        Path(label).write_bytes(Path(real).read_bytes())
        (found,) = tw.load(label, "numpy").values()
        assert_same(found, GRID)
        assert tw.compare(real, label).ok


def test_the_twins_that_macos_zips_are_not_arrays():
    np.savez("x.npz", x=GRID)
    with zipfile.ZipFile("x.npz", "a") as archive:
        archive.writestr("__MACOSX/._x.npy", b"\0\5\x16\7" + bytes(100))
    assert list(tw.load("x.npz")) == ["x"]


def test_pytorchs_tensors_are_marked_in_safetensors():
    for value, metadata, stored in [
        (torch.ones(1), None, {"format": "pt"}),
        (torch.ones(1), {"a": "é\n"}, {"a": "é\n", "format": "pt"}),
        (torch.ones(1), {"format": "mlx"}, {"format": "mlx"}),
        (np.ones(1), None, None),
    ]:
        tw.save("x.safetensors", {"x": value}, metadata=metadata)
        assert safetensors.safe_open("x.safetensors", "numpy").metadata() == stored


def test_a_tensor_of_an_unknown_dtype_does_not_block_the_others():
    header = {
        "new": {"dtype": "F3_E1M1", "shape": [32], "data_offsets": [0, 12]},
        "x": {"dtype": "F32", "shape": GRID.shape, "data_offsets": [12, 108]},
    }
    text = json.dumps(header).encode()
    Path("x.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(12) + GRID.tobytes())
    weights = [onnx.TensorProto(name="new", dims=[1], data_type=99), numpy_helper.from_array(GRID, "x")]
    Path("x.onnx").write_bytes(models.model([], [], [], weights).SerializeToString())
    for path in ("x.safetensors", "x.onnx"):
        with pytest.warns(UserWarning, match="skipped 'new'"):
            np.testing.assert_equal(tw.load(path, "numpy"), {"x": GRID})


@settings(max_examples=60)
@given(st.data(), st.sampled_from(["f4", ">f4", "u1", ">c8"]))
def test_a_tensor_written_in_pieces_is_whole(data, dtype):
    shape = data.draw(arrays.array_shapes(min_dims=1, max_dims=4, max_side=7))
    array = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    view = array.transpose(data.draw(st.permutations(range(array.ndim))))[data.draw(st.slices(7))]
    with pytest.MonkeyPatch.context() as patch:
        for name, size in (("contents.ELEMENTS", 5), ("pieces.ELEMENTS", 5), ("pieces._BAND_BYTES", 100)):
            patch.setattr(f"tensorway._files.{name}", size)
        patch.setattr("tensorway._files.pieces._SPAN_BYTES", 40)
        tw.save("x.npy", view)
    assert_same(np.load("x.npy"), view.astype(view.dtype.newbyteorder("=")))


def test_nesting_needs_none_of_the_callers_stack():
    tree = GRID
    for _ in range(100):
        tree = {"a": tree}
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 60)
    try:
        assert list(flatten(tree)) == [".".join("a" * 100)]
        with pytest.raises(tw.ArgumentError, match="100 deep"):
            flatten([tree])
    finally:
        sys.setrecursionlimit(limit)


def test_importing_tensorway_imports_no_optional_package():
    code = """
        import sys, tensorway
        optional = {"click", "rich", "onnx", "safetensors", "torch", "onnxruntime", "google", "gguf"}
        print(optional & set(sys.modules))
    """
    assert run_python(code) == "set()"
