"""The REST API's authentication, validation and errors, without Prefect."""

import socket
import sys

import pytest
from fastapi.testclient import TestClient

from nightgate.core.errors import UsageError
from nightgate.pipeline.maintenance import open_store
from nightgate.rest.app import create_app
from nightgate.rest.auth import TOKEN_VARIABLE, find_token
from nightgate.rest.exports import ForbiddenFileError, resolve_exports
from nightgate.rest.schemas import Run

TOKEN = "a-token-for-these-tests"
LOAD = "/loads/d/2026-01-01"


@pytest.fixture
def client(workspace):
    workspace.write_suite().load(1, "id\n1\n1\n")
    return TestClient(
        create_app(workspace.gate, TOKEN), headers={"Authorization": f"Bearer {TOKEN}"}
    )


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer wrong", TOKEN, "Basic !", b"Bearer \xe9"])
def test_routes_except_health_require_token(client, header):
    client.headers = {"Authorization": header}
    statuses = {
        (method, path): client.request(method, path, content="{").status_code
        for path, methods in client.get("/openapi.json").json()["paths"].items()
        for method in methods
    }
    assert statuses.pop(("get", "/health")) == 200
    assert set(statuses.values()) == {401}


def test_basic_auth_authorizes_only_report(client):
    client.headers, client.auth = {}, ("anyone", TOKEN)
    assert "Can I trust this number?" in client.get("/report").text
    assert "Failing rows" in client.get("/report/nights/d.2026-01.html").text
    assert client.get("/report/", auth=None).headers["WWW-Authenticate"].startswith("Basic")
    assert client.post(f"{LOAD}/discard", json={"reason": "x"}).status_code == 401
    assert client.get("/held").status_code == 401


def test_form_body_returns_400(client):
    response = client.post("/runs", data={"dataset": "d"})
    assert response.status_code == 400 and "application/json" in response.json()["message"]


@pytest.mark.parametrize(
    ("check", "rows"),
    [
        ("{type: expression, name: looks right, sql: \"email like '%@%'\"}", "2,SECRET,1"),
        ("{type: pattern, name: shape, column: email, regex: '.*@.*'}", "2,SECRET,1"),
        ("{type: unique, name: once, columns: [email]}", "2,SECRET,1\n3,SECRET,1"),
        ("{type: expression, name: broken, sql: 'cast(email as int) > 0'}", "2,SECRET,1"),
        ("{type: not_null, column: email}", "2,a,SECRET"),
    ],
)
def test_responses_redact_column_made_private_later(client, workspace, capsys, check, rows):
    workspace.write_suite(f"grain: [id]\ncolumns: {{age: integer}}\nchecks: [{check}]")
    assert "SECRET" in str(workspace.load(2, f"id,email,age\n{rows}\n"))
    private = "{email: {private: true}, age: {type: integer, private: true}}"
    reused = "{type: pattern, name: shape, column: id, regex: '.*'}"
    workspace.write_suite(f"grain: [id]\ncolumns: {private}\nchecks: [{reused}]")
    workspace.run_command("show", "d", workspace.get_date(2))
    load = "/loads/d/2026-01-02"
    responses = [client.get(path) for path in (load, "/held", "/report/", "/status", "/runs")]
    responses.append(client.post(f"{load}/release", json={"reason": "x", "blank_bad_values": True}))
    assert {response.status_code for response in responses} == {200}
    outputs = [
        capsys.readouterr().out,
        str(workspace.gate.loads()),
        *(response.text for response in responses),
    ]
    assert [text for text in outputs if "SECRET" in text] == []
    assert client.get(LOAD).json()["failed_count"] == 1
    assert workspace.gate.show("d", workspace.get_date(1)).failed[0].details["examples"]


def test_list_runs_serializes_every_schema_field(client):
    [run] = client.get("/runs").json()["runs"]
    assert run.keys() == Run.model_fields.keys()
    assert Run.model_validate(run).outcome == "quarantined"


def test_decisions_are_recorded(client, workspace):
    released = client.post(f"{LOAD}/release", json={"reason": "Real", "who": "on-call"}).json()
    assert released == workspace.gate.show("d", workspace.get_date(1)).to_dict()
    assert (released["outcome"], released["decisions"][0]["who"]) == ("released", "on-call")
    assert client.post(f"{LOAD}/retract", json={"reason": "No"}).json()["outcome"] == "retracted"
    workspace.run(2)
    discarded = client.post("/loads/d/2026-01-02/discard", json={"reason": "Closed"})
    assert discarded.json()["outcome"] == "discarded"


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/docs", None, 404, "Not Found"),
        ("/report/..%2Fnightgate.yml", None, 404, "no such page"),
        ("/held?dataset=e", None, 404, "no dataset `e`"),
        ("/loads/d/2026-02-01", None, 404, "has no load for 2026-02-01"),
        ("/loads/d/0001-01-01", None, 422, "from 1900 to 2999"),
        ("/runs?datset=d", None, 422, "query.datset"),
        ("/loads/d/2026-02-30", None, 422, "path.date"),
        ("/runs?limit=0", None, 422, "query.limit"),
        ("/runs", "{", 400, "not JSON. At character 2: Expecting property name"),
        ("/runs", b'{"dataset": "\xe9"}', 400, "Send it as UTF-8"),
        ("/runs", '{"dataset": "d", "date": 0}', 422, "write a date"),
        ("/runs", '{"dataset": "d", "day": "2026-01-01"}', 422, "body.day"),
        ("/runs", '{"dataset": "d", "files": ["nightgate.yml"]}', 403, "only the local files"),
        (f"{LOAD}/rerun", '{"files": ["\\u0000"]}', 403, "only the local files"),
        (f"{LOAD}/release", '{"reason": "\\ud800"}', 422, "body.reason"),
        (f"{LOAD}/release", '{"reason": " "}', 409, "Give a reason"),
        (f"{LOAD}/retract", '{"reason": "x"}', 409, "Only a published load"),
        pytest.param("/runs", " " * 2**21, 413, "at most", id="huge"),
    ],
)
def test_error_response_has_json_message(client, path, body, status, message):
    response = client.request(
        "POST" if body else "GET", path, content=body, headers={"Content-Type": "application/json"}
    )
    assert response.status_code == status
    assert message in response.json()["message"]


@pytest.mark.parametrize(
    ("top", "message"), [("timezon: UTC", "nightgate.yml"), ("home: other", "Restart the API")]
)
def test_invalid_project_change_returns_503(client, workspace, top, message):
    workspace.write_suite(top=top)
    response = client.get("/status")
    assert response.status_code == 503
    assert message in response.json()["message"]
    workspace.write_suite()
    assert client.get("/status").status_code == 200


FILES = """
    in/d_2026-01-01.csv in/d_2026-01-01-fixed.csv in/d_notes.csv in/other.csv in/d.csv
    2026-01-01/part-1.csv 2026-01-01/.env 2026-01-02.csv customers.csv nightgate-data/api-token
"""


@pytest.mark.parametrize(
    ("export", "allowed"),
    [
        ("in/d_{date}.csv", "in/d_2026-01-01.csv in/d_2026-01-01-fixed.csv"),
        ("./in/d_{date}*.csv", "in/d_2026-01-01.csv in/d_2026-01-01-fixed.csv"),
        ("ROOT/in/d_{date:%Y-%m-%d}.csv", "in/d_2026-01-01.csv in/d_2026-01-01-fixed.csv"),
        ("in/d.csv", "in/d.csv"),
        ("{date}.csv", "2026-01-02.csv"),
        ("{date}/*", "2026-01-01/part-1.csv"),
        ("{date}/", "2026-01-01/part-1.csv 2026-01-02.csv"),
        ("nightgate*", ""),
        ("memory://in/d_{date}.csv", ""),
    ],
)
def test_resolve_exports_allows_only_dataset_exports(workspace, tmp_path_factory, export, allowed):
    workspace.write_suite(
        f"export: '{export.replace('ROOT', str(workspace.directory))}'\ngrain: []"
    )
    outside = tmp_path_factory.mktemp("outside") / "d_2026-01-01.csv"
    outside.write_text("id\n1\n")
    for name in FILES.split():
        workspace.write(name, "id\n1\n")
    (workspace.directory / "in/d_2026-01-03.csv").symlink_to(outside)
    (workspace.directory / "2026-01-03").symlink_to(outside.parent)
    others = ["nightgate.yml", "in", "in/d_2026-01-03.csv", f"2026-01-03/{outside.name}"]
    others += [str(outside), f"in/../../{outside.parent.name}/{outside.name}", "in/d_*.csv"]

    def is_allowed(name):
        try:
            return resolve_exports(workspace.gate.load_project(), "d", [name]) == [
                workspace.directory / name
            ]
        except ForbiddenFileError:
            return False

    assert list(filter(is_allowed, FILES.split() + others)) == allowed.split()


def test_find_token_uses_environment_or_creates_file(workspace, monkeypatch):
    store, file = (
        open_store(workspace.write_suite().gate.load_project()),
        workspace.home / "api-token",
    )
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    assert find_token(store)[0] == TOKEN
    assert not file.exists()
    monkeypatch.setenv(TOKEN_VARIABLE, "short")
    with pytest.raises(UsageError, match="16 or more"):
        find_token(store)
    monkeypatch.setenv(TOKEN_VARIABLE, "")
    assert find_token(store) == find_token(store) == (file.read_text().strip(), str(file))
    file.write_bytes(f"\N{BYTE ORDER MARK}{TOKEN}\r\n".encode())
    assert find_token(store)[0] == TOKEN
    file.chmod(0o644)
    with pytest.raises(UsageError, match="Other users can read"):
        find_token(store)


def test_api_command_without_extra_names_install_command(workspace, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert workspace.write_suite().run_command("api") == 2
    assert 'pip install ".[api]"' in capsys.readouterr().err


def test_api_command_reports_port_in_use(workspace, capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert workspace.write_suite().run_command("api", "--port", listener.getsockname()[1]) == 3
    assert "Give another --port" in capsys.readouterr().err
