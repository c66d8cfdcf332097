"""The standard library's unpickler, with every name and every call in a pickle left as a description.

It is the one written in Python, whose instructions can be replaced. The one in C allocates whatever a pickle
claims, and overflows the stack on a deeply nested key.
"""

from __future__ import annotations

import pickle
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sized
from typing import IO, Any, ClassVar, NoReturn

import numpy as np

from tensorway.core.errors import FileError, UnsupportedError

_KEY_PARTS = 100
_KEYS_OF_A_HASH = 32
_WORK_PER_BYTE = 8


class Inert:
    """A class or function that a pickle names or, with `args`, what calling that would have made."""

    __slots__ = ("args", "items", "name", "number", "pairs", "state")

    def __init__(self, name: str, args: tuple[Any, ...] | None = None, number: int = 0) -> None:
        self.name, self.args, self.number = name, args, number
        self.state: Any = None
        self.items: list[Any] = []
        self.pairs: dict[Any, Any] = {}

    def append(self, item: object) -> None:
        self.items.append(item)

    def __repr__(self) -> str:
        """As a key, it is part of a tensor's name."""
        return self.name if self.args is None else f"{self.name.rpartition('.')[2]}#{self.number}"

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            f"a key, set or attribute in the checkpoint holds a {self.name!r}, which cannot be written back. "
            "Select the part that you need, or write .safetensors."
        )


def numpy_dtype(value: object) -> np.dtype[Any] | None:
    """The dtype that the value describes, if its elements are numbers or text."""
    if isinstance(value, Inert) and value.name == "numpy.dtype":
        match value.args, value.state:
            case (str(code), *_), (_, "<" | ">" | "|" | "=" as order, None, None, None, *_):
                if re.fullmatch(r"b1|[iu][1248]|f[248]|c8|c16|[SU][1-9][0-9]{0,6}", code):
                    return np.dtype(f"{order}{code}")
    return None


def as_bytes(value: object) -> bytes | bytearray | None:
    if isinstance(value, str):  # Python 2 had one type for both
        return value.encode(errors="surrogateescape")
    return value if isinstance(value, bytes | bytearray) else None


class _Bounded:
    """A file allocates as many bytes as it is asked for, however few it has."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._size = file, size

    def read(self, count: int) -> bytes:
        if count > self._size:
            raise EOFError(f"its pickle claims {count:,} bytes")
        return self._file.read(count)

    def readline(self) -> bytes:
        return self._file.readline()


class Unpickler(pickle._Unpickler):
    stack: list[Any]
    read: Callable[[int], bytes]
    pop_mark: Callable[[], list[Any]]

    def __init__(self, file: IO[bytes], size: int, persistent: Callable[[Any], object] | None = None) -> None:
        """size: no fewer bytes than the pickle has."""
        super().__init__(_Bounded(file, size), encoding="utf-8", errors="surrogateescape")
        self._persistent, self._work_left, self._calls = persistent, _WORK_PER_BYTE * size + 10_000, 0
        self._by_hash: dict[int, set[object]] = {}
        self.lost_attributes = False
        """Whether a dict had attributes that were not kept."""

    def persistent_load(self, pid: Any) -> object:
        if self._persistent is None:
            raise FileError("it is damaged: a pickle refers to data where none can be")
        return self._persistent(pid)

    def find_class(self, module: str, name: str) -> Inert:
        """All safety rests on this: no instruction ever gets hold of anything that can be called."""
        module = {"__builtin__": "builtins", "copy_reg": "copyreg"}.get(module[:200], module[:200])
        return Inert(f"{module.replace('numpy.core', 'numpy._core')}.{name[:200]}")

    def _spend(self, work: int) -> None:
        """A pickle can use one large value many times, at two bytes each."""
        self._work_left -= work
        if self._work_left < 0:
            raise FileError("its pickle repeats its values far more than any checkpoint does")

    def _key(self, key: Any) -> Any:
        """Checks that hashing it is quick."""
        if type(key) is str:
            self._spend(len(key) // 64)
            return key
        parts = [key]
        for part in parts:
            if isinstance(part, tuple | frozenset):
                if len(parts) + len(part) > _KEY_PARTS:
                    raise FileError(f"a key in its pickle has more than {_KEY_PARTS} parts")
                parts += part
            elif isinstance(part, int | Sized):
                self._spend((part.bit_length() if isinstance(part, int) else len(part)) // 64)
        alike = self._by_hash.setdefault(hash(key), set())
        alike.add(key)
        if len(alike) > _KEYS_OF_A_HASH:
            raise FileError(f"more than {_KEYS_OF_A_HASH} keys in its pickle have the same hash")
        return key

    def _filled(self, target: Any, pairs: Iterable[Any]) -> Any:
        mapping = target.pairs if isinstance(target, Inert) else target
        if not isinstance(mapping, dict):
            raise FileError("it is damaged: its pickle sets an item of what is no dict")
        for key, value in pairs:
            mapping[self._key(key)] = value
        return target

    def _call(self, function: Any, args: Any) -> object:
        if not isinstance(function, Inert) or type(args) is not tuple:
            raise FileError("it is damaged: its pickle calls what is no function")
        if function.args is None and (value := self._plain_value(function.name, args)) is not None:
            return value
        self._calls += 1
        if function.name == "copyreg._reconstructor" and args and isinstance(args[0], Inert):
            function, args = args[0], args[2:3]  # how the oldest protocols make an instance
        return Inert(function.name, args, self._calls)

    def _paid(self, value: Any) -> Any:
        self._spend(len(value))
        return value

    def _plain_value(self, name: str, args: tuple[Any, ...]) -> object:
        """The containers and scalars that have no instruction of their own."""
        match name, args:
            case "collections.OrderedDict", ():
                return OrderedDict()
            case "collections.OrderedDict", (list(pairs),):
                return self._filled(OrderedDict(), self._paid(pairs))
            case "collections.Counter", (dict(counts),):
                return self._filled(Counter(), self._paid(counts).items())
            case "builtins.set" | "builtins.frozenset", (list(members),):
                return (set if name == "builtins.set" else frozenset)(map(self._key, self._paid(members)))
            case "_codecs.encode", (str(text), "latin1"):
                return self._paid(text).encode("latin1")
            case "builtins.bytes", ():
                return b""
            case "builtins.bytearray", () | (bytes(),):
                return bytearray(*map(self._paid, args))
            case "builtins.complex", (float(real), float(imaginary)):
                return complex(real, imaginary)
            case "numpy._core.multiarray.scalar", (kind, bytes() | str() as raw):
                dtype, data = numpy_dtype(kind), as_bytes(self._paid(raw))
                if dtype is not None and data is not None and len(data) == dtype.itemsize:
                    if dtype.kind == "U":  # NumPy does not check that the codes are Unicode's
                        return np.str_(data.decode("utf-32-be" if dtype.str[0] == ">" else "utf-32-le"))
                    return np.frombuffer(data, dtype)[0]
        return None

    def _instantiate(self, klass: Any, args: list[Any]) -> None:
        self.stack.append(self._call(klass, tuple(args)))

    def _reduce(self) -> None:
        args = self.stack.pop()
        self.stack[-1] = self._call(self.stack[-1], args)

    def _reduce_with_keywords(self) -> None:
        keywords = self._paid(self.stack.pop())
        self._reduce()
        self._filled(self.stack[-1], keywords.items())

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, Inert):
            target.state = state
        elif isinstance(target, OrderedDict) and isinstance(state, dict):
            if "_metadata" in state:  # of a state_dict: each module's version
                vars(target)["_metadata"] = state["_metadata"]
            self.lost_attributes |= len(state) > ("_metadata" in state)
        else:
            raise FileError("it is damaged: its pickle gives a state to a plain value")

    def _marked_pairs(self) -> Iterable[Any]:
        items = self.pop_mark()
        return zip(items[::2], items[1::2], strict=True)

    def _set_item(self) -> None:
        value, key = self.stack.pop(), self.stack.pop()
        self._filled(self.stack[-1], [(key, value)])

    def _set_items(self) -> None:
        pairs = self._marked_pairs()
        self._filled(self.stack[-1], pairs)

    def _dict(self) -> None:
        pairs = self._marked_pairs()
        self.stack.append(self._filled({}, pairs))

    def _add_items(self) -> None:
        members = self.pop_mark()
        set.update(self.stack[-1], map(self._key, members))

    def _frozenset(self) -> None:
        members = self.pop_mark()
        self.stack.append(frozenset(map(self._key, members)))

    def _bytearray(self) -> None:
        self.stack.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    def _refuse(self) -> None:
        raise FileError("it is damaged: its pickle has an instruction that no checkpoint uses")

    # The EXT instructions would fetch real objects from copyreg's cache, past find_class.
    _REFUSED = b"".join((pickle.EXT1, pickle.EXT2, pickle.EXT4, pickle.PUT, pickle.NEXT_BUFFER))
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **dict.fromkeys(range(256), _refuse),
        **pickle._Unpickler.dispatch,
        **dict.fromkeys(_REFUSED + pickle.READONLY_BUFFER, _refuse),
        pickle.REDUCE[0]: _reduce,
        pickle.NEWOBJ[0]: _reduce,
        pickle.NEWOBJ_EX[0]: _reduce_with_keywords,
        pickle.BUILD[0]: _build,
        pickle.SETITEM[0]: _set_item,
        pickle.SETITEMS[0]: _set_items,
        pickle.DICT[0]: _dict,
        pickle.ADDITEMS[0]: _add_items,
        pickle.FROZENSET[0]: _frozenset,
        pickle.BYTEARRAY8[0]: _bytearray,
    }
