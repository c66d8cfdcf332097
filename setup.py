"""Builds tensorway.core._native. Everything else is declared in pyproject.toml."""

from glob import glob
from importlib.metadata import distribution
from pathlib import Path

import nanobind
import numpy
from setuptools import Extension, setup

NANOBIND = Path(nanobind.__file__).parent

setup(
    ext_modules=[
        Extension(
            "tensorway.core._native",
            sources=sorted(glob("core/native/*.cpp")),
            depends=sorted(glob("core/native/*.h")),
            include_dirs=[
                nanobind.include_dir(),
                str(NANOBIND / "src"),
                str(NANOBIND / "ext/robin_map/include"),
                numpy.get_include(),
                str(distribution("apache-tvm-ffi").locate_file("tvm_ffi/include")),
            ],
            # A domain of our own keeps our nanobind settings away from other extensions.
            define_macros=[("NB_DOMAIN", "tensorway"), ("NB_COMPACT_ASSERTIONS", None)],
            extra_compile_args=["-std=c++17", "-g0", "-fvisibility=hidden", "-fno-strict-aliasing"],
            language="c++",
        )
    ]
)
