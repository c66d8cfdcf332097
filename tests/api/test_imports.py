import pytest

import tensorway as tw

from support import run_python


def test_no_framework_is_imported_until_it_is_needed():
    code = """
        import sys, numpy, tensorway as tw
        names = "torch onnxruntime onnx jax cupy cuda pyarrow openvino".split()
        tw.convert({"x": numpy.ones(2), "y": object()}, "numpy", dtype="bf16")
        print([name for name in names if name in sys.modules])
        tw.convert(numpy.ones(2), "ort")
        print([name for name in names if name in sys.modules])
    """
    assert run_python(code) == "[]\n['onnxruntime']"


@pytest.mark.parametrize(
    ("module", "call", "extra"),
    [
        ("torch", "tw.zeros(2).torch()", "torch"),
        ("onnxruntime", "tw.convert(tw.zeros(2), 'onnxruntime')", "ort"),
        ("onnxruntime", "tw.Model('model.onnx')", "ort"),
        ("jax", "tw.convert(tw.zeros(2), 'jax')", "jax"),
        ("cupy", "tw.convert(tw.zeros(2), 'cupy')", "cupy"),
        ("pyarrow", "tw.convert(tw.zeros(2), 'arrow')", "arrow"),
        ("openvino", "tw.Model('model.xml')", "openvino"),
    ],
)
def test_a_missing_framework_names_its_extra(module, call, extra):
    code = f"""
        import sys, tensorway as tw
        sys.modules[{module!r}] = None
        try:
            {call}
        except ImportError as error:
            print(isinstance(error, tw.TensorwayError), error)
    """
    printed = run_python(code)
    assert printed.startswith("True")
    assert f"tensorway[{extra}]" in printed


def test_every_exported_error_is_also_a_built_in():
    errors = [getattr(tw, name) for name in tw.__all__ if name.endswith("Error") and name != "TensorwayError"]
    assert len(errors) > 5
    for error in errors:
        assert issubclass(error, tw.TensorwayError)
        assert any(
            base.__module__ == "builtins" and base.__name__.endswith("Error") for base in error.__mro__
        )


def test_a_hand_off_imports_nothing_of_numpys_late():
    code = """
        import sys, numpy, tensorway as tw
        tw.cast(numpy.ones(2), "int8"), tw.as_tensor([1]), tw.serving.SharedPool
        print("numpy.ma" in sys.modules)
    """
    assert run_python(code) == "False"
