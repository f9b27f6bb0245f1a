"""Inferring the checks and groups that relate one dataset's past loads to another's."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from functools import cached_property
from itertools import combinations, product
from typing import Any

from nightgate.checks.base import Night
from nightgate.checks.baseline import Baseline
from nightgate.checks.registry import build_check
from nightgate.checks.subject import ReferenceTable, Subject
from nightgate.checks.suite import run_suite
from nightgate.checks.types.keys import build_membership_condition
from nightgate.config.project import Dataset
from nightgate.config.yaml_writer import quote_if_needed
from nightgate.core.formatting import format_count
from nightgate.core.schema import is_numeric_type, normalize_name
from nightgate.core.sql import quote_identifier
from nightgate.tools.learning.suite import Suggestion

# Unrelated tables have keys with these names, so an equal name is no evidence.
GENERIC_WORDS = frozenset(
    {"id", "key", "pk", "code", "no", "nr", "num", "number", "ref", "row", "index", "record", "seq"}
)
MIN_NAMED_KEYS, MIN_UNNAMED_KEYS = 3, 20
MIN_SPARSE_KEY_GAP = 100
MIN_DISTINCT_AMOUNTS, MIN_TOTAL_LOADS, MAX_AMOUNT_COLUMNS = 3, 3, 12
MIN_SAME_DATE_SHARE = 0.5


@dataclass(frozen=True)
class PastLoads:
    """The readable exports of the dataset `name`, typed as the project file declares them."""

    name: str
    dataset: Dataset
    loads: Mapping[date, Subject]
    anomalous_dates: frozenset[date] = frozenset()

    @cached_property
    def columns(self) -> dict[str, str]:
        """The columns that every load has, with their types."""
        newest = self.loads[max(self.loads)]
        return {
            name: column_type
            for name, column_type in newest.columns.items()
            if all(name in load.columns for load in self.loads.values())
        }

    def select_loads(self, dates: list[date]) -> str:
        """Return a FROM item for the loads of `dates`."""
        columns = ", ".join(map(quote_identifier, self.columns))
        selects = (f"SELECT {columns} FROM {self.loads[key].table}" for key in dates)
        return f"({' UNION ALL '.join(selects)})"

    def get_table(self, load_date: date, one_load: bool) -> ReferenceTable:
        """Return the rows that a check's `to` reads on `load_date`."""
        dates = [key for key in self.loads if key <= load_date]
        is_one_load = one_load or self.dataset.mode == "snapshot"
        return ReferenceTable(self.select_loads(dates[-1:] if is_one_load else dates), self.columns)

    def aggregate(self, expressions: list[str], dates: list[date]) -> tuple[Any, ...]:
        query = f"SELECT {', '.join(expressions)} FROM {self.select_loads(dates)}"
        return self.loads[dates[0]].session.fetch_rows(query)[0]


@dataclass(frozen=True)
class Relation:
    """Checks of `child` that read `parent`."""

    child: str
    parent: str
    checks: list[Suggestion]
    group_evidence: str = ""
    """If set, why the two should publish together."""


def find_relation(child: PastLoads, parent: PastLoads) -> Relation | None:
    """Return the checks of `child` on `parent` that every valid common date passes, if any."""
    excluded = child.anomalous_dates | parent.anomalous_dates
    dates = sorted((child.loads.keys() & parent.loads.keys()) - excluded)
    key = _get_key_column(parent)
    if not (dates and key):
        return None
    pair = _TablePair(child, parent, key, dates)
    checks: list[Suggestion] = []
    group_evidence = ""
    for column in filter(pair.is_foreign_key, _list_key_candidates(child)):
        settings = {"type": "relationships", "column": column, "to": parent.name, "field": key}
        if not pair.passes_check(settings):
            continue
        value_count = pair.count_values(column)
        loads = format_count(len(dates), "load")
        checks.append((settings, f"all {value_count:,} values in {loads} are in {parent.name}"))
        if not group_evidence and pair.is_delivered_together(column):
            group_evidence = f"{child.name} refers to {parent.name} of the same date, in {loads}"
            checks += pair.iter_reconciliations(column)
    return Relation(child.name, parent.name, checks, group_evidence) if checks else None


def _get_key_column(table: PastLoads) -> str | None:
    grain = list(map(normalize_name, table.dataset.grain))
    return next(
        (name for name in _list_key_candidates(table) if [normalize_name(name)] == grain), None
    )


def _list_key_candidates(table: PastLoads) -> list[str]:
    return [
        name for name, type_ in table.columns.items() if type_ == "text" or is_numeric_type(type_)
    ]


def _split_words(name: str) -> list[str]:
    """Return the words of a snake case or camel case `name`, in lower case, without plurals."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return [re.sub(r"(?<=\w\w)(ies|y|[es]+)$", "", word) for word in words]


GENERIC_STEMS = frozenset(_split_words(" ".join(GENERIC_WORDS)))


def is_named_after(column: str, table: str) -> bool:
    """Return whether `column` names a row of `table`, as order_id does for raw_orders."""
    words = _split_words(column)
    is_identifier = bool(words) and words[-1] in GENERIC_STEMS
    noun = _split_words(table)[-1:]
    return words[-2:-1] == noun if is_identifier else words == noun


@dataclass(frozen=True)
class _TablePair:
    child: PastLoads
    parent: PastLoads
    key: str
    """The parent's grain."""
    dates: list[date]

    def count_values(self, column: str) -> int:
        sql = f"count(DISTINCT {quote_identifier(column)})"
        return int(self.child.aggregate([sql], self.dates)[0])

    def is_foreign_key(self, column: str) -> bool:
        """Return whether it would be no coincidence if the parent had every value of `column`."""
        words = _split_words(column)
        has_key_name = words == _split_words(self.key) and not GENERIC_STEMS.issuperset(words)
        if has_key_name or is_named_after(column, self.parent.name):
            return self.count_values(column) >= MIN_NAMED_KEYS
        # Any two serial numbers overlap, and so can two tables' own keys that have a prefix.
        is_own_key = column == _get_key_column(self.child)
        return (
            not is_own_key
            and self._has_distinctive_keys
            and self.count_values(column) >= MIN_UNNAMED_KEYS
        )

    @cached_property
    def _has_distinctive_keys(self) -> bool:
        """Whether the keys are codes with letters and digits, or sparse in their range."""
        text = f"CAST({quote_identifier(self.key)} AS VARCHAR)"
        number = f"TRY_CAST({text} AS DOUBLE)"
        is_code = f"regexp_matches({text}, '\\pL') AND regexp_matches({text}, '\\d')"
        # Round numbers, such as 1000 and 2000, are sparse but are also common amounts.
        gaps = (
            "SELECT median(gap) FILTER (WHERE gap % 10 != 0) FROM "
            "(SELECT value - lag(value) OVER (ORDER BY value) AS gap FROM "
            f"(SELECT DISTINCT {number} AS value FROM {self.parent.select_loads(self.dates)}))"
        )
        are_codes, gap = self.parent.aggregate([f"bool_and({is_code})", f"({gaps})"], self.dates)
        return bool(are_codes) or (gap or 0) > MIN_SPARSE_KEY_GAP

    def passes_check(self, settings: dict[str, Any]) -> bool:
        """Return whether the check passes on the child's load of every date."""
        check = build_check(settings)

        def passes_on(load_date: date) -> bool:
            load = replace(
                self.child.loads[load_date],
                resolve_table=lambda _, one_load: self.parent.get_table(load_date, one_load),
            )
            night = Night(load, datetime.now(UTC), Baseline(self.child.name, load_date))
            return run_suite([check], night)[0].result.status == "pass"

        return all(map(passes_on, reversed(self.dates)))

    def is_delivered_together(self, column: str) -> bool:
        """Return whether both have one schedule, and most rows refer to the load of their date."""
        child, parent = self.child.dataset, self.parent.dataset
        if (child.mode == "snapshot") != (parent.mode == "snapshot"):
            return False
        if any(getattr(child, name) != getattr(parent, name) for name in ("expected", "lag_days")):
            return False
        newest = self.dates[-1]
        load, table = self.child.loads[newest], self.parent.get_table(newest, one_load=True)
        is_match = build_membership_condition(load, (column,), table, (self.key,))
        query = f"SELECT avg(CAST({is_match} AS INTEGER)) FROM {load.table}"
        [(share,)] = load.session.fetch_rows(query)
        return bool((share or 0) > MIN_SAME_DATE_SHARE)

    def iter_reconciliations(self, column: str) -> Iterator[Suggestion]:
        """Yield a check for each parent column that is a total of the child's rows for its key."""
        if self.parent.dataset.mode == "upsert":
            return  # `reconcile` reads the whole table of an upsert.
        amounts = _list_amounts(self.child, column)
        metrics = [f"sum({name})" for name in amounts] + ["count(*)"]
        metrics += [f"sum(CAST({a} AS DOUBLE) * {b})" for a, b in combinations(amounts, 2)]
        child_totals = self.child.aggregate(metrics, self.dates[-1:])
        for amount in _list_amounts(self.parent, self.key):
            [total] = self.parent.aggregate([f"sum({amount})"], self.dates[-1:])
            [distinct_count] = self.parent.aggregate([f"count(DISTINCT {amount})"], self.dates)
            if not total or distinct_count < MIN_DISTINCT_AMOUNTS:
                continue
            equal = [
                metric
                for metric, value in zip(metrics, child_totals, strict=True)
                if value is not None and math.isclose(value, total)
            ]
            # Equal totals of one load can be chance, unless they are equal for each key.
            groupings = [{"by": {column: self.key}}] + [{}] * (len(self.dates) >= MIN_TOTAL_LOADS)
            for metric, grouping in product(equal, groupings):
                settings = {"type": "reconcile", "metric": metric, "to": self.parent.name}
                check = settings | {"reference": f"sum({amount})"} | grouping
                if self.passes_check(check):
                    scope = f"for each {column} " if grouping else ""
                    yield check, f"equal {scope}in {format_count(len(self.dates), 'load')}"
                    break


def _list_amounts(table: PastLoads, key: str) -> list[str]:
    """Return the numeric columns that are not keys, as SQL."""
    keys = set(map(normalize_name, (key, *table.dataset.grain)))
    names = [
        quote_if_needed(name)
        for name, column_type in table.columns.items()
        if is_numeric_type(column_type) and normalize_name(name) not in keys
    ]
    return names[:MAX_AMOUNT_COLUMNS]
