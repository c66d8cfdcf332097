"""Semantic search across three frameworks with no copy between them.

A tokenizer's NumPy arrays go into all-MiniLM-L6-v2 in ONNX Runtime, its hidden states are pooled
in PyTorch, and NumPy ranks the sentences. Each batch is only as long as its longest sentence, so the
model sees a new shape on most calls. The first run downloads the model (90 MB).

    python examples/semantic_search.py "What should I cook tonight?"
"""

import argparse

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tensorway as tw

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "Simmer the tomatoes with garlic, then toss them with the pasta.",
    "The central bank raised interest rates to slow inflation.",
    "Our puppy chewed through another pair of slippers.",
    "The telescope captured light from a galaxy near the dawn of time.",
    "She scored twice in the second half to win the cup final.",
    "Restart the router if the connection keeps dropping.",
    "Heavy snow is expected in the mountains this weekend.",
    "The night train to Vienna leaves from platform nine.",
]
QUERIES = ["What should I cook tonight?", "My wifi is not working", "Why are loans getting more expensive?"]


def embed(model, tokenizer, texts, batch_size=3):
    """One unit vector for each text, as a NumPy array."""
    batches = (texts[start : start + batch_size] for start in range(0, len(texts), batch_size))
    return np.concatenate([embed_batch(model, tokenizer, each) for each in batches])


def embed_batch(model, tokenizer, texts):
    encodings = tokenizer.encode_batch(texts)
    batch = {
        "input_ids": np.array([each.ids for each in encodings]),
        "attention_mask": np.array([each.attention_mask for each in encodings]),
        "token_type_ids": np.array([each.type_ids for each in encodings]),
    }
    batch = tw.convert(batch, "torch")
    hidden = model(**batch).last_hidden_state
    mask = batch["attention_mask"].unsqueeze(-1)
    mean = (hidden * mask).sum(1) / mask.sum(1)
    return tw.convert(torch.nn.functional.normalize(mean), "numpy")


def main():
    parser = argparse.ArgumentParser(description="Rank a few sentences by their closeness to each query.")
    parser.add_argument("queries", nargs="*", default=QUERIES)
    queries = parser.parse_args().queries

    model = tw.Model(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()  # the file would have every sentence padded to 128 tokens

    with tw.no_copies():
        scores = embed(model, tokenizer, queries) @ embed(model, tokenizer, SENTENCES).T

    for query, row in zip(queries, scores, strict=True):
        print(query)
        for index in np.argsort(-row)[:3]:
            print(f"  {row[index]:5.2f}  {SENTENCES[index]}")


if __name__ == "__main__":
    main()
