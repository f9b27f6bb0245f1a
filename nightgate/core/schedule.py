"""Load dates, and the schedule on which a dataset's exports are due."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta, tzinfo
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, WithJsonSchema, field_validator

from nightgate.core.errors import UsageError
from nightgate.core.settings import Duration, Names, Settings, suggest_name

DAY = timedelta(days=1)
WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")


class InvalidDateError(UsageError):
    """A load date is malformed or in the future."""


def parse_date(value: object) -> date:
    """Convert a date, datetime or ISO string to a date, or raise `UsageError`."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = datetime.fromisoformat(value.strip())
    # pandas.NaT is a datetime instance, but the date constructor raises TypeError for it.
    with suppress(TypeError):
        if isinstance(value, date):
            return date(value.year, value.month, value.day)
    raise InvalidDateError(f"`date` is {value!r}. Expected a date, or text such as '2026-01-31'.")


def get_max_date(now: datetime, zone: tzinfo) -> date:
    """Return the latest loadable date: tomorrow, which is today for a source further east."""
    return now.astimezone(zone).date() + DAY


def reject_future_date(day: date, now: datetime, zone: tzinfo) -> None:
    if day > (max_date := get_max_date(now, zone)):
        raise InvalidDateError(
            f"The date {day} is more than one day after today ({max_date - DAY}). "
            "Check its year, and the system clock."
        )


def iter_dates(first: date, last: date) -> Iterator[date]:
    return (first + DAY * offset for offset in range((last - first).days + 1))


def _parse_time(value: Any) -> Any:
    match = re.fullmatch(r"([01]?\d|2[0-3]):([0-5]\d)(:00)?", str(value).strip())
    if not match:
        raise ValueError('expected a time on the 24-hour clock, such as "02:00"')
    return time(int(match[1]), int(match[2]))


class Schedule(Settings):
    due: Annotated[time, BeforeValidator(_parse_time), WithJsonSchema({"type": "string"})] = Field(
        time(), description="When the export is due, on its date plus `lag_days`."
    )
    lag_days: int = Field(0, ge=0, le=366, description="1 if a file is named for the day before.")
    wait: Duration = Field(timedelta(), description="How long after `due` to wait for the export.")
    expected: Names = Field(WEEKDAYS, description="The weekdays of the dates that have an export.")
    catch_up_days: int = Field(7, ge=0, description="How far back a run tries missed dates.")
    restate_days: int = Field(0, ge=0, description="For how many nights a date is provisional.")
    stale_after: Duration = Field(
        timedelta(hours=1), description="How long after `due` and `wait` a table counts as stale."
    )

    @field_validator("expected")
    @classmethod
    def _expand_weekdays(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        aliases = {day[:length]: [day] for day in WEEKDAYS for length in (3, len(day))}
        aliases["weekdays"] = list(WEEKDAYS[:5])
        for name in names or ("nothing",):
            if name.lower() not in aliases:
                raise ValueError(f"`{name}` is not a weekday. {suggest_name(name, aliases)}")
        return tuple(day for name in names for day in aliases[name.lower()])

    def is_expected(self, day: date) -> bool:
        return WEEKDAYS[day.weekday()] in self.expected

    def get_due_time(self, day: date, zone: tzinfo) -> datetime:
        return datetime.combine(day + DAY * self.lag_days, self.due, zone)

    def get_wait_deadline(self, day: date, zone: tzinfo) -> datetime:
        """Return the due time of `day` plus `wait`."""
        deadline = self.get_due_time(day, zone).timestamp() + self.wait.total_seconds()
        return datetime.fromtimestamp(deadline, zone)

    def get_latest_due_date(self, now: datetime, zone: tzinfo) -> date:
        day, timestamp = now.astimezone(zone).date() - DAY * self.lag_days, now.timestamp()
        while not self.is_expected(day) or self.get_due_time(day, zone).timestamp() > timestamp:
            day -= DAY
        return day

    def get_next_expected_date(self, day: date) -> date:
        return next(filter(self.is_expected, iter_dates(day + DAY, day + DAY * len(WEEKDAYS))))

    def get_age_days(self, day: date, now: datetime, zone: tzinfo) -> int:
        """Return the number of days from `day` to the latest due date."""
        return max((self.get_latest_due_date(now, zone) - day).days, 0)

    def is_provisional(self, age: int) -> bool:
        return age < self.restate_days
