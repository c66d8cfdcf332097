"""Prepares the docstrings for the API reference, which is read from the source without running it."""

import importlib
import inspect
import re
from typing import Any

import griffe

import tensorway
from tensorway.core import _native

ARGUMENT = re.compile(r"^([a-z_]+(?:, [a-z_]+)*): ", re.MULTILINE)


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = with_lists(obj.docstring.value)

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        for name, member in list(cls.members.items()):
            if member.is_special and name not in ("__init__", "__new__", "__call__", "__getitem__"):
                cls.del_member(name)

    def on_module_members(self, *, mod: griffe.Module, **_: Any) -> None:
        """The native module has its signatures in a stub, and its docstrings in the compiled code."""
        if mod.name != "_native":
            return
        for name, overloads in list(mod.overloads.items()):
            if overloads:
                mod.set_member(name, mod.overloads.pop(name)[-1])  # the most general
        copy_docstrings(_native, mod)

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        """Orders each page: functions, classes and then errors. The dtypes have a table in the manual."""
        for module in (pkg, pkg["serving"], pkg["plugins"], pkg["testing"]):
            values = vars(importlib.import_module(module.path))
            names = [name for name in values["__all__"] if not isinstance(values[name], tensorway.DType)]
            module.exports = sorted(names, key=lambda name: (name.endswith("Error"), name[0].isupper(), name))
            for name in names:
                if module[name].kind is griffe.Kind.ALIAS:  # which would be left out without a word
                    raise LookupError(f"the definition of {module.path}.{name} was not found")


def copy_docstrings(compiled: object, stub: griffe.Object) -> None:
    for name, member in stub.members.items():
        value = getattr(compiled, name, None)
        if member.is_alias or member.is_special or not (callable(value) or isinstance(value, property)):
            continue
        # nanobind starts a docstring with the signature.
        text = re.sub(rf"\A({name})?\(.*\n*", "", inspect.getdoc(value) or "")
        member.docstring = member.docstring or griffe.Docstring(with_lists(text), parent=member)
        copy_docstrings(value, member)


def with_lists(text: str) -> str:
    """Makes a list of each paragraph whose lines start with arguments' names."""
    summary, *paragraphs = text.split("\n\n")
    listed = (ARGUMENT.sub(r"- `\1`: ", each) if ARGUMENT.match(each) else each for each in paragraphs)
    return "\n\n".join([summary, *listed])
