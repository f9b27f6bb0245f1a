"""Importer for contracts in version 3 of the Open Data Contract Standard (ODCS)."""

import re
from collections.abc import Sequence
from itertools import product

from nightgate.config.yaml_writer import quote_if_needed
from nightgate.core.errors import UsageError
from nightgate.core.schema import Column, is_temporal_type
from nightgate.tools.importers import rules
from nightgate.tools.importers.odcs_quality import add_rule
from nightgate.tools.importers.source import Node, UnsupportedRuleError
from nightgate.tools.importers.target import Block, ImportedProject, Table

PUBLIC_CLASSIFICATIONS = ("", "public", "internal")
TIME_FIELDS = {"yyyy": "%Y", "MM": "%m", "dd": "%d", "HH": "%H", "mm": "%M", "ss": "%S"}
ColumnIndex = dict[str, tuple[Table, str]]
"""The table and column for each `object.property`, by logical and by physical name."""


class InvalidContractError(UsageError):
    """The file is not an ODCS version 3 contract."""


def from_odcs(roots: Sequence[Node]) -> ImportedProject:
    """Convert the contracts in `roots` to a project, or raise `InvalidContractError`."""
    project = ImportedProject()
    for root in roots:
        with project.skip_unsupported(root, "The rest of the contract"):
            if not root["apiVersion"].get_text("").startswith("v3") or not root["kind"]:
                raise InvalidContractError(
                    f"{root.document.name} is not an ODCS version 3 contract: it needs "
                    "`apiVersion: v3.x.y` and `kind: DataContract`."
                )
            if not list(root["schema"]):
                project.warn(root["schema"], "The contract has no `schema`, so it names no table.")
            columns: ColumnIndex = {}
            for node in root["schema"]:
                with project.skip_unsupported(node, "The rest of an object"):
                    _read_object(project, node, columns)
            for sla in root["slaProperties"]:
                label = f"The service level {sla['property'].get_text('')}"
                with project.skip_unsupported(sla, label):
                    _read_service_level(sla, root["slaDefaultElement"], columns)
                    project.warn(sla, f"The latency {rules.FRESHNESS_WARNING}")
    return project


def _get_names(node: Node) -> list[str]:
    """Return the physical name and the logical name of an object or property."""
    return [node["physicalName"].get_text(node["name"].get_text()), node["name"].get_text()]


def _read_object(project: ImportedProject, node: Node, columns: ColumnIndex) -> None:
    table = project.add_table(*_get_names(node))
    project.set_description(table, node["description"])
    keys, declared, label = [], [], f"The rest of a property of {table.name}"
    # A property's rule may name a later property, so declare all types first.
    for child in node["properties"]:
        with project.skip_unsupported(child, label):
            declared.append((_declare_column(project, table, child), child))
    for column, child in declared:
        with project.skip_unsupported(child, label):
            _read_rules(project, table, column, child)
            for names in product(_get_names(node), _get_names(child)):
                columns[".".join(names)] = (table, column)
            position = child["primaryKeyPosition"].get_number(-1)
            keys += [(position, column)] if child["primaryKey"].get_flag() else []
    table.grain = [column for _, column in sorted(keys, key=lambda key: key[0])]
    for rule in node["quality"]:
        add_rule(project, table, None, rule)


def _declare_column(project: ImportedProject, table: Table, node: Node) -> str:
    column, options = _get_names(node)[0], node["logicalTypeOptions"]
    path = f"{table.name}.{column}"
    physical = rules.map_column_type(node["physicalType"].get_text(""))
    logical = rules.map_column_type(node["logicalType"].get_text(""))
    column_type = physical or logical or "text"
    if (physical, logical) == ("double", "integer"):
        column_type = "integer"
    table.physical_names[node["name"].get_text()] = column
    rules.record_float(table, column, node["physicalType"].get_text(""))
    node["classification"].mark_consumed()
    settings: Block = {"private": True} if _is_private(node.value) else {}
    if options["format"]:
        with project.skip_unsupported(options["format"], f"The format of {path}"):
            column_type, overrides = _convert_format(column_type, options["format"].get_text())
            settings |= overrides
    if physical or logical:
        table.declare(column, column_type, **settings)
    else:
        table.declare_untyped(column, **settings)
    return column


def _is_private(value: object) -> bool:
    """Return whether a property, or one nested in it, has a non-public classification."""
    if isinstance(value, list):
        return any(map(_is_private, value))
    if not isinstance(value, dict):
        return False
    label = str(value.get("classification") or "").strip().lower()
    children = [value.get("properties"), value.get("items")]
    return label not in PUBLIC_CLASSIFICATIONS or _is_private(children)


def _read_rules(project: ImportedProject, table: Table, column: str, node: Node) -> None:
    path, options = f"{table.name}.{column}", node["logicalTypeOptions"]
    for flag, check in (("required", "not_null"), ("unique", "unique")):
        if node[flag].get_flag():
            table.add_checks([{"type": check, "column": column}], {})
    for build_checks in (_build_range, _build_length, _build_pattern, _build_multiple):
        with project.skip_unsupported(options, f"An option of {path}"):
            table.add_checks(build_checks(table, column, options), {})
    for key in ("properties", "items"):
        if node[key]:
            reason = "a nested value is one text of JSON here."
            project.skip(node[key], f"What is nested in {path}", reason)
    for unread in list(options.iter_unread()):
        project.skip(options[unread.key], f"`{unread.key}` of {path}", "it has no counterpart.")
    for rule in node["quality"]:
        add_rule(project, table, column, rule)


def _convert_format(column_type: str, java_format: str) -> tuple[str, Block]:
    """Return the type and settings of a column that has the Java date format `java_format`."""
    if not is_temporal_type(column_type):
        raise UnsupportedRuleError(f"`{java_format}` is not checked.")
    column_type = "timestamp" if column_type == "date" and "H" in java_format else column_type
    if java_format.startswith("yyyy-MM-dd"):
        return column_type, {}
    date_format = re.sub("|".join(TIME_FIELDS), lambda field: TIME_FIELDS[field[0]], java_format)
    if not re.fullmatch(r"(%[YmdHMS]|[ ./:-])+", date_format):
        raise UnsupportedRuleError(f"give `{java_format}` as a strptime `format`.")
    try:
        Column.model_validate({"type": column_type, "format": date_format})
    except ValueError as error:
        raise UnsupportedRuleError(f"`{java_format}` is not a whole date.") from error
    return column_type, {"format": date_format}


def _build_range(table: Table, column: str, options: Node) -> list[Block]:
    limits = {}
    for sign, side in ((">", "Minimum"), ("<", "Maximum")):
        bound, exclusive = options[side.lower()], options[f"exclusive{side}"]
        # `exclusive...` is a boolean in version 3.0, and a bound in version 3.1.
        is_bound = rules.try_parse_bound(exclusive.get_text("")) is not None
        if is_bound:
            limits[sign] = exclusive.get_text()
        if bound:
            operator = f"{sign}=" if is_bound or not exclusive.get_flag() else sign
            limits[operator] = bound.get_text()
    for text in limits.values():
        if rules.try_parse_bound(text) is None:
            raise UnsupportedRuleError(f"`{text}` is neither a number nor a YYYY-MM-DD date.")
    return [rules.build_range_check(table, column, limits)] if limits else []


def _build_length(table: Table, column: str, options: Node) -> list[Block]:
    bounds = {key: options[f"{key}Length"].get_text("") for key in ("min", "max")}
    return [{"type": "length", "column": column, **bounds}] if any(bounds.values()) else []


def _build_pattern(table: Table, column: str, options: Node) -> list[Block]:
    pattern = options["pattern"]
    return [rules.build_regex_check(table, column, pattern.get_text())] if pattern else []


def _build_multiple(table: Table, column: str, options: Node) -> list[Block]:
    if not options["multipleOf"]:
        return []
    table.declare(column, "double")
    exact = quote_if_needed(column)
    if table.get_type(column) == "double":
        exact = f"CAST(CAST({exact} AS VARCHAR) AS DECIMAL(38, 12))"
    return [rules.build_expression(f"{exact} % {options['multipleOf'].get_number():f} = 0")]


def _read_service_level(sla: Node, default_element: Node, columns: ColumnIndex) -> None:
    if sla["property"].get_text() not in ("latency", "ly", "freshness"):
        raise UnsupportedRuleError("it has no counterpart among checks.")
    element = (sla["element"] or default_element).get_text("")
    if element not in columns:
        raise UnsupportedRuleError(f"its element `{element}` is not a property in `schema`.")
    table, column = columns[element]
    if not is_temporal_type(table.get_type(column) or ""):
        raise UnsupportedRuleError(f"`{element}` is not a date.")
    count, unit = sla["value"].get_number(), sla["unit"].get_text()
    table.add_checks([rules.build_freshness_check(table, column, count, unit)], {})
