"""Plugins are real installed packages here: a folder with metadata, in a fresh interpreter."""

import shutil
import textwrap

import numpy as np
import pytest

import tensorway as tw
from tensorway.core.backends import plugins
from tensorway.testing import CHECKS, check_backend

from support import ROOT, run_python
from support.agreement import converted
from support.interrupts import interrupted_everywhere

EXAMPLE = ROOT / "examples/plugin"

PLUGIN = """
import numpy as np, tensorway as tw
class Box:
    def __init__(self, tensor): self.tensor = tensor
class Backend:
    name = __name__
    def owns(self, value): return isinstance(value, Box)
    def to_tensor(self, value): return value.tensor
    def from_tensor(self, tensor): return Box(tensor)
"""


def install(folder, package, entry, source=None):
    info = folder / f"{package}-1.2.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.2\n")
    (info / "entry_points.txt").write_text(f"[tensorway.backends]\n{entry}\n")
    if source is not None:
        (folder / f"{package}.py").write_text(source)


def run(folder, code):
    start = "import sys, numpy as np, tensorway as tw\n"
    start += "def error(f):\n    try: f()\n    except tw.TensorwayError as e: print(type(e).__name__, e)\n"
    return run_python(start + textwrap.dedent(code), cwd=folder).splitlines()


@pytest.fixture
def site(tmp_path):
    shutil.copytree(EXAMPLE / "minibuf", tmp_path / "minibuf")
    install(tmp_path, "minibuf", "minibuf = minibuf.backend:MinibufBackend")
    return tmp_path


def test_the_example_plugin_passes_the_suite(site):
    with (site / "minibuf-1.2.dist-info/entry_points.txt").open("a") as file:
        file.write("[tensorway.runtimes]\nminibuf = minibuf.runtime:MinibufRuntime\n")
    assert run(site, (EXAMPLE / "check.py").read_text())[-1] == f"minibuf passes all {len(CHECKS)} checks."


def test_a_plugin_is_loaded_by_its_first_value_and_by_nothing_before(site):
    code = """
        import minibuf, pathlib, ml_dtypes
        tw.convert({"a": np.ones(2), "b": pathlib.Path(), "c": ml_dtypes.finfo("float32")}, "numpy")
        error(lambda: tw.backend("nothing"))
        print("minibuf.backend" in sys.modules)
        value = minibuf.Buffer(bytearray([1, 2]), [2], "B")
        print(tw.convert([value], "numpy")[0].tolist(), type(tw.reshape(value, (2, 1))).__name__)
        error(lambda: tw.convert(np.ones(1), "minibuf"))
        error(lambda: tw.Model(b"", runtime="minibuf"))
    """
    unknown, loaded, converted, dtype, runtime = run(site, code)
    assert (loaded, converted) == ("False", "[1, 2] Buffer")
    assert "minibuf" in unknown
    assert "minibuf has no float64" in dtype
    assert "does not run models" in runtime


BROKEN = {
    "missing module": ("other:Backend", None, "No module named 'other'"),
    "missing name": ("bad:Nothing", PLUGIN, "no attribute 'Nothing'"),
    "raises": ("bad:Backend", "raise OSError('libbad.so not found')", "OSError: libbad.so not found"),
    "exits": ("bad:Backend", "raise SystemExit(3)", "SystemExit"),
    "syntax": ("bad:Backend", "def", "SyntaxError"),
    "no backend": ("bad:Box", "class Box: name = 'bad'", "has no owns, to_tensor, from_tensor"),
    "other name": ("bad:Backend", PLUGIN + "Backend.name = 'x'", "calls itself 'x'"),
    "greedy": ("bad:Backend", PLUGIN + "Backend.owns = lambda *_: True", "claims to own a NoneType"),
    "unknown kind": ("bad:Backend", PLUGIN + "Backend.refuses = ['gaps']", "refuses ['gaps']"),
    "unknown dtype": ("bad:Backend", PLUGIN + "Backend.dtypes = ['float13']", "float13"),
    "fails": (
        "bad:Backend",
        PLUGIN + "Backend.from_tensor = lambda *_: 1 / 0",
        "from_tensor: ZeroDivisionError",
    ),
    "wrong type": (
        "bad:Backend",
        PLUGIN + "Backend.from_tensor = lambda *_: 1",
        "gave a int from from_tensor",
    ),
}


@pytest.mark.parametrize(("target", "source", "cause"), BROKEN.values(), ids=BROKEN)
def test_a_broken_plugin_is_named_and_harms_no_other_backend(site, target, source, cause):
    install(site, "bad", f"bad = {target}", source)
    code = """
        for _ in "12":
            error(lambda: tw.convert(np.ones(2), "bad"))
        print(tw.convert({"a": tw.convert(np.ones(1, "i4"), "minibuf"), "b": None}, "numpy"))
    """
    first, second, others = run(site, code)
    assert first == second
    assert first.startswith("PluginError")
    assert f"the plugin 'bad' ({target}, from bad 1.2)" in first
    assert cause in first
    assert others == "{'a': array([1], dtype=int32), 'b': None}"


def test_a_plugin_that_trips_over_strangers_is_passed_by_for_them(site):
    touchy = "Backend.owns = lambda _, v: isinstance(v, Box) or (hasattr(v, 'code') and 1 / 0)"
    install(site, "touchy", "touchy = touchy:Backend", PLUGIN + touchy)
    (site / "damaged-1.dist-info").mkdir()
    (site / "damaged-1.dist-info/entry_points.txt").write_text("[tensorway.backends]\nno equals sign\n")
    code = "tw.backend('touchy'); print(tw.as_tensor(tw.convert(np.ones(1, 'i4'), 'minibuf')).tolist())"
    assert run(site, code) == ["[1]"]


def test_a_plugin_cannot_take_a_name_that_is_in_use(site):
    install(site, "usurper", "numpy = usurper:Backend", "raise SystemExit")
    install(site, "twin", "minibuf = twin:Backend", PLUGIN)
    clash, plain = run(site, "error(lambda: tw.backend('minibuf')); print(tw.convert(tw.zeros(1), 'numpy'))")
    assert "have the same name" in clash
    assert plain == "[0.]"


def test_a_plugin_may_use_tensorway_while_it_is_imported(site):
    install(
        site,
        "eager",
        "eager = eager:Backend",
        PLUGIN.replace("class Backend", "tw.convert([Box(0)], 'numpy')\nclass Backend"),
    )
    assert run(site, "print(tw.as_tensor(tw.convert(np.ones(1), 'eager')).tolist())") == ["[1.0]"]


def test_threads_that_meet_a_plugin_together_make_one_backend(site):
    slow = "import time\nmade = []\nBackend.__init__ = lambda _: made.append(time.sleep(0.1))"
    install(site, "slow", "slow = slow:Backend", PLUGIN + slow)
    code = """
        import concurrent.futures, slow
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            print(len(set(pool.map(tw.backend, ["slow"] * 4))), len(slow.made))
    """
    assert run(site, code) == ["1 1"]


def test_a_plugin_loads_while_another_thread_imports_its_package(site):
    install(site, "duo", "duo = duo.backend:Backend")
    (site / "duo").mkdir()
    (site / "duo/backend.py").write_text("from . import time" + PLUGIN + "Backend.name = 'duo'")
    pause = "import __main__, time; __main__.begun.set(); time.sleep(0.5)\n"
    (site / "duo/__init__.py").write_text(pause + "from duo.backend import Backend")
    code = """
        import concurrent.futures, threading
        begun = threading.Event()
        package = concurrent.futures.ThreadPoolExecutor().submit(__import__, "duo")
        begun.wait()
        print(tw.backend("duo").name, package.result().Backend.name)
    """
    assert run(site, code) == ["duo duo"]


class Box:
    def __init__(self, array):
        self.array = array


class Sound:
    """The whole protocol of tw.Backend, as well as the short form, is a plugin."""

    name = "box"

    def owns(self, value):
        return isinstance(value, Box)

    def to_tensor(self, value):
        return tw.as_tensor(value.array)

    def from_tensor(self, tensor):
        return Box(tensor.numpy())

    def obstacles(self, tensor):
        return ["a box has no reversed axes"] if min(tensor.info.stride, default=0) < 0 else []

    def devices(self):
        return ["cpu"]


def test_a_sound_backend_passes_without_being_installed():
    check_backend(Sound, read=lambda value: value.array)
    with pytest.raises(tw.ArgumentError, match="unknown backend"):
        tw.backend("box")
    with pytest.raises(tw.ArgumentError, match="lifetime"):
        check_backend(Sound, "speed")


def _unowned(tensor):
    return tw.Tensor.wrap(tensor.address, tensor.info, readonly=tensor.readonly).numpy()


def _as_writable(tensor):
    return tw.Tensor.wrap(tensor.address, tensor.info, owner=tensor).numpy()


def _as_dense(tensor):
    return tensor.view(tensor.info.ascontiguous()).numpy() if tensor.rank == 2 else tensor.numpy()


def _narrowed(tensor):
    return tensor.numpy().astype("f4") if tensor.dtype == "float64" else tensor.numpy()


FAULTS = {
    "sharing": lambda tensor: tensor.numpy().copy(),
    "dtypes_kept": _narrowed,
    "layouts": _as_dense,
    "read_only": _as_writable,
    "lifetime": _unowned,
    "reshaping": lambda tensor: tensor.numpy().squeeze()[..., ::-1] if tensor.rank == 3 else tensor.numpy(),
    "casts": lambda tensor: tensor.numpy().view("u1") if tensor.dtype == "int8" else tensor.numpy(),
}


@pytest.mark.parametrize("check", FAULTS)
def test_the_suite_finds_a_planted_fault(check):
    faulty = type("Faulty", (Sound,), {"from_tensor": lambda _, tensor: Box(FAULTS[check](tensor))})
    with pytest.raises(AssertionError, match=f"box fails 1 of 1 checks:\n  {check}: "):
        check_backend(faulty, check)


def test_the_suite_finds_a_device_that_is_listed_in_vain():
    with pytest.raises(AssertionError, match="devices: ext_dev:1: DeviceError"):
        check_backend(type("Faulty", (Sound,), {"devices": lambda _: ["cpu", "ext_dev:1"]}))


def test_only_the_frameworks_own_reading_shows_a_fault_that_cancels_out():
    class Mislabelling(Sound):
        dtypes = ("float32", "bfloat16")

        def from_tensor(self, tensor):
            return Box(tensor.numpy().view(np.float16) if tensor.dtype == "bfloat16" else tensor.numpy())

        def to_tensor(self, value):
            array = value.array
            return tw.as_tensor(array.view(tw.bfloat16.numpy) if array.dtype == np.float16 else array)

    check_backend(Mislabelling)
    with pytest.raises(AssertionError, match="dtypes_kept: bfloat16: the framework reads"):
        check_backend(Mislabelling, read=lambda value: value.array)


def test_only_the_frameworks_own_values_show_an_import_that_ignores_strides():
    class Careless(Sound):
        refuses = ("not_dense",)

        def to_tensor(self, value):
            array = value.array
            info = tw.TensorInfo.create_nd(array.shape, array.dtype)
            return tw.Tensor.wrap(array.ctypes.data, info, owner=array, readonly=not array.flags.writeable)

    check_backend(Careless)
    check_backend(Sound, make=Box)
    with pytest.raises(AssertionError, match="layouts: a value from make: transposed"):
        check_backend(Careless, make=Box)


@pytest.mark.parametrize(
    "member",
    [{"refuses": None}, {"dtypes": "float32"}, {"devices": lambda _: None}, {"__init__": lambda _, x: None}],
)
def test_a_malformed_member_is_a_plugin_error(member):
    with pytest.raises(tw.PluginError, match="the backend"):
        check_backend(type("Malformed", (Sound,), member))


def test_a_copy_that_a_plugin_makes_is_reported_and_never_written_to():
    with plugins.trying(plugins.wrap(Sound, "box", set())):
        value = Box(np.arange(3, dtype=">f4"))
        assert converted(value, "numpy", "producer_copy").tolist() == [0, 1, 2]
        with pytest.raises(tw.ArgumentError, match=r"plugin copies it \(its byte order"):
            tw.zeros(3).copy_to(value)


@pytest.mark.parametrize("target", ["numpy", "torch", "tensorway", "box"])
def test_a_plugins_copy_of_something_else_does_not_replace_the_one_that_was_asked_for(target):
    class Busy(Sound):
        def to_tensor(self, value):
            tw.as_tensor([0.0])
            return super().to_tensor(value)

    with plugins.trying(plugins.wrap(Busy, "box", set())):
        value = Box(np.zeros(3))
        result = tw.convert(value, target, copy=True)
        value.array[:] = 1
        assert tw.as_tensor(result).tolist() == [0, 0, 0]


def test_no_copies_holds_wherever_a_plugins_hand_off_is_interrupted():
    with plugins.trying(plugins.wrap(Sound, "box", set())), tw.no_copies():
        for _ in interrupted_everywhere(lambda: tw.convert(Box(np.zeros(3)), "numpy")):
            with pytest.raises(tw.CopyRequiredError):
                tw.convert(np.zeros(3)[::-1], "box")


def test_the_suite_needs_no_test_runner():
    assert (
        run_python(
            "import sys, tensorway as tw; tw.testing.check_backend('numpy'); print('pytest' in sys.modules)"
        )
        == "False"
    )
