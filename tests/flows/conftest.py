"""Commands run as real processes here, so that no test changes this one's Prefect or logging."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest

BIN = Path(sys.executable).parent
UNUSED_SERVICES = ("CANCELLATION_CLEANUP", "FOREMAN", "LATE_RUNS", "PAUSE_EXPIRATIONS", "TRIGGERS")


class Shell:
    def __init__(self, home):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PREFECT_")}
        self.home = home
        self.env = inherited | {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "PREFECT_HOME": str(home),
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        }
        self._children = ExitStack()

    def run(self, directory, command, **env):
        argv = command.split() if isinstance(command, str) else command
        process = subprocess.run(
            argv, cwd=directory, env=self.env | env, capture_output=True, text=True, timeout=300
        )
        assert "Traceback" not in process.stderr, process.stderr
        return process

    def run_loads(self, directory, command, **env):
        """Return the exit status, and each load as `dataset date outcome`."""
        process = self.run(directory, f"nightgate {command} --json", **env)
        loads = map(json.loads, process.stdout.splitlines())
        return process.returncode, [
            f"{load['dataset']} {load['date']} {load['outcome']}" for load in loads
        ]

    def start(self, directory, command, output=subprocess.DEVNULL, **env):
        child = subprocess.Popen(
            command.split(), cwd=directory, env=self.env | env, stdout=output, text=True
        )
        self._children.enter_context(child)
        self._children.callback(_stop_process, child)
        return child

    def close(self):
        self._children.close()

    @staticmethod
    def wait_until(condition, timeout_seconds=120):
        deadline = time.monotonic() + timeout_seconds
        while time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if result := condition():
                    return result
            time.sleep(0.2)
        pytest.fail("The condition was still false at the timeout.")

    @staticmethod
    def find_free_port():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            return listener.getsockname()[1]

    @staticmethod
    def connect_api(url, password=None):
        return Api(url, password)


def _stop_process(child):
    child.terminate()
    with suppress(subprocess.TimeoutExpired):
        child.wait(30)
    child.kill()


class Api:
    def __init__(self, url, password=None):
        self.url = url
        # One client, since each would load the CA bundle. No keep-alive, since servers restart.
        self.client = httpx.Client(limits=httpx.Limits(max_keepalive_connections=0))
        self.auth = tuple(password.split(":", 1)) if password else None

    def get(self, path):
        return (
            self.client.get(f"{self.url}/{path}", auth=self.auth, timeout=60)
            .raise_for_status()
            .json()
        )

    def post(self, path, **body):
        def send_request():
            response = self.client.post(f"{self.url}/{path}", json=body, auth=self.auth, timeout=60)
            # A server on SQLite asks for another try when two writes meet.
            return response.status_code != 503 and response

        return Shell.wait_until(send_request).raise_for_status().json()

    def list_flow_runs(self, name):
        """Return the flow runs whose name contains `name`, oldest first."""
        named = {"name": {"like_": name}}
        return self.post("flow_runs/filter", flow_runs=named, sort="EXPECTED_START_TIME_ASC")

    def list_task_states(self, run):
        of_run = {"id": {"any_": [run["id"]]}}
        result = self.post("task_runs/filter", flow_runs=of_run, sort="EXPECTED_START_TIME_ASC")
        return [f"{task['name']}: {task['state_name']}" for task in result]

    def read_artifact(self, run):
        [result] = self.post("artifacts/filter", artifacts={"flow_run_id": {"any_": [run["id"]]}})
        return result["data"]

    def read_deployment(self, name):
        return self.get(f"deployments/name/nightgate-{name}/{name}")

    def run_deployment(self, name, at=None, **parameters):
        """Run a deployment, and return its finished flow run."""
        state = {"type": "SCHEDULED", "state_details": {"scheduled_time": at} if at else {}}
        path = f"deployments/{self.read_deployment(name)['id']}/create_flow_run"
        path = f"flow_runs/{self.post(path, parameters=parameters, state=state)['id']}"
        return Shell.wait_until(lambda: (run := self.get(path))["end_time"] and run)


@contextmanager
def _open_shell(directory_factory):
    shell = Shell(directory_factory.mktemp("prefect-home"))
    try:
        yield shell
    finally:
        shell.close()


@pytest.fixture
def shell(tmp_path_factory):
    """A user who has no Prefect server."""
    with _open_shell(tmp_path_factory) as shell:
        yield shell


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """The user's own Prefect server."""
    with _open_shell(tmp_path_factory) as shell:
        port = shell.find_free_port()
        shell.env |= {f"PREFECT_SERVER_SERVICES_{n}_ENABLED": "false" for n in UNUSED_SERVICES}
        shell.start(shell.home, f"prefect server start --host 127.0.0.1 --port {port} --no-ui")
        api = Api(f"http://127.0.0.1:{port}/api")
        api.home = shell.home
        shell.wait_until(lambda: api.get("health"))
        yield api


@pytest.fixture
def user(shell, server):
    """A user whose PREFECT_API_URL is `server`."""
    shell.env["PREFECT_API_URL"] = server.url
    return shell


@pytest.fixture
def project(workspace):
    """Writes a project whose datasets have the grain `id`, and each the settings given for it."""

    def write_project(top="", **datasets):
        lines = [
            f"  {name}: {{export: '{name}_{{date}}.csv', grain: [id], {settings}}}"
            for name, settings in datasets.items()
        ]
        workspace.write("nightgate.yml", "\n".join([top, "datasets:", *lines]))

    return write_project
