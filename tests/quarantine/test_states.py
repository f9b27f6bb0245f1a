import re
from datetime import date
from pathlib import Path

import pytest

from nightgate.core.records import Action, LoadState
from nightgate.quarantine.states import TRANSITIONS, IllegalTransitionError, apply_transition
from nightgate.warehouse.store import Store

ROOT = Path(__file__).parents[2]


@pytest.fixture
def ledger(tmp_path):
    return Store.open(tmp_path, throwaway=True).ledger


def create_load(ledger, state):
    ledger.update_load(ledger.add_load("d", date(2026, 1, 1)), state=state)
    return ledger.list_loads("d")[0]


def test_transition_stores_target_state(ledger):
    load = apply_transition(ledger, create_load(ledger, "held"), LoadState.LIVE, Action.RELEASE)
    assert load.state is LoadState.LIVE
    assert ledger.list_loads("d") == [load]


@pytest.mark.parametrize(
    ("source", "target", "action"),
    [
        ("live", "held", "run"),
        ("missing", "live", "release"),
        ("held", "retracted", "retract"),
        ("live", "discarded", "discard"),
        # Only a decision reverts a decision or a restatement.
        ("retracted", "live", "rerun"),
        ("discarded", "live", "run"),
        ("replaced", "live", "run"),
    ],
)
def test_illegal_transition_changes_nothing(ledger, source, target, action):
    load = create_load(ledger, source)
    with pytest.raises(IllegalTransitionError, match=f"is {source}: `{action}` cannot"):
        apply_transition(ledger, load, LoadState(target), Action(action))
    assert ledger.list_loads("d") == [load]


def test_state_diagram_equals_transition_table():
    text = (ROOT / "docs/architecture.md").read_text()
    edges = re.findall(r"^ +(\w+) --> (\w+): (.+)$", text, re.MULTILINE)
    assert {
        (source, target): tuple(label.split(", ")) for source, target, label in edges
    } == TRANSITIONS
