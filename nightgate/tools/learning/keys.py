"""Inferring the grain and the mode from past loads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, islice, pairwise
from math import prod
from statistics import median

from nightgate.checks.drift.comparison import collect_labels
from nightgate.checks.drift.profiles import ColumnProfile, LoadProfile
from nightgate.checks.drift.sketches import count_shared_rows
from nightgate.checks.subject import Subject
from nightgate.core.formatting import format_count
from nightgate.core.sql import quote_identifier
from nightgate.warehouse.tables.definitions import Mode

MAX_CANDIDATE_COLUMNS, MAX_CANDIDATE_KEYS, MAX_KEY_COLUMNS = 12, 40, 3
MIN_KEY_ROWS, MAX_COMPARED_LOADS = 3, 7
# Columns count as a key only if random values would have collided this many times.
MIN_EXPECTED_COLLISIONS = 20
MAX_COMPONENT_DISTINCT_SHARE, MAX_SCHEDULE_DISTINCT_SHARE = 0.9, 0.5
MAX_SCHEDULE_TIME_RATIO = 1.2  # Distinct times of day in all loads, over those in one.
MIN_SNAPSHOT_KEY_SHARE, MIN_SNAPSHOT_ROW_SHARE, MIN_SNAPSHOT_DISTINCT_SHARE = 0.8, 0.5, 0.95
MIN_ID_DIGIT_SHARE, MAX_DENSE_RANGE_PER_ROW = 0.9, 3
MIN_SPARSE_ID_ROWS, MIN_SPARSE_ID_LOAD_ROWS = 1000, 200
MAX_DAILY_OFFSETS = 2
DUPLICATE_KEYS_SQL = "count(*) - count(DISTINCT key)"


@dataclass(frozen=True)
class GrainChoice:
    grain: tuple[str, ...]
    mode: Mode
    grain_evidence: str
    mode_evidence: str
    unique_columns: tuple[str, ...] = ()
    """Columns that are unique within each load, but cannot be the grain."""


class TrainingLoads:
    """Valid loads with the same columns, oldest first, and their profiles."""

    def __init__(self, loads: list[Subject], profiles: list[LoadProfile], columns: list[str]):
        self.loads, self.profiles, self.columns = loads, profiles, columns
        self.row_count = sum(load.rows for load in loads)

    def get_profiles(self, column: str) -> list[ColumnProfile]:
        return [load.columns[column] for load in self.profiles]

    def get_type(self, column: str) -> str:
        return self.loads[-1].type(column)

    def is_filled(self, column: str) -> bool:
        return all(load.columns[column].filled_count == load.sample_size for load in self.profiles)

    def has_fractions(self, column: str) -> bool:
        return any(profile.fractional_count for profile in self.get_profiles(column))

    def get_distinct_share(self, column: str) -> float:
        return min(load.columns[column].distinct_count / load.sample_size for load in self.profiles)

    def aggregate(
        self, sql: str, *columns: str, loads: Sequence[Subject] = (), source: str = "{rows}"
    ) -> float:
        """Return the aggregate `sql` over `source`, or 0 for NULL.

        `{rows}` in `source` is the union of `loads` (default: all), with two columns: `key`, the
        values of `columns`, and `load_index`.
        """
        key = ", ".join(map(quote_identifier, columns))
        key = f"row({key})" if len(columns) > 1 else key
        rows = " UNION ALL ".join(
            f"SELECT {key} AS key, {index} AS load_index FROM {load.table}"
            for index, load in enumerate(loads or self.loads)
        )
        query = f"SELECT {sql} FROM {source.format(rows=f'({rows})')}"
        return float(self.loads[0].session.fetch_rows(query)[0][0] or 0)

    def is_unique(self, *columns: str) -> bool:
        """Return whether `columns` are non-null, and unique within each load."""
        duplicates = "count(*) - count(DISTINCT (key, load_index))"
        return not (
            self.aggregate(duplicates, *columns, loads=self.loads[-1:])
            or self.aggregate(duplicates, *columns)
            or any(self.aggregate("count(*) - count(key)", column) for column in columns)
        )

    def measure_key_retention(self, *columns: str) -> float:
        """Return the median share of a load's keys that the next load also has."""
        sql = "avg(last) FILTER (WHERE first = 0)"
        source = (
            "(SELECT min(load_index) AS first, max(load_index) AS last FROM {rows} GROUP BY key)"
        )
        pairs = list(pairwise(self.loads))[-MAX_COMPARED_LOADS:]
        return median(
            [self.aggregate(sql, *columns, loads=pair, source=source) for pair in pairs] or [0]
        )

    def measure_row_overlap(self, is_undated: bool) -> float:
        """Return the median share of a load's rows that the previous load also has."""
        sketches = [load.duplicates.get_sketch(is_undated) for load in self.profiles]
        counts = (count_shared_rows(current, previous) for previous, current in pairwise(sketches))
        return median([shared / max(compared, 1) for shared, compared in counts] or [0])


def choose_key(past: TrainingLoads, declared: Sequence[str] | None = None) -> GrainChoice:
    """Return the grain and the mode. `declared` is the project file's grain, if it has one."""
    grain = tuple(declared) if declared is not None else _find_grain(past)
    if not grain or not set(grain) <= set(past.columns):
        evidence = "no columns are sure to be filled and unique in every load"
        if _is_keyless_snapshot(past):
            return GrainChoice(
                grain, "snapshot", evidence, "each load restates most of the one before"
            )
        return GrainChoice(grain, "append", evidence, "each load has new rows")
    load_count = format_count(len(past.loads), "load")
    evidence = f"filled and unique in each of {load_count}, {past.row_count:,} rows"
    if len(past.loads) == 1:
        return GrainChoice(
            grain, "append", evidence, "a guess from one load: or snapshot, or upsert"
        )
    if not (repeat_share := past.aggregate(DUPLICATE_KEYS_SQL, *grain) / past.row_count):
        return GrainChoice(grain, "append", evidence, "no key came twice")
    retention = past.measure_key_retention(*grain)
    is_retained = retention >= MIN_SNAPSHOT_KEY_SHARE
    if is_retained and (declared is not None or not _is_time_series(past)):
        return GrainChoice(
            grain, "snapshot", evidence, f"{retention:.0%} of a load's keys are in the next"
        )
    if declared is not None or (not is_retained and len(grain) == 1 and _is_id(past, grain[0])):
        return GrainChoice(grain, "upsert", evidence, f"{repeat_share:.1%} of rows restate a key")
    if date_column := _find_date_column(past):
        grain = (date_column, *grain)
        return GrainChoice(grain, "append", evidence, "keys come again, each time for a new date")
    evidence = "keys are unique only within a load"
    return GrainChoice((), "append", evidence, "each load has new rows", unique_columns=grain)


def _find_grain(past: TrainingLoads) -> tuple[str, ...]:
    if past.row_count < MIN_KEY_ROWS or any(p.duplicates.repeated_count for p in past.profiles):
        return ()
    candidates = [
        column
        for column in filter(past.is_filled, past.columns)
        if not past.has_fractions(column)
        and any(profile.distinct_count > 1 for profile in past.get_profiles(column))
    ]
    for column in candidates:
        is_key = past.get_distinct_share(column) == 1 and (
            _is_id(past, column) or past.measure_key_retention(column) >= MIN_SNAPSHOT_KEY_SHARE
        )
        if is_key and past.is_unique(column):
            return (column,)
    keys = islice(
        _iter_candidate_keys(past, candidates[:MAX_CANDIDATE_COLUMNS]), MAX_CANDIDATE_KEYS
    )
    return next((key for key in keys if past.is_unique(*key)), ())


def _is_id(past: TrainingLoads, column: str) -> bool:
    """Return whether the values are generated, as serial numbers are, and not unique by chance."""
    profiles, last_rows = past.get_profiles(column), past.loads[-1].rows
    if past.get_type(column) == "text":
        digit_rows = sum(profile.shape_counts.get("digits", 0) for profile in profiles)
        return (
            digit_rows >= MIN_ID_DIGIT_SHARE * sum(profile.filled_count for profile in profiles)
            and not any(profile.hour_counts for profile in profiles)
            and not past.aggregate("count(*) FILTER (WHERE key LIKE '% %')", column)
        )
    if not past.get_type(column).startswith(("integer", "decimal")):
        return False
    dense_rows = (
        past.aggregate("max(key::DOUBLE) - min(key::DOUBLE)", column) / MAX_DENSE_RANGE_PER_ROW
    )
    is_new = not past.aggregate(DUPLICATE_KEYS_SQL, column)
    if dense_rows < past.row_count and (is_new or dense_rows > last_rows):
        return True
    return past.row_count >= MIN_SPARSE_ID_ROWS and (is_new or last_rows >= MIN_SPARSE_ID_LOAD_ROWS)


def _iter_candidate_keys(past: TrainingLoads, columns: list[str]) -> Iterator[tuple[str, ...]]:
    """Yield the column sets, smallest first, that would have collisions if they were random."""
    pair_count = sum(load.rows * (load.rows - 1) / 2 for load in past.loads)
    # The probability that two rows, drawn at random from one load, have the same value.
    counts = "SELECT load_index, count(*) AS n FROM {rows} GROUP BY key, load_index"
    source = f"(SELECT sum(n * n) / sum(n) ** 2 AS p FROM ({counts}) GROUP BY load_index)"
    recent, probabilities = past.loads[-MAX_COMPARED_LOADS:], {}
    for column in columns:
        if _can_collide(past, column):
            probabilities[column] = past.aggregate("avg(p)", column, loads=recent, source=source)
    for size in range(1, MAX_KEY_COLUMNS + 1):
        for key in combinations(probabilities, size):
            capacity = prod(past.profiles[-1].columns[column].distinct_count for column in key)
            collisions = pair_count * prod(probabilities[column] for column in key)
            if capacity >= past.profiles[-1].sample_size and collisions >= MIN_EXPECTED_COLLISIONS:
                yield key


def _can_collide(past: TrainingLoads, column: str) -> bool:
    """Return whether values recur, as scheduled timestamps do and event timestamps do not."""
    if not past.get_type(column).startswith("timestamp"):
        return past.get_distinct_share(column) < MAX_COMPONENT_DISTINCT_SHARE
    if past.get_distinct_share(column) <= MAX_SCHEDULE_DISTINCT_SHARE:
        return True
    time_count = past.aggregate("count(DISTINCT key::TIMESTAMP::TIME)", column)
    timestamp_count = past.aggregate("count(DISTINCT key)", column)
    return time_count <= MAX_SCHEDULE_TIME_RATIO * timestamp_count / len(past.loads)


def _find_date_column(past: TrainingLoads) -> str | None:
    """Return a date column whose values are all at one fixed offset from the load date."""
    for column in filter(past.is_filled, past.columns):
        if past.get_type(column) == "date" and len(collect_labels(past.get_profiles(column))) == 1:
            return column
    return None


def _is_time_series(past: TrainingLoads) -> bool:
    """Return whether each load has new values for its date, which do not replace earlier ones."""
    if past.measure_row_overlap(is_undated=True) >= MIN_SNAPSHOT_ROW_SHARE:
        return False
    for profiles in map(past.get_profiles, filter(past.is_filled, past.columns)):
        labels = [tuple(profile.top_counts) for profile in profiles]
        if profiles[-1].is_date:
            if len(collect_labels(profiles)) <= MAX_DAILY_OFFSETS:
                return True
        elif all(len(left) == 1 and left != right for left, right in pairwise(labels)):
            return True
    return False


def _is_keyless_snapshot(past: TrainingLoads) -> bool:
    if _is_time_series(past):
        return False
    rows = [profile.duplicates for profile in past.profiles]
    is_distinct = all(r.distinct_count >= MIN_SNAPSHOT_DISTINCT_SHARE * r.row_count for r in rows)
    if is_distinct and past.measure_row_overlap(is_undated=False) >= MIN_SNAPSHOT_ROW_SHARE:
        return True
    columns = [name for name in past.columns if past.get_type(name) in ("text", "integer")]
    columns = [c for c in columns if past.get_distinct_share(c) >= MIN_SNAPSHOT_DISTINCT_SHARE]
    retentions = map(past.measure_key_retention, columns[:MAX_CANDIDATE_COLUMNS])
    return any(retention >= MIN_SNAPSHOT_KEY_SHARE for retention in retentions)
