"""Convert Arrow arrays to the project's column types, exactly or not at all."""
