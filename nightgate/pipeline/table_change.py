"""Plan the change that a load makes to its table's columns and key."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from nightgate.core.errors import CannotRun
from nightgate.core.schema import INTERNAL_COLUMN_PREFIX, LOAD_DATE, normalize_name
from nightgate.core.sql import quote_identifier
from nightgate.ingest.staged import StagedLoad
from nightgate.pipeline.context import RunContext
from nightgate.pipeline.table_resolver import TableResolver
from nightgate.warehouse.tables import schema_evolution
from nightgate.warehouse.tables.definitions import Table, build_files_select
from nightgate.warehouse.tables.derived import is_intact


class TableChange(NamedTuple):
    table: Table
    rewritten: dict[str, str]
    """The table's files by date, if its columns' names or types change."""
    problem: str | None = None


def get_published_columns(context: RunContext, dataset_name: str) -> dict[str, str]:
    """Return the table's columns under their current names, or {} if it has no rows."""
    table = context.store.get_table(dataset_name)
    has_rows = table and context.store.ledger.count_live_rows(dataset_name)
    return (
        schema_evolution.resolve_column_aliases(
            table.data_columns, context.get_dataset(dataset_name)
        )
        if table and has_rows
        else {}
    )


def compute_next_columns(
    context: RunContext, dataset_name: str, staged: StagedLoad
) -> dict[str, str]:
    """Return the table's columns after `staged` is published."""
    dataset = context.get_dataset(dataset_name)
    published = get_published_columns(context, dataset_name)
    for name, column_type in staged.columns.items():
        # Text is also the type of a column that has only had blank values.
        may_be_untyped = (
            published.get(name) == "text" != column_type and name not in dataset.columns
        )
        if may_be_untyped and schema_evolution.is_all_blank(
            context.store.get_data_files(dataset_name), name
        ):
            published[name] = column_type
    columns = schema_evolution.merge_columns(published, staged, dataset)
    # Views name the grain, so the table has it even where the load does not.
    present = set(map(normalize_name, [*columns, LOAD_DATE]))
    return columns | {key: "text" for key in dataset.grain if normalize_name(key) not in present}


def plan_change(resolver: TableResolver, staged: StagedLoad, temp_directory: Path) -> TableChange:
    """Return the table after `staged` is published, or the problem that prevents it."""
    dataset, columns = (
        resolver.dataset,
        compute_next_columns(resolver.context, resolver.dataset_name, staged),
    )
    change = TableChange(
        Table(resolver.dataset_name, columns | {LOAD_DATE: "date"}, dataset.mode, dataset.grain), {}
    )
    if (stored := resolver.store.get_table(resolver.dataset_name)) is None:
        return change
    types_changed = not stored.data_columns.items() <= columns.items()
    key_changed = (stored.mode, stored.grain) != (dataset.mode, dataset.grain)
    if not (types_changed or key_changed):
        return change
    # The load's own date is excluded, since the load replaces it.
    files = {
        key: file
        for key, file in resolver.store.get_data_files(resolver.dataset_name).items()
        if key != str(resolver.load_date)
    }
    try:
        if types_changed:
            # Converting a damaged file would give it a valid checksum.
            if not is_intact(resolver.store, resolver.dataset_name, files):
                raise CannotRun(
                    f"The columns of {resolver.dataset_name} cannot change while one of its files "
                    "is missing or damaged. Run `nightgate verify --repair`."
                )
            read_options = schema_evolution.add_column_types(dataset, columns)
            files = schema_evolution.convert_files(
                files, read_options, resolver.project.timezone, temp_directory
            )
            change = TableChange(change.table, files)
        if dataset.grain and (
            dataset.mode == "upsert" or (key_changed and dataset.mode == "append")
        ):
            _validate_grain(resolver, change.table, files)
    except CannotRun as error:
        return TableChange(change.table, {}, str(error))
    return change


def _validate_grain(resolver: TableResolver, table: Table, files: Mapping[str, str]) -> None:
    """Raise CannotRun if published rows have blank or duplicate keys under the new grain."""
    readable = {key: _get_readable_path(resolver, file) for key, file in files.items()}
    append_table = replace(table, mode="append")
    resolver.session.register_table(
        f"{INTERNAL_COLUMN_PREFIX}rekeyed",
        partial(build_files_select, append_table, readable, table.name),
    )
    key = ", ".join(map(quote_identifier, table.grain))
    blank = " OR ".join(f"{quote_identifier(column)} IS NULL" for column in table.grain)
    if table.mode == "upsert":
        violation_clause = f"GROUP BY {key}, {LOAD_DATE} HAVING count(*) > 1 OR {blank}"
    else:
        violation_clause = f"WHERE NOT ({blank}) GROUP BY {key} HAVING count(*) > 1"
    dates = (
        f"SELECT max({LOAD_DATE}) AS day FROM {INTERNAL_COLUMN_PREFIX}rekeyed {violation_clause}"
    )
    [(load_date,)] = resolver.session.fetch_rows(f"SELECT min(day) FROM ({dates})")
    if load_date:
        raise CannotRun(
            f"The table cannot be `{table.mode}` on {', '.join(table.grain)}: "
            f"the load of {load_date} has keys that would be blank or repeat. "
            "Undo the change, or retract that load."
        )


def _get_readable_path(resolver: TableResolver, file: str) -> str:
    in_table = Path(file).is_relative_to(resolver.store.tables_directory)
    return file if in_table else str(resolver.session.link_file(Path(file)))
