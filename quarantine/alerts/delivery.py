"""Delivering the outbox through Apprise. An alert stays there until every route has it."""

from __future__ import annotations

import hashlib
import logging
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, get_args

from pydantic import Field, model_validator

from nightgate.core.formatting import format_count
from nightgate.core.settings import Names, Settings
from nightgate.quarantine.alerts.composition import (
    SHORTENED_MARKER,
    build_body,
    build_title,
    merge_group_alerts,
)
from nightgate.quarantine.alerts.messages import Alert, AlertLevel, refresh_alert
from nightgate.quarantine.load_history import LoadHistory
from nightgate.warehouse.store import Store

if TYPE_CHECKING:
    from nightgate.quarantine.alerts.services import AlertService

logger = logging.getLogger(__name__)

FALLBACK_BODY_SIZE = 900
REFUSED_NOTE = "The service refused the full alert. For details, run `nightgate status`."


class Route(Settings):
    """Where alerts go. An Apprise URL alone is short for `{url: ...}`."""

    url: str = Field(description="An Apprise URL.", repr=False)
    datasets: Names = Field((), description="Only alerts about these datasets.")
    tags: Names = Field((), description="Only alerts about datasets or checks with these tags.")
    audience: Literal["engineers", "stakeholders"] = Field(
        "engineers", description="Stakeholders get plain words, and no values or commands."
    )

    @model_validator(mode="before")
    @classmethod
    def _parse_url_shorthand(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    @property
    def key(self) -> str:
        """The route's identifier in the ledger, which must not contain its URL."""
        return hashlib.sha256(f"{self.audience} {self.url}".encode()).hexdigest()[:16]

    def matches(self, alert: Alert) -> bool:
        return (
            (not self.datasets or alert.dataset in self.datasets)
            and (not self.tags or not set(self.tags).isdisjoint(alert.tags))
            and (self.audience == "engineers" or bool(alert.stakeholder_text))
        )


def deliver_outbox(
    store: Store,
    routes: Sequence[Route],
    dataset: str | None = None,
    histories: Mapping[str, LoadHistory] | None = None,
    excluded: Collection[str] = (),
) -> list[str]:
    """Send each route its pending alerts, updated from `histories`. Return a line per failure.

    `dataset` selects the alerts of one dataset or group.
    Alerts about `excluded` names stay in the outbox, for the project that owns them.
    """
    failures = []
    groups = {name: history.group for name, history in (histories or {}).items() if history.group}
    with store.lock("outbox"):
        entries = [
            (id_, fields, keys)
            for id_, fields, keys in store.ledger.list_outbox()
            if dataset in (None, fields["dataset"], groups.get(fields["dataset"]))
            and fields["dataset"] not in excluded
        ]
        route_keys = {id_: set(keys) for id_, _, keys in entries}
        alerts = {
            id_: alert
            for id_, fields, _ in entries
            if (alert := refresh_alert(Alert.from_dict(fields), histories or {}))
        }
        undelivered: set[int] = set()
        for number, route in enumerate(routes, 1):
            pending = {
                id_: alert
                for id_, alert in alerts.items()
                if route.matches(alert) and route.key not in route_keys[id_]
            }
            if all(alert.is_repeat for alert in pending.values()):
                continue
            delivery = _Delivery(store, route, pending)
            if failure := delivery.send_pending():
                undelivered |= delivery.pending.keys()
                count = format_count(len(delivery.pending), "alert")
                failures.append(
                    f"Alert route {number} {failure}. Its {count} will be tried again by the "
                    "next run, or by `nightgate alerts`."
                )
            for id_ in pending.keys() - delivery.pending.keys():
                route_keys[id_].add(route.key)
        store.ledger.clear_outbox([id_ for id_ in route_keys if id_ not in undelivered])
    return failures


def send_test_alert(routes: Sequence[Route]) -> list[str]:
    """Send a test message to each of `routes`. Return a line per failure."""
    from nightgate.quarantine.alerts.services import AlertService, DeliveryError

    failures = []
    for number, route in enumerate(routes, 1):
        try:
            service = AlertService(route.url)
            service.send_message("Nightgate: a test", "Alerts reach this channel.", "warning")
        except DeliveryError as error:
            failures.append(f"Alert route {number} {error}.")
    return failures


class _Delivery:
    """Sends alerts to one route. `pending` has those not yet delivered, by outbox id."""

    def __init__(self, store: Store, route: Route, pending: Mapping[int, Alert]) -> None:
        self._store, self._route = store, route
        self.pending = dict(pending)

    def send_pending(self) -> str | None:
        """Send summaries, then what they failed to deliver. Return the error, if any remains."""
        from nightgate.quarantine.alerts.services import AlertService, DeliveryError

        try:
            service = AlertService(self._route.url)
        except DeliveryError as error:
            return str(error)
        initial_count = len(self.pending)
        for ids in self._split_batches(service):
            if self._send_batch(service, ids):
                break
        # Apprise does not distinguish an outage from a refusal, so retry each alert alone.
        failure = None
        retry_ids = [id_ for id_, alert in self.pending.items() if not alert.is_repeat]
        while retry_ids:
            failure = self._send_with_fallbacks(service, retry_ids.pop(0)) or failure
            # If neither the oldest alert nor the newest can be sent, the route is down.
            may_be_down = retry_ids and len(self.pending) == initial_count
            if may_be_down and self._send_with_fallbacks(service, retry_ids.pop()):
                break
        return failure

    def _split_batches(self, service: AlertService) -> list[list[int]]:
        """Return one batch of ids, or one per dataset if a single summary would omit alerts."""
        *_, omitted_count = self._build_message(service, list(self.pending))
        batches: dict[str | None, list[int]] = {}
        for id_, alert in self.pending.items():
            batches.setdefault(alert.dataset if omitted_count else None, []).append(id_)
        return [ids for ids in batches.values() if not all(self.pending[i].is_repeat for i in ids)]

    def _send_with_fallbacks(self, service: AlertService, id_: int) -> str | None:
        """Send one alert in full, else shortened, else as its headline alone."""
        alert = self.pending[id_]
        failure = self._send_batch(service, [id_])
        if failure and len(self._build_message(service, [id_])[1]) > FALLBACK_BODY_SIZE:
            failure = self._send_batch(service, [id_], FALLBACK_BODY_SIZE)
        if failure:
            self.pending[id_] = replace(
                alert,
                lines=[REFUSED_NOTE],
                stakeholder_text=f"{alert.headline}. {SHORTENED_MARKER}",
            )
            failure = self._send_batch(service, [id_])
        return failure

    def _send_batch(
        self, service: AlertService, ids: list[int], max_size: int = sys.maxsize
    ) -> str | None:
        """Send the alerts `ids` as one message. Return the error, or record the delivery."""
        from nightgate.quarantine.alerts.services import DeliveryError

        title, body, _ = self._build_message(service, ids, max_size)
        level = max((self.pending[id_].level for id_ in ids), key=get_args(AlertLevel).index)
        logger.debug("Sending alerts %s to route %s", ids, self._route.key)
        try:
            service.send_message(title, body, level)
        except DeliveryError as error:
            return str(error)
        self._store.ledger.mark_delivered(ids, self._route.key)
        for id_ in ids:
            del self.pending[id_]
        return None

    def _build_message(
        self, service: AlertService, ids: list[int], max_size: int = sys.maxsize
    ) -> tuple[str, str, int]:
        """Return the title, the body and the number of omitted alerts."""
        alerts = merge_group_alerts([self.pending[id_] for id_ in ids])
        title = service.truncate_title(build_title(alerts))
        limit = service.get_body_limit(title)
        limit = replace(limit, max_size=min(limit.max_size, max_size))
        return title, *build_body(alerts, self._route.audience, limit)
