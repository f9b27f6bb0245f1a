"""Importer for the `quality_checks` of PyCharter pipelines. Expressions are never run."""

from collections.abc import Iterator, Sequence
from math import ceil, floor
from pathlib import PurePosixPath

from nightgate.tools.importers.rules import WARN_SEVERITIES
from nightgate.tools.importers.source import Node, UnsupportedRuleError
from nightgate.tools.importers.target import Block, ImportedProject

SECTION = "quality_checks"


def from_pycharter(roots: Sequence[Node]) -> ImportedProject:
    """Convert each block in `roots` that has `quality_checks` to a dataset."""
    project = ImportedProject(whole_tables=False)
    for root in roots:
        blocks = list(_iter_load_blocks(root))
        if not blocks:
            project.warn(root, f"The file has no `{SECTION}`.")
        for load_block in blocks:
            with project.skip_unsupported(load_block[SECTION], f"`{SECTION}`"):
                _import_table(project, load_block)
    return project


def _iter_load_blocks(node: Node) -> Iterator[Node]:
    """Yield the blocks at or below `node` that have `quality_checks`."""
    if isinstance(node.value, dict) and SECTION in node:
        yield node
    elif isinstance(node.value, dict):
        for key in [key for key, value in node.value.items() if SECTION in repr(value)]:
            yield from _iter_load_blocks(node[key])
    elif isinstance(node.value, list):
        for item in node:
            yield from _iter_load_blocks(item)


def _import_table(project: ImportedProject, load_block: Node) -> None:
    table = project.add_table(_get_table_name(load_block))
    for node in load_block[SECTION]:
        with project.skip_unsupported(node, f"A check of {table.name}"):
            checks = _build_checks(node)
            is_warning = node["severity"].get_text("fail").lower() in WARN_SEVERITIES
            defaults = {key: node[key].get_text("") for key in ("name", "description")}
            defaults["severity"] = "warn" if is_warning else ""
            for unread in node.iter_unread():
                raise UnsupportedRuleError(f"its setting `{unread.key}` has no counterpart.")
            table.add_checks(checks, defaults)


def _get_table_name(load_block: Node) -> str:
    keys = [key for key in ("target", "database") if isinstance(load_block.value.get(key), dict)]
    for block in (load_block, *(load_block[key] for key in keys)):
        for key in ("table", "target_table", "path", "name"):
            if isinstance(block.value.get(key), str):
                name = block[key].get_text()
                return PurePosixPath(name).stem if key == "path" else name
    return PurePosixPath(load_block.document.name).stem


def _build_checks(node: Node) -> list[Block]:
    check_type = node["type"].get_text()
    if check_type == "row_count":
        return _build_row_count_checks(node)
    if check_type == "expression":
        raise UnsupportedRuleError(
            f"`{node['expression'].get_text('')}` is Python, which is never run. Write a function "
            "of the load, and name it in {type: python, function: module:name}."
        )
    if check_type not in ("null_rate", "uniqueness"):
        raise UnsupportedRuleError(f"`{check_type}` has no counterpart.")
    if not (fields := node["fields"].get_texts()):
        raise UnsupportedRuleError("it has no `fields`.")
    if check_type == "uniqueness":  # Each field is a separate key, not part of a compound one.
        return [{"type": "unique", "column": name} for name in fields]
    max_percent = f"{node['max_null_percent'].get_number(0):f}"
    return [{"type": "null_rate", "column": name, "max_percent": max_percent} for name in fields]


def _build_row_count_checks(node: Node) -> list[Block]:
    ranges: list[Block] = []
    if node["exact"]:
        ranges.append(dict.fromkeys(("min", "max"), node["exact"].get_text()))
    if node["expected"]:
        expected = node["expected"].get_number()
        tolerance = expected * node["tolerance_percent"].get_number(0) / 100
        ranges.append({"min": ceil(expected - tolerance), "max": floor(expected + tolerance)})
    if node["min"] or node["max"] or not ranges:
        ranges.append({key: node[key].get_text("") for key in ("min", "max")})
    return [{"type": "row_count", **bounds} for bounds in ranges]
