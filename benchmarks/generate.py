"""Greedy generation with distilgpt2: a bridged model, PyTorch, and a bare loop over `session.run`.

An argument names a folder in which to keep the export between runs.
"""

import functools
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import onnxruntime
import torch
from timing import print_machine, table
from transformers import AutoModelForCausalLM, AutoTokenizer

import tensorway as tw

NAME, TOKENS, ROUNDS = "distilbert/distilgpt2", 32, 5


def bare_loop(session, ids):
    past = [each for each in session.get_inputs() if each.name.startswith("past_")]
    cache = [np.empty((1, each.shape[1], 0, each.shape[3]), np.float32) for each in past]
    names, tokens, new = [each.name for each in past], ids[0].tolist(), ids
    for _ in range(TOKENS):
        feeds = {
            "input_ids": new,
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(len(tokens) - new.shape[1], len(tokens))[None],
            "logits_to_keep": np.array([new.shape[1] - 1]),
        }
        logits, *cache = session.run(None, feeds | dict(zip(names, cache, strict=True)))
        new = logits[:, -1].argmax(-1)[:, None]
        tokens.append(new.item())
    return tokens


def timed(function, times):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        start = time.perf_counter()
        result = function(*args, **kwargs)
        times.append(time.perf_counter() - start)
        return result

    return wrapper


def own_share(fast, generate):
    """The seconds of a step inside `forward` but outside ONNX Runtime, and the seconds of a token."""
    native, forwards, runs, whole = onnxruntime.capi._pybind_state.InferenceSession, [], [], []
    run, forward = native.run, fast.forward
    native.run, fast.forward = timed(run, runs), timed(forward, forwards)
    for _ in range(3):
        timed(generate, whole)()
    native.run, fast.forward = run, forward
    return median(outer - inner for outer, inner in zip(forwards, runs, strict=True)), median(whole) / TOKENS


def measure(model, prompt, folder, threads, apart):
    """apart: as docs/bridge.md advises, so that neither library's idle threads slow the other."""
    plain, options = onnxruntime.SessionOptions(), onnxruntime.SessionOptions()
    plain.intra_op_num_threads = options.intra_op_num_threads = threads
    if apart:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    fast = tw.bridge(model, prompt, path=folder, options=options)
    session = onnxruntime.InferenceSession(Path(folder, "model.onnx"), plain)

    def generate(either):
        torch.set_num_threads(1 if apart and either is fast else threads)
        return either.generate(**prompt, max_new_tokens=TOKENS, pad_token_id=0)[0].tolist()

    rivals = [
        lambda: generate(fast),
        lambda: generate(model),
        lambda: bare_loop(session, prompt["input_ids"].numpy()),
    ]
    assert rivals[0]() == rivals[1]() == rivals[2]()
    times = [[], [], []]
    for _ in range(ROUNDS):
        for rival, seconds in zip(rivals, times, strict=True):
            timed(rival, seconds)()
    ours, pytorch, bare = map(median, times)
    with tw.trace_copies() as copies:
        rivals[0]()
    own, token = own_share(fast, rivals[0])
    speeds = (f"{TOKENS / each:.1f}" for each in (ours, pytorch, bare))
    return (
        f"{threads}, kept apart" if apart else threads,
        *speeds,
        f"{ours / pytorch:.2f}×",
        f"{ours / bare:.2f}×",
        f"{own * 1e6:.0f} µs, {own / token:.1%}",
        len(copies),
    )


def main():
    print_machine()
    model = AutoModelForCausalLM.from_pretrained(NAME)
    prompt = AutoTokenizer.from_pretrained(NAME)("The best way to learn a language is", return_tensors="pt")
    with tempfile.TemporaryDirectory() as temporary:
        folder = sys.argv[1] if len(sys.argv) > 1 else temporary
        rows = [measure(model, prompt, folder, *each) for each in ((1, False), (2, False), (2, True))]
    speeds = (f"{name}, tokens/s" for name in ("bridge", "PyTorch", "bare loop"))
    table(("threads", *speeds, "time to PyTorch's", "to the loop's", "our share of a token", "copies"), rows)


if __name__ == "__main__":
    main()
