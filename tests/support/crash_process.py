"""Run commands in a subprocess, with an injected kill or full disk."""

import errno
import multiprocessing
import os
import signal
import sqlite3
import sys
from datetime import date
from itertools import count

from nightgate.api.gate import Gate
from nightgate.core.errors import Fault
from nightgate.pipeline import maintenance, planning
from nightgate.pipeline.context import RunContext
from nightgate.pipeline.local_run import execute_plan_locally

WRITES = {
    f"os.{name}"
    for name in ("rename", "remove", "rmdir", "mkdir", "utime", "chmod", "symlink", "link")
}
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    ["nightgate.api.gate", "pyarrow.parquet", "pyarrow.dataset", "pandas", "filelock", "apprise"]
)


def run_action(directory, action, day_number):
    gate, load_date = Gate(directory), date(2026, 1, day_number)
    if action == "status":
        gate.status()
        return
    if action != "run":
        getattr(gate, action)("d", load_date, "a test")
        return
    project = gate.load_project()
    context = RunContext(project, maintenance.open_store(project))
    execute_plan_locally(context, planning.plan_run(context, first=load_date, last=load_date))


def is_write(event, arguments):
    if event == "open":
        return arguments[2] & (os.O_WRONLY | os.O_RDWR) and "lock" not in str(arguments[0])[-5:]
    return event in WRITES and not (event == "os.mkdir" and os.path.isdir(arguments[0]))  # noqa: PTH112


def run_until_fault(write_number, fault_type, *action_arguments):
    """Inject a kill or a full disk at write `write_number`. Exit with 0 if it is not reached."""
    writes, faults = count(1), []

    def inject_fault(takes_space):
        if next(writes) == write_number:
            faults.append(True)
            if fault_type == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
        if faults and takes_space:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def handle_audit_event(event, arguments):
        if is_write(event, arguments):
            inject_fault(takes_space=event in ("open", "os.mkdir", "os.rename"))

    class Ledger(sqlite3.Connection):
        def execute(self, sql, *values):
            is_autocommit = not self.in_transaction and sql.startswith(
                ("INSERT", "UPDATE", "DELETE")
            )
            if is_autocommit or sql == "COMMIT":
                inject_fault(takes_space=True)
            return super().execute(sql, *values)

    connect = sqlite3.connect
    sqlite3.connect = lambda *arguments, **options: connect(*arguments, **options, factory=Ledger)
    sys.dont_write_bytecode = True
    sys.addaudithook(handle_audit_event)
    try:
        run_action(*action_arguments)
    except Fault:
        os._exit(3)
    os._exit(3 if faults else 0)


def start_process(target, *arguments):
    process = processes.Process(target=target, args=arguments)
    process.start()
    return process


def wait_for_exit(process):
    process.join()
    return process.exitcode
