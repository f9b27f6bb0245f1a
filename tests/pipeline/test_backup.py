import os
import shutil
import stat

import pytest

from nightgate.pipeline import backup

SUITE = "grain: [id]"


def test_backup_opens_as_home(workspace, create_workspace):
    workspace.write_suite(SUITE).load(1, "id\n1\n")
    workspace.load(2, "id\n2\n2\n")
    restored = create_workspace().write_suite(SUITE)
    assert workspace.run_command("backup", restored.home) == 0
    shutil.rmtree(workspace.home)
    assert restored.query("SELECT id FROM d") == [("1",)]
    for name in ("ledger.sqlite", "quarantine"):
        assert not (restored.home / name).stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    assert restored.gate.release("d", restored.get_date(2), "a test").rows == 2
    assert restored.run_command("verify") == 0


def test_backup_excludes_commits_during_copy(workspace, create_workspace, monkeypatch):
    workspace.write_suite(SUITE).load(1, "id,amount\n1,1\n")
    copy_files = backup._copy_files

    def copy_after_type_change(*arguments):
        # A type change deletes the superseded files without a grace period.
        workspace.write_suite(f"{SUITE}\ncolumns: {{amount: integer}}").load(2, "id,amount\n2,2\n")
        copy_files(*arguments)

    monkeypatch.setattr(backup, "_copy_files", copy_after_type_change)
    restored = create_workspace()
    assert workspace.run_command("backup", restored.home) == 0
    assert workspace.query("SELECT sum(amount) FROM d") == [(3,)]
    assert restored.query("SELECT amount FROM d") == [("1",)]


def test_backup_reports_damaged_file(workspace, capsys):
    workspace.write_suite(SUITE).load(1, "id\n1\n")
    next(workspace.home.glob("tables/d/data/2026*")).unlink()
    assert workspace.run_command("backup", workspace.directory / "backup") == 1
    assert "d 2026-01-01" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("target", "expected_message"),
    [(".", "already exists"), ("nightgate.yml", "already exists"), ("nightgate-data/b", "inside")],
)
def test_backup_rejects_invalid_target(workspace, capsys, target, expected_message):
    workspace.write_suite(SUITE).load(1, "id\n1\n")
    assert workspace.run_command("backup", workspace.directory / target) == 2
    assert expected_message in capsys.readouterr().err


def test_backup_reads_read_only_home(workspace, create_workspace, monkeypatch):
    workspace.write_suite(SUITE).load(1, "id\n1\n")
    restored = create_workspace()
    # Root can write a directory of any mode.
    monkeypatch.setattr(os, "access", lambda path, mode: (path, mode) != (workspace.home, os.W_OK))
    assert workspace.run_command("backup", restored.home) == 0
    assert restored.query("SELECT id FROM d") == [("1",)]
