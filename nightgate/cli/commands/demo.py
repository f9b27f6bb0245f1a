"""Write an example project, run its nights and watch a broken one get stopped."""

import shlex
import shutil
from argparse import ArgumentParser, Namespace
from contextlib import chdir
from pathlib import Path

from nightgate.cli import terminal


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "directory",
        nargs="?",
        type=Path,
        default=Path("nightgate-demo"),
        metavar="DIR",
        help="default: nightgate-demo. An earlier demo there starts afresh",
    )


def run(arguments: Namespace) -> int:
    from nightgate.cli import demo_project
    from nightgate.cli.progress import execute_with_progress
    from nightgate.config.loader import load_project
    from nightgate.flows.orchestration.running import plan_run

    directory = arguments.directory
    demo_project.write_project(directory)
    if not arguments.json:
        print(
            f"A shop's orders, {demo_project.FIRST_DATE} to {demo_project.LAST_DATE}, "
            f"in {directory}.\n",
            flush=True,
        )
    with chdir(directory):
        project = load_project()
        _delete_loads(project.home_path)
        status = execute_with_progress(
            plan_run(project, first=demo_project.FIRST_DATE, last=demo_project.LAST_DATE),
            arguments.json,
        )
    if status > 1:
        return status
    if not arguments.json:
        print(_format_next_steps(directory))
    return 0


def _delete_loads(home: Path) -> None:
    """Prefect's history stays, since `serve` may be showing it."""
    for path in set(home.glob("*")) - {home / "prefect"}:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def _format_next_steps(directory: Path) -> str:
    from nightgate.cli.demo_project import BROKEN_DATE, CORRECTED_EXPORT

    steps = {
        f"cd {shlex.quote(str(directory))}": "",
        f"nightgate show orders {BROKEN_DATE}": "why it was held",
        'nightgate sql "FROM metrics.revenue ORDER BY date"': "what the dashboard sees",
        "nightgate report": "a page with charts",
        f"nightgate rerun orders {BROKEN_DATE} --file {CORRECTED_EXPORT}": "the fix",
        "nightgate serve": "the schedule, and these runs in the Prefect UI",
    }
    lines = [
        f"  {command}  # {comment}" if comment else f"  {command}"
        for command, comment in steps.items()
    ]
    headline = f"The broken export of {BROKEN_DATE} was held, and never reached the dashboard. Try:"
    return "\n".join(["", terminal.apply_style(headline, terminal.BOLD), *lines])
