"""Size limits for an export. Each is far above real use, and bounds memory usage."""

from nightgate.core.errors import ExportReadError

MB = 1 << 20
MAX_CELL_BYTES = 16 * MB
MAX_ROW_BYTES = 32 * MB
MAX_COLUMNS = 2_000
MAX_SHEET_COLUMNS = 16_384  # a spreadsheet may also save its empty columns
MAX_NESTING_DEPTH = 64
MAX_SHEET_CELLS = 30_000_000
MAX_WORKBOOK_BYTES = 2048 * MB
MAX_UNCOMPRESSED_BYTES = 128 * MB
MAX_RATIO = 200  # of uncompressed to compressed size


class ExportLimitError(ExportReadError):
    """An export exceeds one of the size limits."""


def check_columns(column_count: int) -> None:
    """Raise `ExportLimitError` if `column_count` exceeds `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        raise ExportLimitError(f"it has more than {MAX_COLUMNS:,} columns, which is the limit")


def check_uncompressed_size(uncompressed_bytes: int, compressed_bytes: int) -> None:
    """Raise `ExportLimitError` if a file exceeds both the size and the ratio limit."""
    if uncompressed_bytes > max(MAX_UNCOMPRESSED_BYTES, MAX_RATIO * compressed_bytes):
        raise ExportLimitError(
            f"it unpacks to more than {MAX_UNCOMPRESSED_BYTES // MB} MB and {MAX_RATIO} times its "
            "size, which is the limit. If the data is real, deliver it as plain CSV"
        )
