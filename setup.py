"""Finds the packages and builds tensorway.core._native. Everything else is declared in pyproject.toml."""

import os
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from importlib.metadata import distribution
from pathlib import Path

import nanobind
import numpy
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

NANOBIND = Path(nanobind.__file__).parent
FLAGS = ["-std=c++17", "-g0", "-pthread", "-fvisibility=hidden", "-fno-strict-aliasing", "-Wno-psabi"]
# The kernel gives the same bits on every CPU, so no multiply is fused with an add. Its loops
# vectorize only if a comparison of floats may be made on both sides of a branch.
FLAGS += ["-ffp-contract=off", "-fno-trapping-math"]
# Some Pythons are built with -O2, at which GCC vectorizes little.
FLAGS += [] if "-fsanitize" in os.environ.get("CXXFLAGS", "") else ["-O3"]


class ParallelBuild(build_ext):
    """setuptools compiles the files of one extension one after the other."""

    def build_extension(self, extension):
        compile_all = self.compiler.compile

        def compile_each(sources, **options):
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
                return list(pool.map(lambda source: compile_all([source], **options)[0], sources))

        self.compiler.compile = compile_each
        super().build_extension(extension)


def packages(name, folder):
    return [name, *(f"{name}.{each}" for each in find_packages(folder))]


setup(
    packages=[
        *packages("tensorway", "api"),
        *packages("tensorway.core", "core"),
        *packages("tensorway.adapters", "adapters"),
    ],
    cmdclass={"build_ext": ParallelBuild},
    ext_modules=[
        Extension(
            "tensorway.core._native",
            sources=sorted(glob("core/native/**/*.cpp", recursive=True)),
            depends=sorted(glob("core/native/**/*.h", recursive=True)),
            include_dirs=[
                "core/native",
                nanobind.include_dir(),
                str(NANOBIND / "src"),
                str(NANOBIND / "ext/robin_map/include"),
                numpy.get_include(),
                str(distribution("apache-tvm-ffi").locate_file("tvm_ffi/include")),
            ],
            # A domain of our own keeps our nanobind settings away from other extensions.
            define_macros=[("NB_DOMAIN", "tensorway"), ("NB_COMPACT_ASSERTIONS", None)],
            extra_compile_args=FLAGS,
            extra_link_args=["-pthread"],
            language="c++",
        )
    ],
)
