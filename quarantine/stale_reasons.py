"""Recorded reasons for which a table is stale although its loads are published."""

from nightgate.warehouse.store import Store

STALE_REASONS_PREFIX = "stale_reasons:"


def _get_stale_reasons(store: Store, table: str) -> dict[str, str]:
    return dict(store.ledger.get_setting(STALE_REASONS_PREFIX + table, {}))


def list_stale_reasons(store: Store, table: str) -> list[str]:
    """Return the reasons of the dataset or model `table`, ordered by cause."""
    return [reason for _, reason in sorted(_get_stale_reasons(store, table).items())]


def set_stale_reason(store: Store, table: str, cause: str, reason: str | None) -> bool:
    """Record `reason`, a sentence that dashboards show, or clear that of `cause` with None.

    Call it inside a commit. Return whether the reason changed.
    """
    reasons = _get_stale_reasons(store, table)
    if reasons.get(cause) == reason:
        return False
    updated = {key: text for key, text in (reasons | {cause: reason}).items() if text}
    store.ledger.set_setting(STALE_REASONS_PREFIX + table, updated or None)
    return True
