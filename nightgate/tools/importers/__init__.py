"""Importers that convert other tools' suites to a project file."""
