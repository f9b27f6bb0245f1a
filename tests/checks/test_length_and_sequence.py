from datetime import date
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightgate import UsageError, judge


def evaluate_check(values, column_type, **check):
    rows = [{"x": value, "group": index % 2} for index, value in enumerate(values)]
    return judge(
        rows, {"columns": {"x": column_type}, "checks": [{"column": "x", **check}]}
    ).checks[-1]


@settings(max_examples=20)
@given(st.lists(st.text("aé😀", max_size=4), min_size=1), st.sampled_from([None, 0, 2]))
def test_length_agrees_with_python(values, most):
    bounds = {"min": 2} if most is None else {"max": most}
    expected = sum(len(v) < 2 if most is None else len(v) > most for v in values if v)
    assert evaluate_check(values, "text", type="length", **bounds).failures == expected


@settings(max_examples=20)
@given(st.lists(st.none() | st.integers(-4, 4) | st.just(2**63 - 1), min_size=1), st.booleans())
def test_sequence_agrees_with_python(values, grouped):
    groups = [values[::2], values[1::2]] if grouped else [values]
    expected = sum(b - a != 1 for group in groups for a, b in pairwise(sorted(set(group) - {None})))
    actual = evaluate_check(values, "integer", type="sequence", by=["group"] * grouped)
    assert (actual.failures, actual.status) == (expected, "fail" if expected else "pass")


def test_sequence_hides_gap_of_private_column():
    days = [date(2026, 1, day) for day in (1, 8, 22)]
    message = evaluate_check(days, "date", type="sequence", step=7).message
    assert message == "1 gap in x: 2026-01-08 to 2026-01-22"
    assert (
        evaluate_check(days, {"type": "date", "private": True}, type="sequence").message
        == "2 gaps in x"
    )
    assert evaluate_check(["1"], "text", type="sequence").status == "broken"


def test_length_rejects_fractional_bound():
    with pytest.raises(UsageError, match="counts of characters"):
        evaluate_check(["a"], "text", type="length", max=1.5)
