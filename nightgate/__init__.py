"""Nightgate: a gate between nightly exports and the dashboards that read them."""

from importlib import import_module
from typing import TYPE_CHECKING

# Each name's module is imported when the name is first used, so `import nightgate` is nearly free.
_NAMES = {
    "api.gate": ["Gate"],
    "api.standalone": ["judge"],
    "checks.results": ["Cause", "CheckResult", "Rejected", "Report"],
    "core.errors": ["CannotRun", "Fault", "NightgateError", "UsageError"],
    "checks.base": ["Check", "CountingCheck", "Finding", "Night", "RowCheck"],
    "checks.measures": ["Aggregate", "Counted", "Grouped", "Measure", "Returned"],
    "checks.failing_rows": ["Rows"],
    "checks.subject": ["Subject"],
    "core.sql": ["literal"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}

if TYPE_CHECKING:
    from nightgate.api.gate import Gate as Gate
    from nightgate.api.standalone import judge as judge
    from nightgate.checks.base import Check as Check
    from nightgate.checks.base import CountingCheck as CountingCheck
    from nightgate.checks.base import Finding as Finding
    from nightgate.checks.base import Night as Night
    from nightgate.checks.base import RowCheck as RowCheck
    from nightgate.checks.failing_rows import Rows as Rows
    from nightgate.checks.measures import Aggregate as Aggregate
    from nightgate.checks.measures import Counted as Counted
    from nightgate.checks.measures import Grouped as Grouped
    from nightgate.checks.measures import Measure as Measure
    from nightgate.checks.measures import Returned as Returned
    from nightgate.checks.results import Cause as Cause
    from nightgate.checks.results import CheckResult as CheckResult
    from nightgate.checks.results import Rejected as Rejected
    from nightgate.checks.results import Report as Report
    from nightgate.checks.subject import Subject as Subject
    from nightgate.core.errors import CannotRun as CannotRun
    from nightgate.core.errors import Fault as Fault
    from nightgate.core.errors import NightgateError as NightgateError
    from nightgate.core.errors import UsageError as UsageError
    from nightgate.core.sql import literal as literal
else:
    __all__ = sorted(_MODULES)

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__():
        return [*globals(), *__all__]
