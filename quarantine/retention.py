"""Deleting the stored files of closed loads after `keep_days`."""

import shutil
from collections.abc import Collection
from datetime import datetime, timedelta

from nightgate.core.records import NO_EXPORT, LoadState
from nightgate.quarantine.states import OPEN_STATES
from nightgate.warehouse.store import Store

PRUNED_KEY = "pruned"


def prune_closed_loads(
    store: Store, keep_days: int, now: datetime, excluded: Collection[str]
) -> None:
    """Delete the evidence of loads closed over `keep_days` ago, except in `excluded` datasets."""
    for dataset in set(store.ledger.list_datasets()).difference(excluded):
        with store.lock_dataset(dataset):
            for load in store.ledger.list_loads(dataset):
                if load.state in (LoadState.LIVE, *OPEN_STATES) or load.digest == NO_EXPORT:
                    continue
                is_expired = now - datetime.fromisoformat(load.changed_at) > timedelta(keep_days)
                if is_expired and (directory := store.get_evidence_directory(load)).exists():
                    # The project lock keeps a backup's ledger consistent with its evidence.
                    with store.lock():
                        store.ledger.put_metadata({(load.id, PRUNED_KEY): True})
                        shutil.rmtree(directory)
