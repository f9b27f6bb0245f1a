"""`check` takes short cuts at the start and end of its process. Nothing may be lost by them."""

import gc
import json
import os
import subprocess
import sys

import pytest

NOTES = """
from nightgate import RowCheck

notes = open("notes.txt", "w")
notes.write("never flushed")

def anything(table):
    return True

class Lenient(RowCheck):
    type = "range"
    column: str

    def failing(self, load):
        return "false"
"""


def run_check(workspace, **environment):
    argv = [sys.executable, "-m", "nightgate", "check", "d", "one.csv", "--json"]
    environment = (
        os.environ | {"PYTHONUNBUFFERED": "", "TMPDIR": str(workspace.directory)} | environment
    )
    process = subprocess.run(
        argv, cwd=workspace.directory, env=environment, capture_output=True, text=True
    )
    assert not process.stderr
    return process.returncode, json.loads(process.stdout)["outcome"]


@pytest.mark.parametrize("rows", [2, 700_000])
def test_check_leaves_no_temp_files(workspace, rows):
    workspace.write_suite().load(1, "id\nfirst\n")
    gc.collect()  # closes this process's ledger
    workspace.write("one.csv", "id\n" + "same-id\n" * rows)
    before = set(workspace.directory.rglob("*"))
    # These hooks end a process that uses Python's memory without the interpreter's lock.
    assert run_check(workspace, PYTHONMALLOC="debug") == (1, "quarantined")
    assert set(workspace.directory.rglob("*")) == before


@pytest.mark.parametrize(
    ("checks", "top"), [("[{type: python, function: 'own:anything'}]", ""), ("[]", "plugins: own")]
)
def test_check_flushes_files_opened_by_user_code(workspace, checks, top):
    workspace.write_suite(f"grain: []\nchecks: {checks}", top).write("own.py", NOTES)
    workspace.write("one.csv", "id\n1\n")
    assert run_check(workspace) == (0, "published")
    assert (workspace.directory / "notes.txt").read_text() == "never flushed"


def test_plugin_check_type_overrides_built_in(workspace):
    checks = "[{type: row_count, min: 1}, {type: range, column: id}]"
    workspace.write_suite(f"grain: []\nchecks: {checks}", "plugins: own").write("own.py", NOTES)
    workspace.write("one.csv", "id\n1\n")
    assert run_check(workspace) == (0, "published")


def test_check_exits_130_when_interrupted_during_import(workspace):
    workspace.write_suite(top="plugins: own").write(
        "own.py",
        "import signal\n"
        "try: signal.raise_signal(signal.SIGINT)\n"
        "except KeyboardInterrupt: raise ImportError\n",
    )
    # A test run in the background inherits SIG_IGN for SIGINT.
    listen = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    argv = [sys.executable, "-c", f"{listen}; import nightgate.__main__", "check", "d", "one.csv"]
    process = subprocess.run(argv, cwd=workspace.directory, capture_output=True)
    assert (process.returncode, process.stderr) == (130, b"")
