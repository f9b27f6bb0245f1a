"""SVG charts, rendered by pygal and styled by the page. They contain only dates and numbers."""

import re
from collections.abc import Iterator
from datetime import date
from itertools import groupby
from math import inf
from typing import Any
from xml.etree.ElementTree import Element

import pygal  # type: ignore[import-untyped]
from markupsafe import Markup

from nightgate.core.formatting import format_number
from nightgate.report.load_calendar import STATUS_STYLES
from nightgate.report.series import Mark, Point, Series

WIDTH_PIXELS, HEIGHT_PIXELS, FONT_PIXELS = 460, 200, 13
DATE_LABEL_COUNT = 4
MAX_DOT_COUNT = 45
MAX_DAYS_WITH_DAY_LABELS = 300
MIN_AXIS_PADDING = 1e-12
MARK_SYMBOLS = {"definition": "◆", "note": "▼"}
UNITS = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))
EXCESS_DECIMALS = re.compile(r"(?<=\.\d)\d+")
GAP = (None, None)
XY = tuple[float, float]
Layer = tuple[str, list[Any]]
"""A CSS class, and the values that pygal draws with that class."""


def render_chart(series: Series) -> Markup:
    """Return `series`, which must have at least one value, as an SVG element."""
    points = series.points
    first, last = points[0].load_date, points[-1].load_date
    scale = _compute_scale(points)
    chart = _create_chart(first, last, *scale)
    marks = [mark for mark in series.marks if first <= mark.load_date <= last]
    layers: list[Layer] = [("band", outline) for outline in _iter_band_outlines(points, *scale)]
    layers += [*_iter_line_layers(points, scale), *_iter_status_layers(points, scale)]
    layers += _iter_mark_layers(marks, scale)
    for css_class, values in layers:
        is_dots = css_class in ("dots", "signs")
        options = {"fill": css_class == "band", "show_dots": is_dots, "stroke": not is_dots}
        chart.add("", values, allow_interruptions=True, **options)
    chart.add_xml_filter(lambda svg: _clean_svg(svg, [css_class for css_class, _ in layers]))
    return Markup(chart.render())


def _iter_line_layers(points: list[Point], scale: XY) -> Iterator[Layer]:
    """Yield the line and dot layers. The line has a gap at each unpublished load."""
    grouped = groupby(points, lambda point: point.is_published and point.value is not None)
    runs = [list(run) for is_drawn, run in grouped if is_drawn]
    yield "line", [xy for run in runs for xy in (*(_to_xy(point, scale) for point in run), GAP)]
    is_sparse = sum(map(len, runs)) <= MAX_DOT_COUNT
    dotted = [point for run in runs if is_sparse or len(run) == 1 for point in run]
    yield "dots", [_build_dot(point, scale) for point in dotted]


def _iter_status_layers(points: list[Point], scale: XY) -> Iterator[Layer]:
    flagged = [point for point in points if point.status not in ("published", "warned")]
    yield "rule", _build_rules([point.load_date for point in flagged if point.value is None], scale)
    symbols, outliers = [], []
    for point in flagged:
        dot = _build_dot(point, scale)
        symbols.append(_add_symbol(dot, STATUS_STYLES[point.status].symbol, point.status))
        if point.value is not None and not scale[0] <= point.value <= scale[1]:
            outliers.append((dot, point.value))
    for dot, value in outliers:
        size = _format_tick(float(f"{value:.3g}"), inf) if dot is outliers[-1][0] else ""
        symbols.append(_add_symbol(dot, f"{size} {'↑' if value > scale[1] else '↓'}", "beyond"))
    yield "signs", symbols


def _iter_mark_layers(marks: list[Mark], scale: XY) -> Iterator[Layer]:
    yield "rule", _build_rules([mark.load_date for mark in marks], scale)
    symbols = []
    for mark_date, mark_type in dict.fromkeys((mark.load_date, mark.type) for mark in marks):
        dot = {"value": (mark_date.toordinal(), scale[1]), "tooltip": f"{mark_date}: {mark_type}"}
        symbols.append(_add_symbol(dot, MARK_SYMBOLS.get(mark_type, MARK_SYMBOLS["note"]), "note"))
    yield "signs", symbols


def _build_rules(dates: list[date], scale: XY) -> list[Any]:
    return [xy for rule_date in dates for xy in (*((rule_date.toordinal(), y) for y in scale), GAP)]


def _to_xy(point: Point, scale: XY) -> XY:
    bottom, top = scale
    y = top if point.value is None else min(max(point.value, bottom), top)
    return point.load_date.toordinal(), y


def _create_chart(first: date, last: date, bottom: float, top: float) -> Any:
    start, day_count = first.toordinal(), (last - first).days
    step = max(-(-day_count // DATE_LABEL_COUNT), 1)
    ticks = range(start + step // 2, start + day_count + 1, step)
    margin = max(day_count / 50, 0.5)
    label_format = "{0:%b %Y}" if day_count > MAX_DAYS_WITH_DAY_LABELS else "{0.day} {0:%b}"
    return pygal.XY(
        width=WIDTH_PIXELS,
        height=HEIGHT_PIXELS,
        margin=4,
        margin_top=18,
        range=(bottom, top),
        xrange=(start - margin, start + day_count + margin),
        x_labels=[{"value": x, "label": label_format.format(date.fromordinal(x))} for x in ticks],
        value_formatter=lambda value: _format_tick(value, top - bottom),
        min_scale=2,
        max_scale=5,
        truncate_label=-1,
        dots_size=2.5,
        show_legend=False,
        style=pygal.style.Style(label_font_size=FONT_PIXELS, major_label_font_size=FONT_PIXELS),
        disable_xml_declaration=True,
        css=[],
        js=[],
    )


def _compute_scale(points: list[Point]) -> XY:
    """Return the range of the y axis, which excludes outliers among the unpublished values."""
    triples = ((p.low, p.high, p.value if p.is_published else None) for p in points)
    baseline = [value for triple in triples for value in triple if value is not None]
    values = [point.value for point in points if point.value is not None]
    low, high = min(baseline or values), max(baseline or values)
    spread = high - low or abs(high) or 1
    inliers = [value for value in values if low - spread <= value <= high + spread]
    low, high = min([low, *inliers]), max([high, *inliers])
    padding = max((high - low) / 8, abs(high) * 1e-6) if high > low else spread / 2
    # pygal divides by its tick step, which underflows to 0 on a range of subnormal floats.
    padding = max(padding, MIN_AXIS_PADDING)
    return (max(low - padding, 0) if min(low, *values) >= 0 else low - padding), high + padding


def _iter_band_outlines(points: list[Point], bottom: float, top: float) -> Iterator[list[XY]]:
    measured = (point for point in points if point.value is not None)
    for has_band, group in groupby(measured, lambda point: (point.low, point.high) != (None, None)):
        if has_band:
            run: list[tuple[float, Point]] = [
                (point.load_date.toordinal(), point) for point in group
            ]
            run = [(run[0][0] - 0.5, run[0][1]), *run, (run[-1][0] + 0.5, run[-1][1])]
            upper = [(x, top if point.high is None else point.high) for x, point in run]
            lower = [(x, bottom if point.low is None else point.low) for x, point in run]
            yield upper + lower[::-1]


def _add_symbol(dot: dict[str, Any], symbol: str, css_class: str) -> dict[str, Any]:
    return dot | {"node": {"data-sign": symbol, "class": f"sign {css_class}"}}


def _build_dot(point: Point, scale: XY) -> dict[str, Any]:
    tooltip = f"{point.load_date}, {STATUS_STYLES[point.status].label}"
    if point.value is not None:
        tooltip += f": {format_number(point.value)}"
        tooltip += "" if scale[0] <= point.value <= scale[1] else ", off the scale"
    return {"value": _to_xy(point, scale), "tooltip": tooltip}


def _format_tick(value: float, span: float) -> str:
    """Format `value` as in 12.5k, unless `span` is too narrow for such labels to differ."""
    for size, unit in UNITS:
        if size <= abs(value) < size * 1000 and span >= size / 10:
            return f"{value / size:.5g}{unit}"
    return f"{value + 0:,.12g}"


def _clean_svg(svg: Element, css_classes: list[str]) -> Element:
    """Strip pygal's metadata, set each layer's CSS class, and replace marker dots with symbols."""
    svg[:] = [child for child in svg if child.tag == "g"]
    svg.attrib = {"viewBox": svg.attrib["viewBox"], "aria-hidden": "true"}
    for node in list(svg.iter()):
        classes = node.get("class", "").split()
        removed_tags = ("desc", "rect", "title" if "guides" in classes else "")
        node[:] = [child for child in node if child.tag not in removed_tags]
        if path := node.get("d"):
            node.set("d", EXCESS_DECIMALS.sub("", path))
        if "series" in classes:
            node.set("class", css_classes[int(classes[1].removeprefix("serie-"))])
        if symbol := node.get("data-sign"):
            node.tag, node.text = "text", symbol
            x, y = node.attrib["cx"], node.attrib["cy"]
            node.attrib = {"x": x, "y": y, "class": " ".join(classes)}
    return svg
