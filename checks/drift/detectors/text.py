"""Detectors of changes in text: case, whitespace, encoding and length."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from nightgate.checks.drift.anomaly import Anomaly, AnomalyType
from nightgate.checks.drift.comparison import (
    MIN_AFFECTED_ROWS,
    Comparison,
    Detector,
    collect_labels,
    is_load_stamp,
)
from nightgate.checks.drift.labels import is_private_label, normalize_label, quote_label
from nightgate.checks.drift.statistics import Margin, format_percent

SHAPES: dict[str, tuple[AnomalyType, str]] = {
    "upper": ("case_change", "is in capitals"),
    "lower": ("case_change", "is in lower case"),
    "padded": ("mangled_text", "has spaces around it"),
    "garbled": ("mangled_text", "has the marks of a wrong encoding"),
    "zero_led": ("mangled_text", "starts with a zero"),
    "digits": ("mangled_text", "has digits"),
}


@dataclass(frozen=True)
class VariantDetector(Detector):
    """Detects new values that differ from known ones only in case, whitespace or punctuation."""

    recent_loads: int = 7
    min_share: float = 0.03
    min_free_text_share: float = 0.15  # Applies where the baseline already has variants.

    def detect(self, comparison: Comparison) -> Iterator[Anomaly]:
        column, current = comparison.column, comparison.current
        if not current.is_text:
            return
        baseline = comparison.get_baseline("case_change", "is_text")
        known = collect_labels(baseline)
        if not (new_labels := [label for label in current.top_counts if label not in known]):
            return
        totals: Counter[str] = Counter()
        for past in baseline[-self.recent_loads :]:
            totals.update(past.top_counts)
        canonical = {normalize_label(label): label for label, _ in reversed(totals.most_common())}
        variants = [label for label in new_labels if normalize_label(label) in canonical]
        row_count = sum(current.top_counts[label] for label in variants)
        is_free_text = len(set(map(normalize_label, known))) < len(known)
        min_share = self.min_free_text_share if is_free_text else self.min_share
        if row_count >= max(MIN_AFFECTED_ROWS, min_share * current.filled_count):
            new, share = variants[0], row_count / current.filled_count
            old = canonical[normalize_label(new)]
            is_case = is_private_label(new) or new.casefold() == old.casefold()
            message = (
                f"{column} is spelt differently in {format_percent(share)} of rows: "
                f"{quote_label(new)} for {quote_label(old)}. "
                "Filters and groups on the usual spelling would miss them."
            )
            yield Anomaly(
                "case_change" if is_case else "mangled_text", column, message, True, share
            )


@dataclass(frozen=True)
class ShapeDetector(Detector):
    """Detects a change in one of `SHAPES`, or else truncation. It needs no frequent values."""

    min_corrupt_share: float = 0.02
    change_margin: Margin = (0.3, 7)
    disappearance_margin: Margin = (0.05, 6)
    max_categorical_values: int = 20  # With so few, a shape can disappear along with one value.
    min_truncation_rows: int = 3 * MIN_AFFECTED_ROWS
    min_truncated_share: float = 0.25
    min_length_drop_share: float = 0.03

    def detect(self, comparison: Comparison) -> Iterator[Anomaly]:
        if comparison.current.is_text:
            changes = filter(None, (self._find_change(comparison, shape) for shape in SHAPES))
            if anomaly := next(changes, None) or self._find_truncation(comparison):
                yield anomaly

    def _find_change(self, comparison: Comparison, shape: str) -> Anomaly | None:
        column, current = comparison.column, comparison.current
        anomaly_type, description = SHAPES[shape]
        baseline = comparison.get_baseline(anomaly_type, "is_text")
        if not baseline or shape not in {*current.shape_counts, *baseline[-1].shape_counts}:
            return None
        shares = comparison.compute_proportion(baseline, lambda c: c.shape_counts.get(shape, 0))
        is_corrupt = shape in ("padded", "garbled") and not max(shares.baseline)
        if is_corrupt:
            row_count = shares.current * shares.sample_size
            has_changed = (
                shares.current >= self.min_corrupt_share and row_count >= MIN_AFFECTED_ROWS
            )
        else:
            is_absent = not shares.current and current.distinct_count > self.max_categorical_values
            has_changed = not is_load_stamp(baseline) and (
                shares.has_risen(self.change_margin)
                or shares.has_fallen(self.disappearance_margin if is_absent else self.change_margin)
            )
        if not has_changed:
            return None
        message = f"{column} {description} in {shares}. Joins and filters on it would miss rows."
        is_blocking, share = is_corrupt or comparison.is_mature, abs(shares.current - shares.median)
        return Anomaly(
            anomaly_type, column, message, is_blocking, share, is_indirect=not is_corrupt
        )

    def _find_truncation(self, comparison: Comparison) -> Anomaly | None:
        column, current = comparison.column, comparison.current
        baseline = comparison.get_baseline("mangled_text", "is_text")
        if (
            not baseline
            or is_load_stamp(baseline)
            or current.filled_count < self.min_truncation_rows
        ):
            return None
        # Truncation concentrates values at the new maximum length, and lowers the mean.
        lengths = [past.mean_length for past in baseline]
        min_drop = (max(lengths) - min(lengths)) / 2 + self.min_length_drop_share * min(lengths)
        share = current.max_length_count / current.filled_count
        if (
            current.max_length >= min(past.max_length for past in baseline)
            or share < self.min_truncated_share
            or current.mean_length >= min(lengths) - min_drop
        ):
            return None
        message = (
            f"No {column} is over {current.max_length} characters, "
            f"and {format_percent(share)} have just that: cut short?"
        )
        return Anomaly(
            "mangled_text", column, message, comparison.is_mature, share, is_indirect=True
        )
