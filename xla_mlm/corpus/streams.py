"""Bytes as stored -> UTF-8 with plain newlines, in pieces that end where a record does."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from xla_mlm.corpus import documents
from xla_mlm.errors import UserError

_BOM = codecs.BOM_UTF8
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class Stream:
    """A file that is read once, in order, so that a pipe serves as well. It is decompressed if its bytes say so."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name = name
        self._stored = _Stored(file)
        self.compression: str | None = None
        self._reader: Any = None
        self.head = self._read()  # The first block, from which the format is told.

    @property
    def position(self) -> int:
        """How many stored bytes have been taken."""
        return self._stored.position

    def __iter__(self) -> Iterator[bytes]:
        chunk = self.head
        while chunk:
            yield chunk
            chunk = self._read()

    def _read(self) -> bytes:
        try:
            if self._reader is None:
                self.compression, self._reader = _decompressor(self._stored)
            return self._reader.read(documents.BLOCK_BYTES)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            problem = "is cut short" if isinstance(error, EOFError) else f"cannot be read ({error})"
            kind = f"the {self.compression} archive" if self.compression else "the file"
            raise UserError(
                f"{self.name}: {kind} {problem}; reading stopped at byte {self.position:,}. Fetch or write it again."
            ) from error


class _Stored(io.RawIOBase):
    """Counts what is read, lets the first bytes be seen twice, and reads in full, so that blocks are repeatable."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._pending = b""
        self.position = 0

    def peek(self, size: int) -> bytes:
        self._pending = self.read(size)
        self.position -= len(self._pending)
        return self._pending

    def read(self, size: int = -1) -> bytes:
        parts = [self._pending[:size]] if self._pending else []
        self._pending = self._pending[size:]
        wanted = size - sum(map(len, parts))
        try:
            while wanted and (part := self._file.read(wanted)):
                parts.append(part)
                wanted -= len(part)
        except Exception as error:  # Each remote file system has errors of its own.
            raise OSError(str(error) or type(error).__name__) from error
        finally:
            self.position += size - wanted
        return b"".join(parts)


class _Zstd(io.RawIOBase):
    """zstandard's own stream reader takes a truncated archive for a whole one; this one asks each frame."""

    # Input is fed in small steps because a step's output has no other bound.
    _STEP = 1 << 14

    def __init__(self, stored: _Stored) -> None:
        import zstandard

        self._stored = stored
        self._error = zstandard.ZstdError
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)  # As `zstd --long=31` writes.
        self._frame = self._decompressor.decompressobj()
        self._ready = bytearray()

    def read(self, size: int = -1) -> bytes:
        while len(self._ready) < size:
            data = (self._frame.eof and self._frame.unused_data) or self._stored.read(self._STEP)
            if not data:
                if not self._frame.eof:
                    raise EOFError
                break
            if self._frame.eof:
                self._frame = self._decompressor.decompressobj()
            try:
                self._ready += self._frame.decompress(data)
            except self._error as error:
                raise OSError(str(error)) from error
        chunk = bytes(self._ready[:size])
        del self._ready[:size]
        return chunk


def _decompressor(stored: Any) -> tuple[str | None, Any]:
    magic = stored.peek(10)
    if magic.startswith(b"\x1f\x8b"):
        return "gzip", gzip.GzipFile(fileobj=stored, mode="rb")
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", magic):  # pzstd begins with a skippable frame.
        return "zstd", _Zstd(stored)
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", magic):
        return "bz2", bz2.BZ2File(stored)
    if magic.startswith(b"\xfd7zXZ\x00"):
        return "xz", lzma.LZMAFile(stored)
    return None, stored


def wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32, by the byte-order mark or, without one, by the zero half of each Latin character."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[0:4096:2], head[1:4096:2]
    for high, low, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if 2 * high.count(0) > len(high) and 0 not in low:
            return encoding
    return None


def plain_text(chunks: Iterable[bytes], encoding: str | None, name: str) -> Iterator[bytes]:
    """The same text as UTF-8, with every line ended by a line feed, whatever ended it before."""
    held = b""
    for chunk in _transcode(chunks, encoding, name) if encoding else chunks:
        chunk = held + chunk
        # The line feed of a CRLF may be in the next chunk; Ctrl-Z is an end mark only at the very end.
        body = chunk.rstrip(b"\r\x1a")
        held = chunk[len(body) :][-4:]
        yield _line_feeds(chunk[: len(chunk) - len(held)])
    yield _line_feeds(held.rstrip(b"\x1a"))


def _line_feeds(chunk: bytes) -> bytes:
    return chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in chunk else chunk


def _transcode(chunks: Iterable[bytes], encoding: str, name: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)()
    position = 0
    try:
        for chunk in chunks:
            yield decoder.decode(chunk).encode()
            position += len(chunk)
        yield decoder.decode(b"", final=True).encode()
    except UnicodeDecodeError as error:
        raise UserError(
            f"{name}: the text is not valid {encoding.upper()} near byte {position + error.start:,}. "
            "The file is damaged or cut short; save it again as UTF-8."
        ) from error


def after_last_line(chunk: bytes) -> int:
    return chunk.rfind(b"\n") + 1


def whole_records(
    chunks: Iterable[bytes], name: str, find_cut: Callable[[bytes], int] = after_last_line
) -> Iterator[tuple[bytes, int]]:
    """Pieces that end with a line feed, each with its first line's number. `find_cut` gives 0 for no place to cut."""
    parts: list[bytes] = []
    held, line = 0, 1
    for chunk in chunks:
        cut = find_cut(chunk)
        if not cut:
            parts.append(chunk)
            held += len(chunk)
            if held > documents.MAX_DOCUMENT_BYTES:
                raise documents.too_large(f"{name}, line {line:,}")
            continue
        piece = b"".join([*parts, memoryview(chunk)[:cut]])
        parts, held = [chunk[cut:]], len(chunk) - cut
        yield _checked(piece, name, line), line
        line += piece.count(b"\n")
    if held:
        piece = b"".join(parts)
        parts.clear()
        yield _checked(piece if piece.endswith(b"\n") else piece + b"\n", name, line), line


def _checked(piece: bytes, name: str, line: int) -> bytes:
    if (zero := piece.find(0)) >= 0:
        line += piece.count(b"\n", 0, zero)
        raise UserError(f"{name}, line {line:,}: a zero byte, so the file is damaged or is not text. Mend that line.")
    if _BOM[0] in piece:  # Files joined with `cat` have a byte-order mark wherever one of them began.
        while piece.startswith(_BOM):
            piece = piece[len(_BOM) :]
        return piece.replace(b"\n" + _BOM, b"\n")
    return piece


def decode(piece: bytes, name: str, line: int) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError as error:
        line += piece.count(b"\n", 0, error.start)
        raise UserError(
            f"{name}, line {line:,}: byte 0x{piece[error.start]:02x} is not UTF-8, and the encoding cannot be told "
            "from the bytes. Save the file as UTF-8, for example with `iconv -f WINDOWS-1252 -t UTF-8`."
        ) from error
