"""The layout of `events.jsonl.gz`: an ordinary gzip file that can also be read from near its end.

It is a row of members, each of which holds whole lines and starts with the same ten bytes. Every
write ends in a flush, so all that was written can be read although the last member is still open.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"
FLUSH_MARK = b"\0\0\xff\xff"
MEMBER_BYTES = 1 << 18  # of lines; a member ends with the write that takes it past this
_BLOCK = 1 << 16


def trailer(checksum: int, size: int) -> bytes:
    """What closes a member after a flush: an empty last block, and the lines' CRC and length."""
    return b"\x03\0" + struct.pack("<II", checksum, size % 2**32)


def next_member(stream: BinaryIO, offset: int) -> int | None:
    """Where the first member at or after `offset` starts."""
    while True:
        stream.seek(offset)
        block = stream.read(_BLOCK + len(HEADER))
        if (found := block.find(HEADER)) >= 0:
            return offset + found
        if len(block) <= _BLOCK:
            return None
        offset += _BLOCK


def last_member(stream: BinaryIO, before: int) -> int | None:
    """Where the last member that starts before an offset does."""
    for end in range(before, 0, -_BLOCK):
        start = stream.seek(max(0, end - _BLOCK))
        if (found := stream.read(end - start + len(HEADER) - 1).rfind(HEADER)) >= 0:
            return start + found
    return None


class MemberReader:
    """A reader that goes on from where it stopped, and skips to the next member after damage."""

    def __init__(self, offset: int = 0) -> None:
        self.offset = offset
        self.damaged = 0
        self._begin_member()

    def read(self, stream: BinaryIO, end: int) -> Iterator[bytes]:
        """What was added up to `end`, in pieces of bounded size. Empty ones mark a gap."""
        while self.offset < end:
            stream.seek(self.offset)
            if not (block := stream.read(min(_BLOCK, end - self.offset))):
                return
            # A member that a kill left open runs straight into the next one.
            if (following := block.find(HEADER, 1)) > 0:
                block = block[:following]
            if block.startswith(HEADER) and self.offset != self._member_start:
                self._begin_member()
                yield b""
            try:
                yield from self._inflate(block)
            except zlib.error:
                self.damaged += 1
                self.offset = next_member(stream, self.offset + 1) or end
                self._begin_member()
                yield b""

    def _begin_member(self) -> None:
        self._inflater = zlib.decompressobj(wbits=31)
        self._member_start = self.offset

    def _inflate(self, block: bytes) -> Iterator[bytes]:
        inflater, rest = self._inflater, block
        while not inflater.eof and (piece := inflater.decompress(rest, MEMBER_BYTES)):
            rest = inflater.unconsumed_tail
            yield piece
        self.offset += len(block) - len(inflater.unused_data)
        if inflater.eof:
            self._begin_member()
