"""Prepares the docstrings for the API reference, which is read from the source without running it."""

import inspect
import re
from typing import Any

import griffe

from tensorway.core import _native

ARGUMENT = re.compile(r"^([a-z_]+(?:, [a-z_]+)*): ", re.MULTILINE)


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """Makes a list of the paragraph in which each line starts with an argument's name."""
        if obj.docstring:
            obj.docstring.value = with_lists(obj.docstring.value)

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        """The native module has its signatures in a stub, and its docstrings in the compiled code."""
        stub = pkg["core._native"]
        for name, overloads in stub.overloads.items():
            if overloads:
                stub.set_member(name, overloads[-1])  # the most general
        for name, member in stub.members.items():
            if not member.is_alias and not member.docstring and callable(getattr(_native, name, None)):
                text = inspect.getdoc(getattr(_native, name)) or ""
                text = re.sub(rf"\A{name}\(.*\n*", "", text)  # nanobind starts with the signature
                member.docstring = griffe.Docstring(with_lists(text), parent=member)


def with_lists(text: str) -> str:
    summary, *paragraphs = text.split("\n\n")
    listed = (ARGUMENT.sub(r"- `\1`: ", each) if ARGUMENT.match(each) else each for each in paragraphs)
    return "\n\n".join([summary, *listed])
