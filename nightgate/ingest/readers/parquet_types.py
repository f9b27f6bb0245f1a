"""Decodes the Parquet logical types that PyArrow returns without their meaning."""

import struct
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from nightgate.ingest.conversion.types import format_interval

SPARK_METADATA_KEY = b"org.apache.spark.version"


class _IntervalScalar(pa.ExtensionScalar):  # type: ignore[misc]
    def as_py(self, **_: Any) -> str | None:
        if self.value is None:
            return None
        months, days, milliseconds = struct.unpack("<III", self.value.as_py())
        return format_interval(months, days, milliseconds * 1_000_000)


class _IntervalType(pa.ExtensionType):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(pa.binary(12), "nightgate.interval")

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> Any:
        return cls()

    def __arrow_ext_scalar_class__(self) -> type:
        return _IntervalScalar


def resolve_logical_types(schema: pa.Schema, metadata: pq.FileMetaData) -> dict[str, pa.DataType]:
    """Return the logical type of each column for which it differs from `schema`."""
    is_from_spark = SPARK_METADATA_KEY in (metadata.metadata or {})
    leaves = map(metadata.schema.column, range(metadata.num_columns))
    leaf_types = [_resolve_leaf_type(leaf, is_from_spark) for leaf in leaves]
    if all(leaf_type is None for leaf_type in leaf_types):
        return {}
    remaining = iter(leaf_types)
    resolved = [(field, _replace_leaves(field.type, remaining)) for field in schema]
    return {field.name: data_type for field, data_type in resolved if data_type != field.type}


def _resolve_leaf_type(leaf: pq.ColumnSchema, is_from_spark: bool) -> pa.DataType | None:
    if leaf.physical_type == "INT96" and is_from_spark:  # Spark stores these in UTC
        return pa.timestamp("us", "UTC")
    if leaf.logical_type.type == "UUID":
        return pa.uuid()
    return _IntervalType() if leaf.converted_type == "INTERVAL" else None


def _replace_leaves(
    data_type: pa.DataType, leaf_types: Iterator[pa.DataType | None]
) -> pa.DataType:
    """Substitute `leaf_types` into `data_type`, in Parquet's depth-first order of leaves."""

    def replace_field(field: pa.Field) -> pa.Field:
        return field.with_type(_replace_leaves(field.type, leaf_types))

    if pa.types.is_struct(data_type):
        return pa.struct(list(map(replace_field, data_type)))
    if pa.types.is_map(data_type):
        return pa.map_(replace_field(data_type.key_field), replace_field(data_type.item_field))
    if pa.types.is_large_list(data_type):
        return pa.large_list(replace_field(data_type.value_field))
    if pa.types.is_list(data_type) or pa.types.is_fixed_size_list(data_type):
        return pa.list_(replace_field(data_type.value_field), getattr(data_type, "list_size", -1))
    if isinstance(data_type, pa.BaseExtensionType):
        _replace_leaves(data_type.storage_type, leaf_types)  # consumes the type's leaves
        return data_type
    leaf_type = next(leaf_types)
    return data_type if leaf_type is None else leaf_type
