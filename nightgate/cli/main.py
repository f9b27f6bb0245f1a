"""The `nightgate` command. Each module of `commands` is one, and only that one is imported."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

from nightgate.cli import commands, startup

logger = logging.getLogger(__name__)


def list_command_names() -> list[str]:
    # `import_` is a module's name for the command `import`.
    files = Path(commands.__file__).parent.glob("[a-z]*.py")
    return sorted(file.stem.removesuffix("_") for file in files)


def build_parser(names: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nightgate",
        description="A gate between nightly exports and the dashboards that read them.",
        epilog="Exit status: 0 all is well, 1 a load was held, 2 wrong usage or project file, "
        "3 no export or a fault outside the data.",
    )
    parser.add_argument("--version", action="store_true", dest="wants_version", help="print it")
    parser.add_argument("--project", type=Path, metavar="FILE", help="default: nightgate.yml")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name in names:
        module = import_module(f"{commands.__name__}.{'import_' if name == 'import' else name}")
        description = module.__doc__ or ""
        command = subparsers.add_parser(
            name, help=description.splitlines()[0], description=description
        )
        module.add_arguments(command)
        command.add_argument(
            "--project",
            type=Path,
            default=argparse.SUPPRESS,
            metavar="FILE",
            help="the project file (default: nightgate.yml)",
        )
        command.add_argument("--json", action="store_true", help="print one JSON object per line")
        command.add_argument("--verbose", action="store_true", help="log to standard error")
        command.set_defaults(run=module.run, command_name=name)
    return parser


def execute_command(argv: Sequence[str]) -> int:
    """Run the command in `argv` and return its exit status."""
    names = list_command_names()
    parser = build_parser(argv[:1] if argv and argv[0] in names else names)
    arguments = parser.parse_args(argv)
    if arguments.wants_version:
        from importlib.metadata import version

        print(f"nightgate {version('nightgate')}")
        return 0
    if "run" not in arguments:
        parser.print_help()
        return 2
    with ExitStack() as stack:
        if arguments.verbose:
            from nightgate.cli.verbose import enable_verbose_logging

            stack.enter_context(enable_verbose_logging(arguments.project))
        return _run_command(arguments)


def _run_command(arguments: argparse.Namespace) -> int:
    logger.debug("Running command %s", arguments.command_name)
    try:
        return int(arguments.run(arguments))
    except BrokenPipeError:
        raise
    except Exception as error:
        from nightgate.cli.terminal import print_error
        from nightgate.core.errors import normalize_error

        logger.debug("The command failed", exc_info=error)
        print_error(str(normalized_error := normalize_error(error)))
        return normalized_error.exit_status
    except KeyboardInterrupt:
        return startup.INTERRUPTED


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    startup.configure_process()
    try:
        status = execute_command(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 3
    startup.exit_process(status)
