"""Runs the examples in the pages about the outward features.

A block marked `file=NAME` is written to that file. A `python` block prints the `text` block after
it, and a `console` block has commands with their output, in which `...` stands for anything.
"""

import doctest
import os
import re
import runpy
import subprocess
import sys
from datetime import date, timedelta
from pathlib import Path
from textwrap import indent

import pytest
import yaml

DOCS = Path(__file__).parents[2] / "docs"
BLOCK = re.compile(r"^```(\w+)(?: file=(\S+))?\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read_code_blocks(page):
    return BLOCK.findall((DOCS / page).read_text(encoding="utf-8"))


def run_process(workspace, *argv, errors=subprocess.STDOUT):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PREFECT_")} | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PREFECT_HOME": str(workspace.directory / "prefect"),
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PYTHONUNBUFFERED": "1",
    }
    return subprocess.run(
        argv,
        cwd=workspace.directory,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=errors,
        text=True,
    )


def run_page_examples(workspace, page):
    result = None
    for language, file, text in read_code_blocks(page):
        if file:
            workspace.write(file, text)
        elif language == "python":
            result = run_process(workspace, sys.executable, "-c", text, errors=subprocess.PIPE)
            assert result.returncode == 0, result.stderr
        elif language == "text":
            assert result.stdout == text
        else:
            assert language == "console", f"Nothing tests this block: {text}"
            for example in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                command, _, expected = example.partition("\n")
                actual = run_process(workspace, "sh", "-c", command).stdout
                flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
                assert doctest.OutputChecker().check_output(expected, actual, flags), actual


@pytest.mark.parametrize("page", ["python.md", "importing.md"])
def test_standalone_page_examples_run(workspace, page):
    run_page_examples(workspace, page)


def test_backtest_page_examples_run(workspace):
    for day, count in enumerate([40, 42, 38, 9, 41, 39], 2):
        rows = "".join(f"{day}-{row},{10 + row % 7}.50\n" for row in range(count))
        workspace.write(f"exports/orders_2026-03-0{day}.csv", f"order_id,amount\n{rows}")
    run_page_examples(workspace, "backtest.md")


def test_pull_request_page_examples_run(workspace):
    run_page_examples(workspace, "pull-requests.md")
    job = yaml.safe_load((workspace.directory / ".github/workflows/suite.yml").read_text())["jobs"][
        "suite"
    ]
    commands = [step["run"] for step in job["steps"] if step.get("run", "").startswith("nightgate")]
    assert [run_process(workspace, "sh", "-c", command).returncode for command in commands] == [
        0,
        0,
    ]
    assert 'failures="0"' in (workspace.directory / "junit.xml").read_text()


LOAD_DATE = date(2026, 3, 2)
# For each recipe: what to change in the first rows, and in how many, so that it fails.
CORRUPTIONS = {
    "region code": ({"region": "X"}, 1),
    "email format": ({"email": "nobody"}, 2),
    "no test orders": ({"status": "test"}, 1),
    "positive amount": ({"amount": 0}, 1),
    "ships later": ({"shipped": LOAD_DATE - timedelta(1)}, 1),
    "not in the future": ({"ordered": LOAD_DATE + timedelta(1)}, 1),
    "paid has shipped": ({"shipped": ""}, 1),
    "mostly paid": ({"status": "open"}, 7),
    "most have email": ({"email": ""}, 3),
    "amounts vary": ({"amount": 5}, 20),
    "has UK orders": ({"region": "FR"}, 20),
    "usual basket": ({"amount": 900}, 4),
    "few repeats": ({"email": "a@b"}, 6),
    "one order a day": ({"email": "a@b"}, 2),
    "no lost invoice": ({"invoice": -5}, 1),
    "one open order each": ({"email": "a@b"}, 2),
    "recent orders": ({"ordered": LOAD_DATE - timedelta(2)}, 20),
    "as many as billed": (None, 1),
    "revenue as billed": ({"amount": 50}, 1),
    "every billed region": ({"region": "FR"}, 20),
}


def test_recipes_pass_valid_rows_and_fail_invalid_rows(workspace):
    project, *recipes = (text for _, _, text in read_code_blocks("recipes.md"))
    workspace.write("nightgate.yml", f"{project}    checks:\n{indent(''.join(recipes), ' ' * 6)}")
    valid_rows = [
        {"invoice": i, "region": "UK", "status": "paid", "email": f"{i}@b", "amount": 10 + i}
        | {"ordered": LOAD_DATE, "shipped": LOAD_DATE + timedelta(1)}
        for i in range(20)
    ]
    workspace.write(
        "billing.csv", "region,total\n" + "".join(f"UK,{r['amount']}\n" for r in valid_rows)
    )

    def get_statuses(rows):
        lines = [",".join(valid_rows[0]), *(",".join(map(str, row.values())) for row in rows)]
        report = workspace.gate.check(
            "orders", workspace.write("o.csv", "\n".join(lines)), date=LOAD_DATE
        )
        return {result.name: result.status for result in report.checks}

    assert set(get_statuses(valid_rows).values()) == {"pass"}
    for check in workspace.gate.load_project().datasets["orders"].checks:
        change, count = CORRUPTIONS[check.name]
        invalid_rows = [row | change for row in valid_rows[:count]] if change else []
        assert get_statuses(invalid_rows + valid_rows[count:])[check.name] == "fail", check.name


def test_reference_is_current():
    generator = runpy.run_path(str(DOCS / "make_reference.py"))
    is_current = generator["render_page"]() == generator["PAGE"].read_text(encoding="utf-8")
    assert is_current, f"docs/reference.md is out of date. Run: {generator['COMMAND']}"
