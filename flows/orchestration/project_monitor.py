"""Reloading the project file while `serve` runs."""

from collections.abc import Callable

from nightgate.config.loader import load_project
from nightgate.config.project import Project
from nightgate.core.errors import normalize_error
from nightgate.flows.orchestration.outages import send_outage


class ProjectMonitor:
    """Holds the last valid project, whose alert routes report an invalid edit."""

    def __init__(self, project: Project, on_problem: Callable[[str], None]) -> None:
        self.project = project
        self._on_problem = on_problem
        self._content = self._read_content()
        self._is_valid = True

    def reload_project(self) -> bool:
        """Load the file if its content changed. Returns whether `project` was replaced."""
        content = self._read_content()
        if content == self._content:
            return False
        self._content = content
        try:
            self.project = load_project(self.project.file)
        except Exception as error:
            headline = f"{self.project.file.name} is invalid, so no load can run"
            self._on_problem(f"{headline}. {normalize_error(error)}")
            # The error can quote the file, including its secrets, so the alert omits it.
            detail = "Run `nightgate status` to see the error."
            for problem in send_outage(self.project, headline, detail) if self._is_valid else ():
                self._on_problem(problem)
            self._is_valid = False
        else:
            self._is_valid = True
        return self._is_valid

    def _read_content(self) -> bytes:
        try:
            return self.project.file.read_bytes()
        except OSError:
            return b""
