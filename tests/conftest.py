import json
import os
from datetime import UTC, date, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from textwrap import dedent, indent
from threading import Thread

import pytest
from hypothesis import HealthCheck, settings

from nightgate.api.gate import Gate
from nightgate.cli.main import execute_command
from nightgate.ingest.sources.filesystems import LocalFileSystem
from nightgate.pipeline import maintenance, planning
from nightgate.pipeline.context import RunContext
from nightgate.pipeline.local_run import execute_plan_locally
from nightgate.warehouse.tables.catalog import open_warehouse

pytest_plugins = ["support.dashboard"]
os.environ["PREFECT_SERVER_ANALYTICS_ENABLED"] = "false"
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
SETTLED_MTIME = 1e9


@pytest.fixture(scope="session", autouse=True)
def backdate_ctime():
    """Report the ctime of files from `Workspace.write` as their mtime, since no call can set it."""
    get_entry = LocalFileSystem.get_entry

    def get_backdated_entry(store, path):
        entry = get_entry(store, path)
        return entry._replace(status_changed=None) if entry.modified == SETTLED_MTIME else entry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalFileSystem, "get_entry", get_backdated_entry)
        yield


class Workspace:
    """A project in a directory, with one dataset `d` unless the test writes its own project file.

    Day number 1 is 2026-01-01. Loads run without Prefect.
    """

    def __init__(self, directory):
        self.directory = directory
        self.home = directory / "nightgate-data"
        self.problems = []
        self.gate = Gate(directory, self.problems.append)

    @staticmethod
    def get_date(day_number):
        return date(2026, 1, 1) + timedelta(day_number - 1)

    def write(self, name, text):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        os.utime(path, (SETTLED_MTIME, SETTLED_MTIME))  # Old enough to skip `settle`.
        return path

    def write_suite(self, suite="grain: [id]", top=""):
        suite = dedent(suite)
        suite = suite if "export:" in suite else f"export: d_{{date}}.csv\n{suite}"
        if "settle:" not in suite:  # for subprocesses, which `backdate_ctime` does not reach
            suite = f"{suite.rstrip()}\nsettle: 0s"
        self.write("nightgate.yml", f"{dedent(top)}\ndatasets:\n  d:\n{indent(suite, '    ')}\n")
        return self

    def write_export(self, day_number, text, dataset="d"):
        return self.write(f"{dataset}_{self.get_date(day_number)}.csv", text)

    def write_row_counts(self, *counts, first=1):
        for day_number, count in enumerate(counts, first):
            self.write_export(
                day_number, "id,amount\n" + "".join(f"{day_number}-{i},10\n" for i in range(count))
            )

    def run(self, first=None, last=None, *, datasets=(), current_day=None, now=None, **options):
        """Run, and return the reports. `current_day` sets the clock to noon of that day number."""
        if current_day:
            now = datetime(*self.get_date(current_day).timetuple()[:3], 12, tzinfo=UTC)
        if first:
            options |= {"first": self.get_date(first), "last": self.get_date(last or first)}
        return self._execute_plan(
            lambda context: planning.plan_run(context, datasets, **options), now
        )

    def rerun(self, day_number=None, now=None, dataset="d", **options):
        load_date = day_number and self.get_date(day_number)
        return self._execute_plan(
            lambda context: planning.plan_rerun(context, dataset, load_date, **options), now
        )

    def _execute_plan(self, plan, now):
        project = self.gate.load_project(alerts=True)
        context = RunContext(project, maintenance.open_store(project), now or datetime.now(UTC))
        reports, problems = execute_plan_locally(context, plan(context))
        self.problems += problems
        return reports

    def load(self, day_number, text, **options):
        self.write_export(day_number, text)
        return self.run(day_number, **options)[-1]

    def run_for_outcomes(self, first=None, last=None, **options):
        return " ".join(report.outcome for report in self.run(first, last, **options))

    def check(self, text, day_number=10, **options):
        return self.gate.check(
            "d", self.write("one.csv", text), date=self.get_date(day_number), **options
        )

    @staticmethod
    def find_result(report, name):
        """Return the result named `name`, or else the worst result of that type."""
        matches = [result for result in report.checks if result.name == name]
        matches = matches or [result for result in report.checks if result.type == name]
        return max(matches, key=lambda result: result.status != "pass")

    def get_verdict(self, report, name):
        result = self.find_result(report, name)
        return f"{result.status} {result.failures}" if result.failures else result.status

    def query(self, query):
        """Return the rows of `query`, as a dashboard reads them."""
        with open_warehouse(self.home / "warehouse.duckdb") as dashboard:
            return dashboard.sql(query).fetchall()

    def run_command(self, *arguments):
        return execute_command(
            [*map(str, arguments), "--project", str(self.directory / "nightgate.yml")]
        )


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture
def create_workspace(tmp_path_factory):
    return lambda: Workspace(tmp_path_factory.mktemp("workspace"))


@pytest.fixture
def webhook():
    """Start a loopback server. `received` has each message's path, title and message."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if server.status == 200:
                server.received.append(body | {"path": self.path})
            self.send_response(server.status)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.received, server.status = [], 200
    server.url = f"json://127.0.0.1:{server.server_port}"
    Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
