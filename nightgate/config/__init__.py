"""The project file: its models, loader, editor, JSON Schema and lineage."""
