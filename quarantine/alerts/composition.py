"""Composing the title and body of a message within a service's size limits."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from nightgate.core.formatting import format_count, format_list
from nightgate.quarantine.alerts.messages import ACTIONS_HEADING, Alert

MAX_DETAILED_ALERTS = 5
MAX_HEADLINES = 40
MIN_LINE_SIZE = 120
TRUNCATION_STEP_PERCENT = 95
ELLIPSIS = "…"
SHORTENED_MARKER = "(Shortened.)"


def count_bytes(text: str) -> int:
    return len(text.encode())


@dataclass(frozen=True)
class SizeLimit:
    """The maximum size of a text, as `get_size` measures it."""

    max_size: int
    get_size: Callable[[str], int] = count_bytes

    def has_room_for(self, text: str) -> bool:
        return self.get_size(text) <= self.max_size

    def truncate(self, text: str) -> str:
        """Return `text`, or a prefix of it and an ellipsis, within `max_size`."""
        if self.has_room_for(text):
            return text
        prefix = text[: self.max_size]
        while prefix and not self.has_room_for(prefix + ELLIPSIS):
            prefix = prefix[: len(prefix) * TRUNCATION_STEP_PERCENT // 100]
        return prefix + ELLIPSIS


def merge_group_alerts(alerts: Sequence[Alert]) -> list[Alert]:
    """Merge the alert of each load that its group holds into the alert of the cause, if present."""
    merged = dict(enumerate(alerts))
    cause_indices = {
        (alert.group, alert.load_date): index
        for index, alert in merged.items()
        if alert.group and not alert.is_held_by_group
    }
    for index, alert in enumerate(alerts):
        cause_index = cause_indices.get((alert.group or "", alert.load_date))
        if cause_index is None or not alert.is_held_by_group:
            continue
        cause = merged[cause_index]
        lines = list(cause.lines)
        lines.insert(
            lines.index(ACTIONS_HEADING) if ACTIONS_HEADING in lines else len(lines),
            f"{alert.dataset} is held with it, in the group {alert.group}.",
        )
        merged[cause_index] = replace(
            cause,
            lines=lines,
            stakeholder_text=f"{cause.stakeholder_text} {alert.stakeholder_text}",
            is_repeat=cause.is_repeat and alert.is_repeat,
        )
        del merged[index]
    return list(merged.values())


def build_title(alerts: Sequence[Alert]) -> str:
    datasets = format_list(dict.fromkeys(alert.dataset for alert in alerts))
    title = alerts[0].headline if len(alerts) == 1 else f"{len(alerts)} alerts on {datasets}"
    return _escape_text(" ".join(f"Nightgate: {title}".split()))


def build_body(alerts: Sequence[Alert], audience: str, limit: SizeLimit) -> tuple[str, int]:
    """Return the body within `limit`, and the number of alerts that it omits."""
    is_brief = audience == "stakeholders"
    if len(alerts) == 1:
        if is_brief:
            return limit.truncate(_escape_text(alerts[0].stakeholder_text)), 0
        return _format_details(alerts[0], limit), 0
    body, omitted_count = _format_summary(alerts, is_brief, limit)
    if is_brief:
        return body, omitted_count
    detailed = [alert for alert in alerts if not alert.is_repeat][-MAX_DETAILED_ALERTS:]
    for index, alert in enumerate(detailed):
        free_size = limit.max_size - limit.get_size(body + "\n\n")
        block_limit = SizeLimit(free_size // (len(detailed) - index), limit.get_size)
        if block_limit.max_size >= MIN_LINE_SIZE:
            body += "\n\n" + _format_details(alert, block_limit)
    return body, omitted_count


def _format_summary(alerts: Sequence[Alert], is_brief: bool, limit: SizeLimit) -> tuple[str, int]:
    """List the alerts. If not all fit, prefer new alerts to reminders, then the newest."""
    separator = "\n\n" if is_brief else "\n"
    lines = [_escape_text(a.stakeholder_text if is_brief else f"* {a.headline}") for a in alerts]
    ranking = sorted(range(len(alerts)), key=lambda index: (alerts[index].is_repeat, -index))
    for count in range(min(len(alerts), MAX_HEADLINES), 0, -1):
        omitted_count = len(alerts) - count
        selected = [lines[index] for index in sorted(ranking[:count])]
        if omitted_count:
            selected.append(f"({format_count(omitted_count, 'more alert')} omitted.)")
        if limit.has_room_for(body := separator.join(selected)):
            break
    return limit.truncate(body), omitted_count


def _format_details(alert: Alert, limit: SizeLimit) -> str:
    """Format one alert. If it exceeds `limit`, keep its most important lines, in order."""
    lines = [_escape_text(line) for line in (alert.headline + ".", *alert.lines)]
    if limit.has_room_for(body := "\n".join(lines)):
        return body
    actions_index = lines.index(ACTIONS_HEADING) if ACTIONS_HEADING in lines else len(lines)
    line_limit = SizeLimit(max(limit.max_size // 4, MIN_LINE_SIZE), limit.get_size)
    # Commands are kept whole or omitted, because a truncated one could still run.
    lines[1:actions_index] = map(line_limit.truncate, lines[1:actions_index])
    # In order of importance: the first cause, the first command, the dashboard's state.
    groups = [[1], [actions_index, actions_index + 1], [actions_index - 1]]
    groups += [[index] for index in range(2, len(lines)) if index != actions_index]
    selected, body = {0}, f"{lines[0]}\n{SHORTENED_MARKER}"
    for group in groups:
        indices = selected | {index for index in group if index < len(lines)}
        candidate = "\n".join([*(lines[index] for index in sorted(indices)), SHORTENED_MARKER])
        if limit.has_room_for(candidate):
            selected, body = indices, candidate
    return limit.truncate(body)


def _escape_text(text: str) -> str:
    """Break chat mentions and links with a zero-width space, and replace lone surrogates."""
    text = text.encode(errors="replace").decode()
    return re.sub(r"<(?=\S)|\](?=\()|@(?=everyone|here|channel|all\b)", "\\g<0>\u200b", text)
