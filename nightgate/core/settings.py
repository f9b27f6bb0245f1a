"""The base model, field types and validation helpers for the project file."""

import re
from collections.abc import Iterable
from datetime import timedelta
from difflib import get_close_matches
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, WithJsonSchema, model_validator
from pydantic_core import PydanticCustomError

SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
DURATION = r"(\d{1,6}(?:\.\d+)?) ?([smhd])"


class Settings(BaseModel):
    # Validators are built on first use, which shortens start-up.
    model_config = ConfigDict(
        extra="forbid", frozen=True, defer_build=True, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, value: Any) -> Any:
        """Reject unknown keys, and drop null values so that their defaults apply."""
        if not isinstance(value, dict):
            return value
        for key in value:
            if key not in cls.model_fields:
                hint = suggest_name(str(key), cls.model_fields)
                raise build_validation_error(f"`{key}` is not a known key here. {hint}", key)
        return {key: item for key, item in value.items() if item is not None}


def build_validation_error(message: str, *location: str | int) -> PydanticCustomError:
    """Return a validation error for `location`, a key path relative to the current model."""
    return PydanticCustomError("setting", "{message}", {"message": message, "location": location})


def _parse_duration(value: object) -> object:
    if isinstance(value, timedelta):
        return value
    if match := re.fullmatch(DURATION, str(value).strip().lower()):
        return timedelta(seconds=float(match[1]) * SECONDS_PER_UNIT[match[2]])
    raise ValueError("expected a number and a unit, such as 30s, 90m, 6h or 2d")


Duration = Annotated[
    timedelta,
    BeforeValidator(_parse_duration),
    WithJsonSchema({"type": "string", "pattern": f"^{DURATION}$"}),
]


def _wrap_string(value: object) -> object:
    return [value] if isinstance(value, str) else value


Names = Annotated[
    tuple[str, ...], BeforeValidator(_wrap_string, json_schema_input_type=str | list[str])
]
"""A list of strings. A single string is accepted as a list of one."""


def suggest_name(word: str, known: Iterable[str], default: str = "") -> str:
    """Return a hint with the closest match in `known`, else `default` or all of `known`."""
    choices = {choice.lower(): choice for choice in sorted(known)}
    if nearest := get_close_matches(word.strip().lower(), choices, n=1, cutoff=0.5):
        return f"Did you mean `{choices[nearest[0]]}`?"
    return default or (f"Known: {', '.join(choices.values())}." if choices else "There are none.")
