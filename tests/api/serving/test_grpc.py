"""The gRPC codec against tritonclient's own. test_examples.py has a real server."""

import numpy as np
import pytest
import torch
import tritonclient.grpc as triton
from tritonclient.grpc._utils import _get_inference_request
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse
from tritonclient.utils import np_to_triton_dtype

import tensorway as tw
from tensorway import serving
from tensorway.serving import Limits, ProtocolError, decode_grpc_request, encode_grpc_request

from support.frameworks import INTEGERS, assert_same, sample

TEXTS = np.array([[b"", "café".encode()], [b"\xff", b"nul\0"]], object)
NUMBERS = [
    sample(name, (2, 3)).T for name in ("bool", *INTEGERS, "float16", "float32", "float64", "bfloat16")
]


def listed(value):
    return (value if isinstance(value, np.ndarray) else value.numpy()).tolist()


@pytest.mark.parametrize("x", [*NUMBERS, TEXTS, np.ones((0, 2)), np.ones(())], ids=lambda x: str(x.dtype))
def test_tritonclient_and_the_codec_understand_each_other(x):
    given = triton.InferInput("x", list(x.shape), np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
    wanted = [triton.InferRequestedOutput("y")]
    sent = _get_inference_request("m", [given], "", "7", wanted, 0, False, False, 0, None, {"a": "b"})
    assert sent == encode_grpc_request({"x": x}, "y", model_name="m", id="7", parameters={"a": "b"})
    request = decode_grpc_request(sent)
    assert (listed(request.inputs["x"]), request.parameters) == (x.tolist(), {"a": "b"})

    reply = serving.encode_grpc_response({"z": [1], "y": x}, request, model_name="m", model_version="2")
    result = triton.InferResult(ModelInferResponse.FromString(reply.SerializeToString()))
    assert (result.as_numpy("y").dtype, result.as_numpy("y").tolist()) == (x.dtype, x.tolist())
    response = serving.decode_grpc_response(reply)
    assert (response.id, response.model_version, list(response.outputs)) == ("7", "2", ["y"])
    assert listed(response.outputs["y"]) == x.tolist()


def one(datatype="FP32", shape=(2,), raw=(), **contents):
    tensor = {"name": "x", "datatype": datatype, "shape": shape, "contents": contents or None}
    return ModelInferRequest(inputs=[tensor], raw_input_contents=raw)


@pytest.mark.parametrize(
    ("dtype", "field", "values"),
    [
        ("bool", "bool", [True, False]),
        ("int8", "int", [-128, 127]),
        ("int64", "int64", [-(2**63), 2**63 - 1]),
        ("uint16", "uint", [0, 65535]),
        ("uint64", "uint64", [0, 2**64 - 1]),
        ("float32", "fp32", [0.1, np.inf]),
        ("float64", "fp64", [0.1, -0.0]),
    ],
)
def test_typed_contents_are_read(dtype, field, values):
    message = one(np_to_triton_dtype(np.dtype(dtype)), [2, 1], **{f"{field}_contents": values})
    assert_same(decode_grpc_request(message).inputs["x"].numpy(), np.array(values, dtype)[:, None])


def test_typed_bytes_and_every_kind_of_parameter_are_read():
    assert decode_grpc_request(one("BYTES", bytes_contents=[b"a\0", b""])).inputs["x"].tolist() == [
        b"a\0",
        b"",
    ]
    parameters = {"text": "é", "flag": False, "low": -1, "high": 2**64 - 1, "part": 0.5}
    message = encode_grpc_request(
        {"x": torch.ones(1)}, model_name="m", parameters=parameters, message_type=ModelInferRequest
    )
    decoded = decode_grpc_request(message).parameters
    assert {name: repr(each) for name, each in decoded.items()} == {n: repr(x) for n, x in parameters.items()}


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (one(raw=[bytes(7)]), "input 'x'.*needs 8 bytes"),
        (one(raw=[bytes(8)] * 2), "raw_input_contents has 2"),
        (one(raw=[bytes(8)], fp32_contents=[1, 2]), "must not have contents"),
        (one(), "fp32_contents has 0"),
        (one(fp64_contents=[1, 2]), "belong in fp32_contents"),
        (one("FP16", fp32_contents=[1, 2]), "belong in raw contents"),
        (one("INT8", int_contents=[1, 128]), "does not fit INT8"),
        (one("BOOL", raw=[b"\1\xff"]), "0 or 1"),
        (one("BYTES", [1], [b"\xff\xff\xff\xff"]), "runs past"),
        (one("FP8"), "unknown datatype"),
        (one(shape=[-1]), "a shape must be"),
        (one(shape=[1] * 100, raw=[bytes(4)]), "a shape must be"),
        (one(shape=[2**32, 2**32]), "too large"),
        (one(shape=[0, 2**24]), "empty tensor"),
        (ModelInferRequest(inputs=[{"name": "x"}] * 2), "twice"),
    ],
)
def test_a_bad_request_is_refused_by_its_cause(message, words):
    with pytest.raises(ProtocolError, match=words):
        decode_grpc_request(message)


def test_each_limit_is_exact():
    message = encode_grpc_request({"a": ["x"] * 100, "b": np.ones(2)}, model_name="m")
    exact = {"body_bytes": 516, "items": 100, "tensors": 2}
    assert list(decode_grpc_request(message, limits=Limits(**exact)).inputs) == ["a", "b"]
    for name, value in exact.items():
        with pytest.raises(serving.MessageTooLargeError, match=name):
            decode_grpc_request(message, limits=Limits(**{name: value - 1}))


@pytest.mark.parametrize(
    "call",
    [
        lambda: decode_grpc_request(one().SerializeToString()),
        lambda: serving.decode_grpc_response(one()),
        lambda: encode_grpc_request({}, model_name=None),
        lambda: encode_grpc_request({}, model_name="m", message_type=ModelInferResponse),
        lambda: encode_grpc_request({}, model_name="m", parameters={"a": 2**64}),
    ],
)
def test_bad_arguments_are_refused(call):
    with pytest.raises(tw.ArgumentError):
        call()
