"""Runs and decisions in any order, against a small model of the tables and the baseline."""

from dataclasses import dataclass, field
from datetime import date

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from nightgate.core.errors import UsageError
from nightgate.pipeline.maintenance import read_store

day_numbers = st.integers(1, 3)
contents = st.tuples(st.sampled_from(["a", "b", "ab", "c"]), st.sampled_from([1, 2, -1]))


@dataclass
class DateState:
    """An export is (its keys, its value). A negative value fails the suite."""

    export: tuple | None = None
    live: tuple | None = None
    held: tuple | None = None
    accepted: bool = False
    released: bool = False
    seen: set = field(default_factory=set)
    removed: dict = field(default_factory=dict)  # export: "retracted" or "replaced", oldest first
    discarded: set = field(default_factory=set)

    def is_final(self, export):
        return (
            export in self.removed
            or export in self.discarded
            or (self.live and export in self.seen)
        )


class StoreMachine(RuleBasedStateMachine):
    def __init__(self, workspace, mode):
        super().__init__()
        self.workspace, self.mode = workspace, mode
        self.dates = {day_number: DateState() for day_number in (1, 2, 3)}
        check = "{type: range, column: v, min: 0}"
        workspace.write_suite(
            f"grain: [id]\nmode: {mode}\ncolumns: {{v: integer}}\nchecks: [{check}]"
        )

    def evaluate_export(self, day_number, export):
        state = self.dates[day_number]
        others = "".join(
            other.live[0] for other in self.dates.values() if other.live and other is not state
        )
        state.seen.add(export)
        state.removed.pop(export, None)
        if export[1] < 0 or (self.mode == "append" and set(export[0]) & set(others)):
            state.held = export
        else:
            self.publish(state, export, accepted=True, released=False)

    def publish(self, state, export, accepted, released):
        state.removed.pop(export, None)
        if state.live:
            state.removed[state.live] = "replaced"
        state.live, state.held, state.accepted, state.released = export, None, accepted, released

    def write(self, day_number, export):
        self.dates[day_number].export = export
        rows = "".join(f"{key},{export[1]},{day_number}\n" for key in export[0])
        self.workspace.write_export(day_number, f"id,v,night\n{rows}")

    def apply_decision(self, allowed, decision, day_number, **options):
        if allowed:
            decision("d", self.workspace.get_date(day_number), "a reason", **options)
        else:
            with pytest.raises(UsageError):
                decision("d", self.workspace.get_date(day_number), "a reason", **options)
        return allowed

    @rule(day_number=day_numbers, export=contents)
    def run(self, day_number, export):
        self.write(day_number, export)
        self.workspace.run(day_number)
        if export not in self.dates[day_number].seen or export == self.dates[day_number].held:
            self.evaluate_export(day_number, export)

    @rule(day_number=day_numbers, export=st.none() | contents)
    def rerun(self, day_number, export):
        state = self.dates[day_number]
        if not state.held:
            return
        if export:
            self.write(day_number, export)
        self.workspace.rerun(day_number, refetch=bool(export))
        if export and export == state.live:
            state.held = None
        elif export in (None, state.held) or not state.is_final(export):
            self.evaluate_export(day_number, export or state.held)

    @rule(day_number=day_numbers, new_normal=st.booleans())
    def release(self, day_number, new_normal):
        state = self.dates[day_number]
        if new_normal and state.live and not (state.held or state.accepted):
            self.apply_decision(True, self.workspace.gate.release, day_number, new_normal=True)
            state.accepted = True
            return
        expected_state = "retracted" if not state.live else None if state.released else "replaced"
        export = state.held or next(
            (
                removed
                for removed in reversed(state.removed)
                if state.removed[removed] == expected_state
            ),
            None,
        )
        if self.apply_decision(
            export, self.workspace.gate.release, day_number, new_normal=new_normal
        ):
            self.publish(state, export, accepted=new_normal, released=True)

    @rule(day_number=day_numbers)
    def retract(self, day_number):
        state = self.dates[day_number]
        if self.apply_decision(state.live, self.workspace.gate.retract, day_number):
            state.removed[state.live], state.live = "retracted", None

    @rule(day_number=day_numbers)
    def discard(self, day_number):
        if self.dates[day_number].held:
            self.apply_decision(True, self.workspace.gate.discard, day_number)
            self.dates[day_number].discarded.add(self.dates[day_number].held)
            self.dates[day_number].held = None

    @invariant()
    def assert_store_matches_model(self):
        if not self.workspace.home.exists():
            return
        live = {day_number: state.live for day_number, state in self.dates.items() if state.live}
        rows = [
            (key, value, day_number) for day_number, (keys, value) in live.items() for key in keys
        ]
        expected_rows = {
            "append": rows,
            "snapshot": [row for row in rows if row[2] == max(live)],
            "upsert": {row[0]: row for row in rows}.values(),
        }[self.mode]
        assert sorted(self.workspace.query("SELECT id, v, day(_load_date) FROM d")) == sorted(
            expected_rows
        )
        if self.mode == "snapshot":
            assert self.workspace.query("SELECT count(*) FROM d_history") == [(len(rows),)]
        baseline = read_store(self.workspace.gate.load_project()).ledger.iter_accepted_loads(
            "d", date.max, None, None
        )
        assert [(load.load_date.day, load.row_count) for load in baseline] == [
            (day_number, len(live[day_number][0]))
            for day_number in reversed(live)
            if self.dates[day_number].accepted
        ]
        held = [
            report.date.day
            for report in self.workspace.gate.loads()
            if report.outcome == "quarantined"
        ]
        assert held == [day_number for day_number, state in self.dates.items() if state.held]


MEMBERS = ("a", "b")
GROUP_PROJECT = """
groups: {g: {datasets: [a, b]}}
datasets:
  a: &member
    export: a_{date}.csv
    grain: [id]
    columns: {v: integer}
    checks: [{type: range, column: v, min: 0}]
  b: {<<: *member, export: "b_{date}.csv"}
"""
group_day_numbers = st.integers(1, 2)
targets = st.sampled_from([*MEMBERS, "g"])
value_signs = st.sampled_from([None, 1, 1, -1])


@dataclass
class MemberState:
    """A load is its one value, which no other export has. A negative value fails the suite."""

    live: int | None = None
    held: int | None = None
    retracted: int | None = None
    discarded: int | None = None
    waived: set = field(default_factory=set)

    def get_pending(self):
        return self.held or (None if self.live else self.retracted or self.discarded)


class GroupMachine(RuleBasedStateMachine):
    def __init__(self, workspace):
        super().__init__()
        self.workspace, self.export_count = workspace, 0
        self.dates = {number: {name: MemberState() for name in MEMBERS} for number in (1, 2)}
        workspace.write("nightgate.yml", GROUP_PROJECT)

    def publish_if_complete(self, day_number, candidates):
        states = self.dates[day_number]
        is_complete = all(
            value > 0 or value in state.waived if (value := candidates[name]) else state.live
            for name, state in states.items()
        )
        for name, state in states.items():
            if is_complete and candidates[name]:
                state.live, state.held = candidates[name], None
                state.retracted = state.discarded = None
        return is_complete

    @rule(
        day_number=group_day_numbers, target_name=targets, signs=st.tuples(value_signs, value_signs)
    )
    def run(self, day_number, target_name, signs):
        states = self.dates[day_number]
        for (name, state), sign in zip(states.items(), signs, strict=True):
            if sign:
                self.export_count += 1
                state.held = sign * self.export_count
                self.workspace.write_export(day_number, f"id,v\n{day_number},{state.held}\n", name)
        self.workspace.run(day_number, datasets=[target_name])
        self.publish_if_complete(day_number, {name: states[name].held for name in MEMBERS})

    @rule(day_number=group_day_numbers, target_name=targets)
    def release(self, day_number, target_name):
        states = self.dates[day_number]
        if not any(state.held or (state.retracted and not state.live) for state in states.values()):
            return
        candidates = {name: state.get_pending() for name, state in states.items()}
        named = [states[name] for name in MEMBERS if target_name in (name, "g")]
        previous_waived = {name: set(state.waived) for name, state in states.items()}
        for state in named:
            state.waived.add(state.get_pending())
        is_refused = any(state.get_pending() != state.held for state in named)
        arguments = target_name, self.workspace.get_date(day_number), "a reason"
        if self.publish_if_complete(day_number, candidates) or not is_refused:
            self.workspace.gate.release(*arguments)
            return
        with pytest.raises(UsageError, match="cannot be released yet"):
            self.workspace.gate.release(*arguments)
        for name, state in states.items():
            state.waived = previous_waived[name]

    @rule(day_number=group_day_numbers, target_name=targets)
    def retract(self, day_number, target_name):
        states = self.dates[day_number].values()
        if any(state.live for state in states):
            self.workspace.gate.retract(
                target_name, self.workspace.get_date(day_number), "a reason"
            )
            for state in states:
                state.live, state.retracted = None, state.live

    @rule(day_number=group_day_numbers, target_name=targets)
    def discard(self, day_number, target_name):
        states = self.dates[day_number].values()
        if any(state.held for state in states):
            self.workspace.gate.discard(
                target_name, self.workspace.get_date(day_number), "a reason"
            )
            for state in states:
                state.waived.discard(state.held)
                state.held, state.discarded = None, state.held or state.discarded

    @invariant()
    def assert_store_matches_model(self):
        if not self.workspace.home.exists():
            return
        rows = self.workspace.query(
            "SELECT day(_load_date), a.v, b.v FROM a FULL JOIN b USING (_load_date) ORDER BY 1"
        )
        assert all(None not in row for row in rows)
        assert rows == [
            (number, states["a"].live, states["b"].live)
            for number, states in self.dates.items()
            if states["a"].live
        ]
        reports = self.workspace.gate.loads("g")
        assert [(r.date.day, r.dataset) for r in reports if r.outcome == "quarantined"] == [
            (number, name)
            for number in self.dates
            for name in MEMBERS
            if self.dates[number][name].held
        ]


def test_group_matches_model_after_random_actions(create_workspace):
    limits = settings(max_examples=5, stateful_step_count=25)
    run_state_machine_as_test(lambda: GroupMachine(create_workspace()), settings=limits)


@pytest.mark.parametrize("mode", ["append", "snapshot", "upsert"])
def test_store_matches_model_after_random_actions(create_workspace, mode):
    limits = settings(max_examples=8, stateful_step_count=30)
    run_state_machine_as_test(lambda: StoreMachine(create_workspace(), mode), settings=limits)
