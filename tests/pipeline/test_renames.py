import pytest

from nightgate.api.gate import Gate
from nightgate.core.errors import UsageError
from nightgate.pipeline import maintenance
from nightgate.warehouse import renames

CHECKS = "checks: [{type: not_null, column: amount}]"


def write_project(workspace, name, settings="", top="", file="nightgate.yml"):
    dataset = f'export: "d_{{date}}.csv", settle: 0s, grain: [id], {CHECKS}, {settings}'
    return workspace.write(file, f"{top}\ndatasets:\n  {name}: {{{dataset}}}\n")


@pytest.fixture
def renamed(workspace):
    """Return a workspace whose dataset `d`, with a held third load, is now `sales`."""
    write_project(workspace, "d")
    workspace.write_row_counts(2, 3)
    workspace.write_export(3, "id,amount\nx,\n")
    assert workspace.run_for_outcomes(1, 3) == "published published quarantined"
    write_project(workspace, "sales", "previous_names: [d]")
    return workspace


def list_states(workspace):
    return [(status.table, status.state) for status in workspace.gate.status()]


def assert_history_is_carried(workspace):
    workspace.gate.release("sales", workspace.get_date(3), reason="right")
    assert workspace.query("SELECT count(*) FROM sales") == [(6,)]
    assert workspace.query("SELECT dataset, count(*) FROM nightgate.loads GROUP BY 1") == [
        ("sales", 3)
    ]
    assert workspace.query("SELECT table_name FROM nightgate.status") == [("sales",)]
    assert [path.name for path in (workspace.home / "quarantine").iterdir()] == ["sales"]
    assert workspace.run_command("verify") == 0


def test_previous_names_carries_loads_and_evidence(renamed):
    assert_history_is_carried(renamed)
    assert renamed.load(4, "id,amount\n1-0,10\n").failed[0].type == "new_keys"


def test_previous_names_carries_notes_decisions_and_outbox(workspace, webhook):
    write_project(workspace, "d", top=f"alerts: {webhook.url}")
    workspace.write_row_counts(2, 3)
    workspace.run(1, 2)
    webhook.status = 500
    workspace.gate.retract("d", workspace.get_date(2), reason="wrong")
    assert workspace.run_command("note", "d", "2026-01-01", "sale") == 0
    route = f"alerts: [{{url: '{webhook.url}', datasets: [sales]}}]"
    write_project(workspace, "sales", "previous_names: d", route)
    webhook.status = 200
    assert workspace.run_for_outcomes(2) == "retracted"
    assert "was retracted" in webhook.received[0]["message"]
    rows = workspace.query("SELECT table_name, text FROM nightgate.annotations ORDER BY text")
    assert rows == [("sales", "sale"), ("sales", "wrong")]


def test_read_only_commands_before_run_see_history_and_rename_nothing(renamed, capsys):
    assert list_states(renamed) == [("sales", "held")]
    file = renamed.write("new.csv", "id,amount\n1-0,10\n")
    report = renamed.gate.check("sales", file, date=renamed.get_date(4))
    assert [result.type for result in report.failed] == ["new_keys"]
    renamed.run_command("show", "sales", "2026-01-03")
    assert "quarantine/d/2026-01-03" in capsys.readouterr().out
    assert renamed.run_command("report", "--out", renamed.directory / "report") == 0
    assert renamed.run_command("sql", "SELECT count(*) * 111 FROM sales") == 0
    assert "555" in capsys.readouterr().out
    assert renamed.run_command("verify") == 0
    assert renamed.query("SELECT count(*) FROM d") == [(5,)]


@pytest.mark.parametrize("function", ["rename_files", "delete_obsolete_directories"])
def test_interrupted_rename_is_completed_by_next_command(renamed, monkeypatch, function):
    original, calls = getattr(renames, function), []

    def interrupt(*arguments):
        calls.append(arguments)
        if function == "rename_files":
            original(*arguments)
        if function == "rename_files" or len(calls) > 1:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(renames, function, interrupt)
        maintenance.open_store(renamed.gate.load_project(alerts=False))
    assert_history_is_carried(renamed)


@pytest.mark.parametrize("mode", ["upsert", "snapshot"])
def test_rename_rebuilds_models_and_metrics(workspace, mode):
    def write_named_project(name, settings=""):
        metric = f"{{table: {name}, versions: [{{sql: count(*), effective: 2026-01-01}}]}}"
        top = f"models: {{m: {{grain: [], sql: SELECT id FROM {name}}}}}\nmetrics: {{n: {metric}}}"
        write_project(workspace, name, f"mode: {mode}, {settings}", top)

    write_named_project("d")
    workspace.load(1, "id,amount\na,1\nb,1\n")
    write_named_project("sales", "previous_names: [d]")
    workspace.run(1)
    assert workspace.query("SELECT (SELECT count(*) FROM m), count(*) FROM sales") == [(2, 2)]
    workspace.load(2, "id,amount\na,2\nb,2\nc,2\n")
    assert workspace.query("SELECT (SELECT count(*) FROM m), count(*) FROM sales") == [(3, 3)]
    assert workspace.query("FROM duckdb_views() WHERE view_name IN ('d', 'd_history')") == []
    assert workspace.problems == []


def test_previous_names_with_loads_under_both_names_raises(renamed):
    write_project(renamed, "sales")
    renamed.run(1)
    write_project(renamed, "sales", "previous_names: [d]")
    with pytest.raises(UsageError, match="cannot merge"):
        renamed.run(2)


def test_previous_names_of_other_project_file_raises(workspace):
    workspace.write_row_counts(2)
    write_project(workspace, "d")
    workspace.run(1)
    other = write_project(workspace, "sales", "previous_names: [d]", file="other.yml")
    with pytest.raises(UsageError, match=r"nightgate\.yml shares"):
        maintenance.open_store(Gate(other).load_project(alerts=False))


def test_status_removed_dataset_is_stale(workspace):
    write_project(workspace, "d")
    workspace.write_row_counts(2)
    workspace.run(1)
    other = write_project(workspace, "sales", file="other.yml")
    assert [status.table for status in Gate(other).status()] == ["sales"]
    write_project(workspace, "e")
    assert list_states(workspace) == [("e", "stale"), ("d", "stale")]
    workspace.run(1)
    [(why,)] = workspace.query("SELECT why FROM nightgate.status WHERE table_name = 'd'")
    assert "no longer in the project file" in why
    assert workspace.run_command("report", "--out", workspace.directory / "report") == 0


def test_model_with_previous_name_keeps_old_queries_working(renamed):
    model = "models: {d: {grain: [], sql: FROM sales}}"
    write_project(renamed, "sales", "previous_names: [d]", model)
    renamed.run(2)
    assert renamed.query("SELECT count(*) FROM d") == [(5,)]
