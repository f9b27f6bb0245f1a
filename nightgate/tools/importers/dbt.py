"""Importer for dbt properties files. Jinja is never rendered."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from nightgate.tools.importers import rules
from nightgate.tools.importers.dbt_tests import TESTS, DbtTest, parse_column, parse_columns
from nightgate.tools.importers.source import Node, UnsupportedRuleError
from nightgate.tools.importers.target import Block, ImportedProject, Table
from nightgate.tools.importers.untyped_columns import list_text_compared_columns

JINJA = re.compile(r"\{[{%]")
CALL = re.compile(r"(?:\{\{)?\s*(ref|source)\s*\(([\w\s,'\".-]*)\)\s*(?:\}\})?")
# These settings affect what dbt stores or displays, but not a test's result.
IGNORED_KEYS = {
    "store_failures",
    "store_failures_as",
    "meta",
    "alias",
    "schema",
    "database",
    "docs",
}
FILTER_ARGUMENTS = ("row_condition", "from_condition", "condition")
TableEntry = tuple[Table, Node, Node | None]
"""A table, its node, and the node of its source if it has one."""
TableKey = tuple[str, str]
"""(source name, table name). The source name is "" for a ref()."""


def from_dbt(roots: Sequence[Node]) -> ImportedProject:
    """Convert the models, seeds, snapshots and sources in `roots` to a project."""
    importer = _DbtImporter()
    entries = [entry for root in roots for entry in importer.iter_tables(root)]
    for table, node, source in entries:
        with importer.project.skip_unsupported(node, f"The rest of {table.name}"):
            importer.read_table(table, node, source)
        table.grain = table.grain or _infer_grain(table)
        if columns := list_text_compared_columns(table):
            importer.project.warn(
                node,
                f"These columns of {table.name} have no `data_type`, so their CSV values are "
                f"compared as text, where 1.0 differs from 1: {', '.join(columns)}. Declare "
                "the type of each one that is not text.",
            )
    return importer.project


@dataclass
class _DbtImporter:
    project: ImportedProject = field(default_factory=ImportedProject)
    names: dict[TableKey, str] = field(default_factory=dict)

    def iter_tables(self, root: Node) -> Iterator[TableEntry]:
        with self.project.skip_unsupported(root, "The file"):
            root["version"].mark_consumed()
            for section in ("models", "seeds", "snapshots"):
                for node in root[section]:
                    yield from self._register_table(node, None)
            for source in root["sources"]:
                for node in source["tables"]:
                    yield from self._register_table(node, source)
            for node in root["unit_tests"]:
                self.project.skip(node, "A unit test", "it tests a model's SQL, not data.")

    def _register_table(self, node: Node, source: Node | None) -> Iterator[TableEntry]:
        with self.project.skip_unsupported(node, "A table"):
            owner, name = source["name"].get_text() if source else "", node["name"].get_text()
            table = self.project.add_table(name, f"{owner}_{name}" if owner else name)
            self.names[owner, name] = table.name
            yield table, node, source

    def resolve_table(self, call: str) -> str:
        """Return the dataset that the ref() or source() in `call` names, or add a reference."""
        match = CALL.fullmatch(call.strip())
        arguments = re.findall(r"['\"]([^'\"]+)['\"]", match[2]) if match else []
        if not match or not arguments:
            raise UnsupportedRuleError(f"`{call}` is not a plain ref() or source().")
        key = (arguments[0] if match[1] == "source" else "", arguments[-1])
        if key not in self.names:
            self.names[key] = self.project.add_reference(key[1], "_".join(filter(None, key)))
        return self.names[key]

    def read_table(self, table: Table, node: Node, source: Node | None) -> None:
        self.project.set_description(table, node["description"])
        owners = [node, source] if source else [node]
        tags = [tag for owner in owners for tag in _get_setting(owner, "tags").get_texts()]
        columns = [(self._declare_column(table, column), column) for column in node["columns"]]
        for name, owner in [*columns, (None, node)]:
            column_tags = _get_setting(owner, "tags").get_texts() if name else []
            label = f"{table.name}.{name}" if name else table.name
            for test in (*owner["tests"], *owner["data_tests"]):
                with self.project.skip_unsupported(test, f"The test {_get_name(test)} of {label}"):
                    self._import_test(table, name, test, [*tags, *column_tags])
            for constraint in owner["constraints"]:
                with self.project.skip_unsupported(constraint, f"A constraint of {label}"):
                    self._import_constraint(table, name, constraint)
        if node["constraints"] or any(column["constraints"] for _, column in columns):
            self.project.warn(
                node,
                f"The constraints of {table.name} are always enforced. In dbt that depends on "
                "`contract.enforced` and on the database.",
            )
        for version in node["versions"]:
            reason = "only what all versions share is carried over."
            self.project.skip(version, f"A version of {table.name}", reason)
        label = f"The freshness of {table.name}"
        if source:
            with self.project.skip_unsupported(_get_setting(node, "freshness"), label):
                if _import_freshness(table, node, source, tags):
                    self.project.warn(node, f"{label} {rules.FRESHNESS_WARNING}")

    def _declare_column(self, table: Table, node: Node) -> str:
        # dbt lets a documented column be absent, so only one with a type is declared.
        name, type_node = node["name"].get_text().strip('"`'), node["data_type"]
        with self.project.skip_unsupported(type_node, f"The type of {table.name}.{name}"):
            if column_type := rules.map_column_type(type_node.get_text("")):
                table.declare(name, column_type)
                rules.record_float(table, name, type_node.get_text())
            elif type_node:
                raise UnsupportedRuleError(f"`{type_node.get_text()}` has no counterpart.")
        return name

    def _import_test(self, table: Table, column: str | None, node: Node, tags: list[str]) -> None:
        test_name, body = _split_test(node)
        if test_name not in TESTS:
            raise UnsupportedRuleError("it has no counterpart. Write a `sql` or `python` check.")
        arguments = body["arguments"] or body
        _reject_jinja(body.value)
        if not _get_setting(body, "enabled").get_flag(True):
            raise UnsupportedRuleError("it is disabled.")
        filter_nodes = [_get_setting(body, "where"), *(arguments[key] for key in FILTER_ARGUMENTS)]
        filters = [item.get_text() for item in filter_nodes if item]
        where = " AND ".join(f"({sql})" if len(filters) > 1 else sql for sql in filters)
        defaults = {
            "name": body["name"].get_text(""),
            "description": body["description"].get_text(""),
            "where": where,
            "tags": list(dict.fromkeys([*tags, *_get_setting(body, "tags").get_texts()])),
            **_parse_severity(body),
        }
        has_thresholds = bool(defaults.get("warn_above") or defaults.get("fail_above"))
        test = DbtTest(table, column, arguments, has_thresholds, self.resolve_table)
        built = TESTS[test_name](test)
        checks = built if isinstance(built, list) else [built]
        for unread in body.iter_unread():
            if unread.key not in IGNORED_KEYS:
                raise UnsupportedRuleError(f"its setting `{unread.key}` has no counterpart.")
        name = {"name": defaults["name"]} if defaults["name"] else {}
        table.add_checks([check | name for check in checks], defaults)
        for difference in test.differences:
            self.project.warn(node, f"The test {test_name} of {table.name} {difference}")

    def _import_constraint(self, table: Table, column: str | None, node: Node) -> None:
        constraint_type = node["type"].get_text()
        columns = [column] if column else parse_columns(node["columns"])
        not_null: list[Block] = [{"type": "not_null", "column": name} for name in columns]
        unique: list[Block] = [{"type": "unique", "columns": columns}]
        by_type = {"not_null": not_null, "unique": unique, "primary_key": not_null + unique}
        checks = by_type.get(constraint_type)
        if constraint_type == "check":
            _reject_jinja(node.value)
            checks = [rules.build_expression(node["expression"].get_text())]
        if constraint_type == "foreign_key" and node["to"]:
            to, fields = self.resolve_table(node["to"].get_text()), node["to_columns"].get_texts()
            checks = [{"type": "relationships", "columns": columns, "to": to, "fields": fields}]
        if not checks:
            raise UnsupportedRuleError(f"this `{constraint_type}` has no counterpart.")
        table.add_checks(checks, {"name": node["name"].get_text("")})
        if constraint_type == "primary_key":
            table.grain = columns


def _split_test(test: Node) -> tuple[str, Node]:
    if isinstance(test.value, str):
        return test.value, Node(test.document, None)
    if "test_name" in test:
        return test["test_name"].get_text(), test
    if len(test.get_mapping()) != 1:
        raise UnsupportedRuleError("a test is one key, with its settings indented below it.")
    [test_name] = test.get_mapping()
    return test_name, test[test_name]


def _get_name(test: Node) -> str:
    if isinstance(test.value, dict):
        return str(test.value.get("test_name") or next(iter(test.value), "{}"))
    return str(test.value)


def _get_setting(owner: Node, key: str) -> Node:
    """Return the setting `key`, which dbt accepts under `config` or next to it."""
    return owner["config"][key] if key in owner["config"] else owner[key]


def _reject_jinja(value: object) -> None:
    """Raise `UnsupportedRuleError` for any Jinja in `value` except a lone ref() or source()."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key != "description"]
    for item in value if isinstance(value, list) else ():
        _reject_jinja(item)
    if isinstance(value, str) and JINJA.search(value) and not CALL.fullmatch(value.strip()):
        raise UnsupportedRuleError("it uses Jinja, which is never run.")


def _parse_severity(body: Node) -> Block:
    severity = _get_setting(body, "severity").get_text("error").lower()
    if severity not in ("error", "warn"):
        raise UnsupportedRuleError(f"`{severity}` is not a severity.")
    warn_above = _parse_threshold(_get_setting(body, "warn_if"))
    fail_above = _parse_threshold(_get_setting(body, "error_if"))
    if severity == "warn":
        return {"severity": "warn", "warn_above": warn_above or None}
    return {"warn_above": warn_above or None, "fail_above": fail_above or None}


def _parse_threshold(condition: Node) -> int:
    """Return the highest failure count that does not meet a `warn_if` or `error_if` condition."""
    text = "".join(condition.get_text("!=0").split())
    if text in ("!=0", "<>0"):
        return 0
    if (match := re.fullmatch(r">(=?)([0-9]{1,18})", text)) and text != ">=0":
        return int(match[2]) - bool(match[1])
    raise UnsupportedRuleError(f"`{condition.key}: {text}` is not an upper limit on failures.")


def _import_freshness(table: Table, node: Node, source: Node, tags: list[str]) -> bool:
    """Add the checks for a source table's `freshness`, and return whether there are any."""
    override, inherited = (_get_setting(node, "freshness"), _get_setting(source, "freshness"))
    column = _get_setting(node, "loaded_at_field") or _get_setting(source, "loaded_at_field")
    if not override and ("freshness" in node or "freshness" in node["config"]):
        return False  # `freshness: null` disables the inherited setting.
    limits = {
        key: (override if key in override else inherited)[key]
        for key in ("warn_after", "error_after")
    }
    checks = []
    for key, limit in limits.items():
        if limit and not column:
            raise UnsupportedRuleError("it needs a `loaded_at_field`.")
        if limit:
            name, unit = parse_column(column), limit["period"].get_text()
            check = rules.build_freshness_check(table, name, limit["count"].get_number(), unit)
            check["name"] = f"{name} within {check['max_age']}"
            checks.append(check | ({"severity": "warn"} if key == "warn_after" else {}))
    where = (override["filter"] or inherited["filter"]).get_text("")
    _reject_jinja(where)
    table.add_checks(checks, {"where": where, "tags": tags})
    return bool(checks)


def _infer_grain(table: Table) -> list[str]:
    """Return the first key that the tests require to be both unique and not null."""
    relaxing_keys = {"where", "severity", "fail_above"}
    strict_checks = [check for check in table.checks if relaxing_keys.isdisjoint(check)]
    not_null_columns = {check["column"] for check in strict_checks if check["type"] == "not_null"}
    keys = (c.get("columns") or [c["column"]] for c in strict_checks if c["type"] == "unique")
    return next((key for key in keys if not_null_columns.issuperset(key)), [])
