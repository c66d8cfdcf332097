"""examples/serve.py under the real tritonclient, over HTTP and gRPC."""

import http.client
import json
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import tritonclient.grpc as grpc_triton
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tensorway import serving

from support import ROOT, models
from support.frameworks import assert_same, sample

EXAMPLES = ROOT / "examples"
LENGTH = "Inference-Header-Content-Length"
LIMIT = 2**20


@contextmanager
def served(model, folder, *flags):
    """The server's ports and process. It must log no traceback."""
    log = folder / "server.log"
    with log.open("w") as file:
        command = [sys.executable, EXAMPLES / "serve.py", model, "--port", "0", "--grpc-port", "0", *flags]
        process = subprocess.Popen(command, stderr=file)
    try:
        deadline = time.monotonic() + 120
        while not (found := re.search(r"running on http://127\.0\.0\.1:(\d+)", log.read_text())):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline
            time.sleep(0.05)
        grpc_port = re.search(r"gRPC is on port (\d+)", log.read_text())[1]
        yield SimpleNamespace(port=int(found[1]), grpc_port=grpc_port, process=process)
    finally:
        process.kill()
        process.wait()
    assert "Traceback" not in log.read_text()


def connect(port):
    return triton.InferenceServerClient(f"127.0.0.1:{port}")


def connect_grpc(server):
    return grpc_triton.InferenceServerClient(
        f"127.0.0.1:{server.grpc_port}", channel_args=[("grpc.enable_http_proxy", 0)]
    )


def inputs_of(arrays, binary=True, client=triton):
    form = [binary] if client is triton else []
    return [
        client.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)).set_data_from_numpy(x, *form)
        for name, x in arrays.items()
    ]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    onnx.save(models.sum_and_product(), folder / "both.v2.onnx")
    with served(folder / "both.v2.onnx", folder, "--max-body-bytes", str(LIMIT)) as server:
        yield server


@pytest.fixture
def port(server):
    return server.port


A, B = sample("float32", (2, 3)), sample("float32", (2, 3), 1)
GOOD = serving.encode_request({"a": A, "b": B})


def test_health_and_metadata(port):
    with connect(port) as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.is_model_ready("both.v2")
        assert client.is_model_ready("both.v2", "1")
        assert not client.is_model_ready("other")
        assert not client.is_model_ready("both.v2", "2")
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
        assert client.get_model_metadata("both.v2")["inputs"][1] == {
            "name": "b",
            "datatype": "FP32",
            "shape": [-1, 3],
        }


@pytest.mark.parametrize("binary", [True, False])
def test_inference(port, binary):
    with connect(port) as client:
        inputs = inputs_of({"b": B}, binary) + inputs_of({"a": A})
        assert_same(client.infer("both.v2", inputs).as_numpy("sum"), A + B)
        wanted = [triton.InferRequestedOutput("product", binary)]
        result = client.infer("both.v2", inputs, "1", wanted, request_id="é")
    assert_same(result.as_numpy("product"), A * B)
    assert (result.get_response()["id"], result.get_output("sum")) == ("é", None)


def test_bf16_and_bytes_reach_a_model_and_come_back(tmp_path):
    nodes = [models.node("Cast", ["half"], ["half_out"], to=models.FLOAT)]
    nodes.append(models.node("Identity", ["text"], ["text_out"]))
    inputs = [
        models.tensor("half", ["n"], onnx.TensorProto.BFLOAT16),
        models.tensor("text", ["n"], models.STRING),
    ]
    outputs = [models.tensor("half_out", ["n"]), models.tensor("text_out", ["n"], models.STRING)]
    onnx.save(models.model(nodes, inputs, outputs), tmp_path / "m.onnx")
    half, text = sample("bfloat16", 2), np.array(["naïve".encode(), b""], object)
    with served(tmp_path / "m.onnx", tmp_path) as server, connect(server.port) as client:
        result = client.infer("m", inputs_of({"half": half, "text": text}))
    assert_same(result.as_numpy("half_out"), half.astype(np.float32))
    assert result.as_numpy("text_out").tolist() == text.tolist()


@pytest.mark.parametrize(
    ("name", "arrays", "options", "status", "words"),
    [
        ("other", {"a": A, "b": B}, {}, "404", "no model 'other'"),
        ("both.v2", {"a": A}, {}, "400", "'b'"),
        ("both.v2", {"a": A, "b": B[:1]}, {}, "400", "batch"),
        ("both.v2", {"a": A, "b": B.astype("f8")}, {}, "400", "float64"),
        ("both.v2", {"a": A, "b": np.array([b"x"], object)}, {}, "400", "'b'"),
        (
            "both.v2",
            {"a": A, "b": B},
            {"outputs": [triton.InferRequestedOutput("c")]},
            "400",
            "no output 'c'",
        ),
        (
            "both.v2",
            {"a": A, "b": B},
            {"outputs": [triton.InferRequestedOutput("sum", class_count=1)]},
            "400",
            "classification",
        ),
        (
            "both.v2",
            {"a": np.ones((LIMIT // 8, 3), "f4")},
            {"request_compression_algorithm": "gzip"},
            "413",
            str(LIMIT),
        ),
        ("both.v2", {"a": np.ones((LIMIT, 3), "f4"), "b": B}, {}, "413", str(LIMIT)),
    ],
)
def test_tritonclient_is_told_what_was_wrong(port, name, arrays, options, status, words):
    with connect(port) as client:
        with pytest.raises(InferenceServerException, match=words) as caught:
            client.infer(name, inputs_of(arrays), **options)
        assert caught.value.status() == status
        assert_same(client.infer("both.v2", inputs_of({"a": A, "b": B})).as_numpy("sum"), A + B)


def post(port, body, headers, name="both.v2"):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", f"/v2/models/{name}/infer", body, headers)
        response = connection.getresponse()
        return response.status, response.read(), response.headers


def described(**fields):
    return json.dumps({"inputs": [{"name": "a", "datatype": "FP32", "shape": [1], "data": [1]} | fields]})


BAD = {
    "sizes that disagree": (described(shape=[2, 3]), {}, 400),
    "a negative length": (described(shape=[-1]), {}, 400),
    "a huge length": (described(shape=[2**62, 4]), {}, 400),
    "an unknown datatype": (described(datatype="FP7"), {}, 400),
    "a cut body": (GOOD.body[:-1], {LENGTH: GOOD.headers[LENGTH]}, 400),
    "deep nesting": (b"[" * 500_000, {}, 400),
    "a terabyte that is never sent": (b"", {"Content-Length": str(2**40)}, 413),
    "too many chunks": ([b" " * 2**16] * 17, {}, 413),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_request_gets_the_error_reply_and_the_server_goes_on(port, case):
    body, headers, expected = BAD[case]
    status, reply, _ = post(port, body, headers)
    assert (status, list(json.loads(reply))) == (expected, ["error"])
    status, *reply = post(port, GOOD.chunks, GOOD.headers)
    assert_same(serving.decode_response(*reply).outputs["sum"].numpy(), A + B)


def test_a_client_that_hangs_up_does_no_harm(port):
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(
            b"POST /v2/models/both.v2/infer HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{"
        )
    assert post(port, GOOD.body, GOOD.headers)[0] == 200


def test_a_missing_model_is_one_line(tmp_path):
    command = [sys.executable, EXAMPLES / "serve.py", tmp_path / "absent.onnx"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, "absent.onnx" in result.stderr, "Traceback" in result.stderr) == (
        2,
        True,
        False,
    )


@pytest.mark.parametrize("encoding", ["gzip", "deflate"])
def test_tritonclient_compresses_both_ways(port, encoding):
    both = {"request_compression_algorithm": encoding, "response_compression_algorithm": encoding}
    with connect(port) as client:
        assert_same(client.infer("both.v2", inputs_of({"a": A, "b": B}), **both).as_numpy("sum"), A + B)
    assert (
        post(port, GOOD.body, GOOD.headers | {"Accept-Encoding": encoding})[2]["Content-Encoding"] == encoding
    )


def test_grpc_health_metadata_and_inference(server):
    with connect_grpc(server) as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.is_model_ready("both.v2", "1")
        assert client.get_server_metadata().name == "tensorway"
        assert client.get_model_metadata("both.v2").inputs[1].shape == [-1, 3]
        inputs, wanted = (
            inputs_of({"a": A, "b": B}, client=grpc_triton),
            grpc_triton.InferRequestedOutput("product"),
        )
        result = client.infer(
            "both.v2", inputs, outputs=[wanted], request_id="é", compression_algorithm="gzip"
        )
    assert_same(result.as_numpy("product"), A * B)
    assert (result.get_response().id, result.get_output("sum")) == ("é", None)


@pytest.mark.parametrize(
    ("name", "arrays", "code", "words"),
    [
        ("other", {"a": A, "b": B}, "NOT_FOUND", "no model 'other'"),
        ("both.v2", {"a": A}, "INVALID_ARGUMENT", "'b'"),
        ("both.v2", {"a": A, "b": B, "é" * 9000: B}, "INVALID_ARGUMENT", "no input"),
        ("both.v2", {"a": np.ones((LIMIT, 3), "f4"), "b": B}, "RESOURCE_EXHAUSTED", str(LIMIT)),
    ],
)
def test_a_grpc_client_is_told_what_was_wrong(server, name, arrays, code, words):
    with connect_grpc(server) as client, pytest.raises(InferenceServerException, match=words) as caught:
        client.infer(name, inputs_of(arrays, client=grpc_triton))
    assert caught.value.status() == f"StatusCode.{code}"


def test_a_default_scikit_learn_classifier_is_served_to_many_clients(tmp_path):
    from skl2onnx import to_onnx
    from sklearn.linear_model import LogisticRegression

    x = np.random.default_rng(0).standard_normal((48, 4), np.float32)
    classifier = LogisticRegression().fit(x, np.array(["c", "a", "b"])[x[:, :3].argmax(1)])
    onnx.save(to_onnx(classifier, x[:1]), tmp_path / "m.onnx")

    def ask(at):
        rows, over_grpc = {"X": x[at : at + 1 + at % 3]}, at % 2
        with connect_grpc(server) if over_grpc else connect(server.port) as client:
            result = client.infer("m", inputs_of(rows, client=grpc_triton if over_grpc else triton))
        assert [each.decode() for each in result.as_numpy("output_label")] == list(
            classifier.predict(rows["X"])
        )
        np.testing.assert_allclose(
            result.as_numpy("output_probability"), classifier.predict_proba(rows["X"]), atol=1e-5
        )

    with served(tmp_path / "m.onnx", tmp_path) as server, ThreadPoolExecutor(8) as clients:
        list(clients.map(ask, range(48)))
        with connect(server.port) as client:
            assert client.get_model_metadata("m")["outputs"][1]["shape"] == [-1, -1]
        _, *reply = post(server.port, x[:2].tobytes(), {LENGTH: "0"}, "m")
    response = serving.decode_response(*reply)
    assert json.loads(response.output_parameters["output_probability"]["classes"]) == ["a", "b", "c"]
    assert response.outputs["output_probability"].shape == (2, 3)
    assert "alone" not in (tmp_path / "server.log").read_text()


def test_a_model_without_a_batch_axis_is_served_and_a_failed_run_is_the_servers_fault(tmp_path):
    inputs = [models.tensor("x", [2]), models.tensor("at", [1], models.INT64)]
    model = models.model([models.node("Gather", ["x", "at"], ["y"])], inputs, [models.tensor("y", [1])])
    onnx.save(model, tmp_path / "m.onnx")
    good, bad = (serving.encode_request({"x": A[0, :2], "at": [at]}) for at in (1, 5))
    with served(tmp_path / "m.onnx", tmp_path) as server:
        assert post(server.port, bad.body, bad.headers, "m")[0] == 500
        _, *reply = post(server.port, good.body, good.headers, "m")
        server.process.terminate()
        server.process.wait(60)
    assert serving.decode_response(*reply).outputs["y"].tolist() == [A[0, 1]]
    assert "shutdown complete" in (tmp_path / "server.log").read_text()


def resident_bytes(process):
    return 1024 * int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


@pytest.mark.download
def test_sixteen_clients_get_their_own_answers_for_a_minute_in_flat_memory(tmp_path):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path)

    def case(seed):
        random = np.random.default_rng(seed)
        ids = random.integers(1000, 30_000, (random.integers(1, 3), random.integers(4, 64)))
        arrays = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return arrays, session.run(["last_hidden_state"], arrays)[0]

    cases = [[case(8 * client + each) for each in range(8)] for client in range(16)]

    def ask(number):
        count = 0
        with connect(server.port) as client:
            while time.monotonic() < end:
                arrays, expected = cases[number][count % 8]
                result = client.infer(
                    "model", inputs_of(arrays, number % 4 > 0), request_id=f"{number}/{count}"
                )
                assert result.get_response()["id"] == f"{number}/{count}"
                np.testing.assert_allclose(result.as_numpy("last_hidden_state"), expected, atol=1e-4)
                count += 1
        return count

    pad = [f"{name}=0" for name in cases[0][0][0]]
    with served(path, tmp_path, "--pad", *pad) as server, ThreadPoolExecutor(16) as clients:
        end, memory = time.monotonic() + 60, []
        counts = clients.map(ask, range(16))
        while time.monotonic() < end:
            memory.append(resident_bytes(server.process))
            time.sleep(0.5)
        counts = list(counts)
    warm, last = max(memory[: len(memory) // 3]), max(memory)
    print(f"{sum(counts)} answers; {warm / 1e6:.1f} MB after 20 s, and at most {last / 1e6:.1f} MB")
    assert min(counts) >= 8
    assert last - warm < 24e6
