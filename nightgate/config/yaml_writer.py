"""Serialization of settings as YAML for the project file."""

import re
import sys
from collections.abc import Callable
from functools import cache
from io import StringIO
from typing import Any

import duckdb
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from nightgate.config.loader import VARIABLE_PATTERN
from nightgate.config.yaml_reader import NULL_LITERALS
from nightgate.core.sql import quote_identifier

PLAIN_SCALAR = re.compile(r"[\w/][\w ./%-]*(?<! )|decimal\(\d+,\d+\)")


class _StringResolver(VersionedResolver):
    """Resolves scalars such as 007, NO and 1.50 as strings, so that they round-trip unchanged."""

    @property
    def versioned_resolver(self) -> Any:
        tag = "tag:yaml.org,2002:"
        return {"<": [(f"{tag}merge", re.compile("<<$"))], "": [(f"{tag}null", re.compile("$"))]}


def create_yaml() -> YAML:
    """Return a round-trip serializer that never wraps lines."""
    yaml = YAML()
    yaml.Resolver, yaml.preserve_quotes, yaml.width = _StringResolver, True, sys.maxsize
    return yaml


def build_node(value: Any, allow_plain: Callable[[str], object] = PLAIN_SCALAR.fullmatch) -> Any:
    """Convert `value` to a flow-style node, double-quoting strings that `allow_plain` rejects."""
    if isinstance(value, str):
        is_plain = allow_plain(value) and value not in NULL_LITERALS
        return value if is_plain else DoubleQuotedScalarString(value)
    if isinstance(value, dict):
        node: Any = CommentedMap((key, build_node(value[key], allow_plain)) for key in value)
    elif isinstance(value, list | tuple):
        node = CommentedSeq(build_node(item, allow_plain) for item in value)
    else:
        return "null" if value is None else str(value).lower()  # a number, boolean or date
    node.fa.set_flow_style()
    return node


def format_inline_yaml(value: Any) -> str:
    """Serialize `value` as one line of YAML, with quotes only where the syntax requires them."""
    # Wrap it in a mapping: in a sequence, ruamel omits the braces of a mapping with one key.
    create_yaml().dump(build_node({"key": value}, _can_be_plain), output := StringIO())
    line = output.getvalue().removeprefix("{key: ").removesuffix("}\n")
    return _escape_unprintable(line)  # ruamel does not escape every invisible character


def format_comment(text: str) -> str:
    """Format `text` as a one-line YAML comment."""
    return f"# {_escape_unprintable(' '.join(text.split()))}"


def contains_variable(value: Any) -> bool:
    """Return whether `value` contains a `${NAME}`, which the loader would expand."""
    return bool(VARIABLE_PATTERN.search(str(value)))


def quote_if_needed(name: str) -> str:
    """Quote the SQL identifier `name` unless it is valid unquoted."""
    is_plain = re.fullmatch(r"[A-Za-z_]\w*", name) and name.lower() not in _load_sql_keywords()
    return name if is_plain else quote_identifier(name)


@cache
def _load_sql_keywords() -> set[str]:
    with duckdb.connect() as connection:
        query = "SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category <> 'unreserved'"
        return {word for (word,) in connection.execute(query).fetchall()}


def _can_be_plain(text: str) -> bool:
    # ruamel follows YAML 1.2, and would leave these unquoted where the 1.1 reader rejects them.
    return text.isprintable() and not re.search("[:?]", text)


def _escape_unprintable(text: str) -> str:
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)
