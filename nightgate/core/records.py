"""The rows of the ledger."""

from dataclasses import dataclass
from datetime import date
from enum import StrEnum
from typing import Any, Literal

NO_EXPORT = ""
VERSION_LENGTH = 12


class LoadState(StrEnum):
    """The state of a load. The values are stored; `quarantine.states` has the transitions."""

    LIVE = "live"
    HELD = "held"
    MISSING = "missing"
    RETRACTED = "retracted"
    DISCARDED = "discarded"
    REPLACED = "replaced"
    """Was live until another load of its date was published."""
    SUPERSEDED = "superseded"
    """Was held or missing until another load of its date was recorded. Also the initial state."""


class Action(StrEnum):
    """The cause of an event. The values are stored."""

    RUN = "run"
    RERUN = "rerun"
    RELEASE = "release"
    NEW_NORMAL = "new normal"
    DISCARD = "discard"
    RETRACT = "retract"


ATTEMPT_ACTIONS = (Action.RUN, Action.RERUN)
DECISION_ACTIONS = (Action.RELEASE, Action.NEW_NORMAL, Action.DISCARD, Action.RETRACT)


@dataclass(frozen=True)
class Load:
    """One export of one dataset and date. A date has at most one live and one held load."""

    id: int
    dataset: str
    load_date: date
    digest: str
    """SHA-256 of the export, or `NO_EXPORT`."""
    size_bytes: int
    state: LoadState
    released: bool
    accepted: bool
    """Whether the load was added to the baseline when it was last published."""
    row_count: int | None
    age_days: int
    """The number of days after its due date on which the export was first read."""
    last_event: int
    changed_at: str

    @property
    def version(self) -> str:
        return self.digest[:VERSION_LENGTH]


@dataclass(frozen=True)
class Event:
    """A load attempt or a person's decision. Events are append-only."""

    id: int
    dataset: str
    load_date: date
    version: str
    created_at: str
    action: str
    """The value of an `Action`."""
    who: str
    reason: str
    details: dict[str, Any]


@dataclass(frozen=True)
class Note:
    """A person's annotation, or the start or end of an investigation."""

    kind: Literal["note", "investigating", "resolved"]
    table_name: str
    note_date: date
    text: str
    who: str
    created_at: str
