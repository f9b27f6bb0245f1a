"""Alert once about each damaged data file, and mark the tables that depend on it as stale."""

from collections.abc import Sequence

from nightgate.config import lineage
from nightgate.config.project import Project
from nightgate.core.formatting import format_list
from nightgate.pipeline import materialization, ownership
from nightgate.quarantine.alerts.messages import Alert
from nightgate.quarantine.damage import DAMAGE_PREFIX, Damage, find_damage, get_recorded_damage
from nightgate.quarantine.stale_reasons import STALE_REASONS_PREFIX, set_stale_reason
from nightgate.warehouse.store import Store
from nightgate.warehouse.tables.definitions import DERIVED_PREFIX, SYSTEM_PREFIX

STALE_CAUSE = "damage"
MAX_LISTED_FILES = 8
type DamageByTable = dict[str, list[Damage]]


def record_damage(project: Project, store: Store, suspects: Sequence[Damage] = ()) -> None:
    """Commit any change in the set of damaged files.

    Every file's size is checked. Checksums are read only for `suspects` and for known damage.
    """
    if store.is_read_only or _is_recorded(project, store, _scan_tables(project, store, suspects)):
        return
    with store.commit():
        # The first scan may have overlapped with another process's commit.
        damage_by_table = _scan_tables(project, store, suspects)
        for table, damages in damage_by_table.items():
            recorded, current = get_recorded_damage(store, table), _to_record(damages)
            if new := [item for item in damages if recorded.get(item.key) != item.checksum]:
                store.ledger.enqueue_alert(_build_alert(project, new).to_dict())
            if recorded.keys() - current.keys() and "." not in table:
                # They may have been computed from the damaged file.
                materialization.invalidate_derived_tables(store)
            store.ledger.set_setting(DAMAGE_PREFIX + table, current or None)
        for name, reason in _build_stale_reasons(project, damage_by_table).items():
            set_stale_reason(store, name, STALE_CAUSE, reason)
    # That commit rewrites the derived and system tables whose files are missing.
    if not _is_recorded(project, store, _scan_tables(project, store, ())):
        record_damage(project, store)
    store.wait_until_visible()


def _scan_tables(project: Project, store: Store, suspects: Sequence[Damage]) -> DamageByTable:
    foreign = ownership.list_foreign_names(project, store)
    damage_by_table = {}
    for name in (table.name for table in store.list_tables()):
        if name.removeprefix(DERIVED_PREFIX) not in foreign:
            keys = {damage.key for damage in suspects if damage.table == name}
            keys.update(get_recorded_damage(store, name))
            damage_by_table[name] = find_damage(store, name, keys)
    return damage_by_table


def _to_record(damages: Sequence[Damage]) -> dict[str, str]:
    return {damage.key: damage.checksum for damage in damages}


def _is_recorded(project: Project, store: Store, damage_by_table: DamageByTable) -> bool:
    return all(
        get_recorded_damage(store, table) == _to_record(damages)
        for table, damages in damage_by_table.items()
    ) and all(
        store.ledger.get_setting(STALE_REASONS_PREFIX + name, {}).get(STALE_CAUSE) == reason
        for name, reason in _build_stale_reasons(project, damage_by_table).items()
    )


def _build_stale_reasons(project: Project, damage_by_table: DamageByTable) -> dict[str, str | None]:
    """Return the reason of each dataset and model. A model also inherits its inputs' status."""
    reasons = {}
    for name in [*project.datasets, *project.models]:
        inputs = lineage.get_model_inputs(project, name) if name in project.models else set()
        labels = [
            damage.label
            for table in (name, DERIVED_PREFIX + name, *sorted(inputs & project.references.keys()))
            for damage in damage_by_table.get(table, ())
            # The status of a dataset already names the dates that have no file.
            if not (table in project.datasets and damage.type == "missing")
        ]
        reason = f"Stored data is damaged (see `nightgate verify`): {format_list(labels)}."
        reasons[name] = reason if labels else None
    return reasons


def _build_alert(project: Project, damages: Sequence[Damage]) -> Alert:
    name = damages[0].table_name
    lines = [damage.format_message() for damage in damages[:MAX_LISTED_FILES]]
    if omitted_count := len(damages) - len(lines):
        lines.append(f"And {omitted_count:,} more.")
    lines.append("Check the disk, and then run: nightgate verify --repair")
    summary = f"Part of the stored {name} data is missing or damaged, so its numbers may be wrong."
    return Alert(
        name,
        f"{name} has missing or damaged files",
        lines,
        stakeholder_text="" if name.startswith(SYSTEM_PREFIX) else summary,
        tags=list(project.datasets[name].tags) if name in project.datasets else [],
        level="failure",
    )
