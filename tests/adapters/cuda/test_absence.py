"""With the extras installed and no GPU in sight. These never skip."""

from support import run_python


def test_the_error_says_whether_the_driver_or_the_gpu_is_missing():
    code = """
        import os
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        import numpy as np, tensorway as tw
        print(list(map(str, tw.backend("tensorway").devices())), tw.backend("cupy").devices())
        for target, device in [("tensorway", "cuda"), ("cupy", None), ("cupy", "cuda"), ("torch", "cuda")]:
            try:
                tw.convert(np.ones(2), target, device=device)
            except tw.DeviceError as error:
                print(error)
    """
    devices, *errors = run_python(code).splitlines()
    assert (devices, len(errors)) == ("['cpu'] ()", 4)
    for error in errors:
        assert "cuda:0" in error
        assert "no NVIDIA driver is installed" in error or "finds no GPU" in error


def test_work_on_the_host_never_starts_cuda():
    code = """
        import sys, numpy as np, tensorway as tw
        x = tw.convert(np.ones((2, 2, 3)), "ort", dtype="float32", device="cpu")
        tw.normalize(x, 0, 1), tw.as_tensor(x).clone().to_host(), np.from_dlpack(tw.zeros(2))
        print("cuda.bindings" in sys.modules)
    """
    assert run_python(code) == "False"


def test_a_broken_install_is_named(tmp_path):
    (tmp_path / "cuda.py").write_text("raise AttributeError('mismatched releases')")
    code = """
        import sys, tensorway as tw
        sys.modules.pop("cuda", None)
        try:
            tw.zeros(2, device="cuda")
        except tw.DeviceError as error:
            print(error)
    """
    assert "tensorway[cuda] are broken (AttributeError: mismatched releases)" in run_python(
        code, cwd=tmp_path
    )


def test_the_bindings_that_pytorch_brings_lead_to_the_extra():
    code = """
        import sys, tensorway as tw
        sys.modules["cuda.core"] = None
        try:
            tw.zeros(2, device="cuda")
        except tw.DeviceError as error:
            print(error)
    """
    assert run_python(code).endswith("Install the extra: tensorway[cuda]")
