"""The figures, against NumPy and worked examples, and the pairing of inputs and outputs."""

import json
import pickle
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import tensorway as tw

from support import models

NAN, INF = np.nan, np.inf


def difference(a, b, **keywords):
    return tw.compare({"x": a}, {"x": b}, **keywords).outputs["x"]


def test_a_worked_example():
    found = difference(
        np.array([[1.0, 0.0], [100.0, 4.0]]), torch.tensor([[1.5, 0.0], [103.0, 4.0]]).double()
    )
    assert (found.max_abs_error, found.max_abs_index) == (3, (1, 0))
    assert (found.max_rel_error, found.max_rel_index) == (0.5, (0, 0))
    assert (found.out_of_tolerance, found.problems) == (0.5, ("values",))


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
@pytest.mark.parametrize("kind", [float, complex])
def test_the_figures_are_numpys_on_a_large_transposed_tensor(scale, kind):
    random = np.random.default_rng(0)
    a, noise = random.normal(size=(2, 700, 300, 2)).view(kind)[..., 0].transpose(0, 2, 1)
    b = a + 0.1 * noise
    found = difference(a * scale, b * scale, rtol=0.1, atol=0.01 * scale)
    assert found.max_abs_index == np.unravel_index(abs(a - b).argmax(), a.shape)
    assert found.max_rel_error == pytest.approx(abs((a - b) / a).max())
    assert found.error == pytest.approx(np.linalg.norm(a - b) / np.linalg.norm(a))
    assert found.cosine == pytest.approx(np.vdot(a, b).real / np.linalg.norm(a) / np.linalg.norm(b))
    assert found.out_of_tolerance == pytest.approx(1 - np.isclose(b, a, 0.1, 0.01).mean())


@pytest.mark.parametrize(
    ("a", "b", "problems"),
    [
        (np.float32([NAN, INF, 1]), np.float32([NAN, INF, 1]), ()),
        (np.float32([1, 1]), np.float32([NAN, 1]), ("nan",)),
        (np.float32([NAN]), np.float32([INF]), ("nan",)),
        (np.float32([INF, 1]), np.float32([-INF, 1]), ("inf",)),
        (np.float32([INF, 1]), np.float32([INF, 2]), ("values",)),
        (np.float64([1.7e308]), np.float64([-1.7e308]), ("values",)),
        (np.zeros((2, 1)), np.zeros(2), ("shape",)),
        (np.ones(2, "f4"), np.ones(2, "f2"), ("dtype",)),
        (np.ones(2, ">f4"), np.ones(2, "<f4"), ()),
        (np.zeros((0, 2)), np.zeros((0, 2)), ()),
        (np.int64([2**62]), np.int64([2**62 + 1]), ("values",)),
        (np.uint64([2**64 - 1]), np.uint64([2**64 - 2]), ("values",)),
        (np.int8([-128]), np.int8([127]), ("values",)),
        (np.array([True]), np.array([False]), ("values",)),
        (np.array(["a", "b"]), np.array(["a", "b"], object), ()),
        (np.array(["a", "b"]), np.array(["a", "c"]), ("values",)),
        (np.array(["1"]), np.array([1]), ("dtype",)),
        (torch.ones(2).bfloat16(), torch.tensor([1, 1.01]).bfloat16(), ()),
        (tw.cast(np.ones(3), "int4"), tw.zeros(3, "int4"), ("values",)),
        # The default atol follows the size of the values, and neither a mask nor an outlier hides a fault.
        (np.float32([1e-7, 2e-7]), np.float32([2e-7, 1e-7]), ("values",)),
        (np.float32([900, -700, 0]), np.float32([900.001, -700.001, 0.001]), ()),
        (np.float32([-3e38, -3e38, 1]), np.float32([-3e38, -3e38, 1.01]), ("values",)),
        (np.float32([1e6, 1]), np.float32([1e6 + 1, 1.01]), ("values",)),
        (np.ones(9, "f4"), np.full(9, 1.0003, "f4"), ("values",)),
    ],
)
def test_what_counts_as_a_mismatch(a, b, problems):
    report = tw.compare({"x": a}, {"x": b})
    assert report.outputs["x"].problems == problems
    assert report.ok == bool(report) == (not problems)
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["ok"] == report.ok
    assert str(report).splitlines()[-1].startswith("MISMATCH" if problems else "OK")


def test_dtypes_may_differ_on_request_and_the_coarser_sets_the_tolerance():
    values = torch.linspace(-3, 3, 99)
    assert tw.compare(values, values.bfloat16(), check_dtype=False).ok
    assert not tw.compare(values, values.bfloat16().float()).ok


def test_a_quantized_tensor_is_compared_by_what_it_stands_for():
    info = tw.TensorInfo.create_nd([2], "int8", quant=tw.Quant(0.5))
    assert tw.compare(np.float32([1, 3]), tw.Tensor.from_buffer(info, bytes([2, 6]))).ok


def test_dicts_are_paired_by_name_alone():
    report = tw.compare({"a": np.ones(1), "n": {"b": np.ones(1)}}, {"n": {"b": np.ones(1)}, "c": np.ones(1)})
    assert {n: each.problems for n, each in report.outputs.items()} == {
        "a": ("missing",),
        "n.b": (),
        "c": ("extra",),
    }
    assert tw.compare({"a": np.ones(1), "b": np.ones(1)}, {"b": np.ones(1)}, outputs="b").ok


def test_files_are_compared_with_files_and_with_dicts():
    np.save("a.npy", np.arange(3))
    tw.save("b.safetensors", {"other": np.arange(3)})
    assert tw.compare("a.npy", Path("b.safetensors")).ok
    assert not tw.compare("b.safetensors", {"other": np.arange(1, 4)}).ok


class SumAndProduct(torch.nn.Module):
    def forward(self, a, b):
        return {"product": a * b, "sum": a + b}


class Unnamed(torch.nn.Module):
    def forward(self, left, right):
        product = left * right
        return left.add_(right), product


def test_inputs_and_outputs_are_paired_by_name_before_position():
    a, b = torch.rand(2, 3), np.ones((2, 3), np.float32)
    for inputs in ((a, b), {"b": b, "a": a}, None):
        assert tw.compare(SumAndProduct(), models.sum_and_product(), inputs).ok


@pytest.mark.parametrize("names", [("left", "right"), ("a", "b")])
def test_other_names_are_paired_by_position_and_no_model_spoils_the_inputs(names):
    inputs = dict(zip(names, (torch.full((2, 3), 2.0), torch.full((2, 3), 5.0)), strict=True))
    report = tw.compare(Unnamed(), models.sum_and_product().SerializeToString(), inputs)
    assert report.ok
    assert "output_0 with sum, output_1 with product" in str(report)
    assert inputs[names[0]].eq(2).all()


def test_a_classifiers_maps_are_compared_as_float32():
    def classifier(scale):
        nodes = [
            models.node("Mul", ["x", "scale"], ["scores"]),
            models.node("ZipMap", ["scores"], ["p"], domain="ai.onnx.ml", classlabels_strings=["no", "yes"]),
        ]
        weight = onnx.numpy_helper.from_array(np.float32(scale), "scale")
        return models.model(nodes, [models.tensor("x", ["n", 2])], [onnx.ValueInfoProto(name="p")], [weight])

    assert tw.compare(classifier(1), classifier(1.000001)).ok
    assert [each.name for each in tw.compare(classifier(1), classifier(1.1)).outputs.values()] == [
        "p.no",
        "p.yes",
    ]
    assert not tw.compare(classifier(1), classifier(1.1)).ok


@pytest.mark.parametrize(
    ("arguments", "keywords", "words"),
    [
        (({}, {}), {}, "no tensors"),
        (({"x": np.ones(1)}, torch.nn.ReLU()), {}, "two models, or two sets"),
        ((np.ones(1), np.ones(1)), {"layers": True}, "for comparing models"),
        ((np.ones(1), np.ones(1)), {"rtol": NAN}, "rtol"),
        ((np.ones(1), np.ones(1)), {"atol": -1}, "atol"),
        ((np.ones(1), np.ones(1)), {"outputs": ["y"]}, "no output 'y'"),
        ((torch.nn.ReLU(), torch.nn.ReLU()), {}, "Pass inputs"),
        ((torch.nn.ReLU(), models.unary("Relu"), np.ones(2)), {}, "the candidate: input 'x'.*float32"),
        ((SumAndProduct(), models.sum_and_product(), {"a": np.ones(2)}), {}, "missing input 'b'"),
    ],
)
def test_a_comparison_that_makes_no_sense_is_refused(arguments, keywords, words):
    with pytest.raises(tw.TensorwayError, match=words):
        tw.compare(*arguments, **keywords)


def stored_report(version):
    return json.loads((Path(__file__).parent / f"stored/report-{version}.json").read_text())


def rounded(tree):
    return json.loads(json.dumps(tree), parse_float=lambda text: round(float(text), 5))


def test_a_reader_of_the_first_json_format_finds_every_field_unchanged():
    tw.compare({"x": np.int64([3, 4])}, {"x": np.int64([3, 9])}).save("r.JSON")
    saved = json.loads(Path("r.JSON").read_text())
    assert rounded(saved) == rounded(stored_report(1)) | {"format": 2, "ranking": []}


def test_the_json_report_keeps_its_second_format():
    def scaled(nodes, **weights):
        weights = [onnx.numpy_helper.from_array(value, name) for name, value in weights.items()]
        nodes = [*nodes, models.node("Mul", ["x", "w"], ["y"], name="/gain/Mul")]
        return models.model(nodes, [models.tensor("x", [2])], [models.tensor("y", [2])], weights)

    restore = models.node("DequantizeLinear", ["stored", "step"], ["w"])
    lossy = scaled([restore], stored=np.int8([3, 5]), step=np.float32(1))
    report = tw.compare(scaled([], w=np.float32([3, 4])), lossy, np.float32([1, 1]), layers=True)
    assert rounded(report.to_dict()) == rounded(stored_report(2))
    assert pickle.loads(pickle.dumps(report)) == report
    assert len({*report.layers}) == 1


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        self.text.append(data)


def test_names_stay_text_in_the_page_and_the_table():
    name = '</title></svg><script>alert("é")</script><img src=x>\x1b[2J'

    def chain(operator):
        nodes = [models.node(operator, ["x"], [name]), models.node("Neg", [name], ["y"])]
        return models.model(nodes, [models.tensor("x", [9])], [models.tensor("y", [9])])

    report = tw.compare(chain("Relu"), chain("Log"), layers=True)
    report.save("r.html")
    page = Page("r.html")
    assert not {"script", "img", "link"} & set(page.tags)
    assert page.links == ["#layer-1", "#layer-2"]
    assert page.tags.count("circle") == 2
    assert name.replace("\x1b", "\\x1b") in page.text
    assert "\x1b" not in str(report)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_rounding_in_large_columns_does_not_excuse_small_ones(dtype, order):
    random = np.random.default_rng(0)
    a = np.c_[random.uniform(100, 640, (100, 4)), random.uniform(0.5, 1, (100, 2))].astype(dtype)
    b = np.nextafter(a, dtype(1e4))
    assert difference(a.transpose(order), b.transpose(order)).ok
    b[7, 4] -= 0.1
    assert difference(a.transpose(order), b.transpose(order)).out_of_tolerance == 1 / 600


def test_nan_equals_nan_in_dates_and_records():
    records = np.array([(NAN, 1)], "f4,i4")
    assert tw.compare(*[{"a": records, "b": np.array(["NaT"], "M8[s]")}] * 2).ok
    assert not difference(records, np.array([(NAN, 2)], "f4,i4")).ok
