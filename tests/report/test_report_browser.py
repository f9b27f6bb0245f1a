"""The report in Chromium, opened from files."""

import csv
import io
import json
import shutil
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect, sync_playwright

from nightgate.report.pages import write_backtest, write_report

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")

VALUE = "<img src=x.png onerror=alert(1)>"
COLUMN = "</th><script>alert(2)</script>"
REASON = "\"'><iframe src=x.html></iframe> {{ 7*7 }} &amp;"
CHECK = "</title></svg><style>*{display:none}</style>"
NOTE = "<a href=javascript:alert(3)>see</a> <!--"
HISTORY = """
    grain: [id]
    columns: {amount: integer}
    checks: [{type: history, name: revenue, metric: sum(amount)}]
"""


def get_noon(day):
    return datetime(2026, 1, day, 12, tzinfo=UTC)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def new_page(browser):
    """Open offline pages, and fail on any subresource request, dialog or console message."""
    violations, contexts = [], []

    def open_page(**options):
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.on("request", lambda r: r.is_navigation_request() or violations.append(r.url))
        for event in ("dialog", "pageerror", "console", "frameattached"):
            page.on(event, lambda event_data: violations.append(event_data))
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not violations


@pytest.fixture
def hostile_report(workspace):
    checks = [
        {"type": "accepted_values", "column": COLUMN, "values": ["ok"]},
        {"type": "row_count", "name": CHECK, "min": 1},
    ]
    dataset = {"export": "d_{date}.csv", "grain": ["id"], "description": NOTE, "checks": checks}
    version = {"effective": "2026-01-02", "sql": "count(*)", "note": REASON}
    metrics = {"größe je Nacht": {"table": "d ü", "versions": [version]}}
    workspace.write("nightgate.yml", json.dumps({"datasets": {"d ü": dataset}, "metrics": metrics}))
    for day, value in enumerate(["ok", VALUE, VALUE], 1):
        text = io.StringIO()
        csv.writer(text).writerows([["id", COLUMN], [day, value], [-day, "w" * 300]][: day + 1])
        workspace.write_export(day, text.getvalue())
    reports = workspace.run(1, 3)
    workspace.gate.release("d ü", workspace.get_date(2), REASON, who=VALUE, new_normal=True)
    workspace.gate.note("d ü", workspace.get_date(1), NOTE + "\N{RIGHT-TO-LEFT OVERRIDE}")
    workspace.gate.investigate("d ü", REASON)
    project = workspace.gate.load_project()
    write_backtest(project, "d ü", reports, workspace.directory / "backtest", REASON)
    return write_report(project, workspace.directory / "out")


@pytest.mark.parametrize("policy_applies", [True, False])
def test_report_escapes_hostile_text(hostile_report, new_page, policy_applies):
    page, page_texts = new_page(bypass_csp=not policy_applies), {}
    for file in hostile_report.parent.parent.rglob("*.html"):
        page.goto(file.as_uri())
        assert page.locator("img, iframe, body style, [href^=javascript]").count() == 0
        assert page.locator("script").count() == 1
        page_texts[file.relative_to(hostile_report.parent.parent).as_posix()] = page.inner_text(
            "body"
        )
    assert len(page_texts) == 6
    assert not any("\N{RIGHT-TO-LEFT OVERRIDE}" in text for text in page_texts.values())
    for text in (VALUE, COLUMN, REASON, CHECK, NOTE):
        assert text in page_texts["out/index.html"]
    assert REASON in page_texts["backtest/index.html"]
    page.goto(hostile_report.as_uri())
    expect(page.get_by_role("cell", name=VALUE, exact=True)).to_be_visible()
    page.get_by_role("link", name="Fri 2 Jan 2026: released by a person").click()
    expect(page.locator(":target .decision")).to_contain_text([VALUE])
    expect(page.locator(":target q")).to_have_text(REASON)


def test_pages_fit_phone_width(hostile_report, new_page):
    page = new_page(viewport={"width": 320, "height": 640})
    for file in hostile_report.parent.parent.rglob("*.html"):
        page.goto(file.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") == 320, file


def test_fresh_table_becomes_stale_in_open_page(workspace, new_page):
    models = "models: {m: {grain: [], sql: FROM d}}"
    workspace.write_suite("grain: [id]\nstale_after: 6h", top=models).write_row_counts(3)
    workspace.run(1)
    index = write_report(workspace.gate.load_project(), workspace.directory / "out", get_noon(1))
    page = new_page(timezone_id="Pacific/Auckland")
    page.clock.install(time=get_noon(1).timestamp())
    page.goto(index.as_uri())
    expect(page.locator("h1:visible")).to_have_text("Both tables are up to date.")
    expect(page.locator(".state:visible")).to_have_text(["✓ Fresh"] * 2)
    expect(page.locator(".notice")).to_be_hidden()

    page.clock.fast_forward("19:00:00")
    for _ in ("left open", "opened again"):
        expect(page.locator("h1:visible")).to_have_text("Both tables need care.")
        expect(page.locator(".state:visible")).to_have_text(["! Stale"] * 2)
        expect(page.locator(".why:visible").first).to_contain_text("Fri 2 Jan 2026")
        expect(page.locator(".notice")).to_be_visible()
        page.reload()


def test_index_shows_stale_time_without_javascript(workspace, new_page):
    workspace.write_suite().write_row_counts(3)
    workspace.run(1)
    page = new_page(java_script_enabled=False)
    page.goto(
        write_report(
            workspace.gate.load_project(), workspace.directory / "out", get_noon(1)
        ).as_uri()
    )
    assert "It is stale after 2 Jan 2026, 01:00 UTC." in page.inner_text(".tables")


def test_chart_draws_held_loads_outside_band(workspace, new_page):
    workspace.write_suite(HISTORY).write_row_counts(10, 11, 10, 11, 2, 10, 5000, 11)
    workspace.run(1, 8)
    page = new_page()
    page.goto(write_report(workspace.gate.load_project(), workspace.directory / "out").as_uri())
    chart = page.locator("figure", has_text="revenue")
    frame, band = chart.locator("svg").bounding_box(), chart.locator(".band path")
    dots = [element.bounding_box() for element in chart.locator("circle").all()]
    low, high = (element.bounding_box() for element in chart.locator(".quarantined").all())
    centers = [box["y"] + box["height"] / 2 for box in (high, dots[-1], low)]
    assert len(dots) == 6
    assert frame["y"] < centers[0] < centers[1] < centers[2] < frame["y"] + frame["height"]
    assert centers[0] < band.bounding_box()["y"] < centers[1]
    # The outlier is clipped to the edge, so that it does not compress the other values.
    assert centers[2] - centers[1] > frame["height"] / 3
    expect(chart.locator(".beyond")).to_contain_text("50k ↑")
    assert chart.locator(".line path").count() == 1, "no line crosses a held night"
    assert "2026-01-07, held: 50,000, off the scale" in chart.inner_html()
