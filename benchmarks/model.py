"""A Model call beside hand-written glue, on one operator and one session, PyTorch in and out."""

import onnxruntime
import torch
from onnx import TensorProto, helper
from timing import nanoseconds, print_machine, table

import tensorway as tw


def session_for(operator, inputs):
    declared = [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 4]) for name in [*inputs, "out"]]
    graph = helper.make_graph(
        [helper.make_node(operator, inputs, ["out"])], "one", declared[:-1], declared[-1:]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def main():
    print_machine()
    relu, add = session_for("Relu", ["x"]), session_for("Add", ["x", "y"])
    names = {"torch": torch, "relu": relu, "add": add, "Relu": tw.Model(relu), "Add": tw.Model(add)}
    names |= {"x": torch.ones(2, 4), "y": torch.ones(2, 4), "longer": torch.ones(3, 4)}
    one = "torch.from_numpy(relu.run(None, {{'x': {}.numpy()}})[0])".format
    two = "torch.from_numpy(add.run(None, {'x': x.numpy(), 'y': y.numpy()})[0])"
    cases = [
        ("one input, by position", "Relu(x)[0]", one("x"), 1),
        ("one input, by name", "Relu(x=x)['out']", one("x"), 1),
        ("two inputs", "Add(x, y)[0]", two, 1),
        ("a new shape on each call", "Relu(x)[0]; Relu(longer)[0]", f"{one('x')}; {one('longer')}", 2),
    ]
    rows = []
    for label, ours, glue, calls in cases:
        time = nanoseconds([ours, glue], names)
        micros = [f"{time[each] / calls / 1000:.1f}" for each in (ours, glue)]
        rows.append([label, *micros, f"{time[ours] / time[glue]:.2f}×"])
    table(["call", "`Model`, µs", "glue, µs", "ratio"], rows)


if __name__ == "__main__":
    main()
