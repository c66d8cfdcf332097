"""The options of convert and load, checked with PyTorch, safetensors and transformers."""

import argparse
import json
import os
import shutil
from contextlib import nullcontext
from pathlib import Path

import click
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import tensorway as tw

from support.surgery import convert, inspect

W = torch.arange(6.0).reshape(2, 3)
STATE = {"net.0.weight": W, "net.0.bias": W[0] + 1, "net.1.weight": W + 2, "head.weight": W + 3}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.fixture
def checkpoint():
    optimizer = {"state": {0: {"step": torch.tensor(12345.0), "exp_avg": W + 9}}, "lr": 0.1}
    torch.save({"state_dict": STATE, "optimizer": optimizer, "epoch": 3}, "c.pt")


@pytest.mark.usefixtures("checkpoint")
def test_the_options_apply_in_their_order():
    chosen = (
        r"--rename '^net\.(\d)=layers.\1' --rename 'layers(?=\.1)=last' --exclude '*.bias' "
        "--include 'net.*' --include 'head.weight' --select state_dict"
    )
    done = convert(f"c.pt out.safetensors --keep-dtype 'last.*' --dtype float16 {chosen}")
    expected = {"layers.0.weight": W.half(), "last.1.weight": W + 2, "head.weight": (W + 3).half()}
    assert_same(load_file("out.safetensors"), expected)
    assert (done["cast"], done["notes"]) == (2, [])
    assert [each["name"] for each in inspect(f"c.pt {chosen}")["tensors"]] == list(expected)


@pytest.mark.usefixtures("checkpoint")
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--select model", "holds no tensor.*'state_dict', 'optimizer'"),
        ("--select state", "holds no tensor"),
        ("--select state_dict.head.weight", "one tensor"),
        ("--include 'net.*'", "matches nothing"),
        ("--exclude '*.bias' --exclude '*.gamma'", "gamma' matches nothing"),
        ("--exclude '*'", "leave no tensor"),
        ("--rename 'gamma=weight'", "matches nothing"),
        (r"--rename '\.\d\.=.'", "both"),
        ("--rename '.*bias='", "no name"),
        ("--rename '(=a'", "unterminated"),
        (r"--rename 'a=\2'", "invalid group"),
        ("--rename bias", "regular expression"),
        ("--dtype float16 --keep-dtype '*.norm'", "matches nothing"),
        ("--max-shard-size big", "2GB"),
    ],
)
def test_a_mistaken_option_writes_nothing(options, words):
    with pytest.raises((tw.ArgumentError, click.BadParameter), match=words):
        convert(f"c.pt out {options}")
    assert os.listdir() == ["c.pt"]


@pytest.mark.usefixtures("checkpoint")
def test_a_checkpoint_keeps_its_nesting_unless_it_is_renamed():
    convert("c.pt a.pt --exclude 'optimizer.*'")
    assert_same(torch.load("a.pt"), {"state_dict": STATE, "epoch": 3})
    convert("c.pt pytorch_model.bin --select state_dict")
    assert_same(torch.load("pytorch_model.bin"), STATE)
    convert("c.pt b.pt --select state_dict.net")
    assert list(torch.load("b.pt")) == ["0.weight", "0.bias", "1.weight"]
    with pytest.raises(tw.ArgumentError, match="would lose 'epoch'"):
        convert("a.pt a.pt --rename net=layers")


@pytest.mark.usefixtures("checkpoint")
def test_a_dry_run_lists_the_result_and_writes_nothing():
    done = convert("c.pt out/deep/ --select state_dict --dtype bf16 --max-shard-size 20 --dry-run")
    assert done["destination"] == str(Path("out/deep/model.safetensors.index.json"))
    assert done["planned"][0] == {"name": "net.0.weight", "dtype": "bfloat16", "shape": [2, 3], "nbytes": 12}
    with pytest.raises(tw.UnsupportedError, match="bfloat16"):
        convert("c.pt out.npz --dtype bf16 --dry-run")
    assert os.listdir() == ["c.pt"]


@pytest.mark.usefixtures("checkpoint")
def test_load_selects_and_casts():
    assert_same(
        tw.load("c.pt", "torch", select="state_dict", dtype="bf16"),
        {n: t.bfloat16() for n, t in STATE.items()},
    )
    assert tw.load("c.pt", dtype=torch.bfloat16)["optimizer.state.0.step"].tolist() == 12345
    for keywords in ({"dtype": "int8"}, {"select": 1}, {"mmap": "c"}, {"dequantize": "no"}):
        with pytest.raises(tw.ArgumentError):
            tw.load("c.pt", **keywords)


def test_the_dtype_that_an_error_advises_works():
    np.savez("x.npz", w=np.float32([0.5]), ids=np.arange(200))
    loaded = tw.load("x.npz", "jax", dtype="int32")
    assert (loaded["w"].tolist(), loaded["ids"].tolist()) == ([0.5], list(range(200)))
    with pytest.raises(tw.TensorwayError, match="'ids' has values that do not fit int8"):
        tw.load("x.npz", "jax", dtype="int8")
    np.savez("floats.npz", w=np.ones(2), step=np.float64(3))
    with pytest.raises(tw.UnsupportedError, match="dtype="):
        tw.load("floats.npz", "jax")
    assert {str(each.dtype) for each in tw.load("floats.npz", "jax", dtype="float32").values()} == {"float32"}


def test_counters_and_scales_are_not_cast():
    spared = {"state.0.step": torch.tensor(12345.0), "global_step": torch.tensor([12345.0])}
    spared |= {"a.weight_scale": W / 7, "a.input_scale": W[0] / 7, "q.scales": W / 7, "b.w_scale_inv": W / 7}
    cast = {"norm.scale": W / 7, "block.layer_scale": W / 7, "one.bias": torch.ones(1), "time_step": W / 7}
    save_file(spared | cast | {"q.qweight": W.int()}, "a.safetensors")
    (note,) = convert("a.safetensors b.safetensors --dtype bfloat16")["notes"]
    assert "counters and scales" in note
    expected = spared | {name: each.bfloat16() for name, each in cast.items()} | {"q.qweight": W.int()}
    assert_same(load_file("b.safetensors"), expected)


def test_underflow_is_noted_but_not_the_rounding_of_a_few_values():
    torch.manual_seed(0)
    usual = torch.randn(200_000)
    usual[:50] = 1e-12
    save_file({"usual": usual, "tiny": torch.full([3], -1e-9), "zeros": torch.zeros(9)}, "a.safetensors")
    (note,) = convert("a.safetensors b.safetensors --dtype float16")["notes"]
    assert note.endswith("became zero in 'tiny'")
    with pytest.warns(UserWarning, match="became zero in 'tiny'"):
        tw.load("a.safetensors", dtype="float16")


def quantized(shape, grid, block):
    """Float8 codes, their scales, and the values, which are worked out a block at a time."""
    torch.manual_seed(0)
    codes, scale = (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn), torch.rand(grid) / 448
    values, counts = codes.float(), [-(-length // size) for length, size in zip(shape, block, strict=True)]
    for index in np.ndindex(*counts):
        where = tuple(slice(at * size, (at + 1) * size) for at, size in zip(index, block, strict=True))
        values[where] *= scale.reshape(counts)[index]
    return codes, scale, values


@pytest.mark.parametrize(
    ("name", "shape", "grid", "block"),
    [
        ("weight_scale", (4, 6), (), (4, 6)),
        ("scale_weight", (4, 6), (1,), (4, 6)),
        ("weight_scale", (4, 6), (4, 1), (1, 6)),
        ("weight_scale", (4, 4), (4,), (1, 4)),
        ("qscale_weight", (4, 6), (1, 6), (4, 1)),
        ("weight_scale_inv", (256, 384), (2, 3), (128, 128)),
        ("weight_scale_inv", (576, 2000), (5, 16), (128, 128)),
        ("scale", (3, 64), (3, 2), (1, 32)),
        ("weight_scale_inv", (2, 130, 256), (2, 2, 2), (1, 128, 128)),
    ],
)
def test_float8_weights_are_multiplied_by_their_scales(name, shape, grid, block):
    codes, scale, values = quantized(shape, grid, block)
    others = {"fc.bias": W, "norm.scale": W + 1}
    save_file(
        {"fc.weight": codes, f"fc.{name}": scale, "fc.input_scale": torch.ones(()), **others}, "q.safetensors"
    )
    assert convert("q.safetensors out.safetensors --dequantize --dtype bfloat16")["dequantized"] == 1
    expected = {"fc.weight": values, **others}
    assert_same(load_file("out.safetensors"), {name: each.bfloat16() for name, each in expected.items()})
    with pytest.warns(UserWarning, match="more than one size") if shape[0] in (576, 2) else nullcontext():
        assert_same(tw.load("q.safetensors", "torch", dequantize=True), expected)


def test_a_scale_follows_its_weight_through_selection_and_across_shards():
    codes, scale, values = quantized((4, 6), (4, 1), (1, 6))
    tw.save("q.safetensors.index.json", {"fc.weight": codes, "fc.weight_scale": scale}, max_shard_bytes=1)
    options = "--include '*.weight' --rename weight=w --dequantize --layout 'AB->BA'"
    convert(f"q.safetensors.index.json out.pt {options}")
    assert_same(torch.load("out.pt"), {"fc.w": values.T})


def test_blocks_are_dequantized_as_transformers_does():
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    codes, scale, _ = quantized((256, 384), (2, 3), (128, 128))
    save_file({"weight": codes, "weight_scale_inv": scale}, "q.safetensors")
    expected = Fp8Dequantize(None)._dequantize_one(codes, scale, torch.bfloat16)
    assert_same(tw.load("q.safetensors", "torch", dtype="bfloat16", dequantize=True), {"weight": expected})


@pytest.mark.parametrize("grid", [(2,), (7, 1), (10, 7), (1, 1, 2), (0, 1)])
def test_a_scale_that_fits_no_blocks_is_refused(grid):
    save_file({"w": torch.ones(10, 6).to(torch.float8_e5m2), "w_scale": torch.ones(grid)}, "q.safetensors")
    with pytest.raises(tw.FileError, match="not per tensor, channel or block"):
        tw.load("q.safetensors", dequantize=True)


def test_exponents_stored_as_bytes_are_powers_of_two():
    codes = W.to(torch.float8_e4m3fn)
    save_file(
        {"weight": codes, "weight_scale": torch.tensor([[126], [129]], dtype=torch.uint8)}, "q.safetensors"
    )
    assert_same(
        tw.load("q.safetensors", "torch", dequantize=True), {"weight": W * torch.tensor([[0.5], [4]])}
    )


def test_what_is_not_dequantized_is_said():
    codes = W.to(torch.float8_e4m3fn)
    save_file({"a.weight": codes, "a.weight_scale": torch.ones(5, 7)}, "bad.safetensors")
    with pytest.raises(tw.FileError, match=r"'a\.weight'.*not per tensor, channel or block"):
        convert("bad.safetensors out --dequantize")
    assert "Pass --dequantize" in convert("bad.safetensors out --dtype float32")["notes"][0]
    with pytest.warns(UserWarning, match="dequantize=True"):
        tw.load("bad.safetensors", dtype="float32")
    save_file({"a.weight": codes, "b.weight": W.to(torch.int8), "b.weight_scale": W}, "other.safetensors")
    assert convert("other.safetensors out --dequantize")["notes"][0].endswith("'a.weight', 'b.weight'")


def test_a_folder_holds_one_form_of_the_checkpoint():
    torch.save(STATE, "c.pt")
    for size, files in (("40", 4), ("0.06kB", 3), ("1GiB", 1), ("40", 4)):
        convert(f"c.pt out --max-shard-size {size}")
        assert len(os.listdir("out")) == files
        assert_same(tw.load("out", "torch"), STATE)
    convert("out out --max-shard-size 1GB")
    assert os.listdir("out") == ["model.safetensors"]


def test_a_folder_prefers_safetensors_and_the_plain_variant():
    Path("training_args.bin").touch()
    names = ["pytorch_model.bin.index.fp16.json", "pytorch_model.bin.index.json"]
    for number, name in enumerate([*names, "model.safetensors.index.fp16.json", "model.safetensors"]):
        sharded = {"max_shard_bytes": 1} if name.endswith("json") else {}
        tw.save(name, {"a": W + number, "b": W}, **sharded)
        assert_same(tw.load(".", "torch"), {"a": W + number, "b": W})
    os.remove("model.safetensors")
    os.remove("model.safetensors.index.fp16.json")
    with pytest.raises(tw.FileError, match="not their index"):
        tw.load(".")


def round_trips_through_transformers(model, tied):
    """From a training checkpoint to each form that transformers loads."""
    state = model.state_dict()
    torch.save(
        {"state_dict": {f"module.{n}": t for n, t in state.items()}, "args": argparse.Namespace()}, "c.pt"
    )
    chosen, size = r"--select state_dict --rename '^module\.='", sum(t.nbytes for t in state.values()) // 3
    assert "--drop-tied" in convert(f"c.pt copies {chosen} --dry-run")["notes"][0]
    for target, options, variant in [
        ("whole/", "--drop-tied", None),
        ("shards/", f"--drop-tied --max-shard-size {size}", None),
        ("variant/model.fp16.safetensors", f"--drop-tied --max-shard-size {size}", "fp16"),
        ("bin/pytorch_model.bin", f"--max-shard-size {size}", None),
    ]:
        model.config.save_pretrained(folder := target.split("/")[0])
        convert(f"c.pt {target} {chosen} {options}")
        loaded, report = type(model).from_pretrained(folder, variant=variant, output_loading_info=True)
        assert not any(report.values())
        assert_same(loaded.state_dict(), state)
    assert safe_open("whole/model.safetensors", "pt").metadata() == {"format": "pt", **tied}
    assert set(load_file("whole/model.safetensors")) == set(state) - set(tied)
    assert len(json.loads(Path("bin/pytorch_model.bin.index.json").read_text())["weight_map"]) == len(state)
    assert_same(loaded := tw.load("bin", "torch"), dict(state))
    assert all(loaded[name].data_ptr() == loaded[first].data_ptr() for name, first in tied.items())


T5_TIES = dict.fromkeys(
    ["encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight"], "shared.weight"
)


def test_transformers_loads_each_result():
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=50, d_model=8, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    round_trips_through_transformers(T5ForConditionalGeneration(config), T5_TIES)


@pytest.mark.download
def test_transformers_loads_each_form_of_t5():
    from transformers import T5ForConditionalGeneration

    round_trips_through_transformers(
        T5ForConditionalGeneration.from_pretrained("google-t5/t5-small"), T5_TIES
    )
    assert os.path.getsize("whole/model.safetensors") // 10**6 == 242
    for name in os.listdir():
        shutil.rmtree(name) if os.path.isdir(name) else os.remove(name)


@pytest.mark.download
def test_a_published_folder_is_cast_and_sharded_as_transformers_would():
    from huggingface_hub import hf_hub_download
    from transformers import AutoModelForCausalLM

    config, weights = (
        hf_hub_download("distilbert/distilgpt2", n) for n in ("config.json", "model.safetensors")
    )
    convert(f"{Path(weights).parent} out --dtype bfloat16 --max-shard-size 100MB --exclude '*.attn.bias'")
    shutil.copy(config, "out")
    ours, theirs = (
        AutoModelForCausalLM.from_pretrained(p, dtype="bfloat16") for p in ("out", Path(weights).parent)
    )
    assert_same(ours.state_dict(), theirs.state_dict())
    shutil.rmtree("out")


def test_a_cast_of_other_scaled_weights_gets_a_note_too():
    pairs = W.byte().view(torch.float4_e2m1fn_x2)
    weights = {"a.weight": pairs, "a.weight_scale": torch.ones(2, 1), "plain.weight": W.to(torch.float8_e5m2)}
    save_file(weights, "q.safetensors")
    with pytest.warns(UserWarning, match=r"without their scales.*: 'a\.weight'\.$"):
        tw.load("q.safetensors", dtype="bfloat16")


def test_a_config_that_still_says_quantized_gets_a_note():
    codes, scale, _ = quantized((4, 6), (4, 1), (1, 6))
    save_file({"weight": codes, "weight_scale": scale}, "model.safetensors")
    Path("config.json").write_text(json.dumps({"quantization_config": {"quant_method": "fp8"}}))
    assert convert(". .")["notes"] == []
    assert "remove quantization_config" in convert(". . --dequantize")["notes"][0]


def test_a_destination_is_not_taken_for_a_folder_by_mistake():
    np.savez("a.npz", w=W)
    with pytest.raises(tw.ArgumentError, match="empty"):
        convert("a.npz ''")
    with pytest.raises(tw.UnsupportedError, match="folder, which ends in /"):
        convert("a.npz llama-3.1")
    assert os.listdir() == ["a.npz"]
    convert("a.npz .safetensors")
    assert_same(load_file(".safetensors"), {"w": W})


def test_a_folder_of_shards_without_their_index_does_not_give_another_file():
    for name in ("model-00001-of-00002", "model-00002-of-00002", "value_head"):
        save_file({name: W}, f"{name}.safetensors")
    with pytest.raises(tw.FileError, match="not their index"):
        tw.load(".")
    save_file({"whole": W}, "model.safetensors")
    os.remove("value_head.safetensors")
    assert list(tw.load(".")) == ["whole"]
