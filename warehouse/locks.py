"""The store's file locks, and the temporary directories that they protect from cleanup."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from nightgate.warehouse.paths import StorePaths


class StoreLocks:
    """Named locks under `home`. docs/architecture.md gives the order in which to acquire them."""

    def __init__(self, paths: StorePaths, enabled: bool) -> None:
        self._paths, self.is_enabled = paths, enabled

    def lock(self, name: str = "project") -> AbstractContextManager[object]:
        """Return the reentrant lock `name`. The OS releases it if the process dies."""
        if not self.is_enabled:
            return nullcontext()
        from filelock import FileLock

        return FileLock(self._paths.home / "locks" / f"{name}.lock", is_singleton=True)

    @contextmanager
    def create_temp_directory(self) -> Iterator[Path]:
        """Yield a directory on the store's file system, so that publishing a file is a rename."""
        from filelock import FileLock

        with self.lock("staging"):
            path = Path(tempfile.mkdtemp(dir=self._paths.create_private_directory("staging")))
            usage_lock = FileLock(path / "in-use")
            usage_lock.acquire()
        try:
            yield path
        finally:
            with self.lock("staging"):
                usage_lock.release()
                shutil.rmtree(path, ignore_errors=True)

    def delete_abandoned_directories(self) -> None:
        """Delete the temporary directories that no process has locked."""
        from filelock import FileLock, Timeout

        with self.lock("staging"):
            for path in self._paths.home.glob("staging/*"):
                with suppress(Timeout), FileLock(path / "in-use", timeout=0):
                    shutil.rmtree(path, ignore_errors=True)
