"""Add `metric_sql` to the check results that a format 1 store recorded without it."""

from typing import Any

from nightgate.warehouse.ledger.database import REPORT_KEY, Ledger

METRIC_CHECK_TYPES = ("row_count", "metric", "history")


def add_metric_sql(ledger: Ledger, model_names: list[str]) -> None:
    """Take each result's SQL from its message, if its load has a measurement of that SQL."""
    # Redaction needs the table of a model's check, which these results do not record.
    model_prefixes = tuple(f"{name}: " for name in model_names)
    for dataset in ledger.list_datasets():
        for load in ledger.list_loads(dataset):
            report = ledger.get_metadata(load, REPORT_KEY) or {}
            results = [
                result
                for result in report.get("checks", ())
                if result["type"] in METRIC_CHECK_TYPES
                and "metric_sql" not in result
                and not result["name"].startswith(model_prefixes)
            ]
            if results:
                keys = ledger.list_metadata_keys(load)
                for result in results:
                    result["metric_sql"] = _find_metric_sql(result, keys)
                ledger.put_metadata({(load.id, REPORT_KEY): report})


def _find_metric_sql(result: dict[str, Any], measurement_keys: list[str]) -> str | None:
    """Return the longest measured SQL for which the message starts with `SQL is `."""
    sql = result["message"]
    while sql := sql.rpartition(" is ")[0]:
        if any(key.startswith(f"Aggregate(sql={sql!r},") for key in measurement_keys):
            return str(sql)
    return None
