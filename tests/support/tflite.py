"""LiteRT models, written with LiteRT's own schema and quantized by its own calibrator."""

import flatbuffers
import numpy as np
import torch
from ai_edge_litert import _pywrap_tensorflow_lite_calibration_wrapper as calibration
from ai_edge_litert import schema_py_generated as schema

Activation = schema.ActivationFunctionType


def table(kind, **fields):
    made = getattr(schema, f"{kind}T")()
    vars(made).update(fields)
    return made


class Builder:
    def __init__(self):
        self.model = table("Model", version=3, buffers=[table("Buffer")], operatorCodes=[], subgraphs=[])
        self.model.signatureDefs, self.graph = [], table("SubGraph", tensors=[], operators=[])

    def tensor(self, shape, dtype="float32", quant=None, data=None, variable=False):
        made = table("Tensor", name=f"t{len(self.graph.tensors)}", isVariable=variable, hasRank=True)
        made.type = getattr(schema.TensorType, dtype.upper())
        made.shape, made.shapeSignature = (
            [1 if n is None else n for n in shape],
            [-1 if n is None else n for n in shape],
        )
        if quant:
            made.quantization = table("QuantizationParameters", scale=[quant[0]], zeroPoint=[quant[1]])
        if data is not None:
            made.buffer = len(self.model.buffers)
            self.model.buffers.append(table("Buffer", data=np.frombuffer(data.tobytes(), np.uint8)))
        self.graph.tensors.append(made)
        return len(self.graph.tensors) - 1

    def constant(self, array):
        return self.tensor(array.shape, array.dtype.name, data=array)

    def op(self, name, inputs, output, options=None, **fields):
        code = getattr(schema.BuiltinOperator, name)
        made = table("Operator", opcodeIndex=len(self.model.operatorCodes), inputs=inputs, outputs=[output])
        self.model.operatorCodes.append(
            table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, 127))
        )
        if options:
            made.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            made.builtinOptions = table(options, **fields)
        self.graph.operators.append(made)
        return output

    def end(self, inputs, outputs, signature="serving_default"):
        """Ends a subgraph. Its inputs and outputs are tensors by name."""
        self.graph.inputs, self.graph.outputs = list(inputs.values()), list(outputs.values())
        ports = [
            [table("TensorMap", name=n, tensorIndex=at) for n, at in each.items()]
            for each in (inputs, outputs)
        ]
        if signature:
            made = table("SignatureDef", signatureKey=signature, inputs=ports[0], outputs=ports[1])
            made.subgraphIndex = len(self.model.subgraphs)
            self.model.signatureDefs.append(made)
        self.model.subgraphs.append(self.graph)
        self.graph = table("SubGraph", tensors=[], operators=[])
        return self

    def bytes(self):
        builder = flatbuffers.Builder(0)
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def sum_and_product(signature="serving_default", made=None):
    made = made or Builder()
    a, b, total, product = (made.tensor([None, 3]) for _ in range(4))
    made.op("ADD", [a, b], total, "AddOptions")
    made.op("MUL", [a, b], product, "MulOptions")
    return made.end({"a": a, "b": b}, {"sum": total, "product": product}, signature)


def unary(operator, shape=(None,), source=(), result=(), signature="serving_default", made=None):
    """`source` and `result` are a dtype, and a scale with a zero point."""
    made = made or Builder()
    x = made.tensor(shape, *source)
    return made.end({"x": x}, {"y": made.op(operator, [x], made.tensor(shape, *result))}, signature)


def resnet(network, size=224):
    """A ResNetForImageClassification of transformers, with its batch norms folded."""
    made, shapes = Builder(), {}

    def add(name, inputs, shape, *options, **fields):
        inputs = [each if isinstance(each, int) else made.constant(each) for each in inputs]
        output = made.op(name, inputs, made.tensor(shape), *options, **fields)
        shapes[output] = shape
        return output

    def padded(x, by):
        n, h, w, c = shapes[x]
        widths = np.int32([[0, 0], [by, by], [by, by], [0, 0]])
        return add("PAD", [x, widths], [n, h + 2 * by, w + 2 * by, c]) if by else x

    def window(name, x, rest, length, step, channels, options, **fields):
        side = (shapes[x][1] - length) // step + 1
        fields |= {"padding": schema.Padding.VALID, "strideW": step, "strideH": step}
        return add(name, [x, *rest], [None, side, side, channels], options, **fields)

    def convolution(x, layer):
        conv = torch.nn.utils.fuse_conv_bn_eval(layer.convolution, layer.normalization)
        weights = [conv.weight.detach().permute(0, 2, 3, 1).numpy(), conv.bias.detach().numpy()]
        rectifies = isinstance(getattr(layer, "activation", None), torch.nn.ReLU)
        geometry = (conv.kernel_size[0], conv.stride[0], conv.out_channels)
        activation = Activation.RELU if rectifies else Activation.NONE
        x = padded(x, conv.padding[0])
        return window("CONV_2D", x, weights, *geometry, "Conv2DOptions", fusedActivationFunction=activation)

    image = made.tensor([None, 3, size, size])
    x = add("TRANSPOSE", [image, np.int32([0, 2, 3, 1])], [None, size, size, 3])
    x = padded(convolution(x, network.resnet.embedder.embedder), 1)
    x = window("MAX_POOL_2D", x, [], 3, 2, shapes[x][3], "Pool2DOptions", filterWidth=3, filterHeight=3)
    for block in (block for stage in network.resnet.encoder.stages for block in stage.layers):
        shortcut = x if isinstance(block.shortcut, torch.nn.Identity) else convolution(x, block.shortcut)
        for layer in block.layer:
            x = convolution(x, layer)
        x = add("ADD", [x, shortcut], shapes[x], "AddOptions", fusedActivationFunction=Activation.RELU)
    x = add("MEAN", [x, np.int32([1, 2])], [None, shapes[x][3]], "ReducerOptions")
    head = network.classifier[1]
    weights = [head.weight.detach().numpy(), head.bias.detach().numpy()]
    logits = add("FULLY_CONNECTED", [x, *weights], [None, head.out_features], "FullyConnectedOptions")
    return made.end({"pixel_values": image}, {"logits": logits}).bytes()


def to_int8(content, samples):
    """Full integer quantization, with int8 inputs and outputs, as TensorFlow's converter does it."""
    calibrator = calibration.CalibrationWrapper(content, [], [])
    calibrator.Prepare()
    for sample in samples:
        calibrator.FeedTensor([sample])
    int8, int32 = np.dtype(np.int8).num, np.dtype(np.int32).num
    return calibrator.QuantizeModel(int8, int8, False, int8, int32, False, False)
