"""The SQLite ledger of loads, events, measurements, notes, alerts and settings."""

import json
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, date, datetime
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from nightgate.core.errors import UsageError
from nightgate.core.records import ATTEMPT_ACTIONS, DECISION_ACTIONS, Event, Load, LoadState, Note

STORE_FORMAT = 2
REPORT_KEY, COLUMN_TYPES_KEY, METRICS_KEY = "report", "columns", "figures"
EXPORT_ERROR_KEY = "export:error"
ROWS_CHECKSUM_KEY = "archive:checksum"
LAST_COMMIT_KEY = "last_commit"
MIGRATION_KEY = "migration"
"""The setting that names the next step of an unfinished migration."""
BUSY_TIMEOUT_SECONDS = 60
MAX_ROW_ID = 2**63 - 1
JSON_LIST = "(SELECT value FROM json_each(?))"


class StoreFormatError(UsageError):
    """The store was written in a newer format than `STORE_FORMAT`."""


def read_sql_file(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


def to_json(value: Any) -> str:
    return json.dumps(value, default=str)


def round_trip_json(value: Any) -> Any:
    """Return `value` as it would be read back from the ledger."""
    return json.loads(to_json(value))


def format_current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class _NullConnection:
    """A connection for which every query returns no rows."""

    def execute(self, *query: object) -> Iterator[Any]:
        return iter(())


class Ledger:
    """The ledger at `path`, connected on first use. If `path` is None, it is empty."""

    def __init__(self, path: Path | None, durable: bool = True, read_only: bool = False) -> None:
        self._path, self._durable, self._read_only = path, durable, read_only

    @cached_property
    def _db(self) -> Any:
        if self._path is None:
            return _NullConnection()
        import sqlite3

        uri = self._path.absolute().as_uri()
        if self._read_only:
            # Unless it is immutable, SQLite must find or create the write-ahead log.
            uri += "?mode=ro" if Path(f"{self._path}-wal").exists() else "?immutable=1"
        # One thread uses the connection, but the finalizer may run in any.
        connection = sqlite3.connect(
            uri, uri=True, timeout=BUSY_TIMEOUT_SECONDS, autocommit=True, check_same_thread=False
        )
        weakref.finalize(self, connection.close)
        connection.execute(f"PRAGMA synchronous = {'FULL' if self._durable else 'OFF'}")
        [(store_format,)] = connection.execute("PRAGMA user_version")
        if store_format > STORE_FORMAT:
            raise StoreFormatError(
                f"{self._path} has store format {store_format}, and this Nightgate reads up to "
                f"{STORE_FORMAT}. A newer release wrote it: upgrade Nightgate. Nothing was changed."
            )
        return connection

    def execute(self, query: str, *values: object) -> Iterator[Any]:
        """Run `query`. Only modules of this package may call it."""
        return iter(list(self._db.execute(query, values)))

    def _fetch_value(self, query: str, *values: object) -> Any:
        return next(self._db.execute(query, values), [None])[0]

    def create_schema(self) -> None:
        schema = read_sql_file("schema.sql") + read_sql_file("data_files.sql")
        self.change_schema(schema, STORE_FORMAT)
        self.enable_write_ahead_log()

    def change_schema(self, script: str, store_format: int) -> None:
        """Run `script` and set the store format, in one transaction."""
        with self.begin_transaction():
            self._db.executescript(f"{script} PRAGMA user_version = {store_format};")

    def enable_write_ahead_log(self) -> None:
        self._db.execute("PRAGMA journal_mode = WAL")

    def get_format(self) -> int:
        return int(self._fetch_value("PRAGMA user_version"))

    def needs_migration(self) -> bool:
        return self.get_format() < STORE_FORMAT or self.get_setting(MIGRATION_KEY) is not None

    def copy_to(self, path: Path) -> None:
        self._db.execute("VACUUM INTO ?", [str(path)])

    def check_integrity(self) -> list[str]:
        return [message for (message,) in self._db.execute("PRAGMA quick_check") if message != "ok"]

    @contextmanager
    def begin_transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN IMMEDIATE")
        try:
            yield
            self._db.execute("COMMIT")
        finally:
            if self._db.in_transaction:
                self._db.execute("ROLLBACK")

    # Loads

    def _query_loads(self, clause: str, *values: object) -> Iterator[Load]:
        for row in self._db.execute(f"SELECT * FROM loads WHERE {clause}", values):
            id_, dataset, iso_date, digest, size, state, released, accepted, *rest = row
            identity = id_, dataset, date.fromisoformat(iso_date), digest, size
            yield Load(*identity, LoadState(state), released > 0, accepted > 0, *rest)

    def list_loads(self, dataset: str, first: date = date.min, last: date = date.max) -> list[Load]:
        """Return the loads from `first` to `last`, ordered by date and then by last event."""
        clause = "dataset = ? AND day BETWEEN ? AND ? ORDER BY day, last_event"
        return list(self._query_loads(clause, dataset, str(first), str(last)))

    def list_dates(self, dataset: str) -> list[date]:
        """Return the dates that have a load, starting at the first that had an export."""
        rows = self._db.execute(
            "SELECT DISTINCT day FROM loads WHERE dataset = ?1 AND day >="
            " (SELECT min(day) FROM loads WHERE dataset = ?1 AND digest != '')"
            " AND NOT (digest = '' AND state = 'superseded') ORDER BY day",
            [dataset],
        )
        return [date.fromisoformat(load_date) for (load_date,) in rows]

    def list_datasets(self) -> list[str]:
        return [name for (name,) in self._db.execute("SELECT DISTINCT dataset FROM loads")]

    def iter_loads_before(self, dataset: str, before: date, *states: LoadState) -> Iterator[Load]:
        """Yield the loads dated before `before` that are in one of `states`, newest first."""
        placeholders = ", ".join("?" * len(states))
        clause = f"dataset = ? AND day < ? AND state IN ({placeholders}) ORDER BY day DESC"
        return self._query_loads(clause, dataset, str(before), *states)

    def get_live_loads(self, dataset: str) -> dict[str, Load]:
        """Return the live loads of `dataset`, by ISO date."""
        loads = self.iter_loads_before(dataset, date.max, LoadState.LIVE)
        return {str(load.load_date): load for load in loads}

    def count_live_rows(self, dataset: str | None = None) -> int:
        """Return the row count of the live loads of `dataset`, or of all datasets if None."""
        clause = "state = 'live' AND dataset = coalesce(?, dataset)"
        return self._fetch_value(f"SELECT sum(rows) FROM loads WHERE {clause}", dataset) or 0

    def find_live_loads_by_size(self, dataset: str, size: int) -> list[Load]:
        return list(self._query_loads("dataset = ? AND size = ? AND state = 'live'", dataset, size))

    def get_live_loads_by_row_count(self, dataset: str, row_count: int) -> list[Load]:
        """Return the live loads that have `row_count` rows, newest first."""
        clause = "dataset = ? AND state = 'live' AND rows = ? ORDER BY day DESC"
        return list(self._query_loads(clause, dataset, row_count))

    def iter_accepted_loads(
        self, dataset: str, before: date, since: date | None, age_days: int | None
    ) -> Iterator[Load]:
        """Yield the accepted loads from `since` to before `before`, newest first.

        With `age_days`, yield for each date the version that was current at that age.
        """
        loads = self.iter_loads_before(dataset, before, LoadState.LIVE, LoadState.REPLACED)
        for load_date, group in groupby(loads, lambda load: load.load_date):
            if since and load_date < since:
                return
            versions = list(group)
            live = [load for load in versions if load.state == LoadState.LIVE]
            if age_days is not None and live:
                eligible = [load for load in versions if load.age_days <= age_days]
                live = sorted(eligible, key=lambda load: (load.age_days, load.last_event))[-1:]
            yield from (load for load in live if load.accepted)

    def add_load(
        self, dataset: str, load_date: date, digest: str = "", size: int = 0, age_days: int = 0
    ) -> Load:
        """Return the load with `digest` (empty for no export). If new, insert it as superseded."""
        key = (dataset, str(load_date), digest)
        self._db.execute(
            "INSERT INTO loads (dataset, day, digest, size, age, state)"
            " VALUES (?, ?, ?, ?, ?, 'superseded') ON CONFLICT DO NOTHING",
            (*key, size, age_days),
        )
        return next(self._query_loads("dataset = ? AND day = ? AND digest = ?", *key))

    def update_load(self, load: Load, **fields: object) -> None:
        """Set columns of `load`. Only `quarantine.states.apply_transition` may set `state`."""
        assignments = ", ".join(f"{name} = ?" for name in fields)
        self._db.execute(
            f"UPDATE loads SET {assignments} WHERE id = ?", (*fields.values(), load.id)
        )

    # Events

    def add_event(
        self, load: Load, action: str, who: str, reason: str, details: Mapping[str, Any]
    ) -> None:
        created_at = format_current_time()
        cursor = self._db.execute(
            "INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?)",
            (load.id, created_at, action, who, reason, to_json(details)),
        )
        self.update_load(load, last_event=cursor.lastrowid, changed_at=created_at)

    def _query_events(self, clause: str, *values: object) -> list[Event]:
        rows = self._db.execute(
            "SELECT events.id, dataset, day, substr(digest, 1, 12), at, action, who, reason,"
            f" details FROM events JOIN loads ON loads.id = load_id WHERE {clause}",
            values,
        )
        events = []
        for id_, dataset, iso_date, version, created_at, action, who, reason, details in rows:
            identity = id_, dataset, date.fromisoformat(iso_date), version
            events.append(Event(*identity, created_at, action, who, reason, json.loads(details)))
        return events

    def list_events(self, dataset: str, load_date: date) -> list[Event]:
        clause = "dataset = ? AND day = ? ORDER BY events.id"
        return self._query_events(clause, dataset, str(load_date))

    def get_last_event_id(self) -> int:
        return self._fetch_value("SELECT max(id) FROM events") or 0

    def list_events_after(self, event_id: int) -> list[Event]:
        return self._query_events("events.id > ? ORDER BY events.id", event_id)

    def list_decisions(self) -> list[Event]:
        clause = f"action IN {JSON_LIST} ORDER BY events.id"
        return self._query_events(clause, to_json(DECISION_ACTIONS))

    def list_attempts(self, dataset: str | None, before_id: int | None, limit: int) -> list[Event]:
        """Return up to `limit` runs and reruns with ids below `before_id`, newest first."""
        clause = (
            f"action IN {JSON_LIST} AND dataset = coalesce(?, dataset) AND events.id < ?"
            " ORDER BY events.id DESC LIMIT ?"
        )
        return self._query_events(
            clause, to_json(ATTEMPT_ACTIONS), dataset, before_id or MAX_ROW_ID, limit
        )

    # Metadata and measurements

    def get_metadata(self, load: Load, key: str) -> Any:
        return self.get_measurements([load.id], key).get(load.id)

    def list_metadata_keys(self, load: Load) -> list[str]:
        rows = self._db.execute("SELECT key FROM facts WHERE load_id = ?", [load.id])
        return [key for (key,) in rows]

    def get_measurements(self, load_ids: Sequence[int], key: str) -> dict[int, Any]:
        rows = self._db.execute(
            f"SELECT load_id, value FROM facts WHERE load_id IN {JSON_LIST} AND key = ?",
            (to_json(load_ids), key),
        )
        return {load_id: json.loads(value) for load_id, value in rows}

    def put_metadata(self, metadata: Mapping[tuple[int, str], Any]) -> None:
        rows = [(load_id, key, to_json(value)) for (load_id, key), value in metadata.items()]
        self._db.executemany("INSERT OR REPLACE INTO facts VALUES (?, ?, ?)", rows)

    def delete_measurements(self, load: Load) -> None:
        self._db.execute(
            "DELETE FROM facts WHERE load_id = ? AND key NOT IN (?, ?, ?)",
            (load.id, REPORT_KEY, COLUMN_TYPES_KEY, METRICS_KEY),
        )

    def set_baseline_resets(self, load: Load, keys: Iterable[str]) -> None:
        self._db.execute("DELETE FROM restarts WHERE load_id = ?", [load.id])
        self._db.executemany("INSERT INTO restarts VALUES (?, ?)", {(load.id, key) for key in keys})

    def get_baseline_reset_date(self, dataset: str, key: str, up_to: date) -> date | None:
        """Return the latest date before `up_to` that reset `key` and has an accepted live load."""
        load_date = self._fetch_value(
            "SELECT max(day) FROM restarts JOIN loads AS normal ON normal.id = load_id"
            " WHERE key = ? AND dataset = ? AND day < ? AND state IN ('live', 'replaced')"
            " AND EXISTS (SELECT 1 FROM loads WHERE dataset = normal.dataset"
            "  AND day = normal.day AND state = 'live' AND accepted)",
            key,
            dataset,
            str(up_to),
        )
        return date.fromisoformat(load_date) if load_date else None

    # Notes

    def add_note(self, note: Note) -> None:
        subject = note.kind, note.table_name, str(note.note_date)
        values = (*subject, note.text, note.who, note.created_at)
        self._db.execute("INSERT INTO notes VALUES (NULL, ?, ?, ?, ?, ?, ?)", values)

    def list_notes(self) -> list[Note]:
        rows = self._db.execute("SELECT * FROM notes ORDER BY id")
        return [Note(row[1], row[2], date.fromisoformat(row[3]), *row[4:]) for row in rows]

    # The outbox

    def enqueue_alert(self, alert: Mapping[str, Any]) -> None:
        self._db.execute("INSERT INTO outbox (notice) VALUES (?)", [to_json(alert)])

    def list_outbox(self) -> list[tuple[int, dict[str, Any], list[str]]]:
        """Return each alert's id, serialized fields and the keys of the routes that have it."""
        rows = self._db.execute("SELECT * FROM outbox ORDER BY id")
        return [(id_, json.loads(alert), json.loads(routes)) for id_, alert, routes in rows]

    def mark_delivered(self, alert_ids: Sequence[int], route_key: str) -> None:
        self._db.execute(
            "UPDATE outbox SET delivered_to = json_insert(delivered_to, '$[#]', ?)"
            f" WHERE id IN {JSON_LIST}",
            (route_key, to_json(alert_ids)),
        )

    def clear_outbox(self, alert_ids: Sequence[int]) -> None:
        self._db.execute(f"DELETE FROM outbox WHERE id IN {JSON_LIST}", [to_json(alert_ids)])

    # Settings

    def get_setting(self, key: str, default: Any = None) -> Any:
        stored = self._fetch_value("SELECT value FROM store_settings WHERE key = ?", key)
        return json.loads(stored) if stored else default

    def list_settings(self, prefix: str) -> list[Any]:
        rows = self._db.execute("SELECT value FROM store_settings WHERE key GLOB ?", [f"{prefix}*"])
        return [json.loads(value) for (value,) in rows]

    def set_setting(self, key: str, value: Any) -> None:
        """Store `value` as JSON under `key`. None deletes the setting."""
        if value is None:
            self._db.execute("DELETE FROM store_settings WHERE key = ?", [key])
        else:
            self._db.execute(
                "INSERT OR REPLACE INTO store_settings VALUES (?, ?)", (key, to_json(value))
            )
