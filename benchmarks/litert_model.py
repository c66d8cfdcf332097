"""A Model call on LiteRT beside hand-written interpreter calls, on one thread.

python benchmarks/litert_model.py [MODEL.tflite ...]
"""

import sys
from importlib.metadata import version
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter
from timing import nanoseconds, print_machine, table

import tensorway as tw

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import tflite


def dense(width, depth):
    made, random = tflite.Builder(), np.random.default_rng(0)
    x = y = made.tensor([1, width])
    for _ in range(depth):
        weights = made.constant(random.standard_normal((width, width), np.float32) / width**0.5)
        y = made.op("FULLY_CONNECTED", [y, weights, -1], made.tensor([1, width]), "FullyConnectedOptions")
    return made.end({"x": x}, {"y": y}).bytes()


def row(label, content):
    model, interpreter = tw.Model(content), Interpreter(model_content=content)
    interpreter.allocate_tensors()
    (given,), (taken,) = interpreter.get_input_details(), interpreter.get_output_details()
    names = {
        "torch": torch,
        "model": model,
        "interpreter": interpreter,
        "signature": Interpreter(model_content=content).get_signature_runner(),
        "inputs": cycle([torch.from_numpy(np.full(given["shape"], n, given["dtype"])) for n in range(3)]),
    }
    statements = [
        "model(next(inputs))[0]",
        f"interpreter.set_tensor({given['index']}, next(inputs).numpy()); interpreter.invoke(); "
        f"torch.from_numpy(interpreter.get_tensor({taken['index']}))",
        f"torch.from_numpy(signature({model.inputs[0].name}=next(inputs).numpy())[{model.outputs[0].name!r}])",
    ]
    ours, *others = nanoseconds(statements, names, rounds=150 if len(content) < 10**7 else 15).values()
    return [
        label,
        *(f"{each / 1000:.1f}" for each in (ours, *others)),
        *(f"{ours / each:.2f}×" for each in others),
    ]


def main():
    print_machine()
    print(f"ai-edge-litert {version('ai-edge-litert')}")
    models = {"one operator": tflite.unary("NEG", [2, 4]).bytes(), "4 dense layers of 256": dense(256, 4)}
    models |= {Path(path).name: Path(path).read_bytes() for path in sys.argv[1:]}
    header = ["model", "`Model`, µs", "by tensor index, µs", "by signature, µs", "to index", "to signature"]
    table(header, [row(*each) for each in models.items()])


if __name__ == "__main__":
    main()
