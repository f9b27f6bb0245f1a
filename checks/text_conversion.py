"""Conversion of undeclared text columns in SQL, with the same rules as ingestion."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nightgate.core.schema import Column
from nightgate.ingest.staged import DecimalMark

if TYPE_CHECKING:
    from nightgate.warehouse.session import Session


def build_text_conversion(
    session: Session, table: str, text: str, column_type: str, mark: DecimalMark
) -> str:
    """Return SQL that converts a text column of `table`, giving NULL for invalid text."""
    import pyarrow as pa

    from nightgate.ingest.conversion.converter import read_text

    query = f"SELECT DISTINCT {text} FROM {table} WHERE {text} IS NOT NULL"
    distinct = session.fetch_arrow(query)[0]
    values, _ = read_text(distinct, Column(type=column_type), session.timezone, mark)
    lookup = session.scan_arrow(pa.table([distinct, values], ["_raw_text", "_converted"]))
    return f"(SELECT _converted FROM {lookup} WHERE _raw_text = {text})"
