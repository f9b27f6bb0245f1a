"""The checks that run on every load without being configured."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from difflib import get_close_matches

from nightgate.checks.base import Check, CountingCheck, Finding, Night
from nightgate.checks.failing_rows import Rows
from nightgate.checks.measures import Counted
from nightgate.checks.subject import ReferenceTable, Subject
from nightgate.checks.types.keys import Unique, build_membership_condition
from nightgate.checks.types.rows import NotNull
from nightgate.core.formatting import format_count, format_list, format_value
from nightgate.core.schema import LOAD_DATE, get_raw_column_name, normalize_name
from nightgate.core.sql import quote_identifier

MIN_SIMILARITY = 0.5  # difflib ratio, for suggesting a renamed column


class Readable(Check):
    """The export can be read whole."""

    built_in = True
    type = "readable"
    problem: str | None = None

    def judge(self, measured: None, night: Night) -> Finding:
        return self.build_finding()

    def build_finding(self) -> Finding:
        return Finding(int(bool(self.problem)), self.problem or "The export was read whole.")


class NotEmpty(Check):
    """The load has rows, unless the dataset sets `allow_empty`."""

    built_in = True
    type = "not_empty"
    allowed: bool = False

    def judge(self, measured: None, night: Night) -> Finding:
        if night.load.rows or self.allowed:
            return Finding(0, f"{format_count(night.load.rows, 'row')}.")
        return Finding(1, "The export has no rows. If that can be right, set `allow_empty`.")


class Schema(Check):
    """Every column that the project file names is there. Other changes of columns warn."""

    built_in = True
    type = "schema"
    found: tuple[str, ...]
    required: tuple[str, ...]
    previous: tuple[str, ...] | None = None
    problem: str | None = None

    def judge(self, measured: None, night: Night) -> Finding:
        if not (self.found or night.load.rows or self.problem):
            return Finding(0, "There are no rows, and no header.")
        missing = _exclude_names(self.required, [*self.found, LOAD_DATE])
        known = self.found if self.previous is None else (*self.previous, *self.required)
        new = _exclude_names(self.found, known)
        removed = _exclude_names(self.previous or (), [*self.found, *missing])
        groups = {"Missing": missing, "New": new, "Gone": removed}
        listings = {label: format_list(map(format_value, groups[label])) for label in groups}
        sentences = [f"{label}: {listings[label]}." for label in groups if groups[label]]
        if missing and (unused_columns := _exclude_names(self.found, self.required)):
            names = {name.lower(): name for name in sorted(unused_columns)}
            for match in get_close_matches(missing[0].strip().lower(), names, 1, MIN_SIMILARITY):
                name = names[match]
                sentences.append(f"Did you mean `{name}`? If it was renamed, add `aliases`.")
        details = {"missing": missing, "new": new, "gone": removed}
        if missing or self.problem:
            message = " ".join(filter(None, [*sentences, self.problem]))
            return Finding(len(missing) + bool(self.problem), message, details)
        message = " ".join(sentences) or "The columns are as expected."
        return Finding(len(new + removed), message, details, at_most="warn")


class ColumnType(CountingCheck):
    """Every value is exactly of its column's type. One result per column, counting rows."""

    built_in = True
    type = "column_type"
    column: str
    expected: str
    advice: str = ""

    def measure(self, load: Subject) -> Rows | None:
        if self.column not in load.unconverted:
            return None
        raw_column = quote_identifier(get_raw_column_name(self.column))
        return Rows(f"{raw_column} IS NOT NULL", show=(self.column,))

    def judge(self, measured: Counted | None, night: Night) -> Finding:
        finding = super().judge(measured or Counted(0, night.load.rows), night)
        advice = f". {self.advice}" if finding.failures and self.advice else ""
        return replace(finding, message=finding.message + advice)

    def get_default_name(self) -> str:
        return f"{self.column} is {self.expected}"

    def describe_violation(self) -> str:
        return f"not {self.expected}"


class NewKeys(CountingCheck):
    """In `append` mode, no key is already published under another date."""

    built_in = True
    type = "new_keys"
    columns: tuple[str, ...]
    published: str | None = None

    def measure(self, load: Subject) -> Rows | None:
        if self.published is None:
            return None
        published = ReferenceTable(self.published, load.columns)
        is_published = build_membership_condition(load, self.columns, published, self.columns)
        non_blank = load.build_non_blank_condition(*self.columns)
        return Rows(f"{non_blank} AND {is_published}", show=self.columns, joins=True)

    def judge(self, measured: Counted | None, night: Night) -> Finding:
        return super().judge(measured or Counted(0, night.load.rows), night)

    def get_default_name(self) -> str:
        return "new keys"

    def describe_violation(self) -> str:
        return "with a key that another date has published"


class Repeat(Check):
    """The load's rows are not those of another date's published load."""

    built_in = True
    type = "repeat"
    same_as: date | None = None

    def judge(self, measured: None, night: Night) -> Finding:
        if not (self.same_as and night.load.rows):
            return Finding(0, "No other date has published these rows.")
        message = f"The export has the same rows as the load published for {self.same_as}."
        return Finding(1, message, {"date": str(self.same_as)})

    def get_default_name(self) -> str:
        return "not a repeat"


class Group(Check):
    """No other member of the dataset's group is held or missing for the load's date."""

    built_in = True
    type = "group"
    group: str
    problems: dict[str, str]

    def judge(self, measured: None, night: Night) -> Finding:
        return self.build_finding()

    def build_finding(self) -> Finding:
        if not self.problems:
            return Finding(0, f"No other member of {self.group} is held or missing.")
        message = " ".join(
            [f"It is published with the group {self.group}.", *self.problems.values()]
        )
        return Finding(len(self.problems), message, {"members": list(self.problems)})

    def get_default_name(self) -> str:
        return "group"


class Builds(Check):
    """A model's SQL runs."""

    built_in = True
    type = "builds"

    def judge(self, measured: None, night: Night) -> Finding:
        return Finding(0, f"{format_count(night.load.rows, 'row')}.")


def build_grain_checks(
    grain: Sequence[str], user_checks: Sequence[Check], strict: bool
) -> list[Check]:
    """Return the built-in checks of the grain that `user_checks` do not replace.

    With `strict`, only an `error` check with a `fail_above` of 0 is a replacement.
    """
    replaced = {
        _get_check_identity(check)
        for check in user_checks
        if not strict or (check.severity == "error" and not check.get_thresholds()[1].amount)
    }
    return [item for item in list_grain_checks(grain) if _get_check_identity(item) not in replaced]


def is_grain_check(check: Check, grain: Sequence[str]) -> bool:
    if isinstance(check, ColumnType):
        return normalize_name(check.column) in map(normalize_name, grain)
    return _get_check_identity(check) in map(_get_check_identity, list_grain_checks(grain))


def list_grain_checks(grain: Sequence[str]) -> list[Check]:
    not_null_checks: list[Check] = [NotNull(column=column) for column in grain]
    return [*not_null_checks, Unique(columns=tuple(grain))] if grain else []


def _get_check_identity(check: Check) -> tuple[object, ...]:
    return check.type, check.where, frozenset(map(normalize_name, check.get_column_names()))


def build_type_checks(columns: Mapping[str, str], unconverted: Mapping[str, str]) -> list[Check]:
    return [
        ColumnType.model_construct(column=name, expected=expected, advice=unconverted.get(name, ""))
        for name, expected in columns.items()
        if expected != "text" or name in unconverted
    ]


def _exclude_names(names: Sequence[str], excluded_names: Sequence[str]) -> list[str]:
    keys = set(map(normalize_name, excluded_names))
    return [name for key, name in {normalize_name(n): n for n in names}.items() if key not in keys]
