"""Builds a small ONNX model on the spot, and runs it on PyTorch tensors with no copy."""

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper

import tensorway as tw


def classifier(weights):
    """softmax(features @ weights), as an ONNX model."""
    graph = helper.make_graph(
        [
            helper.make_node("MatMul", ["features", "weights"], ["logits"]),
            helper.make_node("Softmax", ["logits"], ["probabilities"]),
        ],
        "classifier",
        [helper.make_tensor_value_info("features", TensorProto.FLOAT, ["batch", 4])],
        [helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["batch", 3])],
        [numpy_helper.from_array(weights, "weights")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def main():
    torch.manual_seed(0)
    weights, features = torch.randn(4, 3), torch.randn(2, 4)

    with tw.trace_copies() as copies:
        model = tw.Model(classifier(tw.convert(weights, "numpy")))
        out = model(features=features)
    torch.testing.assert_close(out.probabilities, (features @ weights).softmax(-1))
    print(model)
    print(f"PyTorch in, PyTorch out, {len(copies)} copies:\n{out.probabilities}")

    rgb = np.zeros((1080, 1920, 3), np.uint8)[..., ::-1]
    print(f"\nA BGR to RGB flip, handed to PyTorch, {tw.explain(rgb, 'torch')}")

    try:
        model(features=features.double())
    except tw.InputError as error:
        print(f"\nA wrong input is named:\n{error}")


if __name__ == "__main__":
    main()
