"""Check the project file and try all of its SQL, with no export and no reference file."""

from argparse import ArgumentParser, Namespace

from nightgate.cli import terminal
from nightgate.core.errors import UsageError
from nightgate.core.formatting import escape_control_characters


class InvalidProjectError(UsageError):
    """Validation found errors, or warnings under --strict."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--strict", action="store_true", help="fail on a warning too")


def run(arguments: Namespace) -> int:
    from nightgate.core.formatting import format_count
    from nightgate.tools.validation import load_project_offline, validate_project

    project, document = load_project_offline(arguments.project)
    problems = validate_project(project, document)
    for problem in problems:
        if arguments.json:
            terminal.print_json(problem.to_dict())
        else:
            print(escape_control_characters(f"{problem.where}: {problem.level}: {problem.message}"))
    if error_count := sum(arguments.strict or problem.level == "error" for problem in problems):
        raise InvalidProjectError(f"{document.name} has {format_count(error_count, 'problem')}.")
    if not arguments.json:
        checks = sum(len(t.checks) for t in (*project.datasets.values(), *project.models.values()))
        counts = {"dataset": len(project.datasets), "check": checks}
        counts |= {"model": len(project.models), "metric": len(project.metrics)}
        counts |= {"warning": len(problems)}
        summary = ", ".join(format_count(count, noun) for noun, count in counts.items() if count)
        print(escape_control_characters(f"{document.name} is valid: {summary or 'it is empty'}."))
    return 0
