"""Names the tensors in a checkpoint, among them those inside objects of classes that are never imported."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import chain
from typing import Any

from tensorway._files.contents import Contents, Tree
from tensorway._files.pytorch import archives
from tensorway._files.pytorch.tensors import DTYPES, Found, Tensors, array_of
from tensorway._files.pytorch.unpickler import Inert
from tensorway._files.source import Source
from tensorway._names import check_count, dotted, flatten
from tensorway.core import _native
from tensorway.core.errors import FileError

_Parts = Iterator[tuple[object, Any]]
_PLAIN_SHARE = 1 / 16
"""What a number or a text inside an object counts toward the limit on values, as it needs no name."""
_SIMPLE = (str, bytes, int, float, bool, type(None))
_OTHER_NUMPY = "a NumPy value of objects, records or dates, or of a subclass"


def read(source: Source) -> Contents:
    archive = archives.unpack(source)
    root, contents = archive.root, Contents({}, {"format": "pt"})
    leaves = flatten(root, source.path.stem)
    search = _Search(Tensors(archive, source), contents, root, leaves)
    is_plain = cache(lambda leaf: bool(torch_value(leaf)) or array_of(leaf) is not None)  # once per value
    for name, leaf in leaves.items():
        if isinstance(leaf, set | frozenset) and not all(type(each) in _SIMPLE for each in leaf):
            contents.skip(name, "a set of objects, which have no names")
        elif not isinstance(leaf, Inert):
            contents.left_out.append(name)
        elif search.take(name, leaf):
            contents.anonymous = leaf is root
        elif is_plain(leaf):
            contents.left_out.append(name)
        else:
            contents.skip(name, _OTHER_NUMPY if leaf.name.startswith("numpy._core.") else leaf.name)
            contents.outermost = name if leaf is root else None
            search.within(None if leaf is root else name, leaf)
    for name, what in archive.skipped.items():
        contents.skip(name, what)
    if not isinstance(root, Inert) or contents.anonymous:
        contents.tree = Tree(root, leaves)
    return contents


def torch_value(value: Inert) -> tuple[str, tuple[Any, ...] | None] | None:
    """For a size, a device or a dtype: its name in PyTorch, and the arguments if that is a class."""
    module, _, name = value.name.partition(".")
    if module != "torch":
        return None
    match name, value.args:
        case "Size", (tuple(lengths),) if len(lengths) <= 64 and all(type(each) is int for each in lengths):
            return name, value.args
        case "device", (str(),) | (str(), int()):
            return name, value.args
    return (name, None) if name in DTYPES and value.args is None else None


def _module_parts(value: Any) -> _Parts | None:
    """What state_dict() would look at, if the value is a torch.nn.Module."""
    match value:
        case Inert(state={"_parameters": dict(own), "_buffers": dict(buffers), "_modules": dict(modules)}):
            omitted = value.state.get("_non_persistent_buffers_set")
            omitted = omitted if isinstance(omitted, set) else ()
            kept = ((key, None if key in omitted else each) for key, each in buffers.items())
            return chain(own.items(), kept, modules.items())
    return None


def _parts(value: Any) -> _Parts:
    if not isinstance(value, Inert):
        return iter(value.items()) if isinstance(value, dict) else enumerate(value)
    state: _Parts
    match value.state:
        case dict() | None as attributes, dict(slots):
            state = chain((attributes or {}).items(), slots.items())
        case dict() | list() | tuple():
            state = _parts(value.state)
        case _:
            state = iter([("state", value.state)])
    args = value.args or ()
    given = _parts(args[0]) if len(args) == 1 and isinstance(args[0], dict) else enumerate(args)
    # A dict whose keys are also its attributes has each of them twice.
    others = chain(state, enumerate(value.items) if value.items else given)
    return chain(value.pairs.items(), ((key, None if key in value.pairs else each) for key, each in others))


class _Search:
    """Objects refer to each other in circles, so each is opened once. A module is opened under each name."""

    def __init__(self, tensors: Tensors, contents: Contents, root: object, leaves: dict[str, Any]) -> None:
        self._tensors, self._contents = tensors, contents
        self._found: dict[Inert, Found] = {}
        self._opened = {id(root), *map(id, leaves.values())}
        self._count = 0.0

    def take(self, name: str, value: Inert) -> bool:
        """Adds the value if it is a tensor, even one that cannot be read."""
        if value not in self._found:
            self._found[value] = self._tensors.find(value)
        entry, skipped = self._found[value]
        if entry is not None:
            if name in self._contents.entries and self._contents.entries[name] is not entry:
                raise FileError(f"two values would both be named {name!r}")
            self._contents.entries[name] = entry
        if skipped is not None:
            self._contents.skip(name if entry is None else f"{name}.__dict__", skipped)
        return entry is not None or skipped is not None

    def within(self, name: str | None, start: Inert) -> None:
        stack: list[tuple[str | None, object, _Parts]] = [
            (name, start, _module_parts(start) or _parts(start))
        ]
        while stack:
            name, _, parts = stack[-1]
            for key, value in parts:
                self._count += _PLAIN_SHARE
                check_count(self._count)
                if not isinstance(value, Inert | dict | list | tuple):
                    continue
                inner = dotted(name, key)
                self._count += 1 + len(inner) // 1000
                if isinstance(value, Inert) and self.take(inner, value):
                    continue
                module = _module_parts(value)
                is_new = (
                    all(value is not each[1] for each in stack) if module else id(value) not in self._opened
                )
                if is_new and len(stack) < _native.MAX_DEPTH:
                    self._opened.add(id(value))
                    stack.append((inner, value, module or _parts(value)))
                    break
            else:
                stack.pop()
