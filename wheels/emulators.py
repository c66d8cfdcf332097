"""Runs a target's Python on x86-64 Linux: as it is, under Wine, or under QEMU."""

import os
import shlex
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import targets
from targets import ARM, WINDOWS, Target


@dataclass
class Interpreter:
    command: list[object]
    site_packages: Path
    variables: dict[str, str] = field(default_factory=dict)
    on_start: str = ""  # a line for a .pth file

    def call(self, *arguments: object, cwd: Path, **variables: str) -> int:
        command = [str(word) for word in (*self.command, *arguments)]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        environment = inherited | self.variables | variables
        # Through a pipe, as Python cannot start under Wine 8 if its output goes to a file.
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, cwd=cwd, env=environment, **streams) as process:
            for line in process.stdout:
                print(line.decode(errors="replace"), end="", flush=True)
        return process.returncode


def _need(program: str, *packages: str) -> None:
    if not shutil.which(program):
        apt = [*(["sudo"] if os.geteuid() else []), "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        targets.run(*apt, "update")
        targets.run(*apt, "install", "--no-install-recommends", *packages, stdout=subprocess.DEVNULL)


def _under_wine(python: Path) -> Interpreter:
    # The preloader reserves the addresses that Windows fixes. Without it, Linux now and then puts the
    # heap on one, and that process fails to start with "[WinError 1359] Internal error".
    _need("/usr/lib/wine/wine64-preloader", "wine", "wine64", "wine64-preloader")
    variables = {
        "WINEPREFIX": str(targets.WORK / "wine"),
        "WINEDEBUG": "-all",
        # Without .NET and a browser, Wine downloads nothing. Without a debugger, a crash ends the process.
        # The C and C++ libraries are Microsoft's, which come with this Python.
        "WINEDLLOVERRIDES": "mscoree,mshtml=;winedbg.exe=d;"
        "ucrtbase,msvcp140,msvcp140_1,msvcp140_atomic_wait,vcruntime140,vcruntime140_1=n,b",
        "KMP_AFFINITY": "disabled",  # PyTorch's OpenMP calls a function that Wine 8 lacks
        "LC_ALL": "C.UTF-8",  # for file names; Windows's code page is still 1252
    }

    def make(prefix: Path) -> None:
        targets.run("wine", "winecfg", "-v", "win10", env=os.environ | variables)
        compiler = [targets.zig(), "cc", "-target", WINDOWS.triple, "-shared", "-nostdlib", "-O3", "-s"]
        library = prefix / "drive_c/windows/system32/bcryptprimitives.dll"
        source = targets.ROOT / "wheels/bcryptprimitives.c"
        targets.run(*compiler, source, "-ladvapi32", "-o", library, env=os.environ | targets.ZIG_CACHE)

    targets.made("wine", variables, make)
    # Wine 8 lacks what `platform` and `shutil` call from Python 3.12 on. Both can do without.
    on_start = "import sys, _winapi; sys.modules['_wmi'] = None; vars(_winapi).pop('CopyFile2', None)"
    return Interpreter(["wine", python / "python.exe"], python / "Lib/site-packages", variables, on_start)


def _under_qemu(python: Path, site_packages: Path) -> Interpreter:
    _need("qemu-aarch64", "qemu-user")
    system = targets.gcc(ARM) / ARM.triple / "sysroot"
    # Python takes this script for sys.executable, so the processes that it starts are emulated too.
    script = python / "bin/emulated"
    qemu = shlex.join(["qemu-aarch64", "-cpu", "neoverse-n1", "-L", str(system), "-0", str(script)])
    script.write_text(f'#!/bin/sh\nexec {qemu} {shlex.quote(str(python / "bin/python"))} "$@"\n')
    script.chmod(0o755)
    return Interpreter([script], site_packages)


def interpreter(target: Target) -> Interpreter:
    python = targets.python(target)
    site_packages = python / f"lib/python{target.python}/site-packages"
    if target.platform is WINDOWS:
        return _under_wine(python)
    if target.platform is ARM:
        return _under_qemu(python, site_packages)
    return Interpreter([python / "bin/python"], site_packages)
