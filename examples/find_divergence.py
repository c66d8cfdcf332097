"""Exports all-MiniLM-L6-v2, lets the module drift from its export, and finds the layer where they part.

It writes divergence.html in the current folder. The first run downloads the model (90 MB).
"""

import tempfile
from pathlib import Path

from transformers import AutoModel, AutoTokenizer

import tensorway as tw

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"


def main():
    module = AutoModel.from_pretrained(REPOSITORY)
    texts = ["The night train to Vienna leaves from platform nine.", "It rains."]
    tokens = AutoTokenizer.from_pretrained(REPOSITORY)(texts, padding=True, return_tensors="pt")

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "minilm.onnx")
        print(tw.export_onnx(module, tokens, path, dynamic_axes={0: "batch", 1: "tokens"}), end="\n\n")

        module.encoder.layer[3].output.LayerNorm.eps = 1e-2
        report = tw.compare(module, path, tokens, layers=True)

    print(report)
    report.save("divergence.html")


if __name__ == "__main__":
    main()
