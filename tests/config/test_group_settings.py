import pytest

from nightgate.config import lineage
from nightgate.config.loader import load_project
from nightgate.core.errors import UsageError


def load_datasets(workspace, top="", **settings):
    datasets = "".join(
        f"  {name}: {{export: x.csv, grain: [], {settings.get(name, '')}}}\n" for name in "abcd"
    )
    return load_project(workspace.write("nightgate.yml", f"{top}\ndatasets:\n{datasets}"))


def build_lookup(parent):
    return f"checks: [{{type: relationships, column: id, to: {parent}, field: id}}]"


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("g: {datasets: [a, x]}", "there is no dataset `x`"),
        ("g: {datasets: [a]}", "two or more"),
        ("g: {datasets: [a, b]}, h: {datasets: [b, c]}", "`b` is already in the group `g`"),
        ("A: {datasets: [a, b]}", "a group and a table are named `A`"),
    ],
)
def test_load_project_invalid_group_raises(workspace, groups, message):
    with pytest.raises(UsageError, match=f"line 1: .*{message}"):
        load_datasets(workspace, f"groups: {{{groups}}}")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"a": "previous_names: b"}, "current name"),
        ({"a": "previous_names: x", "b": "previous_names: x"}, "already a previous name of `a`"),
    ],
)
def test_load_project_invalid_previous_names_raises(workspace, settings, message):
    with pytest.raises(UsageError, match=message):
        load_datasets(workspace, **settings)


def test_load_project_cycle_through_sql_raises(workspace):
    sql = "checks: [{type: sql, query: FROM published.a}]"
    with pytest.raises(UsageError, match=r"groups: .*datasets: \[a, b\]"):
        load_datasets(workspace, a=build_lookup("b"), b=sql)


def test_load_project_cycle_through_group_raises(workspace):
    with pytest.raises(UsageError, match=r"datasets: \[a, b, c\]"):
        load_datasets(
            workspace, "groups: {g: {datasets: [a, b]}}", a=build_lookup("c"), c=build_lookup("b")
        )


def test_sort_datasets_group_follows_dependencies_of_all_members(workspace):
    project = load_datasets(
        workspace, "groups: {g: {datasets: [a, c]}}", b=build_lookup("a"), c=build_lookup("d")
    )
    assert lineage.sort_datasets(project, project.datasets) == ["d", "a", "c", "b"]
    assert lineage.sort_datasets(project, ["g"]) == ["a", "c"]
    assert lineage.sort_datasets(project, ["a"], with_needs=True) == ["d", "a", "c"]
