"""Hashes of a load's rows that ignore row order, column order and file format."""

from collections.abc import Iterable

from nightgate.checks.subject import Subject
from nightgate.core.schema import normalize_name
from nightgate.core.sql import literal


def compute_checksum(load: Subject, columns: Iterable[str]) -> str:
    """Return a fast hash of `columns`. It can collide, and it differs between DuckDB versions."""
    values = ", ".join(["0", *(load.value(name) for name in sorted(columns, key=normalize_name))])
    return _sum_hashes(load, f"hash(hash({values}))")


def compute_digest(load: Subject) -> str:
    """Return a slow, stable hash of every value. An absent column equals a column of NULLs."""
    fields = ["''"]
    for name in sorted(load.columns, key=normalize_name):
        text = f"CAST({load.get_raw_value(name)} AS VARCHAR)"
        fields.append(f"{literal(normalize_name(name) + ':')} || strlen({text}) || ':' || {text}")
    return _sum_hashes(load, f"CAST(md5_number(concat({', '.join(fields)})) >> 64 AS UBIGINT)")


def have_same_rows(left: Subject, right: Subject) -> bool:
    columns = [name for name, type_ in left.columns.items() if right.columns.get(name) == type_]
    if compute_checksum(left, columns) != compute_checksum(right, columns):
        return False
    return compute_digest(left) == compute_digest(right)


def _sum_hashes(load: Subject, row_hash: str) -> str:
    [(total,)] = load.session.fetch_rows(f"SELECT sum({row_hash}) FROM {load.table}")
    return str(total)
