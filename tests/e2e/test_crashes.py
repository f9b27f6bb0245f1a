import os
import random
import shutil
import time
from contextlib import suppress
from itertools import count

import duckdb
import pytest

from nightgate.pipeline.maintenance import recover_store
from nightgate.quarantine.integrity import verify_store
from support.crash_process import run_action, run_until_fault, start_process, wait_for_exit
from support.released_stores import count_format_1_rows, extract_store, move_to_pending

IDS = "SELECT " + ", ".join(
    f"(SELECT coalesce(string_agg(id, '' ORDER BY id), '') FROM {table})"
    for table in ("d", "e", "joined")
)
KILLS = int(os.environ.get("SOAK_KILLS", "10"))
WRITE_STRIDE = int(os.environ.get("CRASH_STRIDE", "13"))
"""With 1, a fault is injected at every write."""
GROUP_PROJECT = """
groups: {both: {datasets: [d, e]}}
datasets:
  d: {export: "d_{date}.csv", settle: 0s, grain: [id], columns: {v: integer}}
  e: {export: "e_{date}.csv", settle: 0s, grain: [id], columns: {v: integer}}
models:
  joined: {sql: "SELECT DISTINCT id FROM d JOIN e USING (id)", grain: [id]}
"""


def recover_and_verify(workspace):
    """Recover the store, assert that it matches its ledger, and return it."""
    store = recover_store(workspace.gate.load_project())
    assert list(verify_store(store)) == []
    return store


def iter_faults(workspace, action, fault_type, first_write):
    """Run `action` on a copy of the store with a fault at each write, and yield after each."""
    backup = shutil.copytree(workspace.home, workspace.directory / "before")
    for write_number in count(first_write, WRITE_STRIDE):
        shutil.rmtree(workspace.home)
        shutil.copytree(backup, workspace.home)
        status = wait_for_exit(
            start_process(run_until_fault, write_number, fault_type, workspace.directory, action, 1)
        )
        assert status in (0, -9 if fault_type == "kill" else 3)
        yield
        if status == 0:
            assert write_number > 20
            return


class RandomKiller:
    """Kills each process after a random delay that adapts, so that kills cover the whole run."""

    def __init__(self):
        self.rng, self.kill_count, self._max_delay_seconds = random.Random(1), 0, 0.5

    def run_and_kill(self, *arguments):
        """Return whether the process was killed before it ended."""
        process = start_process(run_action, *arguments)
        time.sleep(self.rng.uniform(0, self._max_delay_seconds))
        process.kill()
        status = wait_for_exit(process)
        assert status in (0, -9)
        self.kill_count += status == -9
        self._max_delay_seconds *= 1.1 if status else 0.8
        return status == -9


# (the new ids of d and e, the action, then: the ids of d, e and joined, d's outcome, the alert)
CHANGES = {
    "restate": (("bc", "cd"), "run", ("bc", "cd", "c"), "published", "was restated"),
    "hold": (("bb", "b"), "run", ("a", "a", "a"), "quarantined", "held"),
    "retract": (("a", "a"), "retract", ("", "", ""), "retracted", "was retracted"),
    "release": (("bb", "b"), "release", ("bb", "b", "b"), "released", "was released"),
}
FAULTS = [*((change, "kill") for change in CHANGES), ("restate", "full disk")]


def write_ids(workspace, ids_by_dataset):
    for dataset, ids in zip("de", ids_by_dataset, strict=True):
        workspace.write_export(1, "id,v\n" + "".join(f"{id_},1\n" for id_ in ids), dataset)


@pytest.mark.parametrize(("change", "fault_type"), FAULTS)
def test_fault_at_each_write_leaves_group_in_old_or_new_state(
    workspace, webhook, change, fault_type
):
    def get_outcomes():
        return [workspace.gate.show(name, workspace.get_date(1)).outcome for name in "de"]

    new_ids, action, after, outcome, alert = CHANGES[change]
    workspace.write("nightgate.yml", f"alerts: ['{webhook.url}']{GROUP_PROJECT}")
    write_ids(workspace, "aa")
    workspace.run(1)
    write_ids(workspace, new_ids)
    if action == "release":
        workspace.run(1)
    # A member that passes its own checks is published when another one is released.
    outcomes = [outcome, "published" if action == "release" else outcome]
    old_state, new_state = (("a", "a", "a"), get_outcomes()), (after, outcomes)
    # The changes share most writes, so each starts at another one.
    first_write = FAULTS.index((change, fault_type)) * WRITE_STRIDE // len(FAULTS) + 1
    webhook.received.clear()
    for _ in iter_faults(workspace, action, fault_type, first_write):
        assert workspace.query(IDS)[0] in (old_state[0], after)
        recover_and_verify(workspace)
        state = workspace.query(IDS)[0], get_outcomes()
        assert state in [old_state, new_state]
        run_action(workspace.directory, "run" if state == new_state else action, 1)
        assert workspace.query(IDS) == [after]
        query = "SELECT list(outcome ORDER BY dataset) FROM nightgate.loads"
        assert workspace.query(query) == [(outcomes,)]
        assert any(alert in message["message"] for message in webhook.received)
        assert not [*workspace.home.glob("staging/*"), *workspace.home.glob("pending/[0-9]*")]
        webhook.received.clear()


def extract_interrupted_format_1_store(workspace):
    shutil.rmtree(workspace.home, ignore_errors=True)
    extract_store(workspace, 1)
    move_to_pending(workspace, "quarantine/d/2026-01-06/**/*", 22)
    move_to_pending(workspace, "tables/*/*_000000000022.parquet", 22)


def assert_migration_resumes(workspace):
    query = """SELECT (SELECT count(*) FROM d), (SELECT count(*) FROM latest),
        (SELECT count(*) FROM stock_history), (SELECT amount FROM by_town),
        (SELECT sum(value) FROM metrics.revenue), (SELECT count(*) FROM nightgate.loads)"""
    expected = [(14, 2, 3, 140, 140, 11)]
    old_result = count_format_1_rows(workspace)
    assert old_result == 14 or "reconnect" in old_result
    with suppress(duckdb.IOException):  # The fixture has no warehouse.duckdb.
        assert workspace.query(query) == expected
    recover_and_verify(workspace)
    assert workspace.query(query) == expected
    assert "reconnect" in count_format_1_rows(workspace)
    assert not [*workspace.home.glob("tables/*/*_0*"), *workspace.home.glob("orphaned")]


def test_kill_at_each_write_leaves_migration_resumable(workspace):
    extract_interrupted_format_1_store(workspace)
    for _ in iter_faults(workspace, "status", "kill", first_write=1):
        assert_migration_resumes(workspace)


def test_random_kills_leave_migration_resumable(workspace):
    killer = RandomKiller()
    while killer.kill_count < KILLS // 2:
        extract_interrupted_format_1_store(workspace)
        # The second process is killed while it resumes the first one's migration.
        for _ in range(2):
            killer.run_and_kill(workspace.directory, "status", 1)
        assert_migration_resumes(workspace)


def test_concurrent_runs_publish_each_date_once(workspace):
    workspace.write_suite().write_row_counts(5, 5)
    runs = [
        start_process(run_action, workspace.directory, "run", day_number)
        for day_number in (1, 2, 1, 2)
    ]
    assert [wait_for_exit(run) for run in runs] == [0] * 4
    assert workspace.query("SELECT count(*), count(DISTINCT id) FROM d") == [(10, 10)]
    assert len(recover_and_verify(workspace).ledger.list_attempts("d", None, 10)) == 2


def test_random_kills_keep_concurrent_reads_consistent(workspace, dashboard):
    def write_version(day_number, version):
        rows = "".join(f"{day_number}-{row},{version}\n" for row in range(200))
        for dataset in "de":
            workspace.write_export(day_number, f"id,v\n{rows}", dataset)

    workspace.write("nightgate.yml", GROUP_PROJECT)
    for day_number in (1, 2, 3):
        write_version(day_number, 0)
    workspace.run(1, 3)
    killer, versions = RandomKiller(), dict.fromkeys((1, 2, 3), 0)
    query = """SELECT day(_load_date), count(*), min(v), max(v)
        FROM (FROM d UNION ALL FROM e) GROUP BY 1 ORDER BY 1"""
    with dashboard(workspace, query) as reads:
        for version in count(1):
            day_number = killer.rng.choice((1, 2, 3))
            write_version(day_number, version)
            is_killed = killer.run_and_kill(workspace.directory, "run", day_number)
            recover_and_verify(workspace)
            current_versions = {day: low for day, _, low, _ in workspace.query(query)}
            assert current_versions == versions | {day_number: version} or (
                is_killed and current_versions == versions
            )
            versions = current_versions
            if killer.kill_count == KILLS:
                break
    for earlier, read in zip([reads[0], *reads], reads, strict=False):
        assert [(day, rows) for day, rows, *_ in read] == [(1, 400), (2, 400), (3, 400)]
        assert all(
            previous[2] <= low == high
            for previous, (*_, low, high) in zip(earlier, read, strict=True)
        )
