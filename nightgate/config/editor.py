"""In-place additions to the project file that preserve its comments and formatting."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any

import webencodings
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import YAMLError

from nightgate.config.loader import build_project
from nightgate.config.yaml_reader import parse_yaml
from nightgate.config.yaml_writer import build_node, create_yaml
from nightgate.core.errors import UsageError
from nightgate.core.files import write_atomically


class ProjectEditError(UsageError):
    """The project file cannot be edited without losing content."""


@dataclass(frozen=True)
class CommentedValue:
    """A value, and the comment at the end of its line."""

    value: Any
    comment: str = ""


def add_to_dataset(
    file: Path,
    name: str,
    settings: Mapping[str, CommentedValue],
    columns: Mapping[str, CommentedValue],
    checks: Sequence[CommentedValue],
) -> None:
    """Add to dataset `name` atomically. Raise `UsageError` if the result is invalid."""
    with _edit_project(file) as root:
        datasets = _get_unshared_block(root, "datasets", CommentedMap)
        dataset = _get_unshared_block(datasets, name, CommentedMap)
        for key, item in settings.items():
            _set_item(dataset, key, item)
        for column, item in columns.items():
            column_nodes = _get_unshared_block(dataset, "columns", CommentedMap)
            _set_item(column_nodes, build_node(column), item)
        for item in checks:
            check_nodes = _get_unshared_block(dataset, "checks", CommentedSeq)
            _set_item(check_nodes, len(check_nodes), item)


def add_to_group(file: Path, name: str, members: CommentedValue) -> None:
    """Create group `name`, or extend it. `members` must start with its current members."""
    with _edit_project(file) as root:
        groups = _get_unshared_block(root, "groups", CommentedMap)
        if name in groups:
            group = _get_unshared_block(groups, name, CommentedMap)
            group["datasets"].extend(map(build_node, members.value[len(group["datasets"]) :]))
        else:
            _set_item(_get_unshared_block(groups, name, CommentedMap), "datasets", members)


@contextmanager
def _edit_project(file: Path) -> Iterator[CommentedMap]:
    """Yield the root node of `file`, then validate the result and write it atomically."""
    old = webencodings.decode(file.read_bytes(), "utf-8")[0] if file.exists() else ""
    yaml, output = _create_round_trip_yaml(old), StringIO()
    try:
        root = yaml.load(old.replace("\r\n", "\n"))
    except YAMLError as error:
        raise ProjectEditError(f"{file} cannot be edited: {error}") from None
    if root is None:
        # ruamel drops the comments of a document that has no node.
        root = CommentedMap()
        output.write("".join(f"{line}\n" for line in old.splitlines() if line.strip() != "---"))
    _mark_anchors(root)
    yield root
    yaml.dump(root, output)
    new = output.getvalue()
    document = parse_yaml(new, str(file))
    if not _contains(document.data, parse_yaml(old, str(file)).data):
        raise ProjectEditError(f"Editing {file} would lose content. Set --project to another file.")
    build_project(document, file, alerts=False)
    text = new.replace("\n", "\r\n") if "\r\n" in old else new
    file.resolve().parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file.resolve(), text.encode(), fsync=True)


def _create_round_trip_yaml(text: str) -> YAML:
    """Return a serializer with the indentation and document marker that `text` uses."""
    yaml = create_yaml()
    yaml.explicit_start = text.startswith("---")
    indent = re.search(r"^\w+:.*\n(?:\s*(?:#.*)?\n)*( +)\w", text, re.MULTILINE)
    dash = re.search(r"^( *)\w+:.*\n\1( *)- ", text, re.MULTILINE)
    offset = len(dash[2]) if dash else 2
    yaml.indent(mapping=len(indent[1]) if indent else 2, sequence=offset + 2, offset=offset)
    return yaml


def _mark_anchors(block: Any) -> None:
    """Preserve unreferenced anchors, which ruamel would drop."""
    if isinstance(block, CommentedMap | CommentedSeq):
        block.anchor.always_dump = True
        for item in block.values() if isinstance(block, CommentedMap) else block:
            _mark_anchors(item)


def _get_unshared_block(parent: CommentedMap, key: str, node_type: type[Any]) -> Any:
    """Return the block at `key`, creating it if absent and copying it if an anchor shares it."""
    block = parent.get(key)
    if not isinstance(block, node_type):
        block = node_type()
    elif block.anchor.value or key not in dict(parent.non_merged_items()):
        block = node_type(block)
    parent[key] = block
    block.fa.set_block_style()
    return block


def _set_item(block: Any, key: Any, commented: CommentedValue) -> None:
    if isinstance(block, CommentedSeq):
        block.append(build_node(commented.value))
    else:
        block[key] = build_node(commented.value)
    if commented.comment:
        block.yaml_add_eol_comment(f"# {' '.join(commented.comment.split())}", key, column=0)


def _contains(new: Any, old: Any) -> bool:
    if isinstance(old, dict):
        return isinstance(new, dict) and all(_contains(new.get(k), old[k]) for k in old)
    if isinstance(old, list):
        return isinstance(new, list) and new[: len(old)] == old
    return old is None or new == old
