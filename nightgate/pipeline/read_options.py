"""A digest of the settings that decide which rows an export's bytes give."""

import hashlib
import json

from nightgate.core.schema import ReadOptions

READ_OPTIONS_KEY = "export:read_options"


def compute_read_options_digest(options: ReadOptions, timezone: str) -> str:
    """Return the digest. It omits column types, whose changes are applied to published rows."""
    values = options.model_dump(
        include=ReadOptions.model_fields.keys() - {"columns"}, exclude_defaults=True
    )
    formats = {name: column.format for name, column in options.columns.items() if column.format}
    text = json.dumps([values, formats, timezone], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
