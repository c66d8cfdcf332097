"""Finds the packages and builds tensorway.core._native. Everything else is declared in pyproject.toml.

CXX, CXXFLAGS and LDFLAGS have their usual meanings. To build for another Python or platform, as
wheels/build.py does, set TENSORWAY_TAG to the wheel's tag and SETUPTOOLS_EXT_SUFFIX to its module suffix,
and give the headers of that Python and its NumPy in CXXFLAGS, and on Windows its library in LDFLAGS.
TENSORWAY_RUNTIME_LICENCE names the licence file of a C runtime that the compiler links in.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from importlib.metadata import distribution
from pathlib import Path

import nanobind
import numpy
from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import PlatformError


def words(variable, default=""):
    return shlex.split(os.environ.get(variable, default).replace(os.sep, "/"))


TAG = os.environ.get("TENSORWAY_TAG")
PLATFORM = TAG.split("-")[2] if TAG else sysconfig.get_platform()
WINDOWS, MACOS = PLATFORM.startswith("win"), PLATFORM.startswith("macosx")
CXX = words("CXX", "clang++" if WINDOWS else sysconfig.get_config_var("CXX"))

NANOBIND = Path(nanobind.__file__).parent
HEADERS = ["core/native", nanobind.include_dir(), NANOBIND / "src", NANOBIND / "ext/robin_map/include"]
HEADERS += [distribution("apache-tvm-ffi").locate_file("tvm_ffi/include")]

COMPILE = ["-std=c++17", "-g0", "-Wall", "-fvisibility=hidden", "-fno-strict-aliasing", "-Wno-psabi"]
# A domain of our own keeps our nanobind settings away from other extensions.
COMPILE += ["-DNB_DOMAIN=tensorway", "-DNB_COMPACT_ASSERTIONS"]
# The kernel gives the same bits on every CPU, so no multiply is fused with an add. Its loops
# vectorize only if a comparison of floats may be made on both sides of a branch.
COMPILE += ["-ffp-contract=off", "-fno-trapping-math"]
# After CXXFLAGS, which often has -O2, at which GCC vectorizes little.
COMPILE += [] if "-fsanitize" in os.environ.get("CXXFLAGS", "") else ["-O3", "-DNDEBUG", "-fwrapv"]

if WINDOWS:
    # Python 3.11's headers define MS_WIN64 only for MSVC.
    COMPILE += ["-DMS_WIN64=", "-DNOMINMAX", "-DWIN32_LEAN_AND_MEAN"]
    LINK = ["-shared"]
else:
    COMPILE += ["-fPIC", "-pthread"]
    LINK = ["-shared", "-pthread", *(["-undefined", "dynamic_lookup"] if MACOS else [])]

if not TAG:
    HEADERS += [numpy.get_include(), sysconfig.get_path("include"), sysconfig.get_path("platinclude")]
    if WINDOWS:
        LINK += [f"-L{sys.base_prefix}/libs", f"-lpython{sysconfig.get_config_var('py_version_nodot')}"]

NEEDS_CLANG = """Building tensorway on Windows needs clang, and `{}` is not clang or was not found.
MSVC cannot compile its vector code. Install LLVM and the Visual Studio Build Tools, whose headers and
libraries it uses, and put clang++ on PATH or name it in CXX.
A wheel needs no compiler: there is one for 64-bit x86 Windows with each Python from 3.11 to 3.14."""


def is_clang():
    return (
        shutil.which(CXX[0]) and b"clang" in subprocess.run([*CXX, "--version"], capture_output=True).stdout
    )


def notices():
    """nanobind and its robin_map are compiled into the module, and their licences must go with it."""
    header = (NANOBIND / "ext/robin_map/include/tsl/robin_map.h").read_text("utf-8")
    licence = distribution("nanobind").read_text("licenses/LICENSE")
    parts = ["nanobind", licence, "robin_map", header[: header.index("#ifndef")]]
    if runtime := os.environ.get("TENSORWAY_RUNTIME_LICENCE"):
        parts += ["The C runtime", Path(runtime).read_text("utf-8")]
    return "\n\n".join(parts)


class BuildNative(build_ext):
    """Calls the compiler itself. setuptools would take MSVC on Windows, this Python's flags for any
    target, and one file at a time."""

    def build_extension(self, extension):
        if WINDOWS and not is_clang():
            raise PlatformError(NEEDS_CLANG.format(" ".join(CXX)))
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            objects = list(pool.map(self.compile, extension.sources))
        module = Path(self.get_ext_fullpath(extension.name))
        # A Windows linker leaves more files beside its output.
        linked = str(Path(self.build_temp, module.name))
        self.spawn([*CXX, *objects, *LINK, *words("LDFLAGS"), "-o", linked])
        module.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(linked, module)
        module.with_name("NOTICES.txt").write_text(notices(), "utf-8")

    def compile(self, source):
        output = Path(self.build_temp, source).with_suffix(".o")
        output.parent.mkdir(parents=True, exist_ok=True)
        headers = [f"-I{folder}" for folder in HEADERS]
        self.spawn([*CXX, *headers, *words("CXXFLAGS"), *COMPILE, "-c", source, "-o", str(output)])
        return str(output)


class TaggedWheel(bdist_wheel):
    def get_tag(self):
        return tuple(TAG.split("-")) if TAG else super().get_tag()


def packages(name, folder):
    return [name, *(f"{name}.{each}" for each in find_packages(folder))]


setup(
    packages=[
        *packages("tensorway", "api"),
        *packages("tensorway.core", "core"),
        *packages("tensorway.adapters", "adapters"),
    ],
    cmdclass={"build_ext": BuildNative, "bdist_wheel": TaggedWheel},
    ext_modules=[Extension("tensorway.core._native", sorted(glob("core/native/**/*.cpp", recursive=True)))],
)
