"""Parsing and casting of dates and timestamps. An ambiguous value becomes null."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from nightgate.core import datetime_formats, zone_names
from nightgate.ingest.conversion import arrays, timezones
from nightgate.ingest.conversion import compute as pc
from nightgate.ingest.conversion.arrays import Integers, Mask
from nightgate.ingest.conversion.timezones import DAY, SECOND

MIN_PREFILTER_ROWS = 10_000
MONTHS_PER_YEAR = HOURS_PER_HALF_DAY = 12
HOURS_PER_DAY, MINUTES_PER_HOUR, SECONDS_PER_MINUTE = 24, 60, 60

NAIVE_TYPE, UTC_TYPE = pa.timestamp("us"), pa.timestamp("us", "UTC")
ORDER_HINT = 'The day and the month could be either way round: add `format`, such as "%d/%m/%Y".'
CONFLICT_HINT = "Two entries of `format` read a value differently: keep one."
HAS_TIME_HINT = "Some values have a time of day: declare the column as timestamp."
PRECISION_HINT = (
    "Some times are finer than a microsecond: round them, or declare the column as text."
)
TRANSITION_HINT = (
    "A clock change repeats or skips some of these times: export them with an offset, or declare "
    "the column as timestamp."
)


class Times(NamedTuple):
    """Wall-clock times and their optional UTC offsets, in microseconds."""

    clock: Integers
    offset: Integers
    has_offset: Mask
    valid: Mask


def read_times(
    text: pa.Array, data_type: pa.DataType, formats: Sequence[str], timezone: str, hints: set[str]
) -> pa.Array:
    """Parse `text` as `data_type`, with null for each value that does not convert exactly."""
    # ISO 8601 is always accepted, unless a declared format has the order year, day, month.
    accepts_iso = not any(re.search("%Y.*%-?[de].*%-?m", time_format) for time_format in formats)
    if accepts_iso:
        is_date = data_type == pa.date32()
        for iso_type in (data_type, NAIVE_TYPE) if is_date else (NAIVE_TYPE, UTC_TYPE):
            if (values := arrays.try_cast(text, iso_type)) is not None:
                return cast_times(values, data_type, timezone, hints)
    declared = [datetime_formats.translate_format(time_format) for time_format in formats]
    fallbacks = [datetime_formats.YEAR_FIRST_REGEX] if accepts_iso else []
    fallbacks += datetime_formats.MONTH_NAME_REGEXES
    fallbacks += [] if formats else datetime_formats.NUMERIC_REGEXES

    def parse_values(distinct: pa.Array) -> pa.Array:
        trimmed = pc.utf8_trim_whitespace(distinct)
        times = _parse_times(trimmed, declared, fallbacks, timezone, hints)
        return _build_array(times, data_type, timezone, hints)

    if len(text) < MIN_PREFILTER_ROWS:
        return arrays.map_distinct(text, parse_values)
    # Prefilter in one pass, so that unparseable values are not matched against each format.
    any_format = re.sub(r"\(\?P<\w+>", "(?:", "|".join(declared + fallbacks))
    is_candidate = arrays.match_regex(text, rf"(?i)[\s\pZ]*(?:{any_format})[\s\pZ]*")
    return arrays.convert_where(text, is_candidate, parse_values)


def cast_times(
    values: pa.Array, data_type: pa.DataType, timezone: str, hints: set[str]
) -> pa.Array:
    """Cast any Arrow date or timestamp array to `data_type`."""
    is_date = values.type == pa.date32()
    ticks = arrays.to_numpy(values, np.int32 if is_date else np.int64)
    unit = "d" if is_date else getattr(values.type, "unit", "ms")
    size = {"d": DAY, "s": SECOND, "ms": 1000}.get(unit, 1)
    minimum, maximum = timezones.MIN_TIME // size, timezones.MAX_TIME // size
    is_same_type = values.type == data_type
    if is_same_type and minimum <= ticks.min(initial=0) <= ticks.max(initial=0) <= maximum:
        return values
    valid = arrays.get_validity_mask(values)
    if unit == "ns":
        ticks, remainder = np.divmod(ticks, 1000)
        valid = _reject_rows(valid, remainder != 0, PRECISION_HINT, hints)
    valid &= (minimum <= ticks) & (ticks <= maximum)
    clock = np.where(valid, ticks, ticks[valid.argmax()] if valid.any() else 0) * np.int64(size)
    is_instant = bool(getattr(values.type, "tz", None))
    if is_instant and data_type == pa.date32():
        clock = timezones.to_clock(clock, timezone)
    times = Times(clock, np.zeros_like(clock), np.full(len(clock), is_instant), valid)
    return _build_array(times, data_type, timezone, hints)


def _reject_rows(valid: Mask, rejected: Mask, hint: str, hints: set[str]) -> Mask:
    if (valid & rejected).any():
        hints.add(hint)
    return valid & ~rejected


def _build_array(times: Times, data_type: pa.DataType, timezone: str, hints: set[str]) -> pa.Array:
    if data_type == pa.date32():
        days, remainder = np.divmod(times.clock, DAY)
        valid = _reject_rows(times.valid, remainder != 0, HAS_TIME_HINT, hints)
        return arrays.from_numpy(days.astype(np.int32), data_type, valid)
    values, valid = times.clock - times.offset, times.valid.copy()
    if data_type == NAIVE_TYPE:
        values[times.has_offset] = timezones.to_clock(values[times.has_offset], timezone)
    else:
        local, is_unique = ~times.has_offset, np.ones_like(valid)
        values[local], is_unique[local] = timezones.to_instants(values[local], timezone)
        valid = _reject_rows(valid, ~is_unique, TRANSITION_HINT, hints)
    valid &= (values >= timezones.MIN_TIME) & (values <= timezones.MAX_TIME)
    return arrays.from_numpy(values, data_type, valid)


def _parse_times(
    text: pa.Array, declared: list[str], fallbacks: list[str], timezone: str, hints: set[str]
) -> Times:
    size = len(text)
    times = Times(*(np.zeros(size, dtype) for dtype in (np.int64, np.int64, bool, bool)))
    conflicts = np.zeros(size, bool)
    for regex in declared + fallbacks:
        # Apply each declared format to every value, to detect formats that conflict.
        pending = np.ones(size, bool) if regex in declared else ~times.valid
        if not pending.any():
            break
        fields = pc.extract_regex(arrays.filter_rows(text, pending), f"(?i)^(?:{regex})$")
        if fields.null_count == len(fields):
            continue
        parsed = _build_times(matches := fields.drop_null(), hints)
        if "zone_name" in fields.type.names:
            zone_name = matches.field("zone_name")[0].as_py()
            parsed = _apply_zone_name(parsed, zone_name, timezone, hints)
        rows = np.flatnonzero(pending)[arrays.get_validity_mask(fields)][parsed.valid]
        conflicts[rows] |= times.valid[rows] & (times.clock[rows] != parsed.clock[parsed.valid])
        for target, source in zip(times, parsed, strict=True):
            target[rows] = source[parsed.valid]
    return times._replace(valid=_reject_rows(times.valid, conflicts, CONFLICT_HINT, hints))


def _apply_zone_name(times: Times, name: str, timezone: str, hints: set[str]) -> Times:
    """Apply the zone `name`, a literal of the format, to all `times`."""
    if (hours := zone_names.OFFSET_HOURS.get(name.upper())) is not None:
        offset = np.full_like(times.offset, hours * 3600 * SECOND)
        return times._replace(offset=offset, has_offset=np.ones_like(times.valid))
    if zone_names.is_name_of_timezone(name, timezone):
        return times
    hint = zone_names.UNRESOLVED_ZONE.format(name=name)
    return times._replace(valid=_reject_rows(times.valid, times.valid, hint, hints))


def _build_times(fields: pa.StructArray, hints: set[str]) -> Times:
    text = dict(zip(fields.type.names, fields.flatten(), strict=True))
    size = len(fields)

    def get_field(name: str, default: int = 0) -> Integers:
        return _parse_integers(text[name]) if name in text else np.full(size, default)

    year, month, day = get_field("year", 1970), get_field("month", 1), get_field("day", 1)
    hour, minute, second = get_field("hour"), get_field("minute"), get_field("second")
    valid = _is_valid_time(hour, minute, second)
    if "short_year" in text:
        year = (get_field("short_year") + 31) % 100 + 1969
    if "month_name" in text:
        short = pc.utf8_lower(pc.utf8_slice_codeunits(text["month_name"], 0, 3))
        index = pc.index_in(short, value_set=arrays.from_strings(datetime_formats.MONTHS))
        month = (arrays.to_numpy(index, np.int32) + np.int64(1)) * arrays.get_validity_mask(index)
    if "first" in text:
        left, right = get_field("first"), get_field("next")
        month, day = np.minimum(left, right), np.maximum(left, right)
        is_ambiguous = (month > 0) & (month < day) & (day <= MONTHS_PER_YEAR)
        valid = _reject_rows(valid, is_ambiguous, ORDER_HINT, hints)
    if "half" in text:
        has_half = arrays.match_regex(text["half"], ".")
        valid &= ~has_half | ((hour >= 1) & (hour <= HOURS_PER_HALF_DAY))
        hour = np.where(has_half, hour % 12 + 12 * arrays.match_regex(text["half"], "[pP]"), hour)
    months, span = (year - 1970) * 12 + month - 1, 1
    if "day_of_year" in text:
        months, day, span = (year - 1970) * 12, get_field("day_of_year"), 12
    days = _get_month_starts(months) + day - 1
    valid &= (year > 0) & (month > 0) & (month <= MONTHS_PER_YEAR) & (day > 0)
    valid &= days < _get_month_starts(months + span)
    clock = days * DAY + (hour * 3600 + minute * 60 + second + get_field("epoch")) * SECOND
    if "fraction" in text:
        fraction = text["fraction"]
        clock += _parse_integers(pc.utf8_rpad(pc.utf8_slice_codeunits(fraction, 0, 6), 6, "0"))
        is_exact = arrays.match_regex(fraction, r"\d{0,6}0*")
        valid = _reject_rows(valid, ~is_exact, PRECISION_HINT, hints)
    offset, has_offset = np.zeros(size, np.int64), np.full(size, "epoch" in text)
    if "zone" in text and (has_offset := arrays.match_regex(text["zone"], ".+")).any():
        padded = pc.replace_substring_regex(text["zone"], r"[+-](\d(?::?\d\d)?)$", r"0\1")
        padded = pc.utf8_rpad(pc.replace_substring_regex(padded, r"\D", ""), 6, "0")
        digits = _parse_integers(padded)
        # Local mean time has an offset with seconds, such as +00:09:21 in Paris until 1911.
        hours, minutes, seconds = digits // 10_000, digits // 100 % 100, digits % 100
        valid &= _is_valid_time(hours, minutes, seconds)
        sign = np.where(arrays.match_regex(text["zone"], ".*-.*"), -1, 1)
        offset = sign * (hours * 3600 + minutes * 60 + seconds) * SECOND
    return Times(clock, offset, has_offset | ("epoch" in text), valid)


def _is_valid_time(hour: Integers, minute: Integers, second: Integers) -> Mask:
    return (hour < HOURS_PER_DAY) & (minute < MINUTES_PER_HOUR) & (second < SECONDS_PER_MINUTE)


def _parse_integers(digits: pa.Array) -> Integers:
    return arrays.to_numpy(pc.ascii_lpad(digits, 1, "0").cast(pa.int64()))


def _get_month_starts(months: Integers) -> Integers:
    return months.astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)
