import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightgate.checks.drift import profiling
from nightgate.core.errors import UsageError
from support.synthetic_orders import (
    SUITE,
    generate_orders,
    list_causes,
    load_history,
    map_column,
    rename_region,
    scale_amounts,
    shift_times,
    swap_columns,
    to_csv,
)

CURRENT_ROWS = generate_orders(10)
FAULTS = {
    "doubled": (CURRENT_ROWS * 2, "repeated_rows", None),
    "a few repeats": (CURRENT_ROWS + CURRENT_ROWS[:15], "repeated_rows", None),
    "replayed": (generate_orders(7)[::-1], "replayed_load", None),
    "replayed under a new date": (shift_times(generate_orders(9), days=1), "replayed_load", None),
    "overlapping the last load": (generate_orders(9)[-60:] + CURRENT_ROWS, "replayed_load", None),
    "cut off": (CURRENT_ROWS[:120], "partial_load", None),
    "thinned": (CURRENT_ROWS[::3], "partial_load", None),
    "cents": (scale_amounts(CURRENT_ROWS, 100), "unit_change", "amount"),
    "thousands": (scale_amounts(CURRENT_ROWS, 0.001), "unit_change", "amount"),
    "pounds for kilograms": (scale_amounts(CURRENT_ROWS, 2.2), "unit_change", "amount"),
    "some in cents": (scale_amounts(CURRENT_ROWS, 100, every=6), "unit_change", "amount"),
    "negated": (scale_amounts(CURRENT_ROWS, -1), "sign_flip", "amount"),
    "rounded": (map_column(CURRENT_ROWS, "tax", round), "rounded_values", "tax"),
    "blanked": (map_column(CURRENT_ROWS, "amount", lambda _: "", 5), "blanked_column", "amount"),
    "not a number": (map_column(CURRENT_ROWS, "tax", lambda _: "NaN", 3), "blanked_column", "tax"),
    "zeroed": (map_column(CURRENT_ROWS, "amount", lambda _: 0, 3), "default_value", "amount"),
    "unknown": (
        map_column(CURRENT_ROWS, "region", lambda _: "Unknown", 3),
        "default_value",
        "region",
    ),
    "constant": (map_column(CURRENT_ROWS, "region", lambda _: "East"), "default_value", "region"),
    "capitals": (map_column(CURRENT_ROWS, "region", str.upper), "case_change", "region"),
    "free text in capitals": (map_column(CURRENT_ROWS, "item", str.upper), "case_change", "item"),
    "renamed": (rename_region(CURRENT_ROWS), "renamed_value", "region"),
    "padded": (map_column(CURRENT_ROWS, "region", "{} ".format), "mangled_text", "region"),
    "cut short": (
        map_column(CURRENT_ROWS, "item", lambda s: s[:9].strip()),
        "mangled_text",
        "item",
    ),
    "garbled": (
        map_column(CURRENT_ROWS, "item", lambda text: text.encode().decode("latin-1")),
        "mangled_text",
        "item",
    ),
    "lost zeros": (map_column(CURRENT_ROWS, "postcode", int), "mangled_text", "postcode"),
    "segment": ([r for r in CURRENT_ROWS if r["region"] != "West"], "missing_segment", "region"),
    "swapped numbers": (swap_columns(CURRENT_ROWS, "amount", "tax"), "swapped_columns", "amount"),
    "swapped text": (swap_columns(CURRENT_ROWS, "region", "item"), "swapped_columns", "region"),
    "another zone": (shift_times(CURRENT_ROWS, hours=-4), "time_shift", "placed_at"),
    "another day": (shift_times(CURRENT_ROWS, days=1), "time_shift", "placed_at"),
    "default dates": (
        map_column(CURRENT_ROWS, "placed_at", lambda _: "1970-01-01 00:00:00", 8),
        "time_shift",
        "placed_at",
    ),
    "lost hours": (
        [row for row in CURRENT_ROWS if not 14 <= row["placed_at"].hour < 17],
        "missing_hours",
        "placed_at",
    ),
    "shuffled": (
        [
            row | {"tax": source["tax"]}
            for row, source in zip(CURRENT_ROWS, CURRENT_ROWS[::-1], strict=True)
        ],
        "shuffled_column",
        "tax",
    ),
}
VALID_LOADS = {
    "unchanged": CURRENT_ROWS,
    "fewer rows": generate_orders(10, 250),
    "more rows": generate_orders(10, 800),
    "a price rise": scale_amounts(CURRENT_ROWS, 1.2),
    "one huge order": scale_amounts(CURRENT_ROWS, 500, every=1000),
    "a new region": map_column(CURRENT_ROWS, "region", lambda _: "Islands", 8),
    "daylight saving time": shift_times(CURRENT_ROWS, hours=1),
    "a new column": [row | {"note": "x"} for row in CURRENT_ROWS],
}


@pytest.fixture
def trained_workspace(workspace):
    return load_history(workspace)


def test_drift_fault_is_quarantined_and_diagnosed(trained_workspace):
    results = {}
    for fault, (rows, anomaly_type, column) in FAULTS.items():
        report = trained_workspace.check(to_csv(rows))
        is_diagnosed = (anomaly_type, column) in list_causes(report) and len(report.causes) <= 2
        results[fault] = (
            trained_workspace.find_result(report, "drift").status,
            is_diagnosed or list_causes(report),
        )
    assert results == dict.fromkeys(FAULTS, ("fail", True))


def test_drift_valid_change_is_published(trained_workspace):
    outcomes = {
        name: trained_workspace.check(to_csv(rows)).outcome for name, rows in VALID_LOADS.items()
    }
    assert outcomes == dict.fromkeys(VALID_LOADS, "published")
    assert (
        trained_workspace.get_verdict(trained_workspace.check(to_csv(CURRENT_ROWS)), "drift")
        == "pass"
    )
    assert (
        trained_workspace.get_verdict(
            trained_workspace.check(to_csv(VALID_LOADS["more rows"])), "drift"
        )
        == "warn 1"
    )


def test_drift_over_sixty_loads(workspace):
    for day_number in range(1, 61):
        rows = generate_orders(day_number, 850 if day_number == 27 else 1000)
        rows = rows[:550] if day_number == 20 else rename_region(rows) if day_number >= 35 else rows
        workspace.write_export(day_number, to_csv(rows + rows[:120] if day_number == 48 else rows))
    assert (
        workspace.run_command(
            "init", "d", workspace.directory / "d_{date}.csv", *get_range_arguments(workspace, 14)
        )
        == 0
    )
    reports = dict(enumerate(workspace.run(1, 60), 1))
    quarantined = {
        n: list_causes(report) for n, report in reports.items() if report.outcome != "published"
    }
    region = [("renamed_value", "region")]
    assert quarantined == {
        20: [("partial_load", None)],
        **dict.fromkeys(range(35, 61), region),
        48: [("repeated_rows", None), *region],
    }
    assert "`North` is gone and `Nord` has its share" in reports[35].causes[0].message
    assert reports[48].causes[0].message.startswith("120 rows are copies")


def get_range_arguments(workspace, count):
    return "--from", workspace.get_date(1), "--to", workspace.get_date(count)


def test_drift_without_baseline_is_skipped(workspace):
    load_history(workspace, day_count=2)
    assert workspace.get_verdict(workspace.check(to_csv(CURRENT_ROWS * 2)), "drift") == "skipped"


def test_drift_learns_low_volume_weekday(workspace):
    def generate_small_sundays(day_number):
        return generate_orders(
            day_number, 80 if workspace.get_date(day_number).weekday() == 6 else 400
        )

    load_history(workspace, day_count=17, make_rows=generate_small_sundays)
    assert workspace.check(to_csv(generate_orders(18, 80)), 18).outcome == "published"
    assert workspace.check(to_csv(generate_orders(19, 80)), 19).outcome == "quarantined"


def test_drift_allows_calendar_rollover(workspace):
    def generate_stamped_rows(day_number):
        load_date = workspace.get_date(day_number)
        stamps = {
            "month": f"{load_date:%B}",
            "weekday": f"{load_date:%A}",
            "dom": load_date.day,
            "holiday": day_number // 33,
        }
        return [row | stamps for row in generate_orders(day_number, 60)]

    load_history(workspace, day_count=34, make_rows=generate_stamped_rows)
    assert (
        workspace.get_verdict(workspace.gate.show("d", workspace.get_date(32)), "drift") == "pass"
    )


def test_drift_ignore_applies_to_one_column(workspace):
    ignore = "drift, ignore: [{finding: unit_change, column: Amount}]"
    load_history(workspace, SUITE.replace("drift", ignore))
    assert workspace.check(to_csv(scale_amounts(CURRENT_ROWS, 1000))).outcome == "published"
    scaled_taxes = map_column(CURRENT_ROWS, "tax", lambda tax: tax * 1000)
    assert list_causes(workspace.check(to_csv(scaled_taxes))) == [("unit_change", "tax")]
    workspace.write_suite(SUITE.replace("drift", "drift, ignore: [units]"))
    with pytest.raises(UsageError, match="unit_change"):
        workspace.gate.load_project()


def test_drift_where_filters_rows(workspace):
    load_history(workspace, SUITE.replace("drift", "drift, where: \"region = 'East'\""))
    for region, outcome in (("West", "published"), ("East", "quarantined")):
        rows = [
            scale_amounts([row], 100)[0] if row["region"] == region else row for row in CURRENT_ROWS
        ]
        assert workspace.check(to_csv(rows)).outcome == outcome
    remaining_rows = [row for row in CURRENT_ROWS if row["region"] != "East"]
    assert ("partial_load", None) in list_causes(workspace.check(to_csv(remaining_rows)))


@pytest.mark.parametrize(
    ("change", "inject_fault"),
    [
        (lambda rows: scale_amounts(rows, 100), lambda rows: rows),
        (rename_region, lambda rows: rows),
        (lambda rows: rows[::4], lambda rows: rows[::16]),
    ],
)
def test_drift_after_baseline_reset_still_detects(trained_workspace, change, inject_fault):
    assert trained_workspace.load(10, to_csv(change(CURRENT_ROWS))).outcome == "quarantined"
    assert (
        trained_workspace.run_command(
            "release", "d", trained_workspace.get_date(10), "--reason", "real", "--new-normal"
        )
        == 0
    )
    assert (
        trained_workspace.check(to_csv(inject_fault(generate_orders(11))), 11).outcome
        == "quarantined"
    )
    assert (
        trained_workspace.check(to_csv(change(generate_orders(11)) * 2), 11).outcome
        == "quarantined"
    )
    for day_number in range(11, 16):
        assert (
            trained_workspace.load(day_number, to_csv(change(generate_orders(day_number)))).outcome
            == "published"
        )


def test_drift_warning_does_not_reset_baseline(trained_workspace):
    assert (
        trained_workspace.get_verdict(
            trained_workspace.load(10, to_csv(generate_orders(10, 198))), "drift"
        )
        == "warn 1"
    )
    assert trained_workspace.check(to_csv(generate_orders(11, 130)), 11).outcome == "quarantined"


def generate_stock(day_number):
    return [{"sku": f"S{n}", "units": 50 + n + (day_number + n) // 5} for n in range(200)]


def test_drift_in_snapshot_detects_total_jump(workspace):
    suite = "grain: [sku]\nmode: snapshot\ncolumns: {units: integer}\nchecks: [{type: drift}]"
    load_history(workspace, suite, make_rows=generate_stock)
    assert workspace.check(to_csv(generate_stock(9)[::-1])).outcome == "published"
    rows = map_column(generate_stock(10), "units", lambda units: units * 400, every=1000)
    assert list_causes(workspace.check(to_csv(rows))) == [("outlier", "units")]


def test_drift_detects_doubling_among_natural_duplicates(workspace):
    def generate_clicks(day_number):
        return [
            {"region": row["region"], "n": row["quantity"]}
            for row in generate_orders(day_number, 900)
        ]

    load_history(workspace, "grain: []\nchecks: [{type: drift}]", make_rows=generate_clicks)
    assert workspace.check(to_csv(generate_clicks(10))).outcome == "published"
    assert list_causes(workspace.check(to_csv(generate_clicks(10) * 2))) == [
        ("repeated_rows", None)
    ]


def test_drift_allows_changed_export_time(workspace):
    def generate_stamped_rows(day_number, hour=2):
        return [
            row | {"exported": f"{workspace.get_date(day_number)} {hour:02}:00:07"}
            for row in generate_orders(day_number)
        ]

    load_history(workspace, make_rows=generate_stamped_rows)
    assert workspace.check(to_csv(generate_stamped_rows(10, hour=11))).outcome == "published"


def test_drift_private_values_are_not_quoted_or_stored(workspace):
    load_history(workspace, top="samples: false")
    for fault in ("renamed", "capitals", "segment", "cents", "unknown"):
        rows, anomaly_type, column = FAULTS[fault]
        report = workspace.check(to_csv(rows))
        assert (anomaly_type, column) in list_causes(report)
        output = json.dumps(report.to_dict()).lower()
        assert not any(
            word in output for word in ("north", "nord", "west", "unknown", "total would")
        )
    with closing(sqlite3.connect(workspace.home / "ledger.sqlite")) as ledger:
        stored = [v for (v,) in ledger.execute("SELECT value FROM facts WHERE key LIKE 'Profile%'")]
    assert len(stored) == 9
    assert not any(word in str(stored) for word in ("North", "linen", "A001-"))


def test_drift_detects_faults_in_sampled_load(workspace, monkeypatch):
    monkeypatch.setattr(profiling, "MAX_SAMPLE_ROWS", 400)
    load_history(workspace, make_rows=lambda day_number: generate_orders(day_number, 1500))
    rows = generate_orders(10, 1500)
    assert workspace.get_verdict(workspace.check(to_csv(rows)), "drift") == "pass"
    assert list_causes(workspace.check(to_csv(rows + rows[:300]))) == [("repeated_rows", None)]
    assert list_causes(workspace.check(to_csv(generate_orders(8, 1500)[::-1]))) == [
        ("replayed_load", None)
    ]
    assert list_causes(workspace.check(to_csv(scale_amounts(rows, 100)))) == [
        ("unit_change", "amount")
    ]


def test_drift_with_five_hundred_columns(workspace):
    def generate_wide_rows(day_number):
        return [{f"c{c}": (r * c + day_number) % 89 + 1 for c in range(500)} for r in range(40)]

    load_history(
        workspace, "grain: []\nchecks: [{type: drift}]", day_count=4, make_rows=generate_wide_rows
    )
    broken = map_column(generate_wide_rows(5), "c499", lambda value: value * 1000)
    assert list_causes(workspace.check(to_csv(broken), 5)) == [("unit_change", "c499")]


CELLS = ["", "0", "-1", "1e99", "1e-320", "1e308", "NaN", "-inf", "x", "é ", "07", "9:30", "2.5"]
CELLS += ["0001-01-01 00:00:00", "9999-12-31 23:59:59", "2026-13-45", "2026-01-10", "3"]


@settings(max_examples=5)
@given(st.lists(st.lists(st.sampled_from(CELLS), min_size=1, max_size=3), min_size=24, max_size=24))
def test_drift_with_extreme_values_is_never_broken(create_workspace, pools):
    workspace = create_workspace().write_suite(
        "grain: []\nallow_empty: true\ncolumns: {a: double, b: timestamp}\n"
        "checks: [{type: drift, severity: warn}]"
    )
    for day_number in range(1, 13):
        a, b = pools[day_number - 1], pools[day_number + 11]
        if day_number < 10:
            a = [cell for cell in a if cell[:1] in "0-1N23" and "-1" not in cell[1:]] or ["1"]
            a = [cell for cell in a if ":" not in cell and "-01" not in cell] or ["1"]
        times = [cell for cell in b if len(cell) == 19] or [""]
        rows = [
            f"{a[n % len(a)]},{times[n % len(times)]},{b[n % len(b)]},{day_number}-{n}\n"
            for n in range([0, 1, 30, 30, 30][day_number % 5])
        ]
        report = workspace.load(day_number, f"a,b,{'cd'[day_number % 7 == 0]},e\n" + "".join(rows))
        result = workspace.find_result(report, "drift")
        assert result.status != "broken", result.message


def test_drift_registration_does_not_import_profiler():
    is_imported = "'nightgate.checks.drift.profiling' in sys.modules"
    code = f"import sys, nightgate.checks.causes; sys.exit({is_imported})"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
