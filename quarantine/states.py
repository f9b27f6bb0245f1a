"""The state machine of a load. Every change of state goes through `apply_transition`."""

import logging
from dataclasses import replace

from nightgate.core.errors import UsageError
from nightgate.core.records import ATTEMPT_ACTIONS, Action, Load, LoadState
from nightgate.warehouse.ledger.database import Ledger

logger = logging.getLogger(__name__)

OPEN_STATES = (LoadState.HELD, LoadState.MISSING)
RELEASE_ACTIONS = (Action.RELEASE, Action.NEW_NORMAL)
PUBLISH_ACTIONS = (*ATTEMPT_ACTIONS, *RELEASE_ACTIONS)

TRANSITIONS: dict[tuple[LoadState, LoadState], tuple[Action, ...]] = {
    (LoadState.SUPERSEDED, LoadState.LIVE): PUBLISH_ACTIONS,
    (LoadState.SUPERSEDED, LoadState.HELD): ATTEMPT_ACTIONS,
    (LoadState.SUPERSEDED, LoadState.MISSING): ATTEMPT_ACTIONS,
    (LoadState.SUPERSEDED, LoadState.DISCARDED): (Action.DISCARD,),
    (LoadState.HELD, LoadState.LIVE): PUBLISH_ACTIONS,
    # A released load stays held while another member of its group is held or missing.
    (LoadState.HELD, LoadState.HELD): PUBLISH_ACTIONS,
    (LoadState.HELD, LoadState.SUPERSEDED): PUBLISH_ACTIONS,
    (LoadState.HELD, LoadState.DISCARDED): (Action.DISCARD,),
    (LoadState.MISSING, LoadState.MISSING): ATTEMPT_ACTIONS,
    (LoadState.MISSING, LoadState.SUPERSEDED): PUBLISH_ACTIONS,
    (LoadState.MISSING, LoadState.DISCARDED): (Action.DISCARD,),
    (LoadState.LIVE, LoadState.LIVE): (*ATTEMPT_ACTIONS, Action.NEW_NORMAL),
    (LoadState.LIVE, LoadState.REPLACED): PUBLISH_ACTIONS,
    (LoadState.LIVE, LoadState.RETRACTED): (Action.RETRACT,),
    (LoadState.REPLACED, LoadState.LIVE): RELEASE_ACTIONS,
    (LoadState.RETRACTED, LoadState.LIVE): RELEASE_ACTIONS,
    (LoadState.DISCARDED, LoadState.LIVE): RELEASE_ACTIONS,
}
"""The actions that may cause each (source, target) transition."""


class IllegalTransitionError(UsageError):
    """`TRANSITIONS` does not allow a change of state."""


def apply_transition(ledger: Ledger, load: Load, target: LoadState, action: Action) -> Load:
    """Set the state of `load` to `target` and return it, or raise `IllegalTransitionError`."""
    label = f"{load.dataset} {load.load_date}"
    if action not in TRANSITIONS.get((load.state, target), ()):
        raise IllegalTransitionError(
            f"{label} is {load.state}: `{action}` cannot make it {target}."
        )
    logger.debug("Changing %s from %s to %s (%s)", label, load.state, target, action)
    ledger.update_load(load, state=target)
    return replace(load, state=target)
