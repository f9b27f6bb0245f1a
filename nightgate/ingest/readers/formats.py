"""Selects the reader for a file, by its magic bytes or else by its suffix.

Each reader is imported on demand, so that a run loads only the libraries for its formats.
"""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import IO, TYPE_CHECKING

import pyarrow as pa

from nightgate.core.errors import ExportReadError
from nightgate.ingest import limits
from nightgate.ingest.readers import base
from nightgate.ingest.readers.base import EmptyReader, ExpectedSchema, FileReader
from nightgate.ingest.readers.dialect import HEAD_BYTES
from nightgate.ingest.readers.spool import Spool
from nightgate.ingest.readers.streams import ChunkReader, TextStream

if TYPE_CHECKING:
    from zipfile import ZipFile, ZipInfo

COMPRESSION_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bz2": rb"BZh\d(?:1AY&SY|\x17rE8P)",
    "lzma": rb"\xfd7zXZ\0",
}
PARQUET_MAGIC, ZIP_MAGIC = rb"PAR1[\0-\x08\x0e-\x1f]", rb"PK(?:\x03\x04|\x05\x06)"
UNSUPPORTED_SIGNATURES = {
    rb"\xd0\xcf\x11\xe0": "it is an old .xls workbook, or has a password. Save it as plain xlsx",
    rb"%PDF-": "it is a PDF document, not an export",
    rb"(?s:.{257})ustar[\0 ]": "it is a tar archive. Deliver the files in it, or a zip",
    rb"(?i:\s*<(?:!doctype|html|head>|body|\?xml|!--|error>|h1>|title>))": (
        "line 1 starts a web page or XML, not an export. It may be a server's error page"
    ),
    b"|".join([PARQUET_MAGIC, ZIP_MAGIC, *COMPRESSION_MAGIC.values()]): (
        "it is packed twice. Only CSV and JSON Lines may be compressed, and only once"
    ),
    rb"[^\r\n]*\0": (
        "line 1 has NUL bytes. It is not text, or it is UTF-16 with no byte order mark: "
        "then set `encoding` to utf-16le"
    ),
}
COMPRESSED_SUFFIX = r"\.(gz|gzip|zst|zstd|bz2|xz|zip)$"
JSON_SUFFIXES = ("jsonl", "ndjson", "json")
MIN_COMPRESSED_BYTES, MAX_LOOKAHEAD_BYTES = 10, 4096


class FileFormatError(ExportReadError):
    """No reader supports the file's format, or its content contradicts its suffix."""


def open_readers(
    path: Path, expected: ExpectedSchema, spool: Spool, cleanup: ExitStack, is_external: bool
) -> list[FileReader]:
    """Return the reader for `path`, or one reader for each member of a zip archive.

    `cleanup` closes what the readers keep open. Raise `ExportReadError` if the format is
    unsupported or the header is invalid.
    """
    with base.translate_read_errors(path.name):
        with path.open("rb") as file:
            head = file.read(16)
        if re.match(PARQUET_MAGIC, head):
            from nightgate.ingest.readers.parquet import ParquetReader

            return [ParquetReader(path, is_external)]
        if 0 < len(head) < MIN_COMPRESSED_BYTES and re.search(COMPRESSED_SUFFIX, path.name.lower()):
            raise base.CorruptFileError("it is cut short: no compressed file is so small")
        if not re.match(ZIP_MAGIC, head):
            read = partial(_iter_file_chunks, path, head)
            return [_open_text_reader(path.name, read, expected, spool)]
        from zipfile import ZipFile

        with base.translate_decode_errors("zip archive or workbook"):
            archive = cleanup.enter_context(ZipFile(path))
        if "xl/workbook.xml" in archive.namelist():
            from nightgate.ingest.readers.workbook import WorkbookReader

            return [WorkbookReader(path, archive, expected)]
        members = _list_members(archive)
        limits.check_uncompressed_size(sum(m.file_size for m in members), path.stat().st_size)
    readers = []
    for member in members:
        with base.translate_read_errors(name := f"{path.name}/{member.filename}"):
            read = partial(_iter_member_chunks, archive, member)
            readers.append(_open_text_reader(name, read, expected, spool))
    return readers or [EmptyReader(path.name)]


def _open_text_reader(
    name: str, read: ChunkReader, expected: ExpectedSchema, spool: Spool
) -> FileReader:
    """Return a JSON Lines reader or, by default, a reader for delimited text."""
    text = TextStream(read, expected.options.encoding)
    head, suffix = next(chunks := text.iter_chunks(HEAD_BYTES), b""), _get_suffix(name)
    for signature, cause in UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, head):
            raise FileFormatError(cause)
    if head and suffix in ("parquet", "xlsx"):
        raise FileFormatError(f"it is named .{suffix}, but does not start as such a file does")
    is_json = re.match(rb'\s*(?:\[\s*)?\{\s*"[^"\n]*"\s*:', head)
    if is_json and suffix in ("csv", "tsv"):
        cause = f"line 1 is JSON, in a file named .{suffix}"
        raise FileFormatError(f"{cause}. It may be a server's error")
    if is_json or suffix in JSON_SUFFIXES:
        from nightgate.ingest.readers.json_lines import JsonLinesReader

        return JsonLinesReader(name, text, expected, spool)
    from nightgate.ingest.readers.delimited import open_delimited

    is_complete = not next(chunks, None)
    return open_delimited(name, text, head, is_complete, expected) or EmptyReader(name)


def _get_suffix(name: str) -> str:
    return Path(re.sub(COMPRESSED_SUFFIX, "", name.lower())).suffix[1:]


def _iter_file_chunks(path: Path, head: bytes, size: int) -> Iterator[bytes]:
    codec = next((name for name, magic in COMPRESSION_MAGIC.items() if re.match(magic, head)), None)
    with path.open("rb") as file:
        if not codec:
            # A chunk that ends with a line needs no further copy to split it into rows.
            while chunk := file.read(size + _measure_line_remainder(file, size)):
                yield chunk
            return
        open_zstd = partial(pa.CompressedInputStream, compression="zstd")
        decompress = open_zstd if codec == "zstd" else import_module(codec).open
        byte_count = 0
        with base.translate_decode_errors(f"{codec} file"), decompress(file) as stream:
            while chunk := stream.read(size):
                byte_count += len(chunk)
                limits.check_uncompressed_size(byte_count, file.tell())
                yield chunk


def _measure_line_remainder(file: IO[bytes], offset: int) -> int:
    """Return the distance from `offset` bytes ahead to the end of that line, or 0 if it is far."""
    data = os.pread(file.fileno(), min(offset, MAX_LOOKAHEAD_BYTES), file.tell() + offset)
    return data.find(b"\n") + 1


def _list_members(archive: "ZipFile") -> list["ZipInfo"]:
    """Return the data files in name order, without hidden files such as those of macOS."""
    if {"content.xml", "xl/workbook.bin", "[Content_Types].xml"} & set(archive.namelist()):
        cause = "it is an office document of a kind that is not read"
        raise FileFormatError(f"{cause}. Save it as xlsx")
    if any(member.flag_bits & 1 for member in archive.infolist()):
        raise FileFormatError("the zip archive has a password")
    members = [m for m in archive.infolist() if not re.search(r"(^|/)(\.[^/]*)?$", m.filename)]
    return sorted(members, key=lambda member: member.filename)


def _iter_member_chunks(archive: "ZipFile", member: "ZipInfo", size: int) -> Iterator[bytes]:
    with base.translate_decode_errors("zip archive"), archive.open(member) as file:
        yield from iter(partial(file.read, size), b"")
