"""The measurements of earlier accepted loads, read from the ledger."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date
from itertools import islice
from typing import Any

from nightgate.checks.measures import Measure
from nightgate.checks.subject import Subject
from nightgate.core.errors import CannotRun
from nightgate.core.records import Load
from nightgate.warehouse.ledger.database import Ledger, round_trip_json

logger = logging.getLogger(__name__)


@dataclass
class Baseline:
    """The baseline of `dataset` for `load_date`. It is empty if `ledger` is None."""

    dataset: str
    load_date: date
    ledger: Ledger | None = None
    reopen: Callable[[Load], Subject] | None = None
    """Opens an accepted load, to backfill a measure that was not stored with it."""
    age: int | None = None
    """A provisional load's age in days. Earlier dates use their version of the same age."""
    prefix: str = ""
    """The key prefix that separates a model's measurements from the dataset's."""
    backfilled_measurements: dict[tuple[int, str], Any] = field(default_factory=dict)
    """The backfilled values by (load ID, key), for the run to store."""

    def values(
        self,
        measure: Measure[Any],
        window: int,
        *,
        same_weekday: bool = False,
        since: date | None = None,
    ) -> list[tuple[date, Any]]:
        """Return (date, value) for the last `window` earlier accepted loads, oldest first."""
        if self.ledger is None:
            return []
        loads = self.ledger.iter_accepted_loads(self.dataset, self.load_date, since, self.age)
        if same_weekday:
            loads = (load for load in loads if load.load_date.weekday() == self.load_date.weekday())
        recent = list(islice(loads, window))[::-1]
        key = self.prefix + measure.storage_key
        stored = self.ledger.get_measurements([load.id for load in recent], key)
        backfilled = self.backfilled_measurements
        for load in recent:
            if load.id not in stored and self.reopen:
                if (load.id, key) not in backfilled:
                    backfilled[load.id, key] = _backfill_value(measure, self.reopen, load)
                stored[load.id] = backfilled[load.id, key]
        pairs = ((load.load_date, stored.get(load.id)) for load in recent)
        return [(load_date, value) for load_date, value in pairs if value is not None]

    def get_reset_date(self, key: str) -> date | None:
        """Return the date of the latest baseline reset of `key`."""
        if self.ledger is None:
            return None
        return self.ledger.get_baseline_reset_date(self.dataset, self.prefix + key, self.load_date)


def _backfill_value(measure: Measure[Any], reopen: Callable[[Load], Subject], load: Load) -> Any:
    logger.debug("Backfilling %s for load %d", type(measure).__name__, load.id)
    try:
        return round_trip_json(measure.take(reopen(load)))
    except CannotRun:
        # The measure ran on the current load, so `load` has another schema. Omit the sample.
        return None
