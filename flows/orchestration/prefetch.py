"""Fetching and staging a run's first export while Prefect is still starting."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Thread

from nightgate.flows.orchestration.dependencies import may_wait
from nightgate.ingest.staged import StagedLoad
from nightgate.pipeline import extraction, staging
from nightgate.pipeline.context import LoadRequest, RunContext
from nightgate.pipeline.table_change import get_published_columns
from nightgate.quarantine.evaluated_load import Export


class Prefetcher:
    """Runs the first two steps of `request` early. Each result is used at most once."""

    def __init__(self, context: RunContext, request: LoadRequest, directory: Path) -> None:
        self._context, self._request = context, request
        self._versions = context.get_history(request.dataset_name).list_versions(request.load_date)
        self._export: Future[Export | None] = Future()
        self._is_export_used = False
        self._staged: tuple[Export, dict[str, str], StagedLoad | str] | None = None
        # Not a ThreadPoolExecutor, whose threads would delay the exit after SIGINT.
        self._thread = Thread(target=self._run_steps, args=(directory,), daemon=True)
        self._thread.start()

    def _run_steps(self, directory: Path) -> None:
        context, request = self._context, self._request
        # The step itself raises any error again, and reports it.
        with suppress(Exception):
            is_due = not may_wait(context.project, request)
            if is_due and (export := extraction.extract_export(context, request, directory)).files:
                is_new = export.digest not in [load.digest for load in self._versions]
                self._export.set_result(export)
                if is_new and not context.project.dask:
                    columns = get_published_columns(context, request.dataset_name)
                    staged = staging.stage_load(context, request, export, directory)
                    self._staged = (export, columns, staged)
        if not self._export.done():
            self._export.set_result(None)

    def extract(self, context: RunContext, request: LoadRequest, directory: Path) -> Export:
        """Call `extract_export`, unless it was prefetched and the date's loads are unchanged."""
        if request is self._request and not self._is_export_used:
            export, history = self._export.result(), context.get_history(request.dataset_name)
            if export and history.list_versions(request.load_date) == self._versions:
                self._is_export_used = True
                return export
        return extraction.extract_export(context, request, directory)

    def write_staging(
        self, context: RunContext, request: LoadRequest, export: Export, directory: Path
    ) -> StagedLoad | str:
        """Call `stage_load`, unless `export` was staged for the same table columns."""
        if request is self._request:
            self._thread.join()
        if request is self._request and self._staged:
            (staged_export, columns, staged), self._staged = self._staged, None
            current_columns = get_published_columns(context, request.dataset_name)
            if staged_export is export and columns == current_columns:
                return staged
        return staging.stage_load(context, request, export, directory)


@contextmanager
def start_prefetch(context: RunContext, request: LoadRequest) -> Iterator[Prefetcher]:
    with context.store.create_temp_directory() as directory:
        yield Prefetcher(context, request, directory)
