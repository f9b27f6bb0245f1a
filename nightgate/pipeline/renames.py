"""Apply `previous_names`, which gives a dataset the history stored under another name."""

from contextlib import ExitStack

from nightgate.config.project import Project
from nightgate.core.errors import UsageError
from nightgate.core.records import LoadState
from nightgate.pipeline import ownership, system_tables
from nightgate.pipeline.dependent_checks import FAILURES_PREFIX
from nightgate.pipeline.export_changes import SIGNATURES_PREFIX
from nightgate.quarantine.damage import DAMAGE_PREFIX
from nightgate.quarantine.stale_reasons import STALE_REASONS_PREFIX
from nightgate.warehouse import renames
from nightgate.warehouse.ledger.database import Ledger
from nightgate.warehouse.store import Store

APPLIED_PREFIX = "previous_names:"
"""The names that a dataset has taken over. Any later dataset of such a name is a different one."""
SETTING_PREFIXES = (
    APPLIED_PREFIX,
    DAMAGE_PREFIX,
    FAILURES_PREFIX,
    SIGNATURES_PREFIX,
    STALE_REASONS_PREFIX,
)


class RenameConflictError(UsageError):
    """A rename would merge two histories, or take a dataset from another project file."""


def find_pending_renames(project: Project, store: Store) -> dict[str, str]:
    """Return the old name of each dataset whose history is still stored under it."""
    old_names = {}
    for name, dataset in project.datasets.items():
        if not dataset.previous_names:
            continue
        stored = set(store.ledger.list_datasets())
        stored -= set(store.ledger.get_setting(APPLIED_PREFIX + name, []))
        candidates = [old for old in dict.fromkeys(dataset.previous_names) if old in stored]
        with_exports = [other for other in (*candidates, name) if _has_exports(store, other)]
        if len(with_exports) > 1:
            first, second = with_exports[:2]
            raise RenameConflictError(
                f"{store.home} has loads of both `{first}` and `{second}`, and `previous_names` "
                f"cannot merge them. Remove `{first}` from `previous_names`. Or, to keep its "
                "history, give the dataset an unused name with only "
                f"`previous_names: [{first}]`, and run the dates of `{second}` again."
            )
        if candidates and name not in with_exports:
            old_names[name] = old = (with_exports or candidates)[0]
            _reject_foreign_dataset(project, store, old)
    return old_names


def _has_exports(store: Store, dataset: str) -> bool:
    loads = store.ledger.list_loads(dataset)
    return any(load.digest or load.state == LoadState.DISCARDED for load in loads)


def _reject_foreign_dataset(project: Project, store: Store, name: str) -> None:
    if file := ownership.find_other_owner(project, store, name):
        raise RenameConflictError(
            f"{file} shares {store.home} and defines `{name}`, which `previous_names` would take "
            f"from it. Remove `{name}` there and run that project once, or change `previous_names`."
        )


def apply_renames(project: Project, store: Store) -> None:
    """Commit the pending renames, and finish any that a crash interrupted."""
    renames.delete_obsolete_directories(store)
    if not (old_names := find_pending_renames(project, store)):
        return
    with ExitStack() as locks:
        for name in sorted({*old_names, *old_names.values()}):
            locks.enter_context(store.lock_dataset(name))
        with store.commit() as commit:
            # Another process may have applied them before the locks were free.
            for new, old in find_pending_renames(project, store).items():
                renames.rename_records(store.ledger, old, new)
                renames.rename_files(commit, old, new)
                _rename_settings(store.ledger, old, new)
            system_tables.request_rewrite(store)
        renames.delete_obsolete_directories(store)


def preview_renames(project: Project, store: Store) -> Store:
    """Return `store`, or a read-only view of it with the pending renames applied.

    A command that only reads may run on a draft of the project file, so it must rename nothing.
    """
    if not (old_names := find_pending_renames(project, store)):
        return store
    renamed, ledger = renames.create_renamed_store(store, old_names)
    for new, old in old_names.items():
        _rename_settings(ledger, old, new)
    return renamed


def _rename_settings(ledger: Ledger, old: str, new: str) -> None:
    ledger.set_setting(APPLIED_PREFIX + old, [*ledger.get_setting(APPLIED_PREFIX + old, []), old])
    for prefix in SETTING_PREFIXES:
        ledger.set_setting(prefix + new, ledger.get_setting(prefix + old))
        ledger.set_setting(prefix + old, None)
