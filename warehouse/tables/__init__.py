"""The dashboard tables: their definitions, data files and catalog."""
