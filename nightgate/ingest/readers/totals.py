"""Finds total and subtotal rows: those with a label, and numbers that are sums of other rows."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nightgate.ingest.conversion import arrays
from nightgate.ingest.conversion import compute as pc
from nightgate.ingest.conversion.arrays import Integers, Mask
from nightgate.ingest.conversion.numbers import Marks, read_numbers
from nightgate.ingest.readers.header_detection import Row, list_nonblank
from nightgate.ingest.readers.missing_header import NUMERIC_CELL
from nightgate.ingest.readers.search import find_candidate_rows, take_rows

type Floats = NDArray[np.float64]

TOTAL_ROW = "looks like a row of totals. Set `totals` to skip, or to keep if it is data"
TOTAL_WORD = (
    r"(?:(?:grand|sub)[ _-]?)?tot(?:als?|ale|ales|aal|aux|alt)|(?:zwischen|gesamt)?summe"
    r"|(?:ins)?gesamt(?:ergebnis)?|sum|sum+a"
)
NEEDLES = (b"tot", b"sum", b"samt")
LABEL = rf"(?is)(?:.*[^\pL])?(?:{TOTAL_WORD})(?:[^\pL].*)?"
BARE_LABEL = re.compile(rf"\W*(?:{TOTAL_WORD})\W*", re.IGNORECASE)
UNAMBIGUOUS_LABEL = re.compile(r"(?:grand|sub)[ _-]?totals?:?|totals?:", re.IGNORECASE)
# Searched for in the first and last rows only.
EDGE_LABEL = re.compile(
    r"\W*(?:all\b.*|overall|alle|somme|soma|razem|ogółem|yhteensä|celkem|spolu|összesen|ukupno"
    r"|(?:genel )?toplam|i ?alt|jumlah|tổng(?: cộng)?|σύνολο|(?:общий )?итого?|всего|разом|усього"
    r"|المجموع|الإجمالي|סה.כ|รวม|कुल|合計|合计|总计|總計|総計|計|합계|총계|총합계)\W*",
    re.IGNORECASE,
)
# An integer below this is often a sum by coincidence, as the ID 3 is after 1 and 2.
MIN_DISTINCTIVE_SUM = 10
MAX_UNMATCHED_CANDIDATES, MAX_GROUP_DEPTH = 1000, 64
MAX_MAGNITUDE = 1e200  # excludes infinities, and values whose sum would overflow
ROUNDING_PER_TERM, MAX_RELATIVE_ROUNDING, FLOAT_TOLERANCE = 0.005, 0.001, 1e-11


class CandidateSums(NamedTuple):
    """The arrays have one row per candidate, and one column per numeric column."""

    values: Floats
    """NaN where the cell is not a number."""
    sums: Floats
    """Of the rows between the previous candidate and this one. An extra row has the remainder."""
    counts: Floats
    """The number of nonzero terms in each of `sums`."""


def find_labeled_rows(column: pa.Array) -> Integers:
    """Return the indices of the cells that contain a word such as Total."""
    rows = find_candidate_rows(column, NEEDLES)
    return rows[arrays.match_regex(take_rows(column, rows), LABEL)] if len(rows) else rows


def is_edge_candidate(row: Row, neighbors: Sequence[Row]) -> bool:
    """Return whether a first or last row has numbers, and a label or a blank first cell."""
    return any(map(NUMERIC_CELL.fullmatch, list_nonblank(row))) and has_edge_label(row, neighbors)


def has_edge_label(row: Row, neighbors: Sequence[Row]) -> bool:
    """Return whether a first or last row has an `EDGE_LABEL`, or alone has a blank first cell."""
    if any(map(EDGE_LABEL.fullmatch, list_nonblank(row))):
        return True
    return not row[0].strip() and all(neighbor[0].strip() for neighbor in neighbors)


def is_total_by_label(row: Row, neighbors: Sequence[Row]) -> bool:
    """Return whether the label of a first or last row cannot be a value of its column."""
    if not (numbers := [*filter(NUMERIC_CELL.fullmatch, list_nonblank(row))]):
        return False
    index, label = next((index, cell.strip()) for index, cell in enumerate(row) if cell.strip())
    if not neighbors:  # the total of an empty report
        return bool(BARE_LABEL.fullmatch(label)) and not re.search(r"[1-9]", "".join(numbers))
    is_numeric_column = all(NUMERIC_CELL.fullmatch(other[index].strip()) for other in neighbors)
    is_misplaced = is_numeric_column and BARE_LABEL.fullmatch(label)
    return bool(is_misplaced or UNAMBIGUOUS_LABEL.fullmatch(label))


def measure_candidates(
    batches: Iterable[tuple[list[pa.Array], Integers]], candidates: Integers, decimal_mark: str
) -> CandidateSums:
    """Sum the rows between `candidates`, which are sorted row numbers.

    `batches` are pairs of text columns and their row numbers.
    """
    measured = None
    for columns, row_numbers in batches:
        if measured is None:
            shape = (len(candidates) + 1, len(columns))
            measured = CandidateSums(np.full(shape, np.nan)[1:], np.zeros(shape), np.zeros(shape))
        segments = candidates.searchsorted(row_numbers)
        is_candidate = candidates.take(segments, mode="clip") == row_numbers
        for index, column in enumerate(columns):
            values = _parse_numbers(column, decimal_mark)
            measured.values[segments[is_candidate], index] = values[is_candidate]
            terms = np.where(is_candidate, 0, np.nan_to_num(values))
            measured.sums[:, index] += np.bincount(segments, terms, len(measured.sums))
            measured.counts[:, index] += np.bincount(segments, terms != 0, len(measured.sums))
    assert measured is not None
    return measured


def _parse_numbers(column: pa.Array, decimal_mark: str) -> Floats:
    def parse_distinct(text: pa.Array) -> pa.Array:
        text = pc.replace_substring_regex(text, r"[\p{Sc}%)]", "")
        text = pc.replace_substring(text, "(", "-")
        marks = (Marks(mark, "stated") for mark in sorted(".,", key=decimal_mark.__ne__))
        return pc.coalesce(*(read_numbers(text, pa.float64(), mark, set()) for mark in marks))

    parsed = arrays.try_cast(column, pa.float64()) if decimal_mark == "." else None
    if parsed is None:
        parsed = arrays.map_distinct(column, parse_distinct)
    values = arrays.to_numpy(parsed, np.float64)
    is_valid = arrays.get_validity_mask(parsed) & (np.abs(values) < MAX_MAGNITUDE)
    return np.where(is_valid, values, np.nan)


def match_totals(measured: CandidateSums) -> Mask:
    """Return which candidates are sums of adjacent rows or of all rows, alone or together."""
    reversed_figures = CandidateSums(*(array[::-1] for array in measured))
    below, above = _match_subtotals(measured), _match_subtotals(reversed_figures)[::-1]
    is_total = below if below.sum() >= above.sum() else above
    values, data_sum, data_count = measured.values, measured.sums.sum(0), measured.counts.sum(0)
    is_total |= _is_sum(values, data_sum, data_count)
    # The remaining candidates may be data, and so terms of a grand total.
    terms = np.nan_to_num(values) * ~is_total[:, None]
    other_counts = data_count + (terms != 0).sum(0) - (terms != 0)
    is_total |= _is_sum(values, data_sum + terms.sum(0) - terms, other_counts)
    # Subtotals that are sorted away from their groups still add up to the data.
    if (~is_total).sum() > 1 and _is_sum(_sum_columns(values[~is_total]), data_sum, data_count):
        is_total[:] = True
    return is_total


def match_grand_totals(measured: CandidateSums, other_files: Sequence[CandidateSums]) -> Mask:
    """Return which candidates are sums over their own file and `other_files`."""
    sums = sum(file.sums.sum(0) for file in (measured, *other_files))
    counts = sum(file.counts.sum(0) for file in (measured, *other_files))
    return _is_sum(measured.values, np.asarray(sums), np.asarray(counts))


def is_last_above_mean(measured: CandidateSums) -> bool:
    """Return whether the last candidate could be an average, or a sum with omitted rows."""
    counts = measured.counts.sum(0)
    means = measured.sums.sum(0) / np.maximum(counts, 1)
    is_above = (counts > 0) & (measured.values[-1] >= means - ROUNDING_PER_TERM)
    return bool(is_above.any() or not np.nansum(measured.values[-1]))


def _sum_columns(values: Floats) -> Floats:
    return np.where(np.isnan(values).all(0), np.nan, np.nansum(values, 0))


def _match_subtotals(measured: CandidateSums) -> Mask:
    """Match each candidate against the rows above it, back to each open group's start."""
    is_total = np.zeros(len(measured.values), bool)
    running = np.zeros((2, measured.values.shape[1]))  # the sums and their term counts
    group_starts, previous = [running], running
    sum_count = unmatched_count = 0
    for index, values in enumerate(measured.values):
        running = running + np.stack([measured.sums[index], measured.counts[index]])
        # Nested groups start at the top of the stack, or at its bottom.
        depths = [*range(len(group_starts) - 1, 0, -1)[:MAX_GROUP_DEPTH], 0]
        starts = np.stack([*(group_starts[depth] for depth in depths), previous])
        sums, counts = (running - starts).swapaxes(0, 1)
        if (matches := _is_sum(values, sums, counts)).any():
            sum_count += 1
            del group_starts[[*depths, len(group_starts)][matches.argmax()] + 1 :]
        if matches.any() or _is_copy(values, sums[0], counts[0]):
            is_total[index] = True
            group_starts.append(running)
        else:
            unmatched_count += 1
            if unmatched_count > MAX_UNMATCHED_CANDIDATES + 2 * sum_count:
                break
            terms = np.nan_to_num(values)
            running = running + np.stack([terms, terms != 0])
        previous = running
    # A frequent label matches a few times by coincidence.
    is_consistent = sum_count > 0 and 2 * sum_count >= unmatched_count
    covers_table = not unmatched_count and not measured.counts[-1].any()
    return is_total & (is_consistent or covers_table)


def _is_sum(values: Floats, sums: Floats, counts: Floats) -> Mask:
    """Compare along the last axis. Other columns may be averages if one sum is distinctive."""
    is_fraction = (values % 1 != 0) | (sums % 1 != 0)
    rounding = np.minimum(ROUNDING_PER_TERM * (counts + 1), MAX_RELATIVE_ROUNDING * np.abs(values))
    tolerance = np.where(is_fraction, rounding, 0) + FLOAT_TOLERANCE * np.abs(values)
    is_equal = np.abs(values - sums) <= tolerance
    is_match = is_equal & (counts > 1) & (values != 0)
    is_distinctive = is_fraction | (np.abs(values) >= MIN_DISTINCTIVE_SUM)
    is_unanimous = (is_equal | np.isnan(values)).all(-1, keepdims=True)
    return np.asarray((is_match & (is_distinctive | is_unanimous)).any(-1))


def _is_copy(values: Floats, sums: Floats, counts: Floats) -> bool:
    """Return whether `values` are the subtotal of a group of one row."""
    is_number = ~np.isnan(values)
    return bool(counts[is_number].any() and np.allclose(values[is_number], sums[is_number], 1e-9))
