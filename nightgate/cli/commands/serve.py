"""Run each dataset at its `due`, with the Prefect UI on this machine.

With PREFECT_API_URL set, the deployments go to that server, and are run here.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nightgate.cli import terminal


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--port", type=int, default=4200, metavar="N", help="default: 4200; 0 takes a free one"
    )
    parser.add_argument(
        "--prefix", default="", metavar="TEXT", help="for the deployments' names on a shared server"
    )
    parser.add_argument(
        "--print-yaml", action="store_true", help="only print prefect.yaml, for `prefect deploy`"
    )


def run(arguments: Namespace) -> int:
    if arguments.print_yaml:
        print((Path(terminal.__file__).parent / "templates" / "prefect.yaml").read_text(), end="")
        return 0
    from nightgate.config.loader import load_project
    from nightgate.flows.orchestration.schedules import build_schedules, group_by_start_time
    from nightgate.flows.orchestration.serving import serve_deployments

    project = load_project(arguments.project)

    def print_address(address: str, password_source: str | None) -> None:
        if arguments.json:
            terminal.print_json(
                {
                    "ui": address,
                    "password_at": password_source,
                    "schedules": build_schedules(project),
                }
            )
            return
        print(f"The Prefect UI is at {address}")
        if password_source:
            print(f"To log in, paste the whole content of {password_source}")
        for start, names in group_by_start_time(project).items():
            print(f"  {start:%H:%M} {project.timezone}  {', '.join(names)}")
        print("Ctrl-C stops it.", flush=True)

    serve_deployments(
        project, arguments.port, arguments.prefix, print_address, terminal.print_error
    )
    return 0
