"""The codec against the specification's wording and against tritonclient's own codec."""

import gzip
import json
import pickle
import struct
import tracemalloc
import zlib

import grpc
import numpy as np
import pytest
import torch
import tritonclient.http as triton
from tritonclient.utils import np_to_triton_dtype

import tensorway as tw
from tensorway import serving
from tensorway.serving import Limits, ProtocolError, decode_request, decode_response, encode_request

from support import frameworks, models
from support.frameworks import INTEGERS, assert_same, sample

pytestmark = pytest.mark.filterwarnings("ignore:.*Triton rejects")

LENGTH = "Inference-Header-Content-Length"
NUMERIC = ["bool", *INTEGERS, "float16", "float32", "float64", "bfloat16"]
TEXTS = np.array([[b"", b"caf\xc3\xa9"], [b'"]]\\', b"nul\0"]], object)


def message(document, binary=None):
    text = document if isinstance(document, bytes) else json.dumps(document).encode()
    return (text, {}) if binary is None else (text + binary, {LENGTH: str(len(text))})


def one(datatype="FP32", shape=(2,), binary=None, size=None, **fields):
    tensor = {"name": "x", "datatype": datatype, "shape": shape, **fields}
    if binary is not None:
        tensor["parameters"] = {"binary_data_size": len(binary) if size is None else size}
    return message({"inputs": [tensor]}, binary)


def in_chunks(body, headers, step=2**16, **options):
    reader = serving.RequestReader(headers, **options)
    for start in range(0, len(body), step):
        reader.feed(body[start : start + step])
    return reader.finish()


def extremes(name):
    if name in INTEGERS:
        return np.array([[np.iinfo(name).min, np.iinfo(name).max]], name)
    return np.array([[-np.inf, np.nan, -0.0, 0.1, np.inf]]).astype(frameworks.np_dtype(name))


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("name", NUMERIC)
def test_tritonclient_and_the_codec_understand_each_other(name, binary):
    for values in (sample(name, (2, 3)).T, sample(name, (0, 2)), extremes(name)):
        sent = triton.InferInput("x", list(values.shape), np_to_triton_dtype(values.dtype))
        sent.set_data_from_numpy(values, binary or name == "bfloat16")  # it sends no BF16 as JSON
        wanted = [triton.InferRequestedOutput("y", binary)]
        body, length = triton.InferenceServerClient.generate_request_body([sent], wanted, "7")
        request = decode_request(body, {LENGTH: str(length)} if length else None)
        assert_same(request.inputs["x"].numpy(), values)

        reply = serving.encode_response({"z": np.ones(1), "y": values}, request, model_name="m")
        assert (LENGTH in reply.headers) == binary
        result = triton.InferResult.from_response_body(reply.body, header_length=reply.headers.get(LENGTH))
        assert_same(result.as_numpy("y"), values)
        assert (result.get_response()["id"], result.get_output("z")) == ("7", None)


@pytest.mark.parametrize("binary", [True, False])
def test_bytes_cross_with_tritonclient(binary):
    sent = triton.InferInput("x", [2, 2], "BYTES").set_data_from_numpy(TEXTS, binary)
    body, length = triton.InferenceServerClient.generate_request_body([sent])
    request = decode_request(body, {LENGTH: str(length)} if length else None)
    assert request.inputs["x"].tolist() == TEXTS.tolist()
    reply = serving.encode_response(request.inputs, request, model_name="m")
    result = triton.InferResult.from_response_body(reply.body, header_length=reply.headers[LENGTH])
    assert result.as_numpy("x").tolist() == TEXTS.tolist()


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("framework", ["numpy", "torch", "ort"])
def test_a_request_takes_every_framework_and_datatype_at_once(framework, binary):
    values = {name: sample(name, shape) for name in NUMERIC for shape in [(3, 1) if "8" in name else ()]}
    inputs = {name: frameworks.make(framework, x) for name, x in values.items()} | {"text": [["é"], ["b"]]}
    sent = encode_request(inputs, ["y"], binary=binary, id="a\r\nb", parameters={"priority": np.int8(2)})
    assert int(sent.headers["Content-Length"]) == len(sent.body)
    for request in (decode_request(sent.body, sent.headers), in_chunks(sent.body, sent.headers, 7)):
        assert (request.outputs, request.id, request.parameters["priority"]) == (["y"], "a\r\nb", 2)
        assert request.inputs.pop("text").tolist() == [[b"\xc3\xa9"], [b"b"]]
        for name, x in values.items():
            assert_same(request.inputs[name].numpy(), x)


def test_binary_data_is_little_endian_and_row_major_after_aligned_json():
    sent = encode_request({"a": np.array([[1, 2], [3, 4]], ">u2").T, "b": [b"hi", ""], "c": [True, False]})
    length = int(sent.headers[LENGTH])
    assert length % 64 == 0
    assert sent.body[length:] == b"\1\0\3\0\2\0\4\0" + b"\2\0\0\0hi\0\0\0\0" + b"\1\0"
    assert [each["parameters"]["binary_data_size"] for each in json.loads(sent.body[:length])["inputs"]] == [
        8,
        10,
        2,
    ]


def test_an_outputs_own_choice_overrides_the_requests():
    outputs = [{"name": "b", "parameters": {"binary_data": False}}, {"name": "a"}]
    request = decode_request(
        *message({"inputs": [], "outputs": outputs, "parameters": {"binary_data_output": True}})
    )
    reply = serving.encode_response({"a": [1.0], "b": [2]}, request, model_name="m", model_version="3")
    first, second = json.loads(reply.chunks[0].tobytes())["outputs"]
    assert (first["data"], second["parameters"]) == ([2], {"binary_data_size": 8})
    response = decode_response(reply.body, reply.headers)
    assert (response.model_name, response.model_version, response.outputs["a"].tolist()) == ("m", "3", [1])


def test_binary_data_is_encoded_and_decoded_where_it_lies():
    source = torch.zeros(4)
    with tw.trace_copies() as copies:
        sent = encode_request({"x": source})
        source[0] = 1
        body = bytearray().join(sent.chunks)
        decoded = decode_request(body, sent.headers).inputs["x"].torch()
    body[-4:] = struct.pack("<f", 5)
    assert (decoded.tolist(), copies) == ([1, 0, 0, 5], [])
    assert decode_request(bytes(body), sent.headers).inputs["x"].readonly


def test_copies_are_announced():
    with tw.no_copies(), pytest.raises(tw.CopyRequiredError, match=r"input 'x'.*not contiguous"):
        encode_request({"x": np.ones((2, 2)).T})
    with tw.trace_copies() as copies:
        assert encode_request({"x": np.ones((2, 2)).T}).body
    assert [each.nbytes for each in copies] == [32, 32]


@pytest.mark.parametrize("spaces", range(8))
def test_unaligned_data_is_copied_only_by_the_hand_off_and_never_from_a_reader(spaces):
    text, _ = one("FP64", [1], b"", 8)
    body, headers = message(text + b" " * spaces, struct.pack("<d", 2.5))
    tensor = decode_request(bytearray(body), headers).inputs["x"]
    assert tw.explain(tensor, "torch").copies == bool((len(text) + spaces) % 8)
    assert tensor.torch().tolist() == in_chunks(body, headers).inputs["x"].torch(copy=False).tolist() == [2.5]


@pytest.mark.parametrize(
    ("datatype", "shape", "data", "expected"),
    [
        ("INT8", [2, 2], [[1, 2], [3, 4]], [[1, 2], [3, 4]]),
        ("INT8", [2, 0], [[], []], [[], []]),
        ("INT8", [], [5], 5),
        ("INT64", [2], [2.0, 2**62 + 1], [2, 2**62 + 1]),
        ("FP32", [2], [1, 10**20], [1, float(np.float32(1e20))]),
        ("BF16", [1], [1 + 2**-8 + 2**-40], [1 + 2**-7]),  # rounding through float32 would give 1
        ("BYTES", [1], ['\\"' + "[" * 100], [b'\\"' + b"[" * 100]),
        ("INT8", [1] * 64, np.ones([1] * 64, int).tolist(), np.ones([1] * 64, int).tolist()),
    ],
)
def test_json_data_is_flat_or_nested(datatype, shape, data, expected):
    assert decode_request(*one(datatype, shape, data=data)).inputs["x"].tolist() == expected


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize(("datatype", "element"), [("BYTES", "a"), ("BF16", 1), ("BOOL", True)])
def test_the_highest_rank_survives_decoding_and_encoding(datatype, element, binary):
    sent = encode_request(decode_request(*one(datatype, [1] * 64, data=[element])).inputs, binary=binary)
    back = decode_request(sent.body, sent.headers).inputs["x"]
    assert (back.shape, back.reshape(-1).tolist()) == ((1,) * 64, [b"a" if element == "a" else element])


@pytest.mark.parametrize("shape", [(100_000,), (300, 100, 3), (100_000, 0), (300, 300, 0, 5)])
def test_long_json_data_decodes(shape):
    values = sample("int16", shape)
    body, _ = one("INT16", shape, data=values.tolist())
    assert_same(decode_request(body + b" \n" * 50).inputs["x"].numpy(), values)


def test_brackets_in_a_long_string_are_not_nesting():
    text = '\\\\"[{' * 200_000
    assert decode_request(*one("BYTES", [2], data=[text, "\\"])).inputs["x"].tolist() == [
        text.encode(),
        b"\\",
    ]


def test_headers_come_in_any_case_and_as_bytes():
    body, headers = one(binary=bytes(8))
    assert decode_request(body, {LENGTH.lower().encode(): headers[LENGTH].encode()}).inputs["x"].shape == (2,)


GZIP = {"Content-Encoding": "gzip"}
X = {"name": "x", "datatype": "INT8", "shape": [1], "data": [1]}
BAD = {
    "too few bytes for the shape": (one(binary=bytes(4)), "needs 8 bytes"),
    "too many bytes for the shape": (one(binary=bytes(12)), "needs 8 bytes"),
    "cut binary data": (one(binary=bytes(7), size=8), "7 follow"),
    "bytes left over": (one(binary=bytes(9), size=8), "9 follow"),
    "a large claim": (one("UINT8", [200_000_000], b"x", 200_000_000), "1 follow"),
    "a negative size": (one("BYTES", [0], b"", -1), "binary_data_size is -1"),
    "a huge size": (one("BYTES", [1], b"", 10**4000), "limit"),
    "a size that is text": (one(binary=bytes(8), size="8"), "an integer"),
    "a negative length": (one(shape=[-1], data=[]), "a shape must be"),
    "a huge length": (one(shape=[2**64], data=[]), "a shape must be"),
    "a product that wraps": (one(shape=[2**32, 2**32], binary=b""), "too large"),
    "huge but empty": (one(shape=[0, 2**40], data=[]), "too large"),
    "a length that is true": (one(shape=[True], data=[1]), "a shape must be"),
    "rank 65": (one(shape=[1] * 65, data=[1]), "a shape must be"),
    "an unknown datatype": (one("FP8", data=[1, 2]), "unknown datatype 'FP8'"),
    "too few numbers": (one(shape=[10**8], data=[1]), '"data" has 1'),
    "a long run of numbers for a small shape": (one(data=[0.5] * 400_000), '"data" has 400000'),
    "a long run of an unknown datatype": (one("FP8", [400_000], data=[0.5] * 400_000), "unknown datatype"),
    "a long run that is cut": (message(one(shape=[400_000], data=[0.5] * 400_000)[0][:-9]), "cut"),
    "transposed data": (one(shape=[1, 2], data=[[1], [2]]), "not as the shape"),
    "ragged data": (one(data=[1, [2]]), "not a FP32"),
    "no data": (one(), "either"),
    "both kinds of data": (one(binary=bytes(8), data=[1, 2]), "either"),
    "null": (one(data=[1, None]), "None is not"),
    "text for a number": (one(data=["1", "2"]), "'1' is not"),
    "true for a number": (one("INT8", data=[True, 1]), "True is not"),
    "a number for text": (one("BYTES", data=[1, 2]), "1 is not"),
    "a fraction for an integer": (one("INT32", data=[1.5, 2]), "does not fit"),
    "NaN for an integer": (one("INT32", data=[float("nan"), 2]), "does not fit"),
    "a rounded integer": (one("INT64", data=[2.0**60, 2]), "does not fit"),
    "an integer out of range": (one("UINT8", data=[256, 0]), "does not fit"),
    "a negative unsigned": (one("UINT64", data=[-1, 0]), "does not fit"),
    "a float out of range": (one("FP16", data=[7e4, 0]), "does not fit"),
    "a double out of range": (message(one("FP64", data=[1e99, 0])[0].replace(b"99", b"999")), "does not fit"),
    "a BOOL of 2": (one("BOOL", binary=b"\1\2"), "0 or 1"),
    "a lone surrogate": (one("BYTES", data=["\ud800", ""]), "not text"),
    "BYTES past the end": (one("BYTES", [1], b"\xff\xff\xff\xffab"), "runs past"),
    "BYTES left over": (one("BYTES", [1], bytes(5)), "follow the last"),
    "too many BYTES": (one("BYTES", [2**21], b"", 2**23), "Limits.items"),
    "an input twice": (message({"inputs": [X, X]}), "twice"),
    "no name": (message({"inputs": [{}]}), '"name"'),
    "no inputs": (message({}), "missing"),
    "an id that is a number": (message({"inputs": [], "id": 1}), '"id"'),
    "a nested parameter": (message({"inputs": [], "parameters": {"a": []}}), "parameter 'a'"),
    "a flag that is text": (
        message({"inputs": [], "parameters": {"binary_data_output": "no"}}),
        "true or false",
    ),
    "an empty body": (message(b""), "not JSON"),
    "cut JSON": (message(b'{"inputs": [{"na'), "not JSON"),
    "not UTF-8": (message('{"inputs": []}'.encode("utf-16")), "not JSON"),
    "an endless integer": (message(b'{"inputs": ' + b"9" * 10**5 + b"}"), "not JSON"),
    "an array": (message([]), "JSON object"),
    "deep arrays": (message(b"[" * 10**6), "nested"),
    "deep objects": (message(b'{"a":' * 10**5), "nested"),
    "many arrays": (message(b"[" + b"[]," * (2**20 + 1)), "Limits.items"),
    "many objects": (message(b"[" + b"{}," * 10**5), "Limits.tensors"),
    "no header for binary data": ((one(binary=bytes(8))[0], {}), LENGTH),
    "a header past the body": ((b"{}", {LENGTH: "3"}), "only 2 bytes"),
    "a negative header": ((b"{}", {LENGTH: "-1"}), "number of bytes"),
    "a cut body": ((b'{"inputs": []}', {"Content-Length": "99"}), "Content-Length is 99"),
    "a body past the limit": ((b"", {"Content-Length": str(2**40)}), "Limits.body_bytes"),
    "an unknown compression": ((b"", {"Content-Encoding": "br"}), "'br' is not supported"),
    "cut gzip": ((gzip.compress(b'{"inputs": []}')[:-1], GZIP), "gzip body is cut"),
    "JSON that is called gzip": ((b'{"inputs": []}', GZIP), "not gzip data"),
    "bytes after deflate": ((zlib.compress(b"{}") + b"x", {"Content-Encoding": "deflate"}), "follow the end"),
    "gzip that outgrows its tensors": (
        (gzip.compress(one(binary=bytes(2**24), size=8)[0], 1), GZIP | one(binary=b"", size=8)[1]),
        "8 bytes of binary data",
    ),
    "a raw request without a model": ((bytes(8), {LENGTH: "0"}), "no model="),
    "null for text": (one("BYTES", [1, 2], data=["a", None]), r"input 'x': None .* index \[0, 1\]"),
    "a header twice": ((b"{}", {LENGTH: "2", LENGTH.lower(): "1"}), "twice"),
    "text after the JSON": (message(b'{"inputs": []} x'), "not JSON"),
}


@pytest.mark.parametrize("decode", [decode_request, in_chunks])
@pytest.mark.parametrize("case", BAD)
def test_a_bad_request_is_refused_by_its_cause_with_no_large_allocation(case, decode):
    (body, headers), words = BAD[case]
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError, match=words) as caught:
            decode(body, headers)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**23
    assert len(serving.encode_error(caught.value).body) < 2200


@pytest.mark.parametrize("decode", [decode_request, in_chunks])
def test_each_limit_is_exact_and_adjustable(decode):
    sent = encode_request({"a": ["x"] * 100, "b": np.ones(2)})
    exact = {"body_bytes": len(sent.body), "json_bytes": len(sent.chunks[0]), "items": 100, "tensors": 2}
    for headers in (sent.headers, {LENGTH: sent.headers[LENGTH]}):
        assert list(decode(sent.body, headers, limits=Limits(**exact)).inputs) == ["a", "b"]
        for name, value in exact.items():
            with pytest.raises(serving.MessageTooLargeError, match=name) as caught:
                decode(sent.body, headers, limits=Limits(**{name: value - 1}))
            assert serving.encode_error(caught.value).status == 413


def test_a_reader_refuses_wrong_sizes_before_the_data_arrives():
    text, headers = one(binary=b"", size=8)
    reader = serving.RequestReader(headers | {"Content-Length": str(10**8)})
    with pytest.raises(ProtocolError, match="8 bytes of binary data"):
        reader.feed(text + b"x")


def test_an_error_reply_raises_in_the_client():
    reply = serving.encode_error('no "such"\r\nmodel', 404)
    assert (reply.status, json.loads(reply.body)) == (404, {"error": 'no "such"\r\nmodel'})
    with pytest.raises(serving.RemoteError, match='no "such"'):
        decode_response(reply.body, reply.headers)


@pytest.mark.parametrize(
    ("inputs", "options", "words"),
    [
        ({"x": np.ones(1, "c8")}, {}, "input 'x': the protocol has no complex64"),
        ({"x": tw.Tensor(tw.TensorInfo.create_nd(1, "int8", quant=tw.Quant(2)))}, {}, "quantized"),
        ({"x": ["a", 1]}, {}, "not a int"),
        ({"x": [{1: 0.5}, {2: 0.5}]}, {}, "row 1 must have the keys"),
        ({"x": [b"\xff"]}, {"binary": False}, "not UTF-8"),
        ({1: np.ones(1)}, {}, "name must be a string"),
        (np.ones(1), {}, "dict from names"),
        ({}, {"parameters": {"a": [1]}}, "parameter 'a'"),
        ({}, {"id": 1}, "id must be a string"),
    ],
)
def test_what_the_protocol_cannot_carry_is_refused(inputs, options, words):
    with pytest.raises(tw.TensorwayError, match=words):
        encode_request(inputs, **options)


def test_metadata_describes_a_model():
    model = tw.Model(models.unary("Cast", ("n", 2), result=models.STRING, to=models.STRING))
    assert serving.model_metadata(model, "m") == {
        "name": "m",
        "platform": "onnx_onnxv1",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 2]}],
        "outputs": [{"name": "y", "datatype": "BYTES", "shape": [-1, 2]}],
    }


def test_messages_and_errors_cross_processes():
    sent = pickle.loads(pickle.dumps(encode_request({"x": [1, 2]}, id="a")))
    request = pickle.loads(pickle.dumps(decode_request(sent.body, sent.headers)))
    assert (request.id, request.inputs["x"].tolist()) == ("a", [1, 2])
    for name in (name for name in serving.__all__ if name.endswith("Error")):
        back = pickle.loads(pickle.dumps(getattr(serving, name)("why")))
        assert (type(back).__name__, str(back), isinstance(back, tw.TensorwayError)) == (name, "why", True)


@pytest.mark.parametrize(
    "template",
    [b'"shape":[1,1],"data":[%s""]', b'"shape":[%s1],"data":[]', b'"shape":[16777216,0],"data":[],"x":"%s"'],
)
def test_a_request_cannot_hide_its_size_from_the_outline(template):
    body = b'{"inputs":[{"name":"a","datatype":"FP32",%s}]}' % (template % (b"NaN," * 3_000_000))
    with pytest.raises(serving.MessageTooLargeError, match=r"outside numeric|empty tensor"):
        decode_request(body, {})


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize(("encoding", "library"), [("gzip", gzip), ("deflate", zlib)])
def test_bodies_are_compressed_and_inflated(encoding, library, binary):
    x = np.arange(200_000) % 7
    plain = encode_request({"x": x}, binary=binary)
    sent = plain.compressed(encoding)
    assert library.decompress(sent.body) == plain.body
    assert int(sent.headers["Content-Length"]) == len(sent.body) < len(plain.body) / 10
    for request in (decode_request(sent.body, sent.headers), in_chunks(sent.body, sent.headers, 97)):
        assert_same(request.inputs["x"].numpy(), x)
    reply = serving.encode_response({"y": x}, model_name="m", binary=binary)
    packed = reply.compressed(encoding)
    for body in (packed.body, reply.body):  # many clients inflate a body, and leave its headers
        assert_same(decode_response(body, packed.headers).outputs["y"].numpy(), x)


def test_gzip_may_have_several_members():
    body, headers = one(binary=struct.pack("<2f", 1, 2))
    members = gzip.compress(body[:9]) + gzip.compress(body[9:])
    assert decode_request(members, headers | GZIP).inputs["x"].tolist() == [1, 2]
    with pytest.raises(serving.MessageTooLargeError, match="65536 members"):
        decode_request(gzip.compress(b"") * 2**16 + members, headers | GZIP)


@pytest.mark.parametrize("decode", [decode_request, in_chunks, decode_response])
@pytest.mark.parametrize("limit", ["body_bytes", "json_bytes"])
def test_the_limits_bound_the_inflated_size(decode, limit):
    body = gzip.compress(b" " * 2**24, 1)
    tracemalloc.start()
    try:
        with pytest.raises(serving.MessageTooLargeError, match=limit):
            decode(body, GZIP, limits=Limits(**{limit: 2**20}))
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("decode", [decode_request, in_chunks])
@pytest.mark.parametrize(
    ("declared", "expected"),
    [((2, 3), (2, 3)), (("n", 2), (3, 2)), (("n", "length", 2), (1, 3, 2)), (None, (6,))],
)
def test_a_raw_request_takes_its_shape_from_the_model(decode, declared, expected):
    x, model = sample("float32", expected), tw.Model(models.unary("Neg", declared))
    request = decode(x.tobytes(), {LENGTH: "0"}, model=model)
    assert_same(request.inputs["x"].numpy(), x)
    assert LENGTH in serving.encode_response(model(request.inputs), request, model_name="m").headers


def test_a_raw_request_of_bytes_is_one_string():
    model = tw.Model(models.unary("Identity", ("n", 1), models.STRING, models.STRING))
    assert decode_request(b"a\0b", {LENGTH: "0"}, model=model).inputs["x"].tolist() == [[b"a\0b"]]


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (models.sum_and_product(), "one input"),
        (models.unary("Neg", ("n", "h", "w")), "several dynamic axes"),
        (models.unary("Neg", ("n", 4)), "needs 16 bytes, but the body has 24"),
        (models.unary("Identity", (2,), models.STRING, models.STRING), "one string"),
    ],
)
def test_a_raw_request_that_cannot_fit_is_refused(model, words):
    with pytest.raises(ProtocolError, match=words):
        decode_request(bytes(24), {LENGTH: "0"}, model=tw.Model(model))


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_half_floats_as_json_draw_a_warning(name):
    with pytest.warns(UserWarning, match="input 'x': Triton rejects .*16 as JSON") as caught:
        encode_request({"x": sample(name, 2)}, binary=False)
    assert caught[0].filename == __file__


def test_metadata_tells_an_unknown_rank_from_a_scalar():
    inputs = [models.tensor("any", None), models.tensor("scalar", [])]
    model = models.model([models.node("Add", ["any", "scalar"], ["y"])], inputs, [models.tensor("y", None)])
    metadata = serving.model_metadata(tw.Model(model), "m")
    assert [each["shape"] for each in metadata["inputs"] + metadata["outputs"]] == [[-1], [], [-1]]


@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        (tw.InputError, 400, "INVALID_ARGUMENT"),
        (ProtocolError, 400, "INVALID_ARGUMENT"),
        (ValueError, 400, "INVALID_ARGUMENT"),
        (str, 400, "INVALID_ARGUMENT"),
        (serving.MessageTooLargeError, 413, "RESOURCE_EXHAUSTED"),
        (serving.QueueFullError, 429, "RESOURCE_EXHAUSTED"),
        (tw.ModelError, 500, "INTERNAL"),
        (RuntimeError, 500, "INTERNAL"),
        (MemoryError, 503, "UNAVAILABLE"),
        (tw.OutOfMemoryError, 503, "UNAVAILABLE"),
        (serving.PoolFullError, 503, "UNAVAILABLE"),
        (tw.ClosedError, 503, "UNAVAILABLE"),
        (serving.RequestExpiredError, 504, "DEADLINE_EXCEEDED"),
    ],
)
def test_a_status_says_whose_fault_it_is(error, status, code):
    assert serving.encode_error(error("why")).status == status
    assert serving.encode_grpc_error(error("why")) == (grpc.StatusCode[code], "why")


ENCODERS = {
    "binary request": lambda x: encode_request(x).body,
    "JSON request": lambda x: encode_request(x, binary=False).body,
    "binary response": lambda x: serving.encode_response(x, model_name="m", binary=True).body,
    "JSON response": lambda x: serving.encode_response(x, model_name="m").body,
    "gRPC request": lambda x: serving.encode_grpc_request(x, model_name="m").SerializeToString(),
    "gRPC response": lambda x: serving.encode_grpc_response(x, model_name="m").SerializeToString(),
}


@pytest.mark.parametrize("encoder", ENCODERS)
def test_a_bool_is_sent_as_0_or_1_whatever_its_byte(encoder):
    raw = np.array([[255, 0], [2, 1]], "u1")
    odd, encode = raw.view(bool), ENCODERS[encoder]
    for given, clean in ((odd, raw != 0), (odd.T, (raw != 0).T), (torch.from_numpy(odd), raw != 0)):
        assert encode({"x": given}) == encode({"x": clean})
    assert raw.tolist() == [[255, 0], [2, 1]]


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize(
    ("value", "index"),
    [
        (np.array([["a", "b"], [None, "c"]], object), "1, 0"),
        (np.array(["a", None], np.dtypes.StringDType(na_object=None)), "1"),
        ([None, "a"], "0"),
        ([[float("nan")], ["a"]], "0, 0"),
        (["a", b"b", 3], "2"),
    ],
)
def test_a_string_that_is_missing_is_refused_by_name_and_index(encoder, value, index):
    with pytest.raises(tw.UnsupportedError, match=rf"put 'words': the string at index \[{index}\]"):
        ENCODERS[encoder]({"words": value})
