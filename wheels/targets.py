"""The Pythons and platforms that get a wheel, and the installing of what each needs into build/wheels."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "build/wheels"
DIST = ROOT / "dist"
REQUIREMENTS = ROOT / "wheels/requirements.txt"
ZIG_CACHE = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(WORK / "zig"))
PYTHONS = ("3.11", "3.12", "3.13", "3.14")
GLIBC = "2.28"  # as PyTorch and ONNX Runtime require
MACOS_VERSION = "11.0"  # the first for Arm


@dataclass(frozen=True)
class Platform:
    tag: str
    conda: str
    suffix: str  # of an extension module, with {} for Python's version
    magic: bytes  # with which such a module starts
    triple: str  # as its compiler names it
    also_installs: tuple[str, ...] = ()  # the other tags that its dependencies' wheels have


def _manylinux(cpu: str, conda: str) -> Platform:
    older = [f"manylinux_2_{minor}_{cpu}" for minor in range(17, 28)]
    return Platform(
        f"manylinux_{GLIBC.replace('.', '_')}_{cpu}",
        conda,
        f".cpython-{{}}-{cpu}-linux-gnu.so",
        b"\x7fELF",
        f"{cpu}-conda-linux-gnu",
        (*older, f"manylinux2014_{cpu}"),
    )


LINUX = _manylinux("x86_64", "linux-64")
ARM = _manylinux("aarch64", "linux-aarch64")
WINDOWS = Platform("win_amd64", "win-64", ".cp{}-win_amd64.pyd", b"MZ", "x86_64-windows-gnu")
MACOS = Platform(
    f"macosx_{MACOS_VERSION.replace('.', '_')}_arm64",
    "osx-arm64",
    ".cpython-{}-darwin.so",
    b"\xcf\xfa\xed\xfe\x0c",
    f"aarch64-macos.{MACOS_VERSION}",
)


@dataclass(frozen=True)
class Target:
    python: str
    platform: Platform

    @property
    def digits(self) -> str:
        return self.python.replace(".", "")

    @property
    def name(self) -> str:
        return f"cp{self.digits}-{self.platform.tag}"

    @property
    def tag(self) -> str:
        return f"cp{self.digits}-{self.name}"

    def wheel(self) -> Path:
        found = list(DIST.glob(f"tensorway-*-{self.tag}.whl"))
        if len(found) != 1:
            sys.exit(f"dist/ must have one wheel for {self.name}, and has {len(found)}. Run `make wheels`.")
        return found[0]


def select(words: Sequence[str]) -> list[Target]:
    """The targets that have any of the words in their name; all of them, given no words."""
    targets = [Target(python, platform) for platform in (LINUX, WINDOWS, ARM, MACOS) for python in PYTHONS]
    for word in words:
        if not any(word in target.name for target in targets):
            sys.exit(f"No target has {word!r} in its name: {', '.join(target.name for target in targets)}")
    return [target for target in targets if not words or any(word in target.name for word in words)]


def run(*command: object, **options: Any) -> None:
    if code := subprocess.call([str(word) for word in command], **options):
        sys.exit(f"Exit code {code} from: {' '.join(map(str, command))}")


def made(name: str, recipe: object, make: Callable[[Path], None]) -> Path:
    """A folder of build/wheels. It is made again if its recipe has changed or its making was cut short."""
    folder = WORK / name
    stamp = folder / ".recipe"
    if not stamp.exists() or stamp.read_text() != repr(recipe):
        print(f"Installing {folder.relative_to(ROOT)}", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        make(folder)
        stamp.write_text(repr(recipe))
    return folder


def conda(name: str, *arguments: str) -> Path:
    if not shutil.which("micromamba"):
        sys.exit("The compilers and Pythons come from conda-forge. Put micromamba on PATH.")
    create = ["micromamba", "create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
    # The Pythons for macOS ask for its version, which micromamba cannot find on Linux.
    env = os.environ | {"CONDA_OVERRIDE_OSX": MACOS_VERSION}
    return made(name, arguments, lambda to: run(*create, "--no-pyc", "--prefix", to, *arguments, env=env))


def tools() -> Path:
    """The Python that has wheels/requirements.txt."""

    def make(folder: Path) -> None:
        run(sys.executable, "-m", "venv", folder)
        run(folder / "bin/pip", "install", "--quiet", "--no-compile", "--requirement", REQUIREMENTS)

    return made("tools", REQUIREMENTS.read_text(), make) / "bin/python"


def zig() -> Path:
    """Clang, with the headers and libraries of Windows and macOS."""
    return next(tools().parent.parent.glob("lib/*/site-packages/ziglang/zig"))


def gcc(platform: Platform) -> Path:
    """The folder of a GCC that links to the oldest glibc that we support."""
    version = 12 if platform is LINUX else 15  # the kernel's x86 loops were tuned with 12
    packages = f"gxx_impl_{platform.conda}={version}", f"sysroot_{platform.conda}={GLIBC}"
    return conda(f"gcc-{platform.conda}", *packages)


def python(target: Target) -> Path:
    """The folder of the target's Python. Only its headers are of use where it cannot run."""
    package = f"python={target.python}.*=*_cp{'ython' if target.python < '3.13' else target.digits}"
    alone = ["--no-deps"] if target.platform is MACOS else []
    return conda(f"python/{target.name}", "--platform", target.platform.conda, *alone, package)


def pip_install(target: Target, folder: Path, *arguments: object) -> None:
    """Installs the target's wheels of some packages, without running its Python."""
    tags = [f"--platform={tag}" for tag in (target.platform.tag, *target.platform.also_installs)]
    options = ["--quiet", "--no-compile", "--only-binary=:all:", f"--python-version={target.python}", *tags]
    run(tools(), "-m", "pip", "install", *options, "--target", folder, *arguments)
