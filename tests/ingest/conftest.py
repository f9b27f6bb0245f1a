import os
import shutil
import socket
import sqlite3  # noqa: F401  (on some systems it cannot be loaded after pyarrow)
import subprocess
import tempfile
from datetime import date
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from nightgate.core.schema import ROW_NUMBER_COLUMN, ReadOptions, get_raw_column_name
from nightgate.ingest.readers import delimited, json_lines
from nightgate.ingest.staging import stage_files

LOAD_DATE = date(2026, 1, 10)


class LoadView:
    """A staged load, with its columns as Python lists."""

    def __init__(self, staged):
        self.staged, self.columns, self.advice = staged, staged.columns, staged.unconverted
        self.table = pq.read_table(staged.data) if isinstance(staged.data, Path) else staged.data
        assert self.table.num_rows == staged.row_count

    def __getitem__(self, name):
        return self.table[name].to_pylist()

    @property
    def values(self):
        return {name: self[name] for name in self.columns}

    @property
    def row_numbers(self):
        return self[ROW_NUMBER_COLUMN]

    def raw(self, name):
        return self[get_raw_column_name(name)]


@pytest.fixture
def read(tmp_path):
    """Stage text, bytes or paths. Keywords that `stage_files` lacks go to `ReadOptions`."""

    def read_export(
        *contents, name="x.csv", timezone="UTC", keep=False, known=None, memory=1 << 30, **options
    ):
        files = []
        for index, content in enumerate(contents):
            if not isinstance(content, Path):
                data = content.encode() if isinstance(content, str) else content
                content = tmp_path / (f"{index + 1}-{name}" if len(contents) > 1 else name)
                content.write_bytes(data)
            files.append(content)
        into = Path(tempfile.mkdtemp(dir=tmp_path)) / "staged.parquet"
        arguments = {"timezone": timezone, "keep": keep, "known": known or {}, "memory": memory}
        return LoadView(
            stage_files(files, ReadOptions(**options), day=LOAD_DATE, into=into, **arguments)
        )

    return read_export


@pytest.fixture
def block_size(monkeypatch):
    """Set the readers' block size, so that a small file crosses many boundaries."""

    def set_size(size):
        monkeypatch.setattr(delimited, "BLOCK_BYTES", size)
        monkeypatch.setattr(json_lines, "BLOCK_BYTES", size)

    return set_size


@pytest.fixture
def closed_port():
    """A loopback port that is reserved, and refuses every connection."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.fixture(scope="session")
def postgres_url():
    pytest.importorskip("psycopg")
    initdb = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=""
    )
    if not initdb:
        pytest.skip("PostgreSQL is not installed; .ci/services installs it")
    bin_directory = Path(initdb).resolve().parent
    user = "nobody" if os.geteuid() == 0 else None  # the server refuses to run as root
    with tempfile.TemporaryDirectory() as directory, socket.socket() as probe:

        def run_program(program, *arguments):
            command = [bin_directory / program, "-D", f"{directory}/data", *arguments]
            subprocess.run(command, user=user, cwd=directory, check=True, stdout=subprocess.DEVNULL)

        if user:
            shutil.chown(directory, user)
        Path(directory, "password").write_text("dummy-secret")
        run_program(
            "initdb", "-N", "-U", "gate", "-A", "password", "-E", "UTF8", "--pwfile", "password"
        )
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        run_program("pg_ctl", "start", "-l", "log", "-o", f"-F -h 127.0.0.1 -p {port} -k ''")
        try:
            yield f"postgresql://gate:dummy-secret@127.0.0.1:{port}/postgres"
        finally:
            run_program("pg_ctl", "stop", "-m", "immediate")


@pytest.fixture(scope="session")
def s3_options(tmp_path_factory):
    pytest.importorskip("s3fs")
    python = "/usr/bin/python3"
    is_installed = Path(python).exists()
    if (
        not is_installed
        or subprocess.run([python, "-c", "import swift"], capture_output=True).returncode
    ):
        pytest.skip("Swift, the S3 server, is not installed; .ci/services installs it")
    keys = {"key": "test:tester", "secret": "dummy-secret"}
    directory = tmp_path_factory.mktemp("swift")
    command = [python, Path(__file__).with_name("swift_server.py"), directory, *keys.values()]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield keys | {
                "endpoint_url": f"http://127.0.0.1:{int(server.stdout.readline())}",
                "client_kwargs": {"region_name": "us-east-1"},
                "config_kwargs": {"retries": {"max_attempts": 0}},
            }
        finally:
            server.terminate()
