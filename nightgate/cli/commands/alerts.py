"""Send the alerts that wait in the outbox, or a test message to every route."""

from argparse import ArgumentParser, Namespace

from nightgate.cli import terminal
from nightgate.core.errors import Fault, UsageError


class NoAlertRoutesError(UsageError):
    """The project has no `alerts`."""


class AlertDeliveryError(Fault):
    """A route did not accept an alert."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--test", action="store_true", help="send a test message instead")


def run(arguments: Namespace) -> int:
    from nightgate.config.loader import load_project
    from nightgate.pipeline.maintenance import deliver_alerts, recover_store
    from nightgate.quarantine.alerts.delivery import send_test_alert

    project = load_project(arguments.project)
    if not project.alerts:
        raise NoAlertRoutesError(
            f"{project.file.name} has no `alerts`. Add a list of Apprise URLs."
        )
    if arguments.test:
        problems = send_test_alert(project.alerts)
    else:
        problems = deliver_alerts(project, recover_store(project, apply_renames=True))
    if arguments.json:
        terminal.print_json({"ok": not problems, "problems": problems})
    if problems:
        raise AlertDeliveryError(" ".join(problems))
    if not arguments.json:
        print("Every route took the test message." if arguments.test else "The outbox is empty.")
    return 0
