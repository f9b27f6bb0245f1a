"""The bundled check types. Defining one in this package registers it."""

from collections.abc import Callable
from importlib import import_module
from pkgutil import iter_modules

PRIORITY_MODULES = ("rows", "keys", "aggregates")


def register_types(until: Callable[[], bool] = lambda: False) -> None:
    """Import the type modules, most used first, and stop once `until()` to save startup time."""
    for module in (*PRIORITY_MODULES, *(info.name for info in iter_modules(__path__))):
        if until():
            return
        import_module(f"{__name__}.{module}")
