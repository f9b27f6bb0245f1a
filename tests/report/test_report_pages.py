"""The report's content, and its handling of the output directory."""

import json
import re
from html import unescape
from urllib.parse import unquote

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from nightgate.pipeline.context import get_current_time
from nightgate.pipeline.maintenance import read_store
from nightgate.report.charts import render_chart
from nightgate.report.load_calendar import STATUS_STYLES
from nightgate.report.output import OutputConflictError
from nightgate.report.pages import Site, write_backtest, write_report
from nightgate.report.series import Point, Series

HISTORY = """
    grain: [id]
    columns: {amount: integer}
    checks: [{type: history, name: revenue, metric: sum(amount)}]
"""
PEOPLE = """
    grain: [id]
    columns: {email: {private: %s, aliases: [mail]}}
    checks:
      - {type: pattern, name: well formed, column: email, regex: ".+@.+"}
      - {type: accepted_values, column: plan, values: [free]}
"""


def generate_report(workspace):
    return write_report(workspace.gate.load_project(), workspace.directory / "out")


def read_page_text(file):
    body = file.read_text().partition("<body>")[2]
    return " ".join(unescape(re.sub("<[^>]+>", "", body)).split())


def read_all_pages(index):
    return "".join(file.read_text() for file in index.parent.rglob("*.html"))


def create_site(workspace):
    project = workspace.gate.load_project()
    return Site(project, read_store(project), get_current_time())


def test_report_command_writes_default_directory_without_store(workspace, capsys):
    assert workspace.write_suite().run_command("report", "--json") == 0
    index = workspace.directory / "nightgate-report/index.html"
    assert json.loads(capsys.readouterr().out) == {"report": str(index)}
    assert index.parent.stat().st_mode & 0o077 == 0
    assert "Nothing is published yet." in read_page_text(index)
    assert not workspace.home.exists()


def test_calendar_distinguishes_every_status(workspace):
    workspace.write_suite("grain: [id]\nchecks: [{type: row_count, max: 2, severity: warn}]")
    workspace.write_row_counts(1, 3, 1)
    workspace.run(1, 3)
    for day in (4, 5, 6, 7):
        workspace.load(day, f"id,amount\n{day},1\n{day},1\n")
    workspace.load(8, "id,amount\n8,1\n8,1\n", report_only=True)
    workspace.run(10)
    workspace.gate.retract("d", workspace.get_date(3), "Sent in error")
    workspace.load(4, "id,amount\n4,1\n")
    workspace.gate.release("d", workspace.get_date(5), "Two real orders", who="on-call")
    workspace.gate.discard("d", workspace.get_date(6), "Not needed")
    calendar = create_site(workspace).get_calendar("d")
    assert " ".join(calendar.get_status(workspace.get_date(day)) for day in range(1, 11)) == (
        "published warned retracted fixed released discarded quarantined unheld missing missing"
    )
    assert len({symbol for symbol, _ in STATUS_STYLES.values()}) == len(STATUS_STYLES)
    index = generate_report(workspace)
    assert "Missing: 2" in read_page_text(index)
    month = read_page_text(index.parent / "nights/d.2026-01.html")
    assert re.search("Release by on-call, .*?: Two real orders", month)
    assert re.search(r"run by \S+: held, 1 check failed\. .*?run by \S+: published\.", month)


def test_index_shows_recent_loads_with_valid_links(workspace):
    workspace.write_suite(
        top="metrics: {n: {table: d, versions: [{effective: 2026-01-01, sql: count(*)}]}}"
    )
    for day in (1, 40, 200):
        workspace.load(day, f"id\n{day}\n")
    index = generate_report(workspace)
    assert "January 2026" not in read_page_text(index)
    assert "January 2026" in read_page_text(index.parent / "nights/d.html")
    links = [
        (file, *link)
        for file in index.parent.rglob("*.html")
        for link in re.findall(r'<a [^>]*href="([^"#]*)#?([^"]*)"', file.read_text())
    ]
    assert len(links) > 15
    for file, path, anchor in links:
        target = (file.parent / unquote(path or file.name)).read_text()
        assert not anchor or f'id="{anchor}"' in target


def test_metric_series_has_band_held_loads_and_marks(workspace):
    metric = """
    metrics:
      takings:
        table: d
        versions:
          - {effective: 2026-01-01, sql: sum(amount) / 2}
          - {effective: 2026-01-03, sql: sum(amount), note: Now with tax}
    """
    workspace.write_suite(HISTORY, top=metric).write_row_counts(10, 10, 10, 12, 50)
    workspace.run(1, 5)
    workspace.gate.note("takings", workspace.get_date(2), "A holiday")
    [series] = create_site(workspace).metrics
    assert series.points[3:] == [
        Point(workspace.get_date(4), 120, 50, 150),
        Point(workspace.get_date(5), 500, 50, 150, "quarantined", is_published=False),
    ]
    assert [mark.type for mark in series.marks] == ["definition", "note", "definition"]
    assert (render_chart(series).count("◆"), render_chart(series).count("▼")) == (2, 1)
    text = read_page_text(generate_report(workspace))
    assert "takings 120 on Sun 4 Jan 2026 Held: 500 on Mon 5 Jan 2026, band 50 to 150" in text
    assert "Version 2: Now with tax" in text


def test_metric_series_ignores_held_restatement(workspace):
    metric = "metrics: {m: {table: d, versions: [{effective: 2026-01-01, sql: sum(amount)}]}}"
    workspace.write_suite(HISTORY, top=metric).write_row_counts(10, 10, 10, 12)
    workspace.run(1, 4)
    workspace.write_row_counts(50, first=4)
    workspace.run(4)
    [series] = create_site(workspace).metrics
    assert series.latest == [
        Point(workspace.get_date(4), 120, 50, 150, "quarantined", is_published=True)
    ]


def test_check_series_marks_sql_change(workspace):
    workspace.write_suite(HISTORY).write_row_counts(5, 5, 5, 5, 5)
    workspace.run(1, 4)
    workspace.write_suite(HISTORY.replace("sum(amount)", "sum(amount) * 2")).run(5)
    assert "5 Jan 2026, definition. From sum(amount) to sum(amount) * 2" in read_page_text(
        generate_report(workspace)
    )


def test_report_tolerates_broken_metric_and_corrupt_file(workspace):
    workspace.write_suite(
        top="metrics: {n: {table: d, versions: [{effective: 2026-01-01, sql: sum(no)}]}}"
    )
    workspace.load(1, "id\n1\n1\n")
    next(workspace.home.rglob("failing_rows.parquet")).write_bytes(b"PAR1")
    text = read_page_text(generate_report(workspace))
    assert "It cannot be computed." in text
    assert "The file of failing rows cannot be read." in text


chart_values = st.none() | st.floats(-1e30, 1e30) | st.integers(-(2**70), 2**70)


@settings(max_examples=150)
@example([(0.0, None, 5e-324, True)])
@given(
    st.lists(
        st.tuples(chart_values, chart_values, chart_values, st.booleans()), min_size=1, max_size=5
    )
)
def test_render_chart_accepts_any_finite_values(loads):
    first = get_current_time().date().replace(2026, 1, 1)
    points = [
        Point(
            first.replace(day=day),
            value,
            low,
            high,
            "published" if is_published else "quarantined",
            is_published,
        )
        for day, (value, low, high, is_published) in enumerate([*loads, (*loads[0][:3], False)], 1)
    ]
    if Series("x", points).latest:
        svg = render_chart(Series("x", points))
        assert svg.count("✕") == sum(not point.is_published for point in points)
        assert not re.search(r"\b(nan|inf)\b", svg)
        assert len(svg) < 10_000


def test_samples_show_every_reason(workspace):
    workspace.write_suite(PEOPLE % "false")
    workspace.load(
        1, "id,email,plan\n" + "".join(f"{n},a@b,gold\n" for n in range(99)) + "99,odd,free\n"
    )
    text = read_page_text(generate_report(workspace))
    assert "Failing rows: 5 of 100" in text
    assert "99oddfreewell formed" in text


@pytest.mark.parametrize("initially_private", ["true", "false"])
def test_report_redacts_private_column(workspace, initially_private):
    workspace.write_suite(PEOPLE % initially_private).load(1, "id,MAIL,plan\n1,SECRET,gold\n")
    assert ("SECRET" in read_all_pages(generate_report(workspace))) == (
        initially_private == "false"
    )
    index = generate_report(workspace.write_suite(PEOPLE % "true"))
    assert "SECRET" not in read_all_pages(index)
    assert "1(private)gold" in read_page_text(index)


def test_report_redacts_column_made_private_later(workspace):
    suite = """
        grain: [email]
        columns: {email: {private: %s}, team: {private: %s}}
        checks:
          - {type: drift}
          - {type: sql, name: none odd, query: "FROM d WHERE team = 'SECRET'"}
          - {type: history, name: sizes, metric: count(*), by: team}
    """
    workspace.write_suite(suite % ("false", "false"))
    for day, team in enumerate(["secret"] * 4 + ["SECRET"], 1):
        rows = "".join(f"secret{day % 4}-{n},{team}\n" for n in range(99))
        report = workspace.load(day, f"email,team\n{rows}")
    assert {result.type for result in report.failed} == {"new_keys", "drift", "sql", "history"}
    assert "secret" in read_all_pages(generate_report(workspace)).lower()
    index = generate_report(workspace.write_suite(suite % ("true", "true")))
    assert "secret" not in read_all_pages(index).lower()
    assert "Case change in team, whose values are private." in read_page_text(index)


def test_report_redacts_renamed_private_column(workspace):
    workspace.write_suite(PEOPLE % "true").load(1, "id,e_mail,plan\n1,SECRET,gold\n")
    assert "SECRET" not in read_all_pages(generate_report(workspace))


def test_legend_mentions_shading_only_with_band(workspace):
    workspace.write_suite().load(1, "id\n1\n")
    text = read_page_text(generate_report(workspace))
    assert "Line: published. ✕ Held" in text and "Shading" not in text
    workspace.write_suite(HISTORY).write_row_counts(10, 10, 10, 10, first=2)
    workspace.run(2, 5)
    assert "Shading: the allowed band." in read_page_text(generate_report(workspace))


def test_report_redacts_freshness_of_private_date(workspace):
    suite = """
        grain: [id]
        columns: {born: {type: date, private: %s}}
        checks: [{type: freshness, name: recent, column: born, max_age: 1d, severity: warn}]
    """
    workspace.write_suite(suite % "false").load(1, "id,born\n1,1987-06-05\n")
    assert "1987" in read_page_text(
        generate_report(workspace)
    ) and "at most 24 allowed" in read_page_text(generate_report(workspace))
    text = read_all_pages(generate_report(workspace.write_suite(suite % "true")))
    assert "1987" not in text and "at most 24 allowed" not in text


def test_samples_omitted_when_disabled(workspace):
    workspace.write_suite(PEOPLE % "false").load(
        1, "id,email,plan\nSECRET,SECRET,SECRET\n" + "SECRET,,\n"
    )
    index = generate_report(workspace.write_suite(PEOPLE % "false", top="samples: false"))
    assert "SECRET" not in read_all_pages(index)
    assert "Sample rows are turned off" in read_page_text(index)


def test_write_report_preserves_user_files(workspace):
    workspace.write_suite().load(1, "id\n1\n")
    output_directory = generate_report(workspace).parent
    copy = (output_directory / "nights/d.html").read_text()
    user_files = {"notes.txt": "mine", "nights/own.html": "mine", "nights/d copy.html": copy}
    for name, text in user_files.items():
        (output_directory / name).write_text(text)
    workspace.write("nightgate.yml", "datasets: {index: {export: x.csv, grain: []}}")
    generate_report(workspace)
    files = {
        str(file.relative_to(output_directory))
        for file in output_directory.rglob("*")
        if file.is_file()
    }
    assert files == {"index.html", "nights/index.html", *user_files}
    assert {name: (output_directory / name).read_text() for name in user_files} == user_files


@pytest.mark.parametrize("name", ["out", "out/index.html", "out/nights", "out/nights/d.html"])
def test_write_report_rejects_conflicting_file(workspace, name):
    file = workspace.write_suite().write(name, "mine")
    before = set(workspace.directory.rglob("*"))
    with pytest.raises(OutputConflictError, match="--out"):
        generate_report(workspace)
    assert file.read_text() == "mine"
    assert set(workspace.directory.rglob("*")) == before


def test_backtest_report_has_calendar_and_charts(workspace, capsys):
    workspace.write_suite(HISTORY).write_row_counts(10, 10, 10, 1)
    output_directory = workspace.directory / "out"
    workspace.run_command(
        "backtest",
        "d",
        "--from",
        workspace.get_date(1),
        "--to",
        workspace.get_date(5),
        "--out",
        output_directory,
    )
    text = read_page_text(output_directory / "index.html")
    for part in ("Backtest of d", "Published: 3", "Held: 1", "Missing: 1", "band 50 to 150"):
        assert part in text
    assert "Thu 1 Jan 2026: published" in read_page_text(output_directory / "nights/d.2026-01.html")
    assert not workspace.home.exists()
    assert "No nights." in read_page_text(
        write_backtest(workspace.gate.load_project(), "d", [], output_directory, "No nights.")
    )
