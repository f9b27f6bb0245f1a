"""A YAML parser that keeps scalars as strings and records the line number of each key."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import webencodings
import yaml

from nightgate.core.errors import UsageError

MAX_FILE_BYTES = 16 << 20
MAX_VALUE_COUNT = 1_000_000
MAX_DEPTH = 40
NULL_LITERALS = ("", "~", "null", "Null", "NULL")
LITERAL_KEYS = ("null_values", "values")  # under these, `NULL` and `~` are strings
Location = tuple[str | int, ...]


class YamlDocumentError(UsageError):
    """A YAML file is unreadable, malformed or has an invalid value."""


@dataclass
class Document:
    name: str
    data: Any = None
    lines: dict[Location, int] = field(default_factory=dict)

    def describe_location(self, location: Sequence[str | int]) -> str:
        """Return the file name and the line of `location`, or of its nearest ancestor."""
        prefix: Location = ()
        for key in location:
            prefix = (*prefix, key) if (*prefix, key) in self.lines else prefix
        return f"{self.name}, line {self.lines.get(prefix, 1)}"

    def build_error(self, location: Sequence[str | int], problem: str) -> UsageError:
        return YamlDocumentError(f"{self.describe_location(location)}: {problem}")


def read_yaml(path: Path) -> Document:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise YamlDocumentError(f"{path} is larger than the limit, {MAX_FILE_BYTES >> 20} MB.")
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise YamlDocumentError(f"{path}, line {line}: invalid bytes. Save it as UTF-8.") from None
    except OSError as error:
        raise YamlDocumentError(f"{path} cannot be read: {error.strerror}.") from error
    return parse_yaml(text, str(path))


def parse_yaml(text: str, name: str) -> Document:
    document = Document(name)
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        _check_depth(text, loader, name)
        node = yaml.compose(text, loader)
    except yaml.YAMLError as error:
        raise YamlDocumentError(_format_syntax_error(error, text, name)) from None
    document.data = None if node is None else _build_value(node, (), document)
    return document


def _check_depth(text: str, loader: Any, name: str) -> None:
    # The C loader is recursive, so deep nesting would overflow the stack.
    depth = 0
    for event in yaml.parse(text, loader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise YamlDocumentError(f"{name} nests deeper than {MAX_DEPTH} levels, the limit.")


def _format_syntax_error(error: yaml.YAMLError, text: str, name: str) -> str:
    if (mark := getattr(error, "problem_mark", None)) is None:
        return f"{name} is not valid YAML: {str(error).splitlines()[0]}."
    line = "".join(text.splitlines()[mark.line : mark.line + 1])
    if "\t" in line:
        fix = "Use spaces, not tabs."
    elif "\u00a0" in text:
        fix = "Replace the file's no-break spaces (U+00A0) with ordinary spaces."
    elif "```" in text:
        fix = "Remove the Markdown code fences (```)."
    elif "unknown escape" in str(error) or "hexdecimal" in str(error):
        fix = "Put text that has a backslash in single quotes."
    else:
        fix = "Check the indentation, and put quotes around a value that has any of : , { } [ ] *"
    context_mark = getattr(error, "context_mark", None)
    start = f", in the block from line {context_mark.line + 1}" if context_mark else ""
    return f"{name}, line {mark.line + 1}: {getattr(error, 'problem', '')}{start}. {fix}"


def _build_value(node: yaml.Node, location: Location, document: Document) -> Any:
    document.lines.setdefault(location, node.start_mark.line + 1)
    if len(document.lines) > MAX_VALUE_COUNT or len(location) > MAX_DEPTH:
        raise YamlDocumentError(f"{document.name} has too many values, or a recursive anchor.")
    if isinstance(node, yaml.SequenceNode):
        items = enumerate(node.value)
        return [_build_value(item, (*location, index), document) for index, item in items]
    if isinstance(node, yaml.MappingNode):
        return _build_mapping(node, location, document)
    return node.value


def _build_mapping(node: yaml.MappingNode, location: Location, document: Document) -> Any:
    merged: dict[str, Any] = {}
    explicit: dict[str, Any] = {}
    for key_node, value_node in _merge_decimal_types(node.value):
        key, line = key_node.value, key_node.start_mark.line + 1
        if not isinstance(key, str):
            raise YamlDocumentError(f"{document.name}, line {line}: put quotes around {{...}}.")
        path = (*location, key)
        first_line, document.lines[path] = document.lines.get(path), line
        if key in explicit:
            raise document.build_error(path, f"`{key}` is repeated from line {first_line}.")
        is_plain = isinstance(value_node, yaml.ScalarNode) and not value_node.style
        if node.flow_style and is_plain and not value_node.value:
            fix = "Inside { }, write `key: value`, and put quotes around a value that has a comma."
            raise document.build_error(path, f"`{key}` has no value. {fix}")
        is_null = is_plain and value_node.value in (("",) if key in LITERAL_KEYS else NULL_LITERALS)
        value = None if is_null else _build_value(value_node, path, document)
        if key != "<<":
            explicit[key] = value
            continue
        for block in value if isinstance(value, list) else [value]:
            if not isinstance(block, dict):
                raise document.build_error(path, "`<<` takes a mapping, such as `<<: *common`.")
            merged = block | merged
    return merged | explicit


def _merge_decimal_types(pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """Rejoin `decimal(18,2)`, which a flow mapping splits at the comma."""
    joined_pairs = pairs[:1]
    for key, value in pairs[1:]:
        last_key, last = joined_pairs[-1]
        joined = f"{last.value},{key.value}" if isinstance(last, yaml.ScalarNode) else ""
        if value.value == "" and re.fullmatch(r"(?i)decimal ?\( ?\d+,\d+ ?\)", joined):
            joined_pairs[-1] = (last_key, yaml.ScalarNode(last.tag, joined, last.start_mark))
        else:
            joined_pairs.append((key, value))
    return joined_pairs
