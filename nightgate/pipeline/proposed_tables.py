"""The datasets, references and models as they would be after a proposed change."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from nightgate.config import lineage
from nightgate.config.project import Project
from nightgate.core.errors import CannotRun
from nightgate.core.schema import normalize_name
from nightgate.ingest.staged import StagedLoad
from nightgate.pipeline.materializer import Materializer, link_files, read_stored_version
from nightgate.pipeline.references import remove_unread_private_columns
from nightgate.pipeline.table_resolver import TableResolver
from nightgate.warehouse.tables.data_files import UNPARTITIONED_KEY, compute_checksum
from nightgate.warehouse.tables.definitions import Table, View
from nightgate.warehouse.tables.derived import TableVersion


def build_model_view(project: Project, name: str) -> View:
    needs = lineage.get_model_inputs(project, name) & project.models.keys()
    return View(name, project.models[name].sql, tuple(sorted(needs)))


class ProposedTables:
    """Registers each dataset and model under its name in the resolver's session.

    In a run, models and upsert tables are written to files once, which the checks read and the
    commit publishes. `check` publishes nothing, so it queries the SQL directly.
    """

    def __init__(self, resolver: TableResolver, model_names: Sequence[str]) -> None:
        self._resolver, self._model_names, project = resolver, model_names, resolver.project
        self._references: dict[str, TableVersion] = {}
        self._materializer = Materializer(
            project,
            resolver.store,
            resolver.session.temp_directory,
            {name: model.sql for name, model in project.models.items()},
            self._get_source,
        )
        loads = filter(None, resolver.proposed_loads.values())
        self._materializer.new_row_count = sum(staged.row_count for staged in loads)
        self._materializer.precomputed = resolver.context.derived_versions
        for key, owner in project.owners.items():
            dataset = project.datasets.get(owner)
            is_derived = owner in project.models or (dataset and dataset.mode == "upsert")
            if is_derived and resolver.context.persist:
                resolver.session.register_table(key, partial(self._build_select, key))
            elif dataset:
                select = partial(resolver.build_proposed_select, owner, key)
                resolver.session.register_table(key, select)
            elif owner in project.models:
                resolver.register_query(key, project.models[owner].sql)

    def close(self) -> None:
        self._materializer.close()

    def get_references(self, views: Sequence[View]) -> dict[str, TableVersion]:
        """Return the references that `views` have read, as they are to be published."""
        names = self._list_upstream_tables(views)
        return {name: version for name, version in self._references.items() if name in names}

    def get_derived_versions(self, views: Sequence[View]) -> dict[str, TableVersion]:
        """Return the computed rows of `views`, and of the upsert tables that they read."""
        datasets = self._list_upstream_tables(views) & self._resolver.project.datasets.keys()
        names = datasets | {view.name for view in views}
        versions = self._materializer.derived_versions
        return {name: version for name, version in versions.items() if name in names}

    def _list_upstream_tables(self, views: Sequence[View]) -> set[str]:
        project = self._resolver.project
        return {name for view in views for name in lineage.get_upstream_tables(project, view.name)}

    def _build_select(self, key: str) -> str:
        version = self._materializer.get_version(key)
        return link_files(version, self._resolver.store, self._resolver.session).build_select()

    def _get_source(self, key: str) -> TableVersion | None:
        resolver = self._resolver
        name = resolver.project.owners.get(key, "")
        if normalize_name(name) != key:
            return None
        if name in resolver.project.datasets:
            return self._get_loads(name)
        if not (staged := resolver.find_model_reference(name)):
            return read_stored_version(resolver.store, name)
        self._references[name] = published = self._prepare_reference(name, staged)
        # The published copy lacks only columns that no model reads, so it gives the same rows.
        files = {UNPARTITIONED_KEY: str(staged.data)}
        return TableVersion(Table(name, staged.columns), files, published.fingerprint)

    def _get_loads(self, name: str) -> TableVersion:
        resolver, store = self._resolver, self._resolver.store
        table, files = resolver.get_table(name)
        if staged := resolver.proposed_loads.get(name):
            files = {**files, str(resolver.load_date): str(staged.data)}
        stored_files, checksums = store.get_data_files(name), store.get_checksums(name)
        new_checksums = {
            key: compute_checksum(Path(file))
            for key, file in files.items()
            if file != stored_files.get(key)
        }
        return TableVersion.from_loads(table, files, checksums | new_checksums)

    def _prepare_reference(self, name: str, staged: StagedLoad) -> TableVersion:
        """Return the reference without the private columns that no model reads."""
        resolver, project = self._resolver, self._resolver.project
        assert isinstance(staged.data, Path)
        views = [build_model_view(project, model) for model in self._model_names]
        # A model binds only if the columns of all its references are known.
        for other in self._list_upstream_tables(views) & project.references.keys() - {name}:
            with suppress(CannotRun):
                resolver.find_model_reference(other)
        tables = [
            *resolver.store.list_tables(),
            *(resolver.get_table(dataset)[0] for dataset in project.datasets),
            *(Table(other, load.columns) for other, load in resolver.references.items()),
        ]
        all_views = resolver.store.get_views() | {view.name: view for view in views}
        table, file = remove_unread_private_columns(
            project,
            Table(name, staged.columns),
            staged.data,
            tables,
            list(all_views.values()),
            resolver.session.temp_directory,
        )
        return TableVersion(table, {UNPARTITIONED_KEY: str(file)}, compute_checksum(file))
