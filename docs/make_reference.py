"""Writes reference.md from the settings, the check types and the commands."""

import argparse
import inspect
import re
from datetime import time, timedelta
from pathlib import Path
from typing import Literal, get_args, get_origin

from nightgate.checks import built_in
from nightgate.checks.base import Check, CountingCheck, RowCheck
from nightgate.checks.registry import get_check_types
from nightgate.cli import main
from nightgate.config.project import Project
from nightgate.core.settings import SECONDS_PER_UNIT, Settings

PAGE = Path(__file__).with_name("reference.md")
COMMAND = "python docs/make_reference.py"
GRAIN = "The grain has no blanks and no repeats. Your own check on it replaces the built-in one."
SHARED = {
    Check: "Every check takes these.",
    CountingCheck: "A check that is marked *thresholds* also takes these.",
    RowCheck: "A check that is marked *set aside* also takes this.",
}


def render_page():
    parts = [
        "# Reference",
        f"Written from the code by `{COMMAND}`.",
        "[Commands](#commands) · [The project file](#the-project-file) · "
        "[Check types](#check-types) · [Built-in checks](#built-in-checks)",
        *render_commands(),
        *render_project_file(),
        *render_check_types(),
        *render_built_in_checks(),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def render_commands():
    parser = main.build_parser(main.list_command_names())
    yield from [
        "## Commands",
        "Every command takes `--project FILE`, `--json` and `--verbose`.",
        parser.epilog,
    ]
    [choices] = [a.choices for a in parser._actions if isinstance(a, argparse._SubParsersAction)]
    for name, command in choices.items():
        actions = [
            a for a in command._actions if a.dest not in ("help", "project", "json", "verbose")
        ]
        formatter = argparse.HelpFormatter(command.prog, width=10_000)
        formatter.add_usage(None, actions, command._mutually_exclusive_groups, prefix="")
        yield from [f"### nightgate {name}", f"`{formatter.format_help().strip()}`"]
        yield command.description.strip()
        rows = [
            [f"`{', '.join(a.option_strings) or a.metavar or a.dest}`", a.help % vars(a)]
            for a in actions
            if a.help and a.help != argparse.SUPPRESS
        ]
        yield format_table(["argument", "meaning"], rows)


def render_project_file():
    yield "## The project file"
    for block in dict.fromkeys(iter_settings_classes(Project)):
        title = re.sub(r"(?<=.)[A-Z]", lambda letter: f" {letter[0].lower()}", block.__name__)
        yield from [f"### {title}", inspect.getdoc(block), format_settings(block)]


def render_check_types():
    yield "## Check types"
    shared = set()
    for base, description in SHARED.items():
        yield from [description, format_settings(base, exclude=shared)]
        shared |= set(base.model_fields)
    for name, type_ in sorted(get_check_types().items()):
        if type_.__module__.startswith("nightgate."):
            marks = ["thresholds"] if issubclass(type_, CountingCheck) else []
            marks += ["set aside"] if issubclass(type_, RowCheck) else []
            description = inspect.getdoc(type_) + (f" *({', '.join(marks)})*" if marks else "")
            yield from [f"### {name}", description, format_settings(type_, exclude=shared)]
            for block in list(iter_settings_classes(type_))[1:]:
                yield from [inspect.getdoc(block), format_settings(block)]


def render_built_in_checks():
    types = [k for k in vars(built_in).values() if inspect.isclass(k) and vars(k).get("built_in")]
    rows = [[f"`{type_.type}`", inspect.getdoc(type_)] for type_ in types]
    rows.append(["`not_null`, `unique`", GRAIN])
    yield from ["## Built-in checks", format_table(["type", "passes when"], rows)]


def iter_settings_classes(annotation):
    """Yield each settings class in `annotation`, recursively, except checks."""
    inner = get_args(annotation)
    if inspect.isclass(annotation) and issubclass(annotation, Settings) and annotation is not Check:
        yield annotation
        inner = [field.annotation for field in annotation.model_fields.values()]
    for argument in inner:
        yield from iter_settings_classes(argument)


def format_settings(block, exclude=()):
    fields = sorted(block.model_fields.items(), key=lambda item: not item[1].is_required())
    rows = [
        [f"`{key}`", format_default(f), format_description(f)]
        for key, f in fields
        if key not in exclude
    ]
    return format_table(["key", "default", "meaning"], rows)


def format_default(field):
    value = field.default
    if field.is_required():
        return "required"
    if value is None or value in ((), {}, ""):
        return ""
    if isinstance(value, timedelta):
        seconds = int(value.total_seconds())
        unit = max(
            (u for u in SECONDS_PER_UNIT if seconds % SECONDS_PER_UNIT[u] == 0),
            key=SECONDS_PER_UNIT.get,
        )
        return f"`{seconds // SECONDS_PER_UNIT[unit]}{unit if seconds else 's'}`"
    if isinstance(value, time):
        return f"`{value:%H:%M}`"
    if isinstance(value, tuple):
        return ", ".join(f"`{item}`" for item in value)
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


def format_description(field):
    types = [field.annotation, *get_args(field.annotation)]
    words = [word for type_ in types if get_origin(type_) is Literal for word in get_args(type_)]
    choices = f" One of {', '.join(f'`{word}`' for word in words)}." if len(words) > 1 else ""
    only = f" Only `{words[0]}`." if len(words) == 1 else ""
    return f"{field.description or ''}{choices}{only}".strip()


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows] if rows else []
    cells = ([" ".join(cell.split()).replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
