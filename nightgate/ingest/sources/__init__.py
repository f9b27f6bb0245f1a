"""Export sources: local directories, object stores and databases."""
