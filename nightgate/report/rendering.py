"""The Jinja environment and its filters."""

import base64
import hashlib
import re
from contextlib import suppress
from datetime import date, datetime, tzinfo
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from nightgate.checks.results import Report
from nightgate.core import formatting
from nightgate.report import charts, samples
from nightgate.report.load_calendar import STATUS_STYLES
from nightgate.report.series import Series

TEMPLATES = Path(__file__).with_name("templates")


def render_template(template: str, **values: Any) -> str:
    """Render the file `template` with `values`."""
    context = {"root": "", "backtest": False} | values
    page = _get_environment().get_template(template).render(context)
    # A bidirectional control character in a value would reverse the text that follows it.
    return formatting.escape_control_characters(page).encode(errors="backslashreplace").decode()


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    script = (TEMPLATES / "clock.js").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals.update(
        STATUS_STYLES=STATUS_STYLES,
        MARK_SYMBOLS=charts.MARK_SYMBOLS,
        script=Markup(script),
        script_hash=f"sha256-{digest}",
        read_sample=samples.read_sample,
    )
    environment.filters.update(
        format_date=_format_date,
        format_time=_format_time,
        format_iso_dates=_format_iso_dates,
        format_number=formatting.format_number,
        format_count=formatting.format_count,
        summarize_counts=Report.summarize_counts,
        render_chart=charts.render_chart,
        get_recent=Series.get_recent,
    )
    return environment


def _format_date(value: date) -> str:
    return f"{value:%a} {value.day} {value:%b %Y}"


def _format_iso_dates(sentence: str) -> str:
    """Replace the ISO dates in `sentence` with display dates that cannot wrap."""

    def format_match(match: re.Match[str]) -> str:
        with suppress(ValueError):
            return _format_date(date.fromisoformat(match[0])).replace(" ", "\N{NO-BREAK SPACE}")
        return match[0]

    return re.sub(r"(?<= )\d{4}-\d\d-\d\d\b", format_match, sentence)


def _format_time(timestamp: datetime | str, zone: tzinfo) -> str:
    local = datetime.fromisoformat(str(timestamp)).astimezone(zone)
    return f"{local.day} {local:%b %Y, %H:%M %Z}"
