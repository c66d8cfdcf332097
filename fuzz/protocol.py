"""Fuzzes the Open Inference Protocol's decoders with atheris.

    python fuzz/protocol.py -max_total_time=600 -max_len=2048

An input is a body, with a zero byte between its JSON and its binary data. It must either raise
ProtocolError or decode, the same whole, in chunks and compressed, to tensors that survive encoding and
decoding over HTTP and gRPC. It is also read as a gzip body, and as a gRPC message.
Make a test in tests/api/serving/test_protocol.py of each input that fails.
"""

import gzip
import json
import random
import sys

import atheris
import numpy as np
from google.protobuf.message import DecodeError
from tritonclient.grpc.service_pb2 import ModelInferRequest

with atheris.instrument_imports(include=["tensorway.serving"]):
    from tensorway import serving

LIMITS = serving.Limits(body_bytes=2**16, json_bytes=2**12, items=300, tensors=8)
GZIP = {"Content-Encoding": "gzip"}
SIZES = {"BOOL": 1, "UINT8": 1, "INT8": 1, "UINT16": 2, "INT32": 4, "UINT64": 8, "INT64": 8}
SIZES |= {"FP16": 2, "BF16": 2, "FP32": 4, "FP64": 8, "BYTES": 4}
ODD = [None, True, False, 0, 1, -1, 2, 256, 2**31, 2**53, 2**63, 2**64, 10**400, 0.5, 1.0, 7e4, 1e39, 1e308]
ODD += [float("nan"), float("inf"), "", "x", "\ud800", '\\"[', [], [[]], [0], [1] * 64, [1] * 65, {}, *SIZES]
KEYS = ["name", "shape", "datatype", "data", "parameters", "id", "inputs", "outputs", "error", "model_name"]
KEYS += ["binary_data_size", "binary_data", "binary_data_output"]


def valid_message(chance):
    tensors, binary = [], b""
    for index in range(chance.randint(1, 3)):
        datatype, shape = (
            chance.choice(list(SIZES)),
            [chance.randint(0, 3) for _ in range(chance.randint(0, 3))],
        )
        tensor = {"name": f"x{index}", "datatype": datatype, "shape": shape}
        data = np.full(shape, {"BOOL": True, "BYTES": "a"}.get(datatype, 1))
        if chance.random() < 0.5:
            tensor["data"] = (data if shape and chance.random() < 0.5 else data.ravel()).tolist()
        else:
            tensor["parameters"] = {"binary_data_size": data.size * SIZES[datatype]}
            binary += bytes(data.size * SIZES[datatype])
        tensors.append(tensor)
    return {chance.choice(["inputs", "inputs", "outputs"]): tensors}, binary


def grpc_message(chance):
    document, _ = valid_message(chance)
    message = ModelInferRequest()
    for tensor in next(iter(document.values())):
        added = message.inputs.add(name=tensor["name"], datatype=tensor["datatype"], shape=tensor["shape"])
        count = int(np.prod(tensor["shape"]))
        if "data" in tensor:
            field = chance.choice(added.contents.DESCRIPTOR.fields).name
            element = {"bytes_contents": b"a", "bool_contents": True}.get(field, chance.choice([1, 300]))
            getattr(added.contents, field).extend([element] * count)
        else:
            message.raw_input_contents.append(bytes(count * SIZES[tensor["datatype"]]))
    return message.SerializeToString()


def containers(value):
    if isinstance(value, list | dict):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


def mutate(data, max_size, seed):
    """Changed bytes seldom leave valid JSON, so half of the changes are made to the parsed message."""
    chance = random.Random(seed)
    if chance.random() < 0.5:
        return atheris.Mutate(data, max_size)
    if chance.random() < 0.2:
        return grpc_message(chance)[:max_size]
    if chance.random() < 0.05:
        return gzip.compress(data)[:max_size]
    text, _, binary = data.partition(b"\0")
    try:
        document = json.loads(text)
        place = chance.choice(list(containers(document)))
    except (ValueError, IndexError, RecursionError):
        document, binary = valid_message(chance)
        place = chance.choice([[], *containers(document)])
    value = chance.choice(ODD)
    if isinstance(place, dict):
        place[chance.choice([*place, *KEYS])] = value
    else:
        at = chance.randint(0, len(place))
        place[at : at + chance.randint(0, 1)] = [value] * chance.randint(0, 1)
    return (json.dumps(document).encode() + b"\0" + binary)[:max_size]


def contents(tensors):
    arrays = {name: x if isinstance(x, np.ndarray) else x.numpy() for name, x in tensors.items()}
    return [
        (name, a.dtype, a.shape, a.tolist() if a.dtype == object else a.tobytes())
        for name, a in arrays.items()
    ]


def in_chunks(body, headers, limits):
    reader, step = serving.RequestReader(headers, limits=limits), 7 + len(body) % 90
    for start in range(0, len(body), step):
        reader.feed(body[start : start + step])
    return reader.finish()


def from_grpc(body, headers, limits):
    try:
        return serving.decode_grpc_request(ModelInferRequest.FromString(body), limits=limits)
    except DecodeError:
        return None


def attempt(decode, body, headers):
    try:
        return decode(body, headers, limits=LIMITS)
    except (serving.ProtocolError, serving.RemoteError) as error:
        json.loads(serving.encode_error(error).body)
        return None


def check(data):
    text, separator, binary = data.partition(b"\0")
    body, headers = text + binary, {"Inference-Header-Content-Length": str(len(text))} if separator else {}
    if len(data) % 2:
        headers["Content-Length"] = str(len(body))
    whole, chunked = attempt(serving.decode_request, body, headers), attempt(in_chunks, body, headers)
    assert (whole and contents(whole.inputs)) == (chunked and contents(chunked.inputs))
    response = attempt(serving.decode_response, body, headers)
    zipped = {name: each for name, each in headers.items() if name != "Content-Length"} | GZIP
    inflated = attempt(in_chunks, gzip.compress(body, 1), zipped)
    assert (whole and contents(whole.inputs)) == (inflated and contents(inflated.inputs))
    attempt(serving.decode_request, data, GZIP)
    attempt(serving.decode_response, data, GZIP)
    over_grpc = attempt(from_grpc, data, None)
    for tensors in filter(
        None, (whole and whole.inputs, response and response.outputs, over_grpc and over_grpc.inputs)
    ):
        if all(name.isascii() for name in tensors):  # protobuf holds no lone surrogate
            message = serving.encode_grpc_request(tensors, model_name="m")
            assert contents(serving.decode_grpc_request(message).inputs) == contents(tensors)
        again = serving.encode_request(tensors)
        assert contents(serving.decode_request(again.body, again.headers).inputs) == contents(tensors)


if __name__ == "__main__":
    atheris.Setup(sys.argv, atheris.instrument_func(check), custom_mutator=mutate)
    atheris.Fuzz()
