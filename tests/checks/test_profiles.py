"""The stored form of drift profiles and anomalies, which existing stores depend on."""

import json
from datetime import date

import duckdb
import pytest

from nightgate.checks.drift.anomaly import Anomaly
from nightgate.checks.drift.profiles import LoadProfile
from nightgate.checks.drift.profiling import ProfileMeasure

COUNTS = {"filled": 9, "distinct": 2, "top": {"1": 7, "2": 2}}
TEXT = {"shapes": {}, "length": 1.5, "longest": [2, 4]}
NUMBERS = {"nonzero": 8, "not_finite": 1, "sizes": [0.3] * 8, "negative": 3, "fractional": 4}
HOURS = {"hours": [0] * 23 + [9], "moments": 5}
COLUMNS = {
    "blank": {"filled": 0, "distinct": 0, "top": {}},
    "zeros": COUNTS | {"nonzero": 0, "not_finite": 0},
    "private": COUNTS | NUMBERS | {"total": None},
    "numeric_text": COUNTS | TEXT | NUMBERS | {"total": 7.5, "tie": [0.9, "date"]},
    "date": COUNTS | {"days": 0.0},
    "time_text": COUNTS | TEXT | HOURS,
}
ROWS = {"rows": 10, "seen": 9, "distinct": 6, "repeated": 2, "odd": 5, "pairs": 1, "copies": 9}
ROWS |= {"clumping": 1.889, "sketch": "AACAPw==", "undated_sketch": "AAAAQA=="}


@pytest.mark.parametrize(
    "stored",
    [
        {"rows": 0, "seen": 0, "columns": {}},
        ROWS | {"columns": COLUMNS},
        ROWS | {"far_apart": 0, "columns": COLUMNS},
    ],
)
def test_profile_round_trip_matches_format_1(stored):
    profile = LoadProfile.from_dict(date(2026, 1, 1), stored)
    assert json.dumps(profile.to_dict()) == json.dumps(stored)


def test_profile_storage_key_matches_format_1():
    expected = f"Profile(where='x > 1', private=('email',)) 3 {duckdb.__version__}"
    assert ProfileMeasure("x > 1", ("email",)).storage_key == expected


def test_anomaly_round_trip_matches_format_1():
    anomaly = Anomaly("swapped_columns", "x", "Text.", False, 0.5, "y", is_indirect=True)
    stored = {"kind": "swapped_columns", "column": "x", "message": "Text.", "holds": False}
    stored |= {"size": 0.5, "other": "y", "of_mix": True}
    assert (anomaly.to_dict(), Anomaly.from_dict(stored)) == (stored, anomaly)
