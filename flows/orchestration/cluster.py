"""Sending the heavy steps to Dask workers, which share the project's storage.

A worker reads the project file itself and gets a copy of the ledger, so no secret crosses the
network and only the sending process ever writes the ledger.
"""

from __future__ import annotations

import hashlib
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nightgate.config.loader import load_project
from nightgate.config.project import Project
from nightgate.core.errors import Fault, NightgateError, build_missing_extra_error, normalize_error
from nightgate.pipeline.context import RunContext

if TYPE_CHECKING:
    from distributed import Client

PROJECT_FILE = "the project file"
CONNECT_TIMEOUT_SECONDS, NO_WORKER_TIMEOUT_SECONDS = 10, 120


class DaskUnavailableError(Fault):
    """The scheduler or its workers do not respond."""


class WorkerMismatchError(Fault):
    """A worker sees other files than the client."""


def require_extra() -> None:
    if not find_spec("prefect_dask"):
        raise build_missing_extra_error("The setting `dask`", "dask")


class DaskCluster:
    """The cluster of a project's `dask` setting."""

    def __init__(self, project: Project) -> None:
        self._address = project.dask
        self._file = project.file
        self._digests = _hash_sources(project)
        self._client: Client | None = None

    @contextmanager
    def connect(self) -> Iterator[None]:
        """Connect to the scheduler. If that fails, `run` raises, so each load is alerted."""
        from prefect_dask.client import PrefectDaskClient

        with suppress(OSError, ValueError):
            self._client = PrefectDaskClient(  # type: ignore[no-untyped-call]
                self._address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False
            )
        try:
            yield
        finally:
            if self._client:
                self._client.close()

    def run(self, step: Callable[..., Any], *step_arguments: Any) -> Any:
        """Call a step on a worker. Its first argument is the context, and its last a directory."""
        context, *arguments = step_arguments
        if not self._client:
            raise DaskUnavailableError(
                f"The Dask scheduler at {self._address} does not answer. Check `dask`."
            )
        context_fields = {item.name: getattr(context, item.name) for item in fields(context)}
        del context_fields["project"]
        context_fields["store"] = context.store.create_ledger_snapshot(arguments[-1])
        # One closure, so that Dask does not take the arguments apart in search of its own tasks.
        file, digests = self._file, self._digests
        result = self._submit_and_wait(
            self._client, lambda: _run_on_worker(step, file, digests, context_fields, arguments)
        )
        if isinstance(result, NightgateError):
            raise result
        return result

    def _submit_and_wait(self, client: Client, call: Callable[[], Any]) -> Any:
        try:
            future, worker_seen_at = client.submit(call, pure=False), time.monotonic()
            while time.monotonic() - worker_seen_at < NO_WORKER_TIMEOUT_SECONDS:
                with suppress(TimeoutError):
                    return future.result(timeout=1)
                worker_seen_at = time.monotonic() if client.nthreads() else worker_seen_at
        except Exception as error:
            raise DaskUnavailableError(
                f"Dask could not finish the step ({type(error).__name__}). Check that its "
                "scheduler is up, and that its workers have this Nightgate and enough memory."
            ) from None
        raise DaskUnavailableError(
            f"The Dask scheduler at {self._address} has no workers. Start one."
        )


def _hash_sources(project: Project) -> dict[str, str]:
    """Return digests of the project file and of the imported modules in its directory."""
    paths = {PROJECT_FILE: project.file}
    local_modules = {path.stem for path in project.directory.iterdir()}
    for name in list(sys.modules):
        if name.partition(".")[0] in local_modules:
            paths[name] = project.directory.joinpath(*name.split(".")).with_suffix(".py")
    return {n: hashlib.sha256(p.read_bytes()).hexdigest() for n, p in paths.items() if p.is_file()}


# On a worker: each of the user's modules, as it was when first imported there.
_imported_digests: dict[str, str] = {}


def _run_on_worker(
    step: Callable[..., Any],
    file: Path,
    digests: dict[str, str],
    context_fields: dict[str, Any],
    arguments: Any,
) -> Any:
    try:
        for path in (file, arguments[-1]):
            if not path.exists():
                raise WorkerMismatchError(
                    f"A Dask worker cannot see {path}. Mount it there at the same path."
                )
        project = load_project(file, alerts=False)
        for name, digest in _hash_sources(project).items():
            if name == PROJECT_FILE and digest != digests[name]:
                raise WorkerMismatchError(
                    f"{file.name} changed during the run. Run this load again."
                )
            _imported_digests.setdefault(name, digest)
        for name in digests.keys() & _imported_digests.keys() - {PROJECT_FILE}:
            if digests[name] != _imported_digests[name]:
                raise WorkerMismatchError(
                    f"A Dask worker has imported an older `{name}`. Restart the workers."
                )
        return step(RunContext(project, **context_fields), *arguments)
    except Exception as error:
        return normalize_error(error)
