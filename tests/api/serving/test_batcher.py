"""The Batcher. Each expected answer comes from NumPy, PyTorch or ONNX Runtime on that request alone."""

import asyncio
import gc
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import numpy_helper

import tensorway as tw
from tensorway import serving
from tensorway.serving import Batcher

from support import frameworks, models, run_python
from support.frameworks import TYPES, assert_same, sample
from support.models import INT64, STRING, node, tensor

LONG = 60  # seconds that no passing test waits out
TABLE = np.random.default_rng(0).standard_normal((50, 4), np.float32)
PAD = {"ids": 0, "mask": 0}


def embedder():
    """It looks tokens up, sums those under the mask, and compares each with each."""
    nodes = [
        node("Gather", ["table", "ids"], ["tokens"]),
        node("Einsum", ["tokens", "mask"], ["pooled"], equation="blw,bl->bw"),
        node("Einsum", ["tokens", "tokens"], ["pairs"], equation="biw,bjw->bij"),
    ]
    inputs = [tensor("ids", ["batch", "length"], INT64), tensor("mask", ["batch", "length"])]
    outputs = [
        tensor("tokens", ["batch", "length", 4]),
        tensor("pooled", ["batch", 4]),
        tensor("pairs", ["batch", "length", "length"]),
    ]
    return models.model(nodes, inputs, outputs, [numpy_helper.from_array(TABLE, "table")])


def sentence(length, rows=1):
    ids = np.random.default_rng(length).integers(1, 50, (rows, length))
    return {"ids": ids, "mask": np.ones((rows, length), np.float32)}


def assert_embedded(outputs, request):
    tokens = TABLE[request["ids"]]
    assert list(outputs.keys()) == ["tokens", "pooled", "pairs"]
    assert_same(frameworks.read(outputs.tokens), tokens)
    for name, expected in (("pooled", tokens.sum(1)), ("pairs", tokens @ tokens.transpose(0, 2, 1))):
        np.testing.assert_allclose(frameworks.read(outputs[name]), expected, atol=1e-4, strict=True)


def together(model, requests, **options):
    """The futures and the counters, when all the requests wait at once."""
    with Batcher(model, max_wait=LONG, **options) as batcher:
        futures = [batcher.submit(each) for each in requests]
    return futures, batcher.stats


class Gated(torch.nn.Module):
    """Doubles its input once it is let through, and notes each run's first column."""

    def __init__(self):
        super().__init__()
        self.entered, self.open, self.runs = threading.Event(), threading.Event(), []

    def forward(self, x):
        self.entered.set()
        assert self.open.wait(LONG)
        self.runs.append(x[:, 0].tolist())
        return 2 * x


def row(value, length=1):
    return np.full((1, length), value, np.int64)


@pytest.fixture
def busy():
    """Makes a Batcher whose model is held inside a first request."""
    module, made = Gated(), []

    def make(**options):
        made.append(Batcher(tw.Model(module), **{"max_wait": 0, "check": False} | options))
        made[0].submit(row(0))
        assert module.entered.wait(LONG)
        return made[0], module

    yield make
    module.open.set()
    made[0].close()


def test_each_caller_gets_its_own_answer_in_its_own_framework():
    names, requests = (
        ["torch", "numpy", "ort", "numpy"],
        [sentence(4), sentence(2, 3), sentence(3), sentence(1)],
    )
    given = [
        {key: frameworks.make(name, x) for key, x in request.items()}
        for name, request in zip(names, requests, strict=True)
    ]
    given[3] = {key: x.tolist() for key, x in reversed(requests[3].items())}
    futures, stats = together(tw.Model(embedder()), given, pad=PAD)
    assert (stats.batch_sizes, stats.fallback) == ({4: 1}, None)
    for future, name, request in zip(futures, names, requests, strict=True):
        assert {type(each) for each in future.result()} == {TYPES[name]}
        assert_embedded(future.result(), request)  # pooled is as wide as the batch is long, and is not cut
    assert futures[1].result().pairs.flags.c_contiguous


def test_without_pad_requests_are_grouped_by_shape():
    requests = [sentence(length) for length in (2, 3, 2, 3, 2, 5)]
    futures, stats = together(tw.Model(embedder()), requests)
    assert stats.batch_sizes == {1: 1, 2: 1, 3: 1}
    assert (stats.accepted, stats.batches, stats.mean_batch_size) == (6, 3, 2)
    assert 0 < stats.mean_wait <= stats.longest_wait
    assert pickle.loads(pickle.dumps(stats)) == stats
    for future, request in zip(futures, requests, strict=True):
        assert_embedded(future.result(), request)


def test_an_input_that_pad_leaves_out_is_never_padded():
    with pytest.warns(UserWarning, match="mask.* shares length"):
        futures, stats = together(tw.Model(embedder()), [sentence(2), sentence(3)], pad={"ids": 0})
    assert stats.batch_sizes == {1: 2}
    assert_embedded(futures[0].result(), sentence(2))


def test_only_dynamic_axes_are_padded_wherever_they_are():
    model = tw.Model(models.unary("Neg", ("n", 2, "height", "width")))
    requests = [sample("float32", (1, 2, *size)) for size in ((1, 3), (2, 1), (3, 2))]
    futures, stats = together(model, requests, pad={"x": 7})
    assert (stats.batch_sizes, stats.fallback) == ({3: 1}, None)
    for future, x in zip(futures, requests, strict=True):
        assert_same(future.result().y, -x)


def test_max_batch_counts_rows_and_a_larger_request_runs_alone(busy):
    batcher, module = busy(max_batch=3)
    futures = [batcher.submit(x) for x in (row(1), np.full((4, 1), 2), np.full((2, 1), 3), row(4))]
    module.open.set()
    wait(futures)
    assert module.runs[1:] == [[1, 3, 3], [2] * 4, [4]]


class Translator(torch.nn.Module):
    def forward(self, source, target, scale=1):
        logits = scale * (target + source.sum(1, keepdim=True))
        return {"logits": logits, "layers": (source + 1, source + 2), "nothing": None}


def test_trim_names_a_modules_outputs_and_settings_part_its_requests():
    def pair(source, target, **more):
        return {"source": torch.arange(source)[None], "target": torch.ones(1, target).long(), **more}

    requests = [pair(2, 5), pair(4, 1), pair(3, 3, scale=2), pair(1, 2, scale=2), pair(1, 2, scale=2.0)]
    options = {"pad": {"source": 0, "target": 0}, "trim": {"logits": "target", "layers": "source"}}
    futures, stats = together(tw.Model(Translator()), requests, **options)
    assert (stats.batch_sizes, stats.fallback) == ({1: 1, 2: 2}, None)
    for future, request in zip(futures, requests, strict=True):
        torch.testing.assert_close(dict(future.result()), Translator()(**request))


def test_strings_and_maps_are_batched():
    nodes = [node("Identity", ["text"], ["same"])]
    nodes.append(node("ZipMap", ["x"], ["scores"], domain="ai.onnx.ml", classlabels_strings=["a", "b"]))
    inputs = [tensor("text", ["n"], STRING), tensor("x", ["n", 2])]
    scores = models.helper.make_sequence_type_proto(
        models.helper.make_map_type_proto(STRING, models.helper.make_tensor_type_proto(models.FLOAT, []))
    )
    outputs = [tensor("same", ["n"], STRING), models.helper.make_value_info("scores", scores)]
    model = tw.Model(models.model(nodes, inputs, outputs))
    requests = [{"text": ["é"], "x": [[1, 2]]}, {"text": np.array([b"b", b"c"]), "x": torch.eye(2)}]
    futures, stats = together(model, requests)
    assert (stats.batch_sizes, stats.fallback) == ({2: 1}, None)
    assert [(each.result().same.tolist(), each.result().scores) for each in futures] == [
        (["é"], [{"a": 1, "b": 2}]),
        (["b", "c"], [{"a": 1, "b": 0}, {"a": 0, "b": 1}]),
    ]
    with Batcher(model) as batcher, pytest.raises(tw.TensorwayError, match=r"input 'text'.*index \[1\]"):
        batcher.submit({"text": np.array(["a", None], object), "x": np.eye(2, dtype="f4")})


def test_strings_are_padded_with_a_string():
    values = [[tensor(name, ["n", "length"], STRING)] for name in "xy"]
    model = tw.Model(models.model([node("Identity", ["x"], ["y"])], *values))
    futures, stats = together(model, [[["a"]], [["b", "c"]]], pad={"x": "<pad>"})
    assert ([each.result().y.tolist() for each in futures], stats.batches) == ([[["a"]], [["b", "c"]]], 1)
    with pytest.raises(tw.ArgumentError, match="must be a string"):
        Batcher(model, pad={"x": 3})


def test_the_models_settings_and_a_choice_of_outputs_apply():
    model = tw.Model(models.sum_and_product(), cast_inputs=True, returns="torch")
    with Batcher(model, max_wait=LONG) as batcher:
        inputs, futures = {"a": np.ones((1, 3))}, []
        for value, outputs in ((2, "product"), (3, ["product"]), (4, None)):
            inputs["b"] = np.full((1, 3), value)  # the one dict is filled again
            futures.append(batcher.submit(inputs, outputs=outputs))
        inputs.clear()
    assert [list(each.result().keys()) for each in futures] == [["product"], ["product"], ["sum", "product"]]
    assert [each.result().product[0, 0] for each in futures] == [torch.tensor(each) for each in (2.0, 3, 4)]
    assert batcher.stats.batch_sizes == {1: 1, 2: 1}


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (models.unary("Neg", (1, 3)), "fixed length"),
        (models.unary("Neg", ("n", "n")), "another axis"),
        (models.unary("Softmax", ("n", 3), axis=0), "mixes the rows"),
        (models.unary("MeanVarianceNormalization", ("n", 3, 2, 2)), "mixes the rows"),
        (
            models.model(
                [node("ReduceSum", ["x"], ["y"], keepdims=0)], [tensor("x", ["n", 3])], [tensor("y", None)]
            ),
            "2 rows",
        ),
    ],
)
def test_a_model_that_is_seen_to_mix_rows_is_refused(model, words):
    with pytest.raises(tw.ModelError, match=words):
        Batcher(tw.Model(model))
    Batcher(tw.Model(model), max_batch=1).close()


def test_a_model_with_random_outputs_is_batched():
    model = tw.Model(models.unary("RandomNormalLike", ("n", 3)))
    assert together(model, [np.ones((1, 3), "f4")] * 2)[1].fallback is None


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "lengths", "words"),
    [
        (lambda x: x - x.mean(0), (3, 3, 3), "batching changes.* differs by"),
        (lambda x: x.cumsum(0), (3, 3, 3), "batching changes"),
        (lambda x: x.sum(), (3, 3, 3), "batching changes.* 3 rows"),
        (lambda x: torch.cat([x - x.mean(0), x - 1e9], 1), (3, 3, 3), "batching changes.* differs by"),
        (lambda x: x.sub_(x.mean(0) / 2), (3, 3, 3), "batching changes.* differs by"),
        (lambda x: x.view(1, 3), (3, 3, 3), "batching changes.* two requests fails"),
        (lambda x: x.T, (3, 3, 3), "batching changes"),
        (lambda x: x.mean(1), (3, 1, 3), "padding changes.* differs by"),
        (lambda x: -x, (3, 1, 3), r"padding changes.*\[1, 3\] instead of float32\[1, 1\].*trim="),
    ],
)
def test_where_only_a_run_shows_a_change_callers_still_get_their_own_answers(function, lengths, words):
    requests = [torch.arange(length)[None] + 1.0 + at for at, length in enumerate(lengths)]
    with pytest.warns(RuntimeWarning, match=words):
        futures, stats = together(tw.Model(Function(function)), map(torch.clone, requests), pad={"x": 0})
    assert stats.fallback
    for future, x in zip(futures, requests, strict=True):
        assert torch.equal(future.result().output, function(x))


def test_equal_requests_do_not_pass_for_a_check():
    with Batcher(tw.Model(Function(lambda x: x - x.mean(0))), max_batch=2, max_wait=LONG) as batcher:
        for _ in range(5):
            wait([batcher.submit(torch.ones(1, 2)) for _ in range(2)])
        with pytest.warns(RuntimeWarning):
            futures = wait([batcher.submit(torch.full((1, 2), each)) for each in (1.0, 2.0)]).done
    assert [each.result().output.tolist() for each in futures] == [[[0, 0]]] * 2


class Centring(torch.nn.Module):
    def forward(self, x, centre=False):
        return x - x.mean(0) if centre else x


def test_a_flag_that_is_new_gets_a_check_of_its_own():
    with Batcher(tw.Model(Centring()), max_batch=2, max_wait=LONG) as batcher:

        def pair(centre):
            return wait([batcher.submit({"x": torch.full((1, 2), x), "centre": centre}) for x in (1.0, 2.0)])

        for _ in range(5):
            pair(False)
        with pytest.warns(RuntimeWarning):
            futures = pair(True).done
    assert [each.result().output.tolist() for each in futures] == [[[0, 0]]] * 2


def test_what_a_caller_does_with_its_future_never_stops_the_batcher(busy):
    batcher, module = busy()
    exits, settled, last = (batcher.submit(row(value)) for value in (1, 2, 3))
    exits.add_done_callback(lambda _: sys.exit())
    settled.set_exception(TimeoutError())
    module.open.set()
    assert last.result(LONG).output.tolist() == [[6]]
    assert module.runs == [[0], [1, 3]]


def test_a_bad_request_fails_alone_on_arrival_or_in_the_run():
    requests = [sentence(length) for length in range(1, 8)]
    requests[4]["ids"][0, 0] = 1000
    with Batcher(tw.Model(embedder()), max_wait=LONG, pad=PAD) as batcher:
        futures = [batcher.submit(each) for each in requests]
        for bad, words in (
            ({"ids": row(1)}, "missing input 'mask'"),
            (sentence(2) | {"ids": np.ones((1, 2))}, "expected int64"),
            (sentence(2) | {"ids": row(1, 3)}, "length="),
        ):
            with pytest.raises(tw.InputError, match=words):
                batcher.submit(bad)
        with pytest.raises(tw.NoSuchOutputError):
            batcher.submit(sentence(1), outputs="absent")
    assert isinstance(futures.pop(4).exception(), tw.ModelError)
    del requests[4]
    for future, request in zip(futures, requests, strict=True):
        assert_embedded(future.result(), request)
    assert (batcher.stats.accepted, batcher.stats.failed) == (7, 1)


def test_cancelled_and_expired_requests_never_run(busy):
    batcher, module = busy()
    cancelled, expired, kept = (
        batcher.submit(row(1)),
        batcher.submit(row(2), timeout=0),
        batcher.submit(row(3)),
    )
    assert cancelled.cancel()
    module.open.set()
    assert not wait([cancelled, expired, kept], LONG).not_done
    assert isinstance(expired.exception(), serving.RequestExpiredError)
    assert (module.runs, batcher.stats.cancelled, batcher.stats.expired) == ([[0], [3]], 1, 1)


def test_a_full_queue_raises_at_once_and_dropped_requests_make_room(busy):
    batcher, module = busy(max_queue=2)
    first, expired = batcher.submit(row(1)), batcher.submit(row(2), timeout=0)
    batcher.submit(row(3))
    assert isinstance(expired.exception(0), TimeoutError)
    with pytest.raises(serving.QueueFullError, match="max_queue"):
        batcher.submit(row(4))
    first.cancel()
    batcher.submit(row(5))
    assert (batcher.stats.queued, batcher.stats.rejected) == (2, 1)
    module.open.set()
    batcher.close()
    assert module.runs == [[0], [3, 5]]
    with pytest.raises(tw.ClosedError):
        batcher.submit(row(6))


def test_a_long_request_neither_pads_the_short_ones_nor_starves(busy):
    batcher, module = busy(pad={"x": 0}, trim="output", max_batch=8)
    lengths = [10, 500, *[11, 12] * 6, 490]
    futures = [batcher.submit(row(length, length)) for length in lengths]
    module.open.set()
    assert [each.result().output.shape for each in futures] == [(1, length) for length in lengths]
    assert module.runs[1:] == [[10, *[11] * 6, 12], [500, 490], [12] * 5]


def test_a_wide_request_is_not_padded_to_a_tall_one():
    model = tw.Model(models.unary("Neg", ("n", "height", "width")))
    requests = [np.ones(shape, "f4") for shape in ((1, 2, 100), (1, 100, 2), (1, 2, 99))]
    assert together(model, requests, pad={"x": 0})[1].batch_sizes == {1: 1, 2: 1}


def test_a_lone_caller_does_not_wait_for_company():
    with Batcher(tw.Model(embedder()), max_batch=2, max_wait=3600) as batcher:
        batcher.submit(sentence(2, rows=2)).result(LONG)
        for _ in range(3):
            assert_embedded(batcher.submit(sentence(2)).result(LONG), sentence(2))


def test_the_event_loop_runs_on_while_the_model_does(busy):
    batcher, module = busy()

    async def main():
        tasks = [asyncio.create_task(batcher(row(value))) for value in (1, 2, 3)]
        await asyncio.sleep(0)
        tasks.pop(1).cancel()
        closing = asyncio.create_task(batcher.aclose())
        await asyncio.sleep(0.01)
        module.open.set()
        await closing
        return [each.output.tolist() for each in await asyncio.gather(*tasks)]

    assert asyncio.run(main()) == [[[2]], [[6]]]
    assert module.runs == [[0], [1, 3]]


def test_threads_and_event_loops_share_a_batcher():
    async def client(batcher, seed):
        for length in np.random.default_rng(seed).integers(1, 40, 10).tolist():
            assert_embedded(await batcher(sentence(length)), sentence(length))

    async def clients(batcher, seed):
        await asyncio.gather(*(client(batcher, 8 * seed + each) for each in range(8)))

    with Batcher(tw.Model(embedder()), pad=PAD) as batcher, ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda seed: asyncio.run(clients(batcher, seed)), range(3)))
    assert (batcher.stats.accepted, batcher.stats.fallback) == (240, None)


def test_a_batcher_that_is_dropped_answers_and_ends_its_thread():
    batcher = Batcher(tw.Model(embedder()), max_wait=3600)
    future, thread = batcher.submit(sentence(2)), batcher._worker._thread
    del batcher
    gc.collect()
    assert_embedded(future.result(LONG), sentence(2))
    thread.join(LONG)
    assert not thread.is_alive()


def test_exit_finishes_what_was_accepted_and_a_forked_child_is_told(tmp_path):
    (tmp_path / "m.onnx").write_bytes(models.unary("Neg").SerializeToString())
    code = """
        import os, tensorway as tw
        from tensorway import serving
        batcher = serving.Batcher(tw.Model("m.onnx"), max_wait=3600)
        if not os.fork():
            try:
                batcher.submit([1.0])
            except tw.ClosedError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        batcher.submit([1.0]).add_done_callback(lambda future: print(future.result().y))
    """
    assert run_python(code, cwd=tmp_path).endswith("Make the Batcher in this process.\n[-1.]")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_batch": 0}, "max_batch"),
        ({"max_queue": 1.5}, "max_queue"),
        ({"max_wait": -1}, "max_wait"),
        ({"pad": ["ids"]}, "must be a dict"),
        ({"pad": {"absent": 0}}, "'absent'"),
        ({"pad": {"ids": 0.5}}, "fits int64"),
        ({"pad": PAD, "trim": ["absent"]}, "'absent'"),
        ({"trim": "tokens"}, "input of pad"),
    ],
)
def test_bad_settings_are_refused(options, words):
    with pytest.raises(tw.ArgumentError, match=words):
        Batcher(tw.Model(embedder()), **options)


def test_pad_needs_a_dynamic_axis():
    with pytest.raises(tw.ArgumentError, match="no dynamic axis"):
        Batcher(tw.Model(models.sum_and_product()), pad={"a": 0})


@pytest.mark.download
def test_minilm_gives_padded_requests_their_own_answers():
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session, requests = onnxruntime.InferenceSession(path), []
    for length in range(5, 29, 2):
        ids = np.random.default_rng(length).integers(1000, 30_000, (1, length))
        requests.append({"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids})
    futures, stats = together(tw.Model(path), requests, pad=dict.fromkeys(requests[0], 0))
    assert (stats.batches < 6, stats.fallback) == (True, None)
    for future, request in zip(futures, requests, strict=True):
        np.testing.assert_allclose(future.result()[0], session.run(None, request)[0], atol=1e-4, strict=True)
    quantized = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    with pytest.raises(tw.ModelError, match="mixes the rows"):  # it takes one scale from the whole batch
        Batcher(tw.Model(quantized))
