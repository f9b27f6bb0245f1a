"""Serialized definitions and alerts must keep the JSON of store format 1."""

import pytest

from nightgate.quarantine.alerts.messages import Alert
from nightgate.warehouse.ledger.database import round_trip_json
from nightgate.warehouse.tables.definitions import Table, View

ALERT = {"dataset": "d", "headline": "h", "lines": ["l"], "plain": "p", "tags": ["t"]}
ALERT |= {"quiet": True, "level": "failure", "load_date": "2026-01-01", "load_state": "held"}


@pytest.mark.parametrize(
    ("record_class", "stored"),
    [
        (Table, {"name": "d", "columns": {"id": "text"}, "mode": "upsert", "grain": ["id"]}),
        (View, {"name": "m", "sql": "FROM n", "needs": ["n"]}),
        (Alert, ALERT | {"dashboard_state": "s", "group": "g", "held_by_group": True}),
    ],
)
def test_serializer_round_trips_stored_json(record_class, stored):
    assert round_trip_json(record_class.from_dict(stored).to_dict()) == stored
