"""The project file's JSON Schema, generated from the settings models and check types."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema
from pydantic_core import core_schema

from nightgate.checks.registry import get_check_types
from nightgate.config.loader import VARIABLE_PATTERN
from nightgate.config.project import Project
from nightgate.core.schema import SQL_TYPES
from nightgate.core.settings import Settings

Schema = dict[str, Any]
# Editors parse `007` as a number and `true` as a boolean, but Nightgate reads both as strings.
SCALAR_TYPES = ["string", "number", "boolean"]
VARIABLE_SCHEMA = {"type": "string", "pattern": VARIABLE_PATTERN.pattern}
NULL_SCHEMA = {"type": "null"}


class _InputSchemaGenerator(GenerateJsonSchema):
    """Generates the schema of the accepted input, which is wider than the validated types."""

    ignored_warning_kinds = {"non-serializable-default", "skipped-choice"}  # noqa: RUF012

    def str_schema(self, schema: core_schema.StringSchema) -> Schema:
        return super().str_schema(schema) | {"type": SCALAR_TYPES}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: core_schema.ModelSchema) -> Schema:
        block = super().model_schema(schema)
        for key, value in block["properties"].items():
            metadata = {"description": value.pop("description")} if "description" in value else {}
            value.pop("default", None)
            is_required = key in block.get("required", ())
            block["properties"][key] = metadata | _add_variable_and_null(value, is_required)
        return block


def _add_variable_and_null(value: Schema, is_required: bool) -> Schema:
    """Extend `value` to accept a variable, and null if it is optional."""
    if value.get("type") in ("array", "object") and is_required:
        return value
    choices = [choice for choice in value.get("anyOf", [value]) if choice != NULL_SCHEMA]
    return {"anyOf": [*choices, VARIABLE_SCHEMA, *([] if is_required else [NULL_SCHEMA])]}


def build_project_schema() -> Schema:
    check_types = dict(sorted(get_check_types().items()))
    models: list[type[Settings]] = [Project, *check_types.values()]
    references, schema = models_json_schema(
        [(model, "validation") for model in models], schema_generator=_InputSchemaGenerator
    )
    defs = schema["$defs"]
    checks = {name: references[model, "validation"] for name, model in check_types.items()}
    for name, reference in checks.items():
        defs[reference["$ref"].rpartition("/")[2]]["properties"]["type"] = {"const": name}
    defs["AnyCheck"] = {
        "type": "object",
        "required": ["type"],
        "properties": {"type": {"enum": list(check_types)}},
        # Unlike oneOf, this lets an editor report the invalid key.
        "allOf": [
            {"if": {"properties": {"type": {"const": name}}, "required": ["type"]}, "then": block}
            for name, block in checks.items()
        ],
    }
    for table in ("Dataset", "Model"):
        defs[table]["properties"]["checks"]["anyOf"][0]["items"] = {"$ref": "#/$defs/AnyCheck"}
    _add_shorthands(defs)
    title = {"$schema": _InputSchemaGenerator.schema_dialect, "title": "Nightgate project file"}
    return {**defs.pop("Project"), **title, "$defs": defs}


def _add_shorthands(defs: Schema) -> None:
    """Add the scalar shorthands, which pydantic's schema does not include."""
    decimal = {"type": "string", "pattern": r"^decimal ?\( ?\d+ ?, ?\d+ ?\)$"}
    defs["Column"]["properties"]["type"]["anyOf"][:1] = [{"enum": list(SQL_TYPES)}, decimal]
    for name, key in {"Column": "type", "Route": "url", "Ignored": "finding"}.items():
        defs[name] = {"anyOf": [defs[name], defs[name]["properties"][key]]}
    defs["Project"]["properties"]["alerts"]["anyOf"].append({"type": "string"})
