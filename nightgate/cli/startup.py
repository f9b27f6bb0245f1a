"""Starting and ending the command's own process cheaply. A small check is nearly all of that."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from threading import Event, Thread
from typing import NoReturn

INTERRUPTED = 130
ALLOCATIONS_PER_COLLECTION = 200_000
LARGEST_REUSED_BYTES = 31 << 20
LARGE_LIBRARIES = {"duckdb": "duckdb.*.so", "pyarrow": "lib.*.so"}
SWITCH_INTERVAL_SECONDS = 0.00005
_fast_exit = Event()


class _PandasImportBlocker:
    """Blocks the pandas import that pyarrow.dataset makes for one isinstance check."""

    @staticmethod
    def find_spec(name: str, *search_arguments: object) -> None:
        importer = sys._getframe()
        while name == "pandas" and importer.f_back:
            importer = importer.f_back
            if importer.f_globals.get("__name__") == "pyarrow.dataset":
                raise ModuleNotFoundError(name)


def configure_process() -> None:
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
    # Else NumPy starts a spinning thread per core, and pydantic reads every package's metadata.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    # Once glibc has seen a block this large freed, it reuses memory rather than ask for it anew.
    bytes(LARGEST_REUSED_BYTES)
    sys.meta_path.insert(0, _PandasImportBlocker)
    # Registered first, so it runs last: the final collection would only free what is about to go.
    atexit.register(gc.freeze)


@contextmanager
def guard_library_imports() -> Iterator[None]:
    """Preload native libraries. SIGINT exits at once: DuckDB and pydantic would wrap it."""
    if has_default_handler := signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
    try:
        _preload_libraries()
        # Else a reader thread waits 5 ms for the GIL after each Arrow call while a module imports.
        sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
        yield
    finally:
        if has_default_handler:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _preload_libraries() -> None:
    """Have another core link the large native libraries, so that importing them finds that done.

    `import` holds the interpreter's lock while it links, and a call through ctypes does not.
    """
    import ctypes

    def link_libraries() -> None:
        for file in files:
            dlopen(bytes(file), sys.getdlopenflags())

    dlopen = ctypes.CDLL(None).dlopen
    files = [
        file
        for package, pattern in LARGE_LIBRARIES.items()
        if (spec := find_spec(package)) and spec.origin
        for file in Path(spec.origin).parent.glob(pattern)
    ]
    Thread(target=link_libraries).start()


def enable_fast_exit() -> None:
    """Skip interpreter teardown. Unsafe with user code, which may leave a file unflushed."""
    _fast_exit.set()


def exit_process(status: int) -> NoReturn:
    if not _fast_exit.is_set():
        sys.exit(status)
    # Interpreter teardown would only free memory.
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
