"""Column names and types, and the options for reading an export."""

import codecs
import re
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from nightgate.core.datetime_formats import translate_format
from nightgate.core.settings import Names, Settings, build_validation_error, suggest_name

MAX_DECIMAL_PRECISION = 38

SQL_TYPES = {
    "text": "VARCHAR",
    "integer": "BIGINT",
    "double": "DOUBLE",
    "boolean": "BOOLEAN",
    "date": "DATE",
    "timestamp": "TIMESTAMP",
    "timestamptz": "TIMESTAMPTZ",
}
DECIMAL = re.compile(r"decimal\((\d+),(\d+)\)")

LOAD_DATE = "_load_date"
# Internal columns of staged rows. They are excluded from published tables and user queries.
INTERNAL_COLUMN_PREFIX = "_nightgate_"
ROW_NUMBER_COLUMN = f"{INTERNAL_COLUMN_PREFIX}row"
FILE_INDEX_COLUMN = f"{INTERNAL_COLUMN_PREFIX}part"


def get_raw_column_name(name: str) -> str:
    """Return the staged column that keeps the text of each value of `name` that did not convert."""
    return f"{INTERNAL_COLUMN_PREFIX}raw_{name}"


def normalize_name(name: str) -> str:
    """Return the key by which column names are compared."""
    return name.strip().casefold()


def is_reserved(name: str) -> bool:
    return (key := normalize_name(name)) == LOAD_DATE or key.startswith(INTERNAL_COLUMN_PREFIX)


def resolve_encoding(label: str) -> Any:
    """Look up `label` as a WHATWG encoding, then as a Python codec, or raise ValueError."""
    import webencodings

    if encoding := webencodings.lookup(label):
        return encoding
    try:
        b"\n".decode(label, "ignore")  # raises LookupError for a binary codec
        return webencodings.Encoding(label, codecs.lookup(label))
    except (LookupError, ValueError):
        raise ValueError(f"`{label}` is not an encoding, such as utf-8 or windows-1252") from None


def to_sql_type(column_type: str) -> str:
    """Return the DuckDB type of `column_type`. A model's column already has a DuckDB type."""
    return SQL_TYPES.get(column_type) or column_type.replace("decimal(", "DECIMAL(", 1)


def is_numeric_type(column_type: str) -> bool:
    return column_type.startswith(("integer", "double", "decimal"))


def is_temporal_type(column_type: str) -> bool:
    return column_type.startswith(("date", "timestamp"))


class Column(Settings):
    """A column's type. `amount: double` is short for `amount: {type: double}`."""

    type: str = Field("text", description=f"{', '.join(SQL_TYPES)} or decimal(p,s).")
    format: Names = Field((), description="strptime formats of a date or timestamp.")
    aliases: Names = Field((), description="The column's other names in the header.")
    private: bool = Field(False, description="Never quote its values in messages or samples.")

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value

    @field_validator("type")
    @classmethod
    def _validate_type(cls, value: str) -> str:
        name = value.replace(" ", "").lower()
        if match := DECIMAL.fullmatch(name):
            if not (1 <= int(match[1]) <= MAX_DECIMAL_PRECISION and int(match[2]) <= int(match[1])):
                raise ValueError("decimal(p,s) takes p from 1 to 38, and s no larger than p")
        elif name not in SQL_TYPES:
            hint = suggest_name(name, [*SQL_TYPES, "decimal(18,2)"])
            raise ValueError(f"`{value}` is not a column type. {hint}")
        return name

    @model_validator(mode="after")
    def _validate_formats(self) -> Self:
        if self.format and not is_temporal_type(self.type):
            raise ValueError("`format` requires a date or timestamp column: set `type`")
        for time_format in self.format:
            translate_format(time_format)
        return self


class ReadOptions(Settings):
    """File parsing options of a dataset or reference."""

    columns: dict[str, Column] = Field({}, description="Column types, by name.")
    encoding: str | None = Field(None, description="For text with no byte order mark; else UTF-8.")
    delimiter: str | None = Field(None, description="Else from `sep=` or the header.")
    quote: str | None = Field(None, description="The quote character, or `''` for none.")
    escape: str | None = Field(
        None, description="The character that escapes a quote, a delimiter or a line break."
    )
    header: bool | None = Field(
        None, description="`false` if there is no header row: `columns` gives the names, in order."
    )
    skip_footer: int | None = Field(
        None, ge=0, description="The number of last rows to drop, not counting empty ones."
    )
    decimal_mark: str | None = Field(None, description="`.` or `,`.")
    null_values: Names = Field((), description="Text that stands for a blank, such as NA.")
    sheet: str | None = Field(None, description="The sheet of a workbook that has several.")
    totals: Literal["skip", "keep"] | None = Field(
        None, description="What to do with total and subtotal rows."
    )

    @field_validator("columns")
    @classmethod
    def _validate_column_names(cls, columns: dict[str, Column]) -> dict[str, Column]:
        owners: dict[str, str] = {}
        for name, column in columns.items():
            if is_reserved(name) or not name.strip():
                raise ValueError(f"a column cannot be named `{name}`")
            for alias in (name, *column.aliases):
                if (owner := owners.setdefault(normalize_name(alias), name)) != name:
                    raise ValueError(f"`{alias}` would match both `{owner}` and `{name}`")
        return columns

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, label: str | None) -> str | None:
        return None if label is None or resolve_encoding(label).name == "utf-8" else label

    @field_validator("delimiter")
    @classmethod
    def _validate_delimiter(cls, value: str | None) -> str | None:
        value = "\t" if value in ("tab", "\\t") else value
        if value is not None and not re.fullmatch(r'(?!\w+\Z)[^\0\r\n"]+', value, re.ASCII):
            raise ValueError('expected a delimiter with no quote, such as ";" or "~|~", or tab')
        return value

    @field_validator("quote", "escape")
    @classmethod
    def _validate_special_character(cls, value: str | None) -> str | None:
        if value and not re.fullmatch(r"[^\0\sA-Za-z0-9_]", value):
            raise ValueError("expected one punctuation character, or '' for none")
        return value

    @model_validator(mode="after")
    def _validate_read_options(self) -> Self:
        if self.header is False and not self.columns:
            raise build_validation_error("`header: false` needs `columns`, in file order", "header")
        for key, character in (("quote", self.quote), ("escape", self.escape)):
            if character and character in (self.delimiter or ",;|"):
                raise build_validation_error(f"`{key}` cannot be a character of the delimiter", key)
        return self

    @field_validator("decimal_mark")
    @classmethod
    def _validate_decimal_mark(cls, value: str | None) -> str | None:
        if value not in (None, ".", ","):
            raise ValueError('expected "." or ","')
        return value

    @property
    def alias_map(self) -> dict[str, str]:
        return map_aliases(self.columns)


def map_aliases(columns: dict[str, Column]) -> dict[str, str]:
    """Map each normalized name and alias to the declared column name."""
    return {
        normalize_name(alias): name
        for name, column in columns.items()
        for alias in (*column.aliases, name)
    }
