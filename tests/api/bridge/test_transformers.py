"""bridge on transformers' models: tiny random ones, and real ones under the `download` mark."""

import copy
import gc
import re
import runpy
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tensorway as tw

from support import ROOT

MODES = [{}, {"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}]
EXAMPLE = {"input_ids": torch.tensor([[5, 6, 7]])}


@pytest.fixture(scope="module")
def transformers():
    import transformers

    return transformers


def assert_same_tokens(original, fast, inputs, modes=MODES):
    for mode in modes:
        tokens = []
        for model in (original, fast):
            torch.manual_seed(0)
            tokens.append(model.generate(**inputs, **mode, max_new_tokens=8).tolist())
        assert tokens[0] == tokens[1], mode


def padded():
    mask = torch.ones(3, 6, dtype=torch.long)
    mask[1, :3] = 0
    return {"input_ids": (torch.arange(18).view(3, 6) + 3) * mask, "attention_mask": mask}


def tiny(transformers, auto, family, **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 40, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **sizes | tokens | settings)
    return getattr(transformers, auto).from_config(config).eval()


@pytest.fixture(scope="module")
def decoders(transformers):
    """Rotary positions, shared heads, and a window shorter than the prompts."""
    settings = {
        "intermediate_size": 8,
        "num_key_value_heads": 1,
        "sliding_window": 4,
        "initializer_range": 0.5,
    }
    original = tiny(transformers, "AutoModelForCausalLM", "mistral", **settings)
    twin = copy.deepcopy(original)
    return twin, tw.bridge(original, EXAMPLE), weakref.ref(original.lm_head.weight)


def test_a_decoder_generates_the_same_tokens_without_the_original(decoders):
    original, fast, weight = decoders
    gc.collect()
    assert weight() is None
    assert_same_tokens(original, fast, padded(), [*MODES, {"use_cache": False}, {"prefill_chunk_size": 4}])
    assert_same_tokens(original, fast, {"inputs": torch.tensor([[9]])})


def test_a_direct_call_gives_every_position_and_grows_the_callers_cache_uncopied(decoders, transformers):
    original, fast, _ = decoders
    ids, cache = padded()["input_ids"][::2].contiguous(), transformers.DynamicCache()
    expected, first = original(ids), fast(ids[:, :5], cache=cache)
    last = ids[:, 5:].contiguous()
    with tw.no_copies():
        second = fast(last, past_key_values=cache, return_dict=False)
    assert (type(first), first.cache, second[1], cache.get_seq_length()) == (type(expected), cache, cache, 6)
    torch.testing.assert_close(torch.cat([first.logits, second[0]], 1), expected.logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        (
            {"output_hidden_states": True, "return_dict_in_generate": True},
            "lacks the argument 'output_hidden_states'",
        ),
        ({"cache_implementation": "static"}, "'cache'.* not a .*StaticCache"),
        ({"input_ids": None, "inputs_embeds": torch.ones(1, 3, 8)}, "lacks the argument 'inputs_embeds'"),
        ({"input_ids": torch.tensor([[5, 40]])}, "'input_ids' holds the index 40"),
    ],
)
def test_what_a_decoders_export_lacks_is_named(decoders, keywords, words):
    with pytest.raises(tw.InputError, match=words):
        decoders[1].generate(**EXAMPLE | keywords, max_new_tokens=2)


def test_an_encoder_decoder_generates_the_same_tokens_and_its_encoder_serves_the_original(
    transformers, monkeypatch
):
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    original = tiny(
        transformers, "AutoModelForSeq2SeqLM", "bart", **sizes, init_std=0.5, max_position_embeddings=12
    )
    fast = tw.bridge(original, EXAMPLE, path="bart")
    assert_same_tokens(original, fast, padded())
    assert_same_tokens(original, fast, EXAMPLE, MODES[:1])
    call = padded() | {"decoder_input_ids": padded()["input_ids"][:, 3:]}
    for name in ("logits", "encoder_last_hidden_state"):
        torch.testing.assert_close(fast(**call)[name], original(**call)[name], rtol=1e-4, atol=1e-4)
    with pytest.raises(tw.InputError, match="12 positions"):
        fast.generate(**EXAMPLE, min_new_tokens=13, max_new_tokens=13)
    assert fast.get_encoder()(torch.ones(1, 12, dtype=torch.long))[0].shape == (1, 12, 8)
    with pytest.raises(tw.InputError, match=r"'input_ids' has length 13 .* up to 12"):
        fast.generate(torch.ones(1, 13, dtype=torch.long), max_new_tokens=1)
    for name in ("input_ids", "decoder_input_ids"):
        with pytest.raises(tw.InputError, match=f"'{name}' holds the index 4[0-9]"):
            fast(**call | {name: call[name] + 40})
    monkeypatch.delattr(torch.onnx, "export")
    assert_same_tokens(original, tw.bridge(original, padded(), path="bart"), padded(), MODES[:1])
    mixed = copy.deepcopy(original)
    mixed.model.encoder = fast.get_encoder()
    assert_same_tokens(original, mixed, padded(), MODES[:2])


def test_a_source_mask_that_the_example_lacked_is_not_dropped(transformers, monkeypatch):
    """Each graph is its module here, behind a real Part's check of the arguments, to spare three exports."""

    class Unexported:
        def __init__(self, example):
            self.example = example
            self.inputs = [SimpleNamespace(name=name, shape=None) for name in example.tensors]

        def __call__(self, **feeds):
            tensors = {name: torch.as_tensor(each) for name, each in feeds.items()}
            results = tw.convert(self.example.run(tensors)[0], "torch")
            return SimpleNamespace(values=lambda: list(results.values()))

    def provide(workshop, name, file, example, *others):
        workshop.records[name] = {"limits": {}, "notes": []}
        return Unexported(example)

    monkeypatch.setattr("tensorway._bridge.workshop.ExportingWorkshop._provide", provide)
    original, ids = tiny(transformers, "AutoModelForSeq2SeqLM", "t5", d_ff=8, d_kv=4), EXAMPLE["input_ids"]
    fast = tw.bridge(original, EXAMPLE, dynamic_axes={0: "batch", 1: "tokens"})
    call = {"encoder_outputs": original.get_encoder()(ids), "decoder_input_ids": ids}
    torch.testing.assert_close(fast(**call).logits, original(**call).logits)
    with pytest.raises(tw.InputError, match="lacks the argument 'attention_mask'"):
        fast(**call, attention_mask=torch.tensor([[1, 1, 0]]))


def test_an_encoder_gives_each_hidden_state_once_and_so_does_the_original_afterwards(transformers):
    original = tiny(transformers, "AutoModel", "bert", intermediate_size=8)
    call = EXAMPLE | {"output_hidden_states": True}
    expected = copy.deepcopy(original)(**call).hidden_states
    fast = tw.bridge(original, call, "openvino")
    for model in (fast, original):
        torch.testing.assert_close(model(**call).hidden_states, expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(tw.InputError, match="'input_ids' holds the index 40"):
        fast(**call | {"input_ids": torch.tensor([[5, 40]])})


def test_a_cache_of_another_kind_is_refused_by_name(transformers):
    with pytest.raises(tw.ExportError, match="LinearAttentionLayer"):
        tw.bridge(tiny(transformers, "AutoModelForCausalLM", "mamba"), EXAMPLE)


def test_bfloat16_and_a_decoders_dynamic_axes_are_refused_before_the_export(transformers):
    with pytest.raises(tw.ArgumentError, match="Leave dynamic_axes out"):
        tw.bridge(tiny(transformers, "AutoModelForCausalLM", "gpt2"), EXAMPLE, dynamic_axes={0: "batch"})
    with pytest.raises(tw.ExportError, match=r"dtype=torch\.float32"):
        tw.bridge(tiny(transformers, "AutoModelForCausalLM", "gpt2").bfloat16(), EXAMPLE)


def test_export_onnx_takes_a_dynamic_cache_and_leaves_it_untouched(transformers, tmp_path):
    model = tiny(transformers, "AutoModelForCausalLM", "gpt2")
    cache, ids = model(**EXAMPLE).cache, torch.tensor([[8, 9]])
    inputs = {"input_ids": ids, "attention_mask": torch.ones(1, 5, dtype=torch.long), "cache": cache}
    axes = {"input_ids": {1: "seq"}, "attention_mask": {1: "past+seq"}, "cache": {2: "past"}}
    tw.export_onnx(model, inputs, tmp_path / "m.onnx", dynamic_axes=axes)
    assert tw.compare(model, tmp_path / "m.onnx", inputs).ok
    assert cache.get_seq_length() == 3
    logits, grown = tw.Model(tmp_path / "m.onnx")(**inputs)
    torch.testing.assert_close(logits, model(**inputs).logits)
    torch.testing.assert_close(grown["layers"][0]["keys"], cache.layers[0].keys)


PROMPTS = ["The capital of France is", "Once"]


@pytest.mark.download
def test_distilgpt2_in_the_docs_the_example_and_a_pipeline(transformers, capsys):
    """All but the first find the export in the folder."""
    for page in ("README.md", "docs/bridge.md"):
        (code,) = re.findall(r"```py\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
        exec(code, names := {})
    original, tokenizer = names["model"], names["tokenizer"]
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True)
    for fast in (names["fast"], tw.bridge(original, inputs, "openvino", "distilgpt2")):
        assert_same_tokens(original, fast, inputs)
        pipelines = (
            transformers.pipeline("text-generation", each, tokenizer=tokenizer) for each in (original, fast)
        )
        expected, found = (each(PROMPTS, max_new_tokens=5, do_sample=False) for each in pipelines)
        assert found == expected
        with pytest.raises(tw.InputError, match="1024 positions"):
            fast(torch.ones(1, 1025, dtype=torch.long))
        with pytest.raises(tw.InputError, match="holds the index 50257"):
            fast(torch.tensor([[50257]]))
    runpy.run_path(str(ROOT / "examples/generate.py"), run_name="__main__")
    assert "The same tokens as PyTorch: True" in capsys.readouterr().out


@pytest.mark.download
def test_smollm2(transformers):
    name = "HuggingFaceTB/SmolLM2-135M"
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        name, padding_side="left", pad_token="<|endoftext|>"
    )
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    fast = tw.bridge(original, tokenizer("Hello", return_tensors="pt"))
    assert_same_tokens(original, fast, tokenizer(PROMPTS, return_tensors="pt", padding=True))


@pytest.mark.download
def test_t5_small(transformers):
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    original = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    fast = tw.bridge(original, tokenizer("Hello", return_tensors="pt"))
    prompts = [f"translate English to German: {each}" for each in PROMPTS]
    assert_same_tokens(original, fast, tokenizer(prompts, return_tensors="pt", padding=True))


@pytest.mark.download
def test_whisper_tiny(transformers):
    processor = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")
    original = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    sounds = [0.3 * np.sin(np.arange(32000, dtype=np.float32) * pitch) for pitch in (0.1, 0.23)]
    fast = tw.bridge(original, processor(sounds[0], sampling_rate=16000, return_tensors="pt"))
    inputs = processor(sounds, sampling_rate=16000, return_tensors="pt", return_attention_mask=True)
    assert_same_tokens(original, fast, inputs, [{}, {"num_beams": 2, "language": "en"}])
