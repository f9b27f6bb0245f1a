"""The scheduler that `serve` uses while Prefect is unavailable."""

import subprocess
import sys
from collections.abc import Sequence
from datetime import date

from nightgate.config.project import Project
from nightgate.pipeline.context import get_current_time


class FallbackScheduler:
    """Runs due datasets as cron would: each group in a `nightgate run` subprocess."""

    def __init__(self) -> None:
        self._started_loads: set[tuple[str, date]] = set()
        self._processes: list[subprocess.Popen[bytes]] = []

    def start_loads(self, project: Project, datasets: Sequence[str]) -> None:
        """Run `datasets`, unless the due load of each has been started before."""
        self._processes = [process for process in self._processes if process.poll() is None]
        now = get_current_time()
        loads = {
            (name, project.datasets[name].get_latest_due_date(now, project.zone))
            for name in datasets
        }
        if loads <= self._started_loads:
            return
        self._started_loads |= loads
        command = [sys.executable, "-P", "-m", "nightgate", "run", "--project", str(project.file)]
        # Standard output is reserved for `serve --json`. In its own session, the subprocess gets
        # one signal from `stop_loads`, and no second one that would interrupt its alerts.
        self._processes.append(
            subprocess.Popen([*command, *datasets], stdout=sys.stderr, start_new_session=True)
        )

    def stop_loads(self) -> None:
        for process in self._processes:
            process.terminate()
        for process in self._processes:
            process.wait()
