import json
import os
import shutil
import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
PRINT_IMPORTS = """
import json, grimp
graph = grimp.build_graph("nightgate", cache_dir=None)
print(json.dumps({m: list(graph.find_modules_directly_imported_by(m)) for m in graph.modules}))
"""


def test_import_graph_has_no_cycles(tmp_path):
    """Imports inside functions and under TYPE_CHECKING count too."""
    # grimp reads one directory tree, so give it the installed layout.
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for package, directory in pyproject["tool"]["setuptools"]["package-dir"].items():
        target = tmp_path.joinpath(*package.split("."))
        shutil.copytree(ROOT / directory, target, symlinks=True)
    environment = os.environ | {"JOBLIB_MULTIPROCESSING": "0", "PYTHONPATH": str(tmp_path)}
    output = subprocess.check_output(
        [sys.executable, "-c", PRINT_IMPORTS], cwd=tmp_path, env=environment
    )
    imports = json.loads(output)
    assert {"nightgate.config.project", "nightgate.checks.base"} <= imports.keys()
    TopologicalSorter(imports).prepare()  # raises CycleError, which lists the cycle
