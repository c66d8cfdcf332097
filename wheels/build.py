"""Builds the source distribution, and from it the wheels, into dist/. Runs on x86-64 Linux.

python wheels/build.py [WORD...]    only the targets with one of the words in their name: win, cp312-win
"""

import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

import targets
from targets import ARM, DIST, LINUX, MACOS, PYTHONS, REQUIREMENTS, ROOT, WINDOWS, Platform, Target


def numpy_headers(platform: Platform) -> Path:
    """They differ by platform, in the size of a long for one, but not by Python."""
    target, arguments = Target(PYTHONS[0], platform), ("--constraint", REQUIREMENTS, "numpy")
    folder = targets.made(
        f"numpy-{platform.conda}",
        REQUIREMENTS.read_text(),
        lambda folder: targets.pip_install(target, folder, *arguments),
    )
    return folder / "numpy/_core/include"


def toolchain(target: Target) -> dict[str, list[object]]:
    platform, python = target.platform, targets.python(target)
    headers = python / "include" / ("" if platform is WINDOWS else f"python{target.python}")
    compiler: list[object]
    link: list[object]
    if platform in (LINUX, ARM):
        # GCC, for which the kernel is tuned. The C++ library is linked in and hidden, since an old
        # system's is too old. The unwinder stays the system's, with which CPython ends threads.
        compiler = [targets.gcc(platform) / f"bin/{platform.triple}-g++"]
        link = ["-static-libstdc++", f"-Wl,--version-script={ROOT}/wheels/exports.map", "-Wl,--gc-sections"]
    else:
        compiler = [targets.zig(), "c++", "-target", platform.triple]
        # Zig compiles its C++ library as it links, with this -O3.
        link = ["-O3", *([] if platform is MACOS else [python / f"libs/python{target.digits}.lib"])]
    return {
        # The kernel's objects do not depend on Python, so they are compiled once for each platform.
        "CXX": [targets.tools(), ROOT / ".ci/reuse_objects.py", *compiler],
        "CXXFLAGS": [f"-I{headers}", f"-I{numpy_headers(platform)}"],
        "LDFLAGS": [*link, "-s"],
    }


def build(kind: str, source: Path, variables: dict[str, str]) -> Path:
    with tempfile.TemporaryDirectory() as folder:
        command = [targets.tools(), "-P", "-m", "build", "--no-isolation", kind, "--outdir", folder, source]
        result = subprocess.run(
            command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        if result.returncode:
            sys.exit(result.stdout)
        (built,) = Path(folder).iterdir()
        return Path(shutil.move(built, DIST / built.name))


def audit(wheel: Path, platform: Platform) -> None:
    """auditwheel names the oldest manylinux that the wheel fits; plain linux, if it needs other libraries."""
    command = [targets.tools(), "-m", "auditwheel", "show", wheel]
    report = " ".join(subprocess.check_output(command, text=True).split())
    if not any(f'platform tag: "{tag}"' in report for tag in (platform.tag, *platform.also_installs)):
        wheel.unlink()
        sys.exit(report)


def build_wheel(target: Target, sdist: Path) -> Path:
    variables = {name: shlex.join(map(str, words)) for name, words in toolchain(target).items()}
    variables["TENSORWAY_TAG"] = target.tag
    variables["SETUPTOOLS_EXT_SUFFIX"] = target.platform.suffix.format(target.digits)
    if target.platform is WINDOWS:
        variables["TENSORWAY_RUNTIME_LICENCE"] = str(targets.zig().parent / "lib/libc/mingw/COPYING")
    variables |= targets.ZIG_CACHE
    for old in DIST.glob(f"tensorway-*-{target.tag}.whl"):
        old.unlink()
    # Unpacked anew, or the wheel would also get the module of the build before it.
    with tempfile.TemporaryDirectory() as folder, tarfile.open(sdist) as archive:
        archive.extractall(folder, filter="data")
        wheel = build("--wheel", next(Path(folder).iterdir()), variables)
    with zipfile.ZipFile(wheel) as archive:
        module = archive.read(f"tensorway/core/_native{variables['SETUPTOOLS_EXT_SUFFIX']}")
    if not module.startswith(target.platform.magic):
        wheel.unlink()
        sys.exit(f"The module for {target.name} is not a library of that platform: it starts {module[:8]!r}")
    if target.platform in (LINUX, ARM):
        audit(wheel, target.platform)
    return wheel


def main() -> None:
    chosen = targets.select(sys.argv[1:])
    DIST.mkdir(exist_ok=True)
    sdist = build("--sdist", ROOT, {})
    for target in chosen:
        start = time.monotonic()
        wheel = build_wheel(target, sdist)
        size, seconds = wheel.stat().st_size / 1e6, time.monotonic() - start
        print(f"{wheel.relative_to(ROOT)}: {size:.1f} MB, in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
