import json
import logging

import pytest

from nightgate.cli.commands import status
from nightgate.cli.verbose import enable_verbose_logging

PROJECT = """
alerts: [{url: 'json://127.0.0.1:1/hook-token', datasets: [orders]}]
datasets:
  orders: {export: '${LOCATION}/{date}.csv', storage_options: {client: {key: access-key}}}
"""


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("orders in /srv/private/x.csv", "orders in ***/x.csv"),
        ("json://127.0.0.1:1/hook-token", "***"),
        ("key=xaccess-key1", "key=x***1"),
        ("postgresql://me:p@ss@db/shop?password=x", "postgresql://***@db/shop?***"),
        ("SELECT \"it's\", c1 = 'O''Neil', 4.5e3", 'SELECT "it\'s", c1 = ?, ?'),
        ("select $a$x'y$a$, E'x\\'y' -- it's\n, 'z'", "select ?, ? ?\n, ?"),
        (ValueError("cell"), "ValueError"),
    ],
)
def test_verbose_log_redacts_secrets_and_values(workspace, monkeypatch, capsys, argument, expected):
    monkeypatch.setenv("LOCATION", "/srv/private")
    with enable_verbose_logging(workspace.write("nightgate.yml", PROJECT)):
        logging.getLogger("nightgate.test").debug("%s", argument)
    assert capsys.readouterr().err.endswith(f" nightgate.test: {expected}\n")


def test_verbose_traceback_has_causes_without_texts(workspace, monkeypatch, capsys):
    def raise_chained_error(arguments):
        raise RuntimeError("private-cell") from KeyError("private-cell")

    monkeypatch.setattr(status, "run", raise_chained_error)
    assert workspace.run_command("status", "--verbose") == 3
    log = capsys.readouterr().err
    assert "RuntimeError:\n  File" in log
    assert "Caused by KeyError" in log
    assert "private-cell" not in log
    assert workspace.run_command("status") == 3
    assert "Caused by" not in capsys.readouterr().err


def test_verbose_check_logs_to_stderr_only(workspace, capsys):
    file = workspace.write_suite().write("one.csv", "id\nprivate-cell\nprivate-cell\n")
    assert workspace.run_command("check", "d", file, "--json", "--verbose") == 1
    output, log = capsys.readouterr()
    assert json.loads(output)["outcome"] == "quarantined"
    assert "Running command check" in log
    assert "private-cell" not in log


def test_verbose_log_redacts_whole_message_of_sql_logger(tmp_path, capsys):
    with enable_verbose_logging(tmp_path):
        logging.getLogger("nightgate.warehouse.session.sql").debug("values ('cell')")
    assert capsys.readouterr().err.endswith("SQL: values (?)\n")
