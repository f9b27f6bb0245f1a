"""Read every stored file, and compare the store with its ledger by checksum."""

from argparse import ArgumentParser, Namespace

from nightgate.cli import terminal
from nightgate.core.formatting import escape_control_characters


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--repair",
        action="store_true",
        help="rebuild missing and damaged files from kept copies or from exports",
    )


def run(arguments: Namespace) -> int:
    from nightgate.config.loader import load_project
    from nightgate.pipeline.repair import RepairLog, repair_project, verify_project

    project = load_project(arguments.project, alerts=False)
    with terminal.show_elapsed_time("Reading every file"):
        log = repair_project(project) if arguments.repair else RepairLog()
        repairs, problems = log.repairs, [*verify_project(project), *log.failures]
    if arguments.json:
        terminal.print_json({"ok": not problems, "problems": problems, "repaired": repairs})
    else:
        lines = [*repairs, *(problems or ["The store agrees with its ledger."])]
        print(escape_control_characters("\n".join(lines)))
    if problems:
        first_step = "" if arguments.repair else "Run `nightgate verify --repair`. "
        terminal.print_error(
            f"{first_step}Copy the files that cannot be rebuilt from a backup. For a model or "
            "metric that cannot be read, `nightgate validate` finds the mistake in its SQL."
        )
    return int(bool(problems))
