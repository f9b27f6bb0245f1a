"""Streams a text file as UTF-8 chunks, independent of its compression and encoding."""

import codecs
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain

from nightgate.core.errors import ExportReadError
from nightgate.core.schema import resolve_encoding
from nightgate.ingest import limits

type ChunkReader = Callable[[int], Iterator[bytes]]
"""Reads a file from its start, in chunks of a given size."""

# Undecodable input becomes invalid UTF-8, which `validate_block` reports with a line number.
codecs.register_error("nightgate-mark", lambda error: ("\udcff", getattr(error, "end", 0)))
TOO_LONG = f"is longer than {limits.MAX_ROW_BYTES // limits.MB} MB, which is the limit"


class InvalidLineError(ExportReadError):
    """A line of an export is malformed, or is not data."""


class BlockError(Exception):
    """An invalid line in a block. `before` is the block's content before the error."""

    def __init__(self, before: bytes, cause: str) -> None:
        self.before, self.cause = before, cause

    def to_read_error(self, line_count: int) -> ExportReadError:
        """Return the error to report, given the number of lines before the block."""
        return InvalidLineError(f"line {line_count + count_lines(self.before) + 1} {self.cause}")


@dataclass(frozen=True)
class TextStream:
    """A text file that can be read repeatedly."""

    read: ChunkReader
    encoding: str | None

    def iter_chunks(self, size: int) -> Iterator[bytes]:
        """Yield the content as UTF-8 chunks of about `size` bytes, without a byte order mark."""
        chunks = self.read(size)
        first = next(chunks, b"")
        is_utf16 = first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if first.startswith(codecs.BOM_UTF8) or not (is_utf16 or self.encoding):
            yield from filter(None, chain([first.removeprefix(codecs.BOM_UTF8)], chunks))
            return
        import webencodings

        encoding = resolve_encoding(self.encoding or "utf-8")
        for text in webencodings.iter_decode(chain([first], chunks), encoding, "nightgate-mark")[0]:
            yield text.encode(errors="surrogatepass")

    def validate_block(self, block: bytes) -> None:
        """Raise `BlockError` if `block` has bytes that could not be decoded."""
        if block.isascii():
            return
        try:
            block.decode()
        except UnicodeDecodeError as error:
            cause = f"has bytes that are not {self.encoding or 'UTF-8'}"
            fix = "Set `encoding` to the one that the file was saved in, such as windows-1252"
            raise BlockError(block[: error.start], f"{cause}. {fix}") from None


def mark_last_chunk(chunks: Iterator[bytes], size: int) -> Iterator[tuple[bytes, bool]]:
    """Yield `(chunk, is_last)`. A chunk under a quarter of `size` joins the previous one."""
    pending = next(chunks, b"")
    for chunk in chunks:
        if len(chunk) < size // 4:
            pending += chunk
        else:
            yield pending, False
            pending = chunk
    yield pending, True


def find_line_start(data: bytes, end: int, start: int = 0) -> int:
    """Return the offset after the last line break in `data[start:end]`, or 0 if it has none."""
    line_feed = data.rfind(b"\n", start, end)
    # A CR at the end of the data may be the first byte of a CRLF.
    return max(line_feed, data.rfind(b"\r", max(start, line_feed), min(end, len(data) - 1))) + 1


def count_lines(data: bytes) -> int:
    """Return the number of LF, CRLF and CR line breaks in `data`."""
    bare_returns = data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0
    return data.count(b"\n") + bare_returns
