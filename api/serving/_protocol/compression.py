"""HTTP's gzip and deflate."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator

from tensorway.core.errors import ArgumentError
from tensorway.serving._errors import MessageTooLargeError, ProtocolError

WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "x-gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_INPUT, _OUTPUT = 2**14, 2**18  # zlib copies the input that a step leaves, so a step takes little
_MOST_MEMBERS = 2**16
"""Of a gzip body. Empty ones take time to start, and never reach the limit on the inflated size."""


class Inflater:
    """Gives a body back in small pieces, so that a limit on its size acts before much is allocated."""

    def __init__(self, encoding: str) -> None:
        self._encoding, self._members = encoding, 1
        self._stream = zlib.decompressobj(WINDOW_BITS[encoding])

    def pieces(self, chunk: memoryview) -> Iterator[bytes]:
        for start in range(0, len(chunk), _INPUT):
            data: bytes | memoryview = chunk[start : start + _INPUT]
            while True:
                if self._stream.eof:
                    if self._encoding == "deflate":
                        raise ProtocolError("bytes follow the end of the deflate stream")
                    self._members += 1
                    if self._members > _MOST_MEMBERS:
                        raise MessageTooLargeError(f"the gzip body has more than {_MOST_MEMBERS} members")
                    self._stream = zlib.decompressobj(WINDOW_BITS[self._encoding])  # gzip's next member
                try:
                    piece = self._stream.decompress(data, _OUTPUT)
                except zlib.error as error:
                    raise ProtocolError(f"the body is not {self._encoding} data: {error}") from None
                yield piece
                data = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
                if not data and (self._stream.eof or len(piece) < _OUTPUT):
                    break

    def finish(self) -> None:
        if not self._stream.eof:
            raise ProtocolError(f"the {self._encoding} body is cut")


def looks_compressed(body: memoryview) -> bool:
    """No JSON starts as gzip or zlib does."""
    return len(body) > 0 and (body[0] == 0x1F or body[0] & 0x8F == 0x08)


def compress(chunks: Iterable[memoryview], encoding: str) -> bytes:
    if encoding not in ("gzip", "deflate"):
        raise ArgumentError(f"the encoding must be 'gzip' or 'deflate', not {encoding!r}")
    stream = zlib.compressobj(1, wbits=WINDOW_BITS[encoding])  # higher levels gain little on numbers
    return b"".join([*map(stream.compress, chunks), stream.flush()])
