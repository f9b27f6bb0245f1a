"""The check type registry, and construction of checks from project file blocks."""

from difflib import get_close_matches
from typing import Annotated, Any

from pydantic import PlainValidator

from nightgate.checks import types
from nightgate.checks.base import CHECK_REGISTRY, Check
from nightgate.core.settings import build_validation_error, suggest_name

MIN_KEY_SIMILARITY = 0.7  # difflib ratio, for a misspelled `type` key


def get_check_types() -> dict[str, type[Check]]:
    types.register_types()
    return dict(CHECK_REGISTRY)


def build_check(block: Any) -> Check:
    if isinstance(block, Check):
        return block
    if not isinstance(block, dict) or not isinstance(block.get("type"), str):
        keys = [str(key) for key in block] if isinstance(block, dict) else []
        typos = get_close_matches("type", keys, 1, MIN_KEY_SIMILARITY)
        hint = f" Did you mean `type` for `{typos[0]}`?" if typos and typos != ["type"] else ""
        example = "{type: not_null, column: id}"
        raise build_validation_error(f"a check needs a `type`, as in {example}.{hint}")
    settings = dict(block)
    name = settings.pop("type")
    if name not in CHECK_REGISTRY:
        types.register_types(until=lambda: name in CHECK_REGISTRY)
    if name not in CHECK_REGISTRY:
        hint = suggest_name(name, CHECK_REGISTRY)
        raise build_validation_error(f"`{name}` is not a check type. {hint}", "type")
    return CHECK_REGISTRY[name].model_validate(settings)


AnyCheck = Annotated[Check, PlainValidator(build_check)]
