"""Runs a compiler command, unless build/objects has its result. As CXX: reuse_objects.py COMPILER

pip builds in a new folder each time, so timestamps cannot tell what changed. An object file is found by
its flags and its preprocessed source instead, which has every header and the compiler's version in it.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

OBJECTS = Path(__file__).parent.parent / "build/objects"

command = sys.argv[1:]
if "-c" not in command or "-o" not in command:
    os.execvp(command[0], command)

at = command.index("-o")
output, arguments = command[at + 1], command[:at] + command[at + 2 :]
preprocessed = subprocess.run(
    [*(each for each in arguments if each != "-c"), "-E", "-dD"], capture_output=True
)
if preprocessed.returncode:
    os.execvp(command[0], command)

text = preprocessed.stdout
# The build's dependencies lie in a temporary folder, whose name must not count.
for folder in sorted((each[2:] for each in arguments if each.startswith("-I/")), key=len, reverse=True):
    text = text.replace(os.fsencode(folder), b"")
flags = [each for each in arguments if not each.startswith("-I")]
kept = OBJECTS / f"{hashlib.sha256(repr(flags).encode() + text).hexdigest()}.o"

if kept.exists():
    shutil.copy(kept, output)
elif code := subprocess.call(command):
    sys.exit(code)
else:
    OBJECTS.mkdir(parents=True, exist_ok=True)
    os.replace(shutil.copy(output, kept.with_suffix(f".{os.getpid()}")), kept)
