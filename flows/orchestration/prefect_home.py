"""The project's own Prefect history, under `home`, and the servers that give access to it."""

import json
import logging
import os
import secrets
import socket
import sqlite3
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from nightgate.core.errors import Fault, UsageError
from nightgate.core.secret_files import OWNER_ONLY, read_or_create_secret
from nightgate.warehouse.store import OWNER_ONLY_MODE

logger = logging.getLogger(__name__)

HOST = "127.0.0.1"
PASSWORD_VARIABLE = "PREFECT_SERVER_API_AUTH_STRING"
SHUTDOWN_TIMEOUT_SECONDS = 300


class CorruptHistoryError(Fault):
    """prefect.db failed SQLite's integrity check."""


class AlreadyServingError(UsageError):
    """Another process holds serve.lock."""


class PortUnavailableError(UsageError):
    """The port cannot be bound."""


@dataclass(frozen=True, repr=False)
class Server:
    address: str
    password: str

    @property
    def api_url(self) -> str:
        return f"{self.address}/api"


class PrefectHome:
    def __init__(self, home: Path) -> None:
        self.directory = home / "prefect"
        self.log = self.directory / "server.log"
        self._address_file = self.directory / "serve.json"
        self._paused_file = self.directory / "paused.json"
        # Outside the history directory, so that clearing the history keeps the password.
        self._password_file = home / "serve-password"

    def get_password_source(self) -> str:
        """Return the environment variable or the file that has the password of `serve`."""
        is_set = os.environ.get(PASSWORD_VARIABLE)
        return f"${PASSWORD_VARIABLE}" if is_set else str(self._password_file)

    def check_database(self) -> None:
        """Raise `Fault` if prefect.db is corrupt. A running server may not notice that."""
        database = self.directory / "prefect.db"
        try:
            with closing(sqlite3.connect(f"{database.as_uri()}?mode=rw", uri=True)) as connection:
                is_intact = connection.execute("PRAGMA quick_check(1)").fetchone() == ("ok",)
        except sqlite3.DatabaseError as error:
            # An OperationalError means absent or locked.
            is_intact = isinstance(error, sqlite3.OperationalError)
        if not is_intact:
            raise CorruptHistoryError(
                f"Prefect's database {database} is corrupt. Stop Nightgate and delete "
                f"{self.directory}, which holds only the run history and the paused schedules."
            )

    def read_paused_datasets(self) -> set[str]:
        """Return the datasets that were paused when `serve` last reached Prefect."""
        with suppress(OSError, ValueError):
            return set(json.loads(self._paused_file.read_text()))
        return set()

    def write_paused_datasets(self, datasets: Collection[str]) -> None:
        if set(datasets) != self.read_paused_datasets():
            self.directory.mkdir(OWNER_ONLY_MODE, exist_ok=True)
            self._paused_file.write_text(json.dumps(sorted(datasets)))

    @contextmanager
    def open_server(self) -> Iterator[Server]:
        """Yield the server of `nightgate serve` if that is running, else a temporary one."""
        if running := self.find_running_server():
            yield running
            return
        password = f"nightgate:{secrets.token_urlsafe()}"
        with socket.create_server((HOST, 0)) as port, self._start_server(port, password) as server:
            yield server

    @contextmanager
    def open_ui_server(self, port: int) -> Iterator[Server]:
        """Start a server with the UI and the scheduler, and publish its address to commands."""
        self.directory.mkdir(OWNER_ONLY_MODE, exist_ok=True)
        try:
            lock = self._create_serve_lock().acquire(timeout=1)
        except Timeout:
            location = f" at {running.address}" if (running := self.find_running_server()) else ""
            raise AlreadyServingError(
                f"`nightgate serve` is already running this project{location}."
            ) from None
        with lock:
            password = os.environ.get(PASSWORD_VARIABLE) or read_or_create_secret(
                self._password_file, prefix="nightgate:"
            )
            self.check_database()
            self._address_file.unlink(missing_ok=True)
            with (
                _bind_port(port) as listener,
                self._start_server(listener, password, True) as server,
            ):
                try:
                    self._address_file.touch(OWNER_ONLY)
                    self._address_file.write_text(
                        json.dumps({"address": server.address, "password": server.password})
                    )
                    yield server
                finally:
                    self._address_file.unlink(missing_ok=True)

    def _create_serve_lock(self) -> FileLock:
        return FileLock(self.directory / "serve.lock")

    def find_running_server(self) -> Server | None:
        """Return the server of `nightgate serve`, if that is running."""
        if self._address_file.exists():
            try:
                # A killed `serve` leaves its address file, but not its lock.
                with self._create_serve_lock().acquire(timeout=0):
                    self._address_file.unlink(missing_ok=True)
            except Timeout:
                with suppress(FileNotFoundError, json.JSONDecodeError):
                    return Server(**json.loads(self._address_file.read_text()))
        return None

    @contextmanager
    def _start_server(
        self, listener: socket.socket, password: str, with_ui: bool = False
    ) -> Iterator[Server]:
        """Start a server on `listener`. It already listens, so requests wait for start-up."""
        self.directory.mkdir(OWNER_ONLY_MODE, exist_ok=True)
        server = Server(f"http://{HOST}:{listener.getsockname()[1]}", password)
        module, descriptor = "nightgate.flows.orchestration.prefect_server", listener.fileno()
        logger.debug("Starting a Prefect server at %s; its log is %s", server.address, self.log)
        with listener, self.log.open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(descriptor), "ui" if with_ui else "api"],
                cwd=self.directory,
                env=self._build_environment(server, with_ui),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[descriptor],
                start_new_session=True,  # Ctrl-C must leave it time to record the interruption.
            )
        try:
            yield server
        finally:
            try:
                process.communicate(timeout=SHUTDOWN_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def _build_environment(self, server: Server, with_ui: bool) -> dict[str, str]:
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("PREFECT_")
            or (name.startswith("PREFECT_SERVER_") and "DATABASE" not in name)
        }
        return {
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            **inherited,
            PASSWORD_VARIABLE: server.password,
            "PREFECT_HOME": str(self.directory),
            "PREFECT_SERVER_DATABASE_CONNECTION_URL": "sqlite+aiosqlite:///prefect.db",
            "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": str(with_ui),
            "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": str(with_ui),
            "PREFECT_UI_STATIC_DIRECTORY": str(self.directory / "ui"),
            "PREFECT_UI_API_URL": "/api",
            "PREFECT_UI_URL": server.address,
        }


def _bind_port(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except (OSError, OverflowError):
        raise PortUnavailableError(
            f"Port {port} is taken or not allowed. Give another: --port N"
        ) from None
