"""pyproject.toml declares every third-party package that the source imports."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
CONFIG = tomllib.loads((ROOT / "pyproject.toml").read_text())
REQUIREMENTS = [
    Requirement(line)
    for lines in (
        CONFIG["project"]["dependencies"],
        *CONFIG["project"]["optional-dependencies"].values(),
    )
    for line in lines
]


def find_imported_modules():
    for directory in CONFIG["tool"]["setuptools"]["package-dir"].values():
        for file in (ROOT / directory).rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Import):
                    yield from (alias.name.partition(".")[0] for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    yield node.module.partition(".")[0]


def test_third_party_imports_are_declared():
    declared = {canonicalize_name(requirement.name) for requirement in REQUIREMENTS}
    distributions = packages_distributions()
    modules = set(find_imported_modules()) - sys.stdlib_module_names - {"nightgate"}
    assert "duckdb" in modules
    assert [
        module
        for module in sorted(modules)
        if declared.isdisjoint(map(canonicalize_name, distributions.get(module, [module])))
    ] == []


def test_requirements_have_upper_bounds():
    assert [
        requirement.name
        for requirement in REQUIREMENTS
        if not any(specifier.operator == "<" for specifier in requirement.specifier)
    ] == []
