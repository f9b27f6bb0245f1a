"""A sample of a load's failing rows, without the values of private columns."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from nightgate.checks.results import Report
from nightgate.config.project import Project
from nightgate.core.formatting import format_count, format_value
from nightgate.core.schema import normalize_name

MAX_ROWS, MAX_ROWS_PER_REASON, MAX_ROWS_READ, MAX_COLUMNS = 12, 4, 2000, 30
METADATA_COLUMN_COUNT = 3  # file, row number and reasons
PRIVATE = "(private)"
COLUMN_MOVE_CAUSES = ("swapped_columns", "renamed_column")


@dataclass(frozen=True)
class Sample:
    total: int = 0
    columns: list[str] = field(default_factory=list)
    rows: list[tuple[str, str, list[str]]] = field(default_factory=list)
    """Each row's location in the export, its failure reasons, and its values."""
    note: str = ""


def read_sample(project: Project, report: Report, file: Path) -> Sample:
    """Return a sample of the failing rows in `file`, or a note on why there is none."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    if not project.samples:
        return Sample(note="Sample rows are turned off for this project.")
    private = project.private_names
    if private and _has_moved_columns(report):
        return Sample(note="No rows are shown: private values may have moved to another column.")
    try:
        with pq.ParquetFile(file) as source:
            total, batch = source.metadata.num_rows, next(source.iter_batches(MAX_ROWS_READ), None)
    except (pa.ArrowException, OSError):
        return Sample(note="The file of failing rows cannot be read.")
    if batch is None:
        return Sample()
    batch = batch.take(_select_rows(batch.column(2).to_pylist()))
    files, numbers, reasons = (batch.column(i).to_pylist() for i in range(METADATA_COLUMN_COUNT))
    names = _select_columns(batch.schema.names[METADATA_COLUMN_COUNT:], " ".join(reasons))
    cells = [
        [PRIVATE] * len(batch)
        if normalize_name(name) in private
        else list(map(format_value, batch.column(name).cast(pa.string()).to_pylist()))
        for name in names
    ]
    is_multipart = len(set(files)) > 1
    locations = [
        f"{part} {number or ''}" if is_multipart else str(number or "")
        for part, number in zip(files, numbers, strict=True)
    ]
    rows = [(locations[i], text, [column[i] for column in cells]) for i, text in enumerate(reasons)]
    omitted_count = batch.num_columns - METADATA_COLUMN_COUNT - len(names)
    note = f"{format_count(omitted_count, 'more column')} not shown." if omitted_count else ""
    return Sample(total, names, rows, note)


def _select_rows(reasons: list[str]) -> list[int]:
    """Return the indices of the rows to show, covering every reason before repeating any."""
    counts: Counter[str] = Counter()
    ranked = []
    for index, reason in enumerate(reasons):
        counts[reason] += 1
        if counts[reason] <= MAX_ROWS_PER_REASON:
            ranked.append((counts[reason], index))
    return sorted(index for _, index in sorted(ranked)[:MAX_ROWS])


def _select_columns(names: list[str], reasons: str) -> list[str]:
    """Return at most `MAX_COLUMNS` of `names`, preferring those that `reasons` mentions."""
    selected = set(sorted(names, key=lambda name: name not in reasons)[:MAX_COLUMNS])
    return [name for name in names if name in selected]


def _has_moved_columns(report: Report) -> bool:
    return any(cause.kind in COLUMN_MOVE_CAUSES for cause in report.causes) or any(
        result.type == "schema" and result.status == "fail" for result in report.checks
    )
