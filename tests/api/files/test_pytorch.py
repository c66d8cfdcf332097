"""PyTorch's checkpoints, against what torch.load makes of them when it may run code."""

import argparse
import collections
import copyreg
import dataclasses
import gc
import io
import pickle
import struct
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tensorway as tw

from support.surgery import convert, inspect

pytestmark = pytest.mark.filterwarnings("ignore")

GRID = torch.arange(24.0).reshape(2, 3, 4)
EVERY_CONTAINER = pytest.mark.parametrize(
    "options",
    [
        {"pickle_protocol": n, "_use_new_zipfile_serialization": z}
        for n in (1, 2, 3, 4, 5)
        for z in (True, False)
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)


def assert_same(found, expected):
    assert list(found) == list(expected)
    torch.testing.assert_close(found, dict(expected), rtol=0, atol=0)


@EVERY_CONTAINER
@pytest.mark.parametrize("mmap", [True, False])
def test_every_kind_of_dense_tensor(options, mmap):
    names = [
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "bfloat16",
        "float64",
        "complex64",
    ]
    tensors = {name: GRID.to(getattr(torch, name), copy=True) for name in [*names, "complex128", "uint16"]}
    z = torch.tensor([1 + 2j, 3 - 4j])
    tensors |= {
        "float8": GRID.to(torch.float8_e4m3fn).mT,
        "window": GRID[1, 1:, ::2],
        "expanded": GRID[0, 0].expand(5, 4),
        "scalar": GRID[1, 2, 3],
        "empty": GRID[:, :0],
        "nothing": torch.empty(0),
        "conjugated": z.conj(),
        "negated": torch._neg_view(GRID),
        "parameter": nn.Parameter(GRID.clone()),
    }
    torch.save(tensors, "x.pt", **options)
    assert_same(tw.load("x.pt", "torch", mmap=mmap), tensors)


def test_float4_pairs():
    pairs = torch.arange(12, dtype=torch.uint8).reshape(3, 4).view(torch.float4_e2m1fn_x2)
    torch.save({"dense": pairs, "gaps": pairs[:, ::2]}, "x.pt")
    loaded = tw.load("x.pt", "torch")
    assert loaded["dense"].view(torch.uint8).tolist() == pairs.view(torch.uint8).tolist()
    assert loaded["gaps"].view(torch.uint8).tolist() == [[0, 2], [4, 6], [8, 10]]


@pytest.mark.parametrize("mmap", [True, False])
def test_views_of_one_storage_still_share_it(mmap):
    torch.save({"whole": GRID, "row": GRID[1, 2]}, "x.pt")
    loaded = tw.load("x.pt", "torch", mmap=mmap)
    loaded["row"][0] = -1
    assert loaded["whole"][1, 2, 0] == -1


@dataclasses.dataclass(slots=True)
class Slotted:
    mean: object


class Attributes(dict):
    pass


Pair = collections.namedtuple("Pair", "first second")


@EVERY_CONTAINER
def test_foreign_objects_are_skipped_and_their_tensors_found(options):
    arrays = {"c": GRID.numpy(), "f": GRID.numpy().T, "big": GRID.numpy().astype(">f4")}
    arrays["permuted"] = GRID.numpy().transpose(1, 0, 2)
    args = argparse.Namespace(lr=0.1, weights=GRID)
    args.itself = args
    tree = {
        "model": {"w": GRID},
        "args": args,
        "np": arrays,
        "best": np.float64(0.5),
        "text": np.array(["a"]),
    }
    tree |= {
        "dict": Attributes(w=GRID),
        "pair": Pair(1, GRID),
        "lists": collections.defaultdict(list, a=[GRID]),
    }
    torch.save(tree | {"objects": np.array([None]), "set": {1, b"a"}}, "x", **options)
    with pytest.warns(UserWarning, match=r"skipped 'args' \(argparse.Namespace\), 'dict'"):
        loaded = tw.load("x", "numpy")
    pair = "pair.1" if options["pickle_protocol"] > 1 else "pair.0.1"
    expected = dict.fromkeys(["model.w", "args.weights", "dict.w", pair, "lists.a.0"], GRID.numpy())
    np.testing.assert_equal(loaded, expected | {f"np.{name}": each for name, each in arrays.items()})
    assert list(inspect("x")["skipped"]) == ["args", "dict", "pair", "lists", "objects"]
    assert "NumPy value of objects" in inspect("x")["skipped"]["objects"]


def test_slots_are_searched_too():
    torch.save(Slotted(GRID), "x.pt")
    assert_same(tw.load("x.pt", "torch"), {"mean": GRID})


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)
        self.head.weight = self.embed.weight
        self.layers = nn.ModuleList([nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))] * 2)
        self.gains = nn.ParameterList([nn.Parameter(torch.ones(2))])
        self.register_buffer("cache", torch.ones(1), persistent=False)
        self.attribute = torch.ones(1)


@EVERY_CONTAINER
def test_a_pickled_module_gives_its_state_dict(options):
    network = Network()
    torch.save(network, "alone.pt", **options)
    torch.save({"net": network, "optimizer": torch.optim.SGD(network.parameters())}, "both.pt", **options)
    assert_same(tw.load("alone.pt", "torch"), network.state_dict())
    assert_same(tw.load("both.pt", "torch", select="net"), network.state_dict())


def test_a_torchscript_file_gives_its_tensors():
    network = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval()
    torch.jit.trace(network, torch.ones(2, 3)).save("x.pt")
    assert_same(tw.load("x.pt", "torch"), network.state_dict())


def test_tensors_without_plain_values_are_named_and_block_nothing():
    odd = {
        "sparse": GRID.to_sparse(),
        "quantized": torch.quantize_per_tensor(GRID, 0.5, 0, torch.qint8),
        "meta": GRID.to("meta"),
        "complex32": GRID.to(torch.complex32),
    }
    torch.save(odd | {"w": GRID}, "x.pt")
    assert_same(tw.load("x.pt", "torch"), {"w": GRID})
    assert [name for name, what in inspect("x.pt")["skipped"].items() if name in what] == list(odd)


def write_zip(path, data, *, compression=zipfile.ZIP_STORED, **records):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in {"data.pkl": data, **records}.items():
            archive.writestr(f"archive/{name}", content)


def test_a_big_endian_machines_checkpoint():
    torch.save({"w": GRID}, "x.pt")
    with zipfile.ZipFile("x.pt") as archive:
        data = archive.read("x/data.pkl")
    write_zip("x.pt", data, byteorder="big", version="3", **{"data/0": GRID.numpy().astype(">f4").tobytes()})
    assert_same(torch.load("x.pt"), {"w": GRID})
    assert_same(tw.load("x.pt", "torch"), {"w": GRID})


def test_the_first_format_which_is_a_tar_archive():
    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return "7" if value is GRID else None

    def dumps(*values):
        return b"".join(pickle.dumps(each, 2) for each in values)

    Pickler(tree := io.BytesIO(), 2).dump(collections.OrderedDict(w=GRID))
    storages = dumps(1, (5, "cpu", torch.FloatStorage)) + struct.pack("<q", 24) + GRID.numpy().tobytes()
    members = {
        "sys_info": dumps({}),
        "pickle": tree.getvalue(),
        "tensors": dumps(1, (7, 6, None)) + struct.pack("<6q", 2, 2, 3, 1, 4, 1),
        "storages": storages + dumps([(6, 5, 2, 20)]),
    }
    with tarfile.open("x.pth", "w", format=tarfile.PAX_FORMAT) as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 0.5
            tar.addfile(member, io.BytesIO(data))
    expected = torch.load("x.pth", weights_only=False)
    assert_same(tw.load(Path("x.pth").rename("unnamed"), "torch"), expected)


def test_nothing_that_a_pickle_names_is_imported():
    Path("planted.py").write_text("raise SystemExit")
    sys.path.insert(0, ".")
    try:
        for data in (b"cplanted\nf\n)R.", b"(iplanted\nf\n.", b"(cplanted\nf\no.", b"cplanted\nf\n)}\x92}b."):
            write_zip("x.pt", data)
            assert inspect("x.pt")["skipped"] == {"x": "planted.f"}
    finally:
        sys.path.pop(0)


BIG = b"X" + struct.pack("<I", 100_000) + b"a" * 100_000


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"})" + b"\x85" * 300_000 + b"Ns.", "more than 100 parts"),
        (b"})" + b"2\x86" * 60 + b"Ns.", "more than 100 parts"),
        (pickle.dumps(dict.fromkeys(range(0, 40 * (2**61 - 1), 2**61 - 1)), 2), "same hash"),
        (b"c_codecs\nencode\nq\0" + BIG + b"Vlatin1\n\x86q\1" + b"h\0h\1R" * 1000 + b".", "repeats"),
        (b"\x96" + struct.pack("<Q", 2**45), "claims"),
        (b"\x8e" + struct.pack("<Q", 2**45), "claims"),
        (b"c__builtin__\nbytearray\n\x8a\6\0\0\0\0\0\1\x85RK\0R.", "no function"),
        (b"]" * 5000 + b"a" * 4999 + b".", "100 deep"),
        (b"\x82\xf0)R.", "no checkpoint uses"),
        (b"N" * 11_000_000, "compressed more than"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_pickle_beyond_the_limits_is_refused(data, words, monkeypatch):
    monkeypatch.setitem(copyreg._extension_cache, 0xF0, pytest.fail)
    write_zip("x.pt", data, compression=zipfile.ZIP_DEFLATED)
    with pytest.raises(tw.FileError, match=words):
        tw.load("x.pt")


def test_modules_that_unfold_without_end_are_refused(monkeypatch):
    monkeypatch.setattr("tensorway._names.MAX_VALUES", 10_000)
    module = nn.Linear(1, 1)
    for _ in range(30):
        module = nn.Sequential(module, module)
    torch.save(module, "x.pt")
    with pytest.raises(tw.FileError, match="unfold"):
        tw.load("x.pt")


def test_plain_values_of_every_kind_are_written_back():
    values = {"size": GRID.shape, "device": torch.device("cuda", 1), "dtype": torch.bfloat16, "z": 1j}
    values |= {
        "best": np.float32(0.5),
        "set": {1, b"a"},
        "none": None,
        "empty": {},
        "bytes": bytearray(b"ab"),
    }
    values |= {"milestones": collections.Counter([3, 5]), "mixed": (1, [2, {"a": "b"}]), np.int64(3): 4}
    state = nn.BatchNorm1d(2).state_dict()
    torch.save({"values": values, "state": state, "rng": np.arange(3), "words": np.array(["a"])}, "x.th")
    assert convert("x.th x.th --dtype float16")["notes"] == []
    found = torch.load("x.th", weights_only=False)
    assert repr(found["values"]) == repr(values)
    assert (found["state"]._metadata, found["state"]["weight"].dtype) == (state._metadata, torch.float16)
    assert (repr(found["rng"]), found["words"].tolist()) == ("array([0, 1, 2])", ["a"])


def test_an_object_is_never_lost_in_silence():
    tagged = GRID.clone()
    tagged.tag = "kept"
    for lost, name in (
        (argparse.Namespace(lr=0.1), "'x'"),
        (tagged, "'x.__dict__'"),
        (GRID.to_sparse(), "'x'"),
    ):
        torch.save({"w": GRID, "x": lost, "epoch": 3}, "a.pt")
        before = Path("a.pt").read_bytes()
        with pytest.raises(tw.ArgumentError, match=f"in place would lose {name}"):
            convert("a.pt a.pt")
        assert Path("a.pt").read_bytes() == before
        assert f"left out: {name}" in convert("a.pt b.pt")["notes"][0]
        assert torch.load("b.pt")["epoch"] == 3
        gc.collect()  # torch.save leaves its tensors in a cycle, and Windows writes over no mapped file
    convert("a.pt a.pt --exclude x")
    assert list(torch.load("a.pt")) == ["w", "epoch"]


def test_a_module_in_a_checkpoint_is_written_as_its_state_dict():
    network = Network()
    torch.save({"net": network, "epoch": 3}, "a.pt")
    convert("a.pt b.pt")
    assert_same(torch.load("b.pt")["net"], network.state_dict())


@pytest.mark.parametrize(
    ("alone", "options"),
    [(True, "--select embed"), (True, "--include 'embed.*'"), (False, "--include 'net.*'")],
)
def test_choosing_tensors_within_a_module_does_not_hide_its_loss(alone, options):
    torch.save(Network() if alone else {"net": Network()}, "a.pt")
    with pytest.raises(tw.ArgumentError, match=r"would lose .*Network"):
        convert(f"a.pt a.pt {options}")
    assert "Network" in convert(f"a.pt b.pt {options}")["notes"][0]


@pytest.mark.parametrize("to", ["numpy", "torch", "jax"])
def test_a_value_with_many_names_is_loaded_once(to):
    array, negated = GRID.numpy(), torch._neg_view(GRID)
    torch.save([array, array, negated, negated], "x.pt")
    loaded = list(tw.load("x.pt", to).values())
    found = [np.asarray(each) for each in loaded]
    np.testing.assert_array_equal(found, [array, array, -array, -array])
    assert np.shares_memory(*found[:2])
    assert np.shares_memory(*found[2:])
    assert to == "jax" or loaded[0] is not loaded[1]


def test_an_array_with_many_names_is_written_back_once():
    torch.save([np.ones(1000), np.array(["a" * 1000])] * 100, "a.pt")
    convert("a.pt b.pt")
    assert Path("b.pt").stat().st_size < 30_000
    assert [each.shape for each in torch.load("b.pt", weights_only=False)] == [(1000,), (1,)] * 100


def test_tensors_that_repeat_the_same_bytes_beyond_the_limit_are_refused(monkeypatch):
    monkeypatch.setattr("tensorway._files.contents.MAX_REPEATED_BYTES", 0)
    monkeypatch.setattr("tensorway._files.contents.MAX_COMPRESSION", 10)
    whole = torch.ones(10_000)
    torch.save([whole] * 50, "tied.pt")
    torch.save([whole[at:] for at in range(50)], "windows.pt")
    assert len(tw.load("tied.pt", dtype="float16")) == 50
    assert convert("tied.pt out.safetensors --drop-tied")["tensors"] == 1
    with pytest.raises(tw.FileError, match="repeat"):
        convert("tied.pt out.safetensors")
    with pytest.raises(tw.FileError, match="repeat"):
        tw.load("windows.pt", dtype="float16")


def test_tensors_go_back_to_their_own_objects_whatever_dots_their_names_have():
    dots = "." * 400_000  # a search that tries each dot takes minutes
    tree = {"a": {dots: GRID, "c": GRID + 1}, "a.b": {"c": GRID + 2}, "a-": {"c": GRID + 3}}
    torch.save({name: argparse.Namespace(**each) for name, each in tree.items()}, "a.pt")
    convert("a.pt b.pt")
    assert_same(torch.load("b.pt"), tree)
