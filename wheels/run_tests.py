"""Installs each wheel of dist/ that x86-64 Linux can run or emulate, and runs the tests on it.

python wheels/run_tests.py [--short] [--without PACKAGE]... [WORD...] [-- PYTEST ARGUMENTS]
"""

import argparse
import os
import re
import sys
import sysconfig
import tomllib
from collections.abc import Iterator
from pathlib import Path

import emulators
import targets
from emulators import Interpreter
from targets import ARM, DIST, LINUX, MACOS, ROOT, WINDOWS, Target

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
CONSTRAINTS = ROOT / "constraints.txt"
DEVELOPERS_TOOLS = {"build", "import-linter", "matplotlib", "mypy", "pyright", "ruff"}
DEVELOPERS_TOOLS |= {"mkdocs-material", "mkdocstrings"}
GPU = {"cuda-bindings", "cuda-core", "nvidia-cuda-nvrtc", "cupy-cuda13x"}
# A short run has only these, and runs what most depends on the compiler and the system.
FEW = {"numpy", "ml_dtypes", "click", "rich", "pytest", "hypothesis", "onnx", "safetensors"}
SHORT_TESTS = [
    "tests/core/native/test_casts.py",
    "tests/core/native/test_kernel.py",
    "tests/core/native/test_lifetime.py",
    "tests/core/copy",
    "tests/api/test_platforms.py",
]
# pip judges markers by the system that it runs on. So it would ask for the Linux dependencies of these.
NOT_FOR_WINE = {"ray", "flax", "tritonclient"}
# For the same reason PyTorch's dependencies are listed, and those that only Windows has.
FOR_TORCH = ["filelock", "fsspec", "jinja2", "networkx", "setuptools", "sympy", "typing_extensions"]
FOR_WINDOWS = ["colorama", "tzdata"]
MODULES = {
    "ai-edge-litert": "ai_edge_litert",
    "tritonclient": "tritonclient grpc",
    "apache-tvm-ffi": "tvm_ffi",
    "cuda-bindings": "cuda",
    "cuda-core": "cuda",
    "cupy-cuda13x": "cupy",
    "opencv-python-headless": "cv2",
    "pillow": "PIL",
}


def _name(requirement: str) -> str:
    return re.split(r"[^\w-]", requirement)[0]


def _of_extra(extra: str) -> Iterator[str]:
    for requirement in PROJECT["optional-dependencies"][extra]:
        if own := re.fullmatch(r"tensorway\[(.*)]", requirement):
            for each in own[1].split(","):
                yield from _of_extra(each)
        else:
            yield requirement


def requirements(short: bool, without: set[str]) -> tuple[list[str], set[str]]:
    """What to install for the tests, and the names of what they use besides."""
    every = sorted({*PROJECT["dependencies"], *_of_extra("dev")})
    names = set(map(_name, every)) - DEVELOPERS_TOOLS
    kept = (FEW if short else names - GPU) - without
    return [each for each in every if _name(each) in kept], names - kept


def install_packages(target: Target, wanted: list[str], folder: Path) -> None:
    if target.platform is WINDOWS:
        torch = [each for each in wanted if _name(each) == "torch"]
        wanted = [each for each in wanted if each not in torch] + FOR_WINDOWS + (FOR_TORCH if torch else [])
        if torch:
            targets.pip_install(target, folder, "--constraint", CONSTRAINTS, "--no-deps", *torch)
    targets.pip_install(target, folder, "--constraint", CONSTRAINTS, "pip", *wanted)


def prepare(target: Target, wanted: list[str], short: bool) -> Interpreter:
    target.wheel()  # before the long installs
    python = emulators.interpreter(target)
    packages = targets.made(
        f"packages/{target.name}{'-short' if short else ''}",
        (wanted, CONSTRAINTS.read_text()),
        lambda folder: install_packages(target, wanted, folder),
    )
    # A relative path, which means the same under Wine.
    lines = [os.path.relpath(packages, python.site_packages), python.on_start]
    (python.site_packages / "packages.pth").write_text("\n".join(lines))
    return python


def passes(python: Interpreter, left_out: set[str], tests: list[str]) -> bool:
    # That Python's own pip, so that it judges the wheel's tag and makes the command. It may not compile.
    pip = [
        "-m",
        "pip",
        "--isolated",
        "install",
        "--quiet",
        "--no-index",
        "--find-links=.",
        "--only-binary=:all:",
    ]
    pip += ["--force-reinstall", "--no-deps", "--no-warn-script-location", "--root-user-action=ignore"]
    if python.call(*pip, "tensorway", cwd=DIST):
        return False
    modules = " ".join(sorted({MODULES.get(name, name) for name in left_out}))
    print(f"Left out: {modules}", flush=True)
    pytest = ["-P", "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "left_out", *tests]
    if "cuda-bindings" in left_out:  # which that folder's conftest.py imports
        pytest.append("--ignore=tests/adapters/cuda")
    return python.call(*pytest, cwd=ROOT, TENSORWAY_LEFT_OUT=modules) == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", help="only the targets with one of these in their name")
    parser.add_argument("--short", action="store_true", help="the kernel and the system, with no framework")
    parser.add_argument("--without", action="append", default=[], help="skip the tests that need a package")
    parser.add_argument("--this-python", action="store_true", help="install into this Python, on any system")
    words = [*sys.argv[1:], "--"]
    arguments, tests = parser.parse_args(words[: words.index("--")]), words[words.index("--") + 1 : -1]
    without = set(arguments.without)

    if arguments.this_python:
        wanted, left_out = requirements(arguments.short, without | ({"ray"} if os.name == "nt" else set()))
        targets.run(sys.executable, "-m", "pip", "install", "--quiet", "--constraint", CONSTRAINTS, *wanted)
        python = Interpreter([sys.executable], Path(sysconfig.get_path("purelib")))
        sys.exit(not passes(python, left_out, tests or (SHORT_TESTS if arguments.short else [])))

    results = {}
    for target in targets.select(arguments.words):
        if target.platform is MACOS:
            results[target] = "not run: nothing here runs macOS"
            continue
        print(f"\n== {target.name}", flush=True)
        short = arguments.short or target.platform is ARM
        wanted, left_out = requirements(
            short, without | (NOT_FOR_WINE if target.platform is WINDOWS else set())
        )
        passed = passes(prepare(target, wanted, short), left_out, tests or (SHORT_TESTS if short else []))
        how = {LINUX: "natively", WINDOWS: "under Wine", ARM: "under QEMU"}[target.platform]
        results[target] = f"{'passed' if passed else 'FAILED'} {how}{', the short run' if short else ''}"
    print("", *(f"{target.name}: {result}" for target, result in results.items()), sep="\n")
    sys.exit(any("FAILED" in result for result in results.values()))


if __name__ == "__main__":
    main()
