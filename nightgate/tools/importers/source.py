"""A YAML tree that tracks the keys that were read, so that the rest can be reported."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from decimal import Decimal, InvalidOperation
from typing import Any

from nightgate.config.yaml_reader import Document, Location
from nightgate.core.errors import UsageError

MAX_DECIMAL_EXPONENT = 38


class UnsupportedRuleError(UsageError):
    """A part of the source file is invalid, or has no Nightgate equivalent."""


@dataclass(frozen=True)
class Node:
    """A value in a document. It is falsy where the document has no value.

    The `get_` methods raise `UnsupportedRuleError` if the value has another type.
    """

    document: Document
    value: Any
    location: Location = ()
    visited: dict[Location, bool] = field(default_factory=dict)
    """The locations that were read, each mapped to whether its whole subtree is consumed."""

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, key: str) -> Node:
        return self._get_child(key, self.get_mapping().get(key))

    def __contains__(self, key: str) -> bool:
        return key in self.get_mapping()

    def __iter__(self) -> Iterator[Node]:
        """Iterate over the items of a list. A scalar counts as a list of one item."""
        if isinstance(self.value, dict):
            raise self._build_type_error("a list")
        if isinstance(self.value, list):
            return (self._get_child(index, item) for index, item in enumerate(self.value))
        return iter([self] if self else [])

    def get_mapping(self) -> dict[str, Any]:
        if self and not isinstance(self.value, dict):
            raise self._build_type_error("keys and values")
        return self.value or {}

    def get_text(self, default: str | None = None) -> str:
        value = self.value if self else default
        if not isinstance(value, str):
            raise self._build_type_error("one value")
        return value

    def get_texts(self) -> list[str]:
        return [item.get_text() for item in self]

    def get_flag(self, default: bool = False) -> bool:
        word = self.get_text(str(default)).lower()
        if word not in ("true", "yes", "on", "false", "no", "off"):
            raise self._build_type_error("true or false")
        return word in ("true", "yes", "on")

    def get_number(self, default: int | None = None) -> Decimal:
        try:
            number = Decimal(self.get_text(None if default is None else str(default)))
        except InvalidOperation as error:
            raise self._build_type_error("a number") from error
        if not number.is_finite() or abs(number.adjusted()) > MAX_DECIMAL_EXPONENT:
            raise self._build_type_error("a number")
        return number

    def mark_consumed(self) -> None:
        """Exclude this node's subtree from `iter_unread`."""
        self.visited[self.location] = True

    def iter_unread(self) -> Iterator[Node]:
        """Yield the descendant keys that have a value and were never read."""
        if self.visited.get(self.location) or not isinstance(self.value, dict | list):
            return
        pairs = self.value.items() if isinstance(self.value, dict) else enumerate(self.value)
        for segment, value in pairs:
            child = replace(self, value=value, location=(*self.location, segment))
            if child.location in self.visited or isinstance(segment, int):
                yield from child.iter_unread()
            elif value:
                yield child

    @property
    def key(self) -> str:
        """The nearest mapping key in `location`."""
        return next((key for key in self.location[::-1] if isinstance(key, str)), "the file")

    def _get_child(self, segment: str | int, value: Any) -> Node:
        self.visited.setdefault((*self.location, segment), False)
        return replace(self, value=value, location=(*self.location, segment))

    def _build_type_error(self, expected: str) -> UnsupportedRuleError:
        return UnsupportedRuleError(f"`{self.key}` needs {expected}.")
