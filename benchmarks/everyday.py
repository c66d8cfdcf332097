"""Everyday calls beside the line that people write by hand, each on a new value of a new shape.

python benchmarks/everyday.py [--only WORD]
"""

import argparse
import random
import time
from statistics import geometric_mean, median

import numpy as np
import onnxruntime
import pyarrow as pa
import torch
from onnx import TensorProto, helper
from onnxruntime import OrtValue
from timing import print_machine, table

import tensorway as tw

ROUNDS, VALUES = 200, 64
FLOOR = 250  # ns. A hand-written line that is quicker counts as this.
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Image(torch.Tensor):
    pass


class Samples(np.ndarray):
    pass


def session_for(operator, inputs, element=TensorProto.FLOAT):
    declared = [helper.make_tensor_value_info(name, element, ["n", "m"]) for name in [*inputs, "out"]]
    node = helper.make_node(operator, inputs, ["out"])
    graph = helper.make_graph([node], "one", declared[:-1], declared[-1:])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


# Each makes a value from two lengths.
def array(n, m):
    return np.arange(n * m, dtype=np.float32).reshape(n, m).copy()


def tensor(n, m):
    return torch.tensor(array(n, m))


def transposed(n, m):
    return tensor(m, n).T


def ort_value(n, m):
    value = OrtValue.ortvalue_from_shape_and_type([n, m], np.float32)
    value.update_inplace(array(n, m))
    return value


def column(n, m):
    return pa.array(array(n, m).ravel().tolist(), pa.float32())


def image(n, m):
    return array(n + 8, 3 * (m + 8)).astype(np.uint8).reshape(n + 8, m + 8, 3)


def images(n, m):
    return image(n, m)[None]


def three(n, m):
    return {name: array(n, m).astype(np.int64) for name in ("ids", "mask", "types")}


def strings(n, m):
    return np.array([[f"word {i}" for i in range(m)]] * n, object)


def ours(n, m):
    return tw.as_tensor(array(n, m))


def run(session, feeds):
    return f"torch.from_numpy({session}.run(None, {{{feeds}}})[0])"


# Name, maker, our call, and the usual line.
EVERYDAY = [
    ("numpy → torch", array, "tw.convert(x, 'torch')", "torch.from_numpy(x)"),
    ("torch → numpy", tensor, "tw.convert(x, 'numpy')", "x.numpy()"),
    ("numpy → ort", array, "tw.convert(x, 'ort')", "OrtValue.ortvalue_from_numpy(x)"),
    ("ort → numpy", ort_value, "tw.convert(x, 'numpy')", "x.numpy()"),
    ("torch → ort", tensor, "tw.convert(x, 'ort')", "OrtValue.ortvalue_from_numpy(x.numpy())"),
    ("ort → torch", ort_value, "tw.convert(x, 'torch')", "torch.from_numpy(x.numpy())"),
    ("arrow → numpy", column, "tw.convert(x, 'numpy')", "x.to_numpy()"),
    ("`cast` of a tensor", tensor, "tw.cast(x, 'float16')", "x.to(torch.float16)"),
    ("`cast` of an array", array, "tw.cast(x, 'float16')", "x.astype(np.float16)"),
    ("`dtype=`", array, "tw.convert(x, 'torch', dtype='float16')", "torch.from_numpy(x.astype(np.float16))"),
    (
        "`layout=`",
        images,
        "tw.convert(x, 'torch', layout='NHWC->NCHW')",
        "torch.from_numpy(x).permute(0, 3, 1, 2).contiguous()",
    ),
    (
        "a transposed tensor → ort",
        transposed,
        "tw.convert(x, 'ort')",
        "OrtValue.ortvalue_from_numpy(x.contiguous().numpy())",
    ),
    ("`device='cpu'`", tensor, "tw.convert(x, 'numpy', device='cpu')", "x.cpu().numpy()"),
    (
        "a `dtype=` that changes nothing",
        array,
        "tw.convert(x, 'torch', dtype='float32')",
        "torch.from_numpy(x.astype(np.float32, copy=False))",
    ),
    ("`reshape`", tensor, "tw.reshape(x, (-1,))", "x.reshape(-1)"),
    ("`to_device`", tensor, "tw.to_device(x, 'cpu')", "x.to('cpu')"),
    ("a dict of three", three, "tw.convert(x, 'torch')", "{k: torch.from_numpy(v) for k, v in x.items()}"),
    (
        "`normalize`",
        image,
        "tw.normalize(x, MEAN, STD, scale=1 / 255)",
        "np.ascontiguousarray(((x.astype(np.float32) / 255 - mean) / std).transpose(2, 0, 1))",
    ),
    ("`Model`, transposed input", transposed, "Relu(x)[0]", run("relu", "'x': x.contiguous().numpy()")),
    ("`Model`, dense input", tensor, "Relu(x)[0]", run("relu", "'x': x.numpy()")),
]
MODELS = [
    ("by name", tensor, "Relu(x=x)['out']", run("relu", "'x': x.numpy()")),
    ("two inputs", tensor, "Add(x, x)[0]", run("add", "'x': x.numpy(), 'y': x.numpy()")),
    ("NumPy in and out", array, "Relu(x)[0]", "relu.run(None, {'x': x})[0]"),
    ("strings", strings, "Echo(x)[0]", "echo.run(None, {'x': x})[0]"),
]
# These have a target in time, and no rival.
ALONE = [
    ("`np.from_dlpack(Tensor)`", ours, "np.from_dlpack(x)"),
    ("`Tensor.clone`", ours, "x.clone()"),
    ("`Tensor.astype`", ours, "x.astype('float16')"),
    ("`tw.empty`", lambda n, m: (n, m), "tw.empty(x)"),
    ("a PyTorch subclass → numpy", lambda n, m: tensor(n, m).as_subclass(Image), "tw.convert(x, 'numpy')"),
    ("a NumPy subclass → torch", lambda n, m: array(n, m).view(Samples), "tw.convert(x, 'torch')"),
]


def nanoseconds(make, statements, names):
    """Each statement's median time per call, with the freeing of its result, and the ratio of the first two.

    Every call gets a value that nothing has used, and no two in a round have one shape.
    """
    loops = []
    for statement in statements:
        exec(f"def loop(values):\n for x in values: {statement}", names)
        loops.append(names["loop"])
    pick, rounds = random.Random(0), []
    every_shape = [(n, m) for n in range(2, 18) for m in range(2, 18)]
    for _ in range(ROUNDS):
        shapes, times = pick.sample(every_shape, VALUES), []
        for loop in loops:
            values = [make(*shape) for shape in shapes]
            start = time.perf_counter_ns()
            loop(values)
            times.append((time.perf_counter_ns() - start) / VALUES)
        rounds.append(times)
    return *map(median, zip(*rounds, strict=True)), median(each[0] / max(each[-1], FLOOR) for each in rounds)


def check(make, statements, names):
    """Both must give the same values in the same kind of tensor."""
    first, second = (eval(statement, names | {"x": make(3, 5)}) for statement in statements)
    for a, b in (
        zip(first.values(), second.values(), strict=True) if type(first) is dict else [(first, second)]
    ):
        assert type(a) is type(b), statements
        a, b = (each if isinstance(each, np.ndarray) else each.numpy() for each in (a, b))
        assert (a.dtype, a.shape) == (b.dtype, b.shape), statements
        assert np.allclose(a, b, atol=1e-5) if a.dtype.kind == "f" else (a == b).all(), statements


def compared(cases, names):
    rows, ratios = [], []
    for name, make, *statements in cases:
        check(make, statements, names)
        time, theirs, ratio = nanoseconds(make, statements, names)
        ratios.append(ratio)
        rows.append(
            [name, f"{time / 1000:.2f}", f"{theirs / 1000:.2f}", f"{ratio:.2f}×", f"`{statements[1]}`"]
        )
    return rows, ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the rows with this in their name")
    word = parser.parse_args().only
    everyday, models, alone = ([row for row in rows if word in row[0]] for rows in (EVERYDAY, MODELS, ALONE))
    print_machine()
    torch.set_num_threads(1)
    names = globals() | {"mean": np.float32(MEAN), "std": np.float32(STD)}
    names["relu"], names["add"] = session_for("Relu", ["x"]), session_for("Add", ["x", "y"])
    names["echo"] = session_for("Identity", ["x"], TensorProto.STRING)
    names |= {name.title(): tw.Model(names[name]) for name in ("relu", "add", "echo")}

    header = ["µs", "by hand", "ratio", "the hand-written line"]
    if everyday:
        rows, ratios = compared(everyday, names)
        table(
            ["call", *header], [*rows, ["geometric mean", "", "", f"**{geometric_mean(ratios):.2f}×**", ""]]
        )
    if models:
        table(["`Model` call", *header], compared(models, names)[0])
    if alone:
        table(
            ["call", "µs"],
            [[name, f"{nanoseconds(make, [code], names)[0] / 1000:.2f}"] for name, make, code in alone],
        )


if __name__ == "__main__":
    main()
