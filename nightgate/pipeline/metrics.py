"""Build the query of a metric's daily series."""

from nightgate.config.project import Project
from nightgate.core.schema import LOAD_DATE
from nightgate.core.sql import parenthesize_sql, quote_identifier
from nightgate.warehouse.tables.definitions import HISTORY_SUFFIX, View


def build_metric_view(project: Project, name: str) -> View:
    """Return the series under the newest version, with a column for each version."""
    metric = project.metrics[name]
    dataset = project.datasets.get(metric.table)
    by_snapshot = dataset and dataset.mode == "snapshot" and metric.date == LOAD_DATE
    source = metric.table + HISTORY_SUFFIX if by_snapshot else metric.table
    numbered = list(enumerate(metric.versions, 1))
    version_columns = ", ".join(
        f"{parenthesize_sql(version.sql)} AS v{number}" for number, version in numbered
    )
    version_cases = " ".join(
        f"WHEN date >= DATE '{version.effective}' THEN {{0}}{number}"
        for number, version in numbered[::-1]
    )
    newest, date_column = len(numbered), quote_identifier(metric.date)
    version_names = ", ".join(f"v{number}" for number, _ in numbered)
    return View(
        f"metrics.{name}",
        f"""SELECT date, v{newest} AS value, v{max(newest - 1, 1)} AS previous_value,
            CASE {version_cases.format("v")} ELSE v1 END AS as_reported,
            CASE {version_cases.format("")} ELSE 1 END AS version_in_force, {version_names}
        FROM (
            SELECT CAST({date_column} AS DATE) AS date, {version_columns}
            FROM {quote_identifier(source)} AS {quote_identifier(metric.table)} GROUP BY 1)""",
        needs=(metric.table,),
    )
