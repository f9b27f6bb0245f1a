"""The REST API against a real `nightgate api` on loopback, with its own Prefect server."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import date, timedelta
from pathlib import Path

import httpx
import pytest

NAMES = ("same", "repair", "many", "race", "paged", "fuzz")
BAD, GOOD = "id,amount\n1,5\n1,5\n", "id,amount\n1,5\n2,5\n"
PROJECT = "datasets:\n" + "".join(
    f"  {name}: {{export: 'exports/{name}_{{date}}.csv', grain: [id], settle: 0s}}\n"
    for name in NAMES
)


def format_date(day):
    return str(date(2026, 1, 1) + timedelta(day - 1))


def build_environment(directory):
    inherited = {
        k: v for k, v in os.environ.items() if not k.startswith(("PREFECT_", "NIGHTGATE_"))
    }
    overrides = {
        "PREFECT_HOME": str(directory / "prefect"),
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    }
    return inherited | overrides | {"no_proxy": "127.0.0.1"}


@contextmanager
def start_server(directory):
    with (
        (directory / "log").open("w") as log,
        subprocess.Popen(
            [sys.executable, "-m", "nightgate", "api", "--port", "0", "--json"],
            cwd=directory,
            env=build_environment(directory),
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as process,
    ):
        try:
            first = process.stdout.readline()
            assert first, (directory / "log").read_text()
            token = (directory / "nightgate-data/api-token").read_text().strip()
            yield json.loads(first)["url"], token, process.pid
        finally:
            process.terminate()
        assert token not in first + process.stdout.read() + (directory / "log").read_text()
        assert process.wait() == 0


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    directory = tmp_path_factory.mktemp("api")
    (directory / "exports").mkdir()
    (directory / "nightgate.yml").write_text(PROJECT)
    with (
        start_server(directory) as (url, token, pid),
        httpx.Client(
            base_url=url, headers={"Authorization": f"Bearer {token}"}, timeout=120, trust_env=False
        ) as client,
    ):

        def run_load(dataset, day, text=None):
            if text:
                (directory / f"exports/{dataset}_{format_date(day)}.csv").write_text(text)
            response = client.post("/runs", json={"dataset": dataset, "date": format_date(day)})
            assert response.status_code == 200, response.text
            return response.json()

        client.directory, client.token, client.load, client.pid = directory, token, run_load, pid
        yield client


def run_command(api, *arguments):
    process = subprocess.run(
        [sys.executable, "-m", "nightgate", *arguments, "--json"],
        cwd=api.directory,
        capture_output=True,
        text=True,
    )
    return [json.loads(line) for line in process.stdout.splitlines()]


def test_server_binds_loopback_with_private_token(api):
    assert api.base_url.host == "127.0.0.1"
    assert (api.directory / "nightgate-data/api-token").stat().st_mode & 0o777 == 0o600
    in_url = api.get("/status", params={"token": api.token}, headers={"Authorization": ""})
    assert in_url.status_code == 401


def test_responses_match_cli_output(api):
    report = api.load("same", 1, BAD)
    assert (report["outcome"], report["passed"], report["failed_count"]) == (
        "quarantined",
        False,
        1,
    )
    assert [report] == run_command(api, "show", "same", format_date(1))
    assert [report] == api.get("/held", params={"dataset": "same"}).json()
    assert report == api.get(f"/loads/same/{format_date(1)}").json()
    assert api.get("/status").json() == run_command(api, "status")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_runs_share_one_prefect_server(api):
    children = Path(f"/proc/{api.pid}/task/{api.pid}/children")
    [server] = children.read_text().split()
    assert "prefect_server" in Path(f"/proc/{server}/cmdline").read_text()
    assert api.load("same", 2, "id\n7\n")["outcome"] == "published"
    assert children.read_text().split() == [server]


def test_rerun_accepts_replacement_export(api):
    api.load("repair", 1, BAD)
    rerun, fixed = (
        f"/loads/repair/{format_date(1)}/rerun",
        f"exports/repair_{format_date(1)}-fixed.csv",
    )
    assert api.post(rerun).json()["outcome"] == "quarantined"
    (api.directory / fixed).write_text(GOOD)
    assert api.post(rerun, json={"files": [fixed]}).json()["outcome"] == "published"
    repeated = api.post(rerun)
    assert repeated.status_code == 409
    assert "only a held or missing load is rerun" in repeated.json()["message"]


def test_list_runs_paginates_with_null_for_unchecked_load(api):
    for day, text in enumerate([GOOD, BAD, None], 1):
        api.load("paged", day, text)
    first = api.get("/runs", params={"dataset": "paged", "limit": 2}).json()
    assert [run["passed"] for run in first["runs"]] == [None, False]
    api.load("paged", 4)
    second = api.get("/runs", params={"dataset": "paged", "before": first["next_before"]}).json()
    assert [(run["date"], run["passed"]) for run in second["runs"]] == [(format_date(1), True)]
    assert second["next_before"] is None


def test_concurrent_requests_lose_no_writes(api):
    days = range(1, 7)
    for day in days:
        (api.directory / f"exports/many_{format_date(day)}.csv").write_text(f"id\n{day}a\n{day}b\n")
    api.load("race", 1, BAD)

    def release_load(who):
        return api.post(
            f"/loads/race/{format_date(1)}/release", json={"reason": "Real", "who": who}
        )

    with ThreadPoolExecutor(24) as pool:
        runs = [pool.submit(api.load, "many", day) for day in [*days, 1, 2]]
        releases = [pool.submit(release_load, f"caller {number}") for number in range(4)]
        reads = [pool.submit(api.get, path) for path in ("/status", "/report/", "/runs") * 3]
    assert {run.result()["outcome"] for run in runs} == {"published"}
    assert sorted(future.result().status_code for future in releases) == [200, 409, 409, 409]
    assert {read.result().status_code for read in reads} == {200}
    counts = "SELECT count(*) AS n, count(DISTINCT id) AS ids FROM many"
    assert run_command(api, "sql", counts) == [{"n": 12, "ids": 12}]
    history = api.get("/runs", params={"dataset": "many"}).json()["runs"]
    assert sorted(run["date"] for run in history) == list(map(format_date, days))
    assert len(api.get(f"/loads/race/{format_date(1)}").json()["decisions"]) == 1


# A well-formed request gets 409 where the load's state does not allow it.
ANY_VALUES = """
[checks.positive_data_acceptance]
expected-statuses = ["2xx", "403", "404", "409"]
"""
# Without these, generated requests would all stop at an unknown dataset.
REAL_LOAD = f"""{ANY_VALUES}
[parameters]
"path.dataset" = "fuzz"
"path.date" = "{format_date(1)}"
"""


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (ANY_VALUES, ["--phases=coverage,fuzzing"]),
        (REAL_LOAD, ["--phases=fuzzing", "--mode=positive", "--include-path-regex=^/loads"]),
    ],
    ids=["any_values", "existing_load"],
)
def test_api_conforms_to_openapi_schema(api, tmp_path, config, options):
    api.load("fuzz", 1, BAD)
    (tmp_path / "schemathesis.toml").write_text(config)
    process = subprocess.run(
        [
            *(sys.executable, "-c", "from schemathesis.cli import schemathesis as s; s()"),
            *("run", str(api.base_url.join("/openapi.json")), *options),
            *("--header", f"Authorization: Bearer {api.token}"),
            *("--checks=all", "--seed=1", "--max-examples=10", "--generation-database=none"),
        ],
        cwd=tmp_path,
        env=build_environment(tmp_path),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    if config == REAL_LOAD:
        assert api.get(f"/loads/fuzz/{format_date(1)}").json()["decisions"]
