"""Small ONNX models, built on the spot."""

from onnx import TensorProto, helper

FLOAT, INT64, STRING = TensorProto.FLOAT, TensorProto.INT64, TensorProto.STRING
node = helper.make_node


def tensor(name, shape, element=FLOAT):
    return helper.make_tensor_value_info(name, element, shape)


def model(nodes, inputs, outputs, initializers=(), opset=21):
    graph = helper.make_graph(nodes, "test", inputs, outputs, list(initializers))
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("ai.onnx.ml", 3)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def sum_and_product():
    shape = ["batch", 3]
    nodes = [node("Add", ["a", "b"], ["sum"]), node("Mul", ["a", "b"], ["product"])]
    return model(
        nodes, [tensor("a", shape), tensor("b", shape)], [tensor("sum", shape), tensor("product", shape)]
    )


def unary(operator, shape=("n",), source=FLOAT, result=FLOAT, opset=21, **attributes):
    nodes = [node(operator, ["x"], ["y"], **attributes)]
    return model(nodes, [tensor("x", shape, source)], [tensor("y", shape, result)], opset=opset)
