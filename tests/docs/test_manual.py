"""The tutorial, the runbook and the other pages' settings, tried on the demo's project."""

import re

import pytest
import yaml
from test_page_examples import DOCS, read_code_blocks, run_page_examples

from nightgate.cli import demo_project
from nightgate.pipeline import maintenance, planning
from nightgate.pipeline.context import RunContext
from nightgate.pipeline.local_run import execute_plan_locally


@pytest.fixture
def demo(workspace):
    demo_project.write_project(workspace.directory)
    return workspace


def load_demo_exports(workspace):
    project = workspace.gate.load_project()
    context = RunContext(project, maintenance.open_store(project))
    execute_plan_locally(
        context,
        planning.plan_run(context, first=demo_project.FIRST_DATE, last=demo_project.LAST_DATE),
    )


def merge_settings(base, added):
    if isinstance(base, dict):
        return base | {key: merge_settings(base.get(key), value) for key, value in added.items()}
    return base + added if isinstance(base, list) else added


def add_to_project(workspace, additions):
    file = workspace.directory / "nightgate.yml"
    file.write_text(yaml.safe_dump(merge_settings(yaml.safe_load(file.read_text()), additions)))


def test_tutorial_examples_run(demo):
    (demo.directory / "nightgate.yml").unlink()
    run_page_examples(demo, "tutorial.md")
    assert [report.outcome for report in demo.gate.loads()].count("quarantined") == 1


def test_runbook_examples_run(demo, monkeypatch):
    load_demo_exports(demo)
    write = demo.write

    def write_or_add(name, text):
        return (
            add_to_project(demo, yaml.safe_load(text))
            if name == "additions.yml"
            else write(name, text)
        )

    monkeypatch.setattr(demo, "write", write_or_add)
    run_page_examples(demo, "runbook.md")
    assert demo.query("SELECT count(DISTINCT _load_date) FROM orders") == [(13,)]


def test_dashboard_examples_run(demo, monkeypatch, capsys):
    load_demo_exports(demo)
    monkeypatch.chdir(demo.directory)
    (_, _, code), (_, _, printed), *_ = read_code_blocks("dashboards.md")
    exec(code)
    assert capsys.readouterr().out == printed


@pytest.mark.parametrize(
    "page", ["alerts.md", "checks.md", "dashboards.md", "exports.md", "loads.md"]
)
def test_page_settings_are_valid(create_workspace, monkeypatch, page):
    examples = [text for language, _, text in read_code_blocks(page) if language == "yaml"]
    assert examples
    for text in examples:
        for variable in re.findall(r"\$\{(\w+)\}", text):
            monkeypatch.setenv(variable, "postgresql://127.0.0.1/unused")
        workspace, additions = create_workspace(), yaml.safe_load(text)
        workspace.write("nightgate.yml", "references: {billing: {path: b}, customers: {path: c}}")
        add_to_project(workspace, {"datasets": {"orders": {"export": "o", "grain": []}}})
        add_to_project(
            workspace,
            {"datasets": {"orders": additions}}
            if {"checks", "columns"} & set(additions)
            else additions,
        )
        assert "orders" in workspace.gate.load_project().datasets


def test_page_links_resolve():
    for page in [DOCS.parent / "README.md", *DOCS.glob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles
                ]
