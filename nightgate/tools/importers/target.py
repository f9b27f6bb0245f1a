"""The project that an importer builds, with warnings about what was not imported exactly."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any
from unicodedata import normalize

from pydantic import ValidationError

from nightgate.checks.registry import build_check, get_check_types
from nightgate.checks.sql_ordering import find_ordered_columns
from nightgate.config.loader import build_project
from nightgate.config.yaml_reader import parse_yaml, read_yaml
from nightgate.config.yaml_writer import contains_variable, format_comment, format_inline_yaml
from nightgate.core.errors import CannotRun, UsageError
from nightgate.core.schema import INTERNAL_COLUMN_PREFIX, is_reserved, normalize_name
from nightgate.core.sql import parenthesize_sql
from nightgate.tools.importers.source import Node, UnsupportedRuleError
from nightgate.tools.validation import iter_foreign_columns
from nightgate.warehouse.sql_parsing import find_table_names
from nightgate.warehouse.tables.definitions import HISTORY_SUFFIX

Block = dict[str, Any]
MAX_TABLE_NAME_LENGTH = 80
MAX_YAML_KEY_LENGTH = 1000
EXACT_NUMBER = "decimal(38,9)"
KEY_CHECK_TYPES = ("unique", "relationships", "reconcile")
HEADER = """\
# Point each `export` and `path` at your files, give a type to each column that SQL computes with,
# and then run `nightgate validate`.
# Differences from the source tool: empty and whitespace-only values are NULL, SQL and regular
# expressions use DuckDB's dialect, `range` rejects NaN and infinity, and the built-in checks
# reject an empty export or a value that is not of its column's type."""


@dataclass
class Table:
    name: str
    description: str = ""
    grain: list[str] = field(default_factory=list)
    columns: dict[str, Block] = field(default_factory=dict)
    checks: list[Block] = field(default_factory=list)
    untyped_columns: set[str] = field(default_factory=set)
    """The normalized names of columns that are declared as text because they have no type."""
    float_columns: set[str] = field(default_factory=set)
    """The normalized names of columns that are floating-point in the source tool too."""
    key_columns: set[str] = field(default_factory=set)
    """The normalized names of columns that a SQL check groups by, which need an exact type."""
    physical_names: dict[str, str] = field(default_factory=dict)
    """The column name for each ODCS property name."""
    _declared_names: dict[str, str] = field(default_factory=dict)
    _check_name_counts: Counter[str] = field(default_factory=Counter)

    def declare(self, column: str, column_type: str, **settings: Any) -> None:
        """Declare `column` with `column_type`, unless it already has a type."""
        if is_reserved(column) or not column.strip() or contains_variable(column):
            raise UnsupportedRuleError(f"a column cannot be named `{column}`.")
        if len(format_inline_yaml(column)) > MAX_YAML_KEY_LENGTH:
            raise UnsupportedRuleError("a column's name is too long to be a key in YAML.")
        declared_name = self._declared_names.setdefault(normalize_name(column), column)
        self.columns.setdefault(declared_name, {"type": column_type, **settings})
        if column_type != "text" and normalize_name(column) in self.untyped_columns:
            self.untyped_columns.remove(normalize_name(column))
            self.columns[declared_name]["type"] = column_type

    def declare_untyped(self, column: str, **settings: Any) -> None:
        """Declare `column` as text until a later `declare` call supplies a type."""
        if not self.get_type(column):
            self.declare(column, "text", **settings)
            self.untyped_columns.add(normalize_name(column))

    def has_type(self, column: str) -> bool:
        return bool(self.get_type(column)) and normalize_name(column) not in self.untyped_columns

    def get_type(self, column: str) -> str | None:
        declared_name = self._declared_names.get(normalize_name(column))
        return str(self.columns[declared_name]["type"]) if declared_name else None

    def add_checks(self, blocks: Sequence[Block], defaults: Block) -> None:
        """Add `blocks` with `defaults`, or raise `UnsupportedRuleError` if any is invalid."""
        merged = [block | {k: v for k, v in defaults.items() if k not in block} for block in blocks]
        checks = [{k: v for k, v in block.items() if v not in (None, "", [])} for block in merged]
        for check in checks:
            self._validate_check(check)
        for check in checks:
            if name := check.get("name"):
                self._check_name_counts[name] += 1
                check["name"] = _append_count(name, self._check_name_counts[name])
        self.checks += checks

    def _validate_check(self, check: Block) -> None:
        if contains_variable(check):
            raise UnsupportedRuleError("it has ${...}, which a project file reads as a variable.")
        prefix = f"as a `{check['type']}` check, "
        if unknown := check.keys() - {"type", *get_check_types()[check["type"]].model_fields}:
            raise UnsupportedRuleError(f"{prefix}`{min(unknown)}` is not a known key here.")
        try:
            build_check(check)
        except ValidationError as error:
            first = error.errors()[0]
            message = first.get("ctx", {}).get("error", first["msg"])
            keys = "".join(f"{key}: " for key in first["loc"][:1])
            raise UnsupportedRuleError(f"{prefix}{keys}{message}") from error
        sql_keys = [key for key in ("sql", "where", "to_where", "metric") if key in check]
        queries = {key: f"SELECT {parenthesize_sql(check[key])}" for key in sql_keys}
        if "to_where" in check and find_ordered_columns(queries["to_where"]):
            raise UnsupportedRuleError(
                f"`{check['to_where']}` could compare columns of {check['to']} as text, where 100 "
                "is less than 20. Add a CAST to each column, and import again."
            )
        for query in filter(None, [*queries.values(), check.get("query")]):
            self._validate_query(query)

    def _validate_query(self, query: str) -> None:
        try:
            table_names = find_table_names(query) - {normalize_name(self.name)}
        except CannotRun as error:
            raise UnsupportedRuleError(str(error)) from error
        for name in table_names:
            # The name of a common table expression is not a table.
            if not re.search(rf'{re.escape(name)}"?\s+as\s*\(', query, re.IGNORECASE):
                raise UnsupportedRuleError(f"its SQL reads {name}. Write it as a `sql` check.")
        for columns in find_ordered_columns(query):
            if names := " and ".join(f"`{name}`" for name in columns if not self.has_type(name)):
                raise UnsupportedRuleError(
                    f"it would compare {names} as text, where 100 is less than 20. Give each a "
                    "type (`data_type` in dbt, `logicalType` in ODCS), and import again."
                )


@dataclass
class ImportedProject:
    whole_tables: bool = True
    """Whether the other tool's checks evaluate a whole table rather than one batch."""
    tables: dict[str, Table] = field(default_factory=dict)
    references: list[str] = field(default_factory=list)
    groups: dict[str, list[str]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    """A message for each rule that was omitted, or not imported exactly."""
    _used_names: set[str] = field(default_factory=set)

    def add_table(self, *names: str) -> Table:
        """Add and return a dataset with the first unused name in `names`."""
        name = self._allocate_name(*names)
        return self.tables.setdefault(name, Table(name))

    def add_reference(self, *names: str) -> str:
        """Add a reference with the first unused name in `names`, and return that name."""
        self.references.append(self._allocate_name(*names))
        return self.references[-1]

    def _allocate_name(self, *names: str) -> str:
        candidates = list(map(_sanitize_table_name, names))
        while True:
            for name in candidates:
                keys = {normalize_name(name), normalize_name(name + HISTORY_SUFFIX)}
                if self._used_names.isdisjoint(keys):
                    self._used_names |= keys
                    return name
            candidates = [f"{candidates[-1][:MAX_TABLE_NAME_LENGTH]}_{len(self._used_names) + 1}"]

    def skip(self, node: Node, label: str, reason: object) -> None:
        """Record that `node`, described by `label`, is not imported."""
        node.mark_consumed()
        self.warn(node, f"{label} is left out: {reason}")

    def warn(self, node: Node, text: str) -> None:
        self.warnings.append(f"{node.document.describe_location(node.location)}: {text}")

    @contextmanager
    def skip_unsupported(self, node: Node, label: str) -> Iterator[None]:
        """Convert an `UnsupportedRuleError` to a warning that `label` was omitted."""
        try:
            yield
        except UnsupportedRuleError as error:
            self.skip(node, label, error)

    def set_description(self, table: Table, node: Node) -> None:
        with self.skip_unsupported(node, f"The description of {table.name}"):
            if contains_variable(node.get_text("")) or "{{" in node.get_text(""):
                raise UnsupportedRuleError("it is a template.")
            table.description = node.get_text("").strip()

    def make_keys_exact(self) -> None:
        """Change `double` key columns to decimals, since distinct long keys can be one double."""
        matched = set(self._iter_key_columns())
        for table in self.tables.values():
            grain = set(map(normalize_name, table.grain))
            for name, column in table.columns.items():
                key = normalize_name(name)
                is_matched = (table.name, key) in matched and key not in table.float_columns
                if (key in grain or is_matched) and column["type"] == "double":
                    column["type"] = EXACT_NUMBER
                    self.warnings.append(
                        f"{table.name}.{name} is a key, so it is {EXACT_NUMBER}, which is exact. "
                        "Make it `integer` if it holds whole numbers."
                    )

    def group_cycles(self) -> None:
        """Add a group for each set of tables whose checks read each other, directly or not."""
        reachable = {
            name: {to for block in table.checks if (to := block.get("to")) in self.tables}
            for name, table in self.tables.items()
        }
        for middle, source in product(self.tables, repeat=2):
            if middle in reachable[source]:
                reachable[source] |= reachable[middle]
        for name in self.tables:
            members = [t for t in self.tables if t in reachable[name] and name in reachable[t]]
            if len(members) > 1 and members[0] == name:
                self.groups[self._allocate_name(f"{name}_group")] = members

    def _iter_key_columns(self) -> Iterator[tuple[str, str]]:
        """Yield each (table, column) whose values a check deduplicates or looks up."""
        for table in self.tables.values():
            yield from ((table.name, column) for column in table.key_columns)
            for block in table.checks:
                if block["type"] in KEY_CHECK_TYPES:
                    check = build_check(block)
                    yield from ((table.name, normalize_name(c)) for c in check.get_column_names())
                    yield from ((to, normalize_name(c)) for to, c in iter_foreign_columns(check))

    def to_yaml(self) -> str:
        """Return the text of the project file."""
        lines = [HEADER]
        if self.references:
            lines.append("references:")
        for name in self.references:
            path = format_inline_yaml({"path": f"{name}.csv"})
            lines.append(f"  {format_inline_yaml(name)}: {path}")
        if self.groups:
            lines.append("groups:  # datasets whose checks read each other publish together")
            lines += [
                f"  {format_inline_yaml(name)}: {format_inline_yaml({'datasets': members})}"
                for name, members in self.groups.items()
            ]
        lines.append("datasets:")
        for table in self.tables.values():
            lines.append(f"  {format_inline_yaml(table.name)}:")
            lines += [*(f"    {line}" for line in self._iter_dataset_lines(table)), ""]
        if self.warnings:
            lines.append("# Not carried over, or not exactly:")
        lines += [format_comment(f"- {remark}") for remark in self.warnings]
        return "\n".join(lines).rstrip() + "\n"

    def _iter_dataset_lines(self, table: Table) -> Iterator[str]:
        if table.description:
            yield f"description: {format_inline_yaml(table.description)}"
        yield f"export: exports/{table.name}_{{date}}.csv"
        if any(check["type"] == "freshness" for check in table.checks):
            yield 'due: "00:00"  # freshness is measured from this time'
        if self.whole_tables:
            yield "mode: snapshot  # or append, if each export has only new rows"
        yield f"grain: {format_inline_yaml(table.grain)}"
        if table.columns:
            yield "columns:"
        for name, column in table.columns.items():
            value = column if len(column) > 1 else column["type"]
            yield f"  {format_inline_yaml(name)}: {format_inline_yaml(value)}"
        if table.checks:
            yield "checks:"
        yield from (f"  - {format_inline_yaml(check)}" for check in table.checks)


def _append_count(name: str, count: int) -> str:
    return f"{name} ({count})" if count > 1 else name


def _sanitize_table_name(name: str) -> str:
    words = re.findall(r"\w+", normalize("NFC", name))
    return "_".join(words).replace(INTERNAL_COLUMN_PREFIX, "_")[:MAX_TABLE_NAME_LENGTH] or "data"


class EmptyImportError(UsageError):
    """The source files define no table."""


Importer = Callable[[Sequence[Node]], ImportedProject]


def import_files(importer: Importer, files: Sequence[Path]) -> ImportedProject:
    """Convert `files` with `importer`, and verify that the resulting project loads.

    Raise `EmptyImportError` if the files define no table.
    """
    roots = [Node(document, document.data) for document in map(read_yaml, files)]
    imported = importer(roots)
    imported.make_keys_exact()
    imported.group_cycles()
    for root in roots:
        if unread := Counter(node.key for node in root.iter_unread()):
            keys = ", ".join(_append_count(key, count) for key, count in unread.items())
            imported.warnings.append(f"{root.document.name}: these keys are left out: {keys}.")
    if not imported.tables:
        raise EmptyImportError("\n".join(["There is no table to import.", *imported.warnings]))
    build_project(parse_yaml(imported.to_yaml(), "The imported suite"), Path("imported.yml"))
    return imported
