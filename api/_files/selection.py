"""Chooses a file's tensors and renames them."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tensorway._files.contents import Contents, Tree
from tensorway._names import flatten, some
from tensorway.core.errors import ArgumentError


@dataclass(frozen=True, slots=True)
class Selection:
    """The options that choose and name tensors, in the order in which they apply."""

    select: str | None = None
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    rename: Sequence[tuple[re.Pattern[str], str]] = ()

    def __bool__(self) -> bool:
        return bool(self.select is not None or self.include or self.exclude or self.rename)


def matching(names: Iterable[str], patterns: Sequence[str], option: str) -> set[str]:
    listed, found = list(names), set()
    for pattern in patterns:
        matches = [name for name in listed if name == pattern or fnmatchcase(name, pattern)]
        if not matches:
            raise ArgumentError(f"{option} {pattern!r} matches nothing. The names are: {some(listed)}")
        found.update(matches)
    return found


def _has_prefix(ordered: list[str], prefix: str) -> bool:
    at = bisect_left(ordered, prefix)
    return at < len(ordered) and ordered[at].startswith(prefix)


def _keep(contents: Contents, new_name: Callable[[str], str | None]) -> None:
    """Keeps what has a new name. An object around a kept tensor stays listed, as it is still lost."""
    kept = sorted(name for name in contents.entries if new_name(name) is not None)
    around = {
        name: what
        for name, what in contents.skipped.items()
        if new_name(name) is None and (name == contents.outermost or _has_prefix(kept, f"{name}."))
    }
    contents.entries = {new: each for n, each in contents.entries.items() if (new := new_name(n)) is not None}
    contents.skipped = {new: each for n, each in contents.skipped.items() if (new := new_name(n)) is not None}
    contents.left_out = [new for name in contents.left_out if (new := new_name(name)) is not None]
    for name, what in around.items():
        contents.skip(name, what)


def _subtree(tree: Tree, prefix: str) -> Tree | None:
    """None if no one container has that name, as when the prefix is a part of a state_dict's keys."""
    node, rest = tree.root, prefix
    while rest:
        pairs = (
            node.items()
            if isinstance(node, dict)
            else enumerate(node)
            if isinstance(node, list | tuple)
            else ()
        )
        found = [(f"{key}.", value) for key, value in pairs if rest.startswith(f"{key}.")]
        if len(found) != 1:
            return None
        node, rest = found[0][1], rest[len(found[0][0]) :]
    if not isinstance(node, dict | list | tuple):
        return None
    leaves = flatten(node)
    return Tree(node, leaves) if len(leaves) == sum(name.startswith(prefix) for name in tree.leaves) else None


def _select(contents: Contents, select: str) -> None:
    prefix = select.removesuffix(".") + "."
    if not any(name.startswith(prefix) for name in contents.entries):
        tops = dict.fromkeys(name.partition(".")[0] for name in contents.entries)
        problem = "is one tensor, not a subtree" if select in contents.entries else "holds no tensor"
        raise ArgumentError(f"the selection {select!r} {problem}. The top level has: {some(tops, 10)}")
    _keep(contents, lambda name: name[len(prefix) :] if name.startswith(prefix) else None)
    contents.tree, contents.anonymous = contents.tree and _subtree(contents.tree, prefix), False


def _rename(contents: Contents, rules: Sequence[tuple[re.Pattern[str], str]]) -> None:
    names = {name: name for name in contents.entries}
    for pattern, text in rules:
        if not any(map(pattern.search, names.values())):
            raise ArgumentError(
                f"--rename {pattern.pattern!r} matches nothing. The names are: {some(names.values())}"
            )
        names = {old: pattern.sub(text, name) for old, name in names.items()}
    sources: dict[str, str] = {}
    for old, new in names.items():
        if old and not new:
            raise ArgumentError(f"--rename leaves {old!r} with no name")
        if sources.setdefault(new, old) != old:
            raise ArgumentError(f"--rename would name both {sources[new]!r} and {old!r} {new!r}")
    contents.entries = {new: contents.entries[old] for new, old in sources.items()}
    contents.tree, contents.anonymous = None, False


def apply(selection: Selection, contents: Contents) -> None:
    if selection.select is not None:
        _select(contents, selection.select)
    if selection.include or selection.exclude:
        names = [*contents.entries, *contents.left_out]
        kept = matching(names, selection.include, "--include") if selection.include else set(names)
        excluded = matching(names, selection.exclude, "--exclude")
        kept -= excluded
        # Excluding an object by its name accepts its loss.
        contents.skipped = {name: what for name, what in contents.skipped.items() if name not in excluded}
        _keep(contents, lambda name: name if name in kept else None)
        if not contents.entries:
            raise ArgumentError("--include and --exclude leave no tensor")
    if selection.rename:
        _rename(contents, selection.rename)
