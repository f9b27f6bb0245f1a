import random

import pytest

from nightgate.tools.learning.learner import learn_dataset
from nightgate.tools.learning.relations import is_named_after

DAY_COUNT = 4


def write_shop(workspace, key="order_id", key_format="{}", error=0):
    """Write orders, their lines, and unrelated tickets whose numbers overlap the orders'."""
    generator = random.Random(1)
    for day in range(1, DAY_COUNT + 1):
        orders, lines, tickets = ["id,total"], [f"id,{key},quantity,price"], ["id,priority"]
        for number in range(day * 40 - 39, day * 40 + 1):
            order_id = key_format.format(number)
            items = [(generator.randint(1, 5), generator.randint(1, 90)) for _ in range(3)]
            orders.append(f"{order_id},{sum(q * p for q, p in items) + error * (day == 2)}")
            lines += [f"{3 * number + i},{order_id},{q},{p}" for i, (q, p) in enumerate(items)]
            tickets.append(f"{number},{generator.randint(1, 30)}")
        for name, rows in {"orders": orders, "lines": lines, "tickets": tickets}.items():
            workspace.write_export(day, "\n".join(rows) + "\n", name)


def learn_datasets(workspace, *names):
    for name in names:
        export = str(workspace.directory / f"{name}_{{date}}.csv")
        result = learn_dataset(workspace.directory, name, export)
    project = workspace.gate.load_project(alerts=False)
    titles = {
        (name, check.title)
        for name, dataset in project.datasets.items()
        for check in dataset.checks
        if check.get_table_names()
    }
    return result, project, titles


@pytest.mark.parametrize("names", [("orders", "lines", "tickets"), ("tickets", "lines", "orders")])
def test_init_related_exports_adds_group_and_checks(workspace, names):
    write_shop(workspace)
    _, project, titles = learn_datasets(workspace, *names)
    assert titles == {
        ("lines", "order_id in orders"),
        ("lines", "sum(CAST(quantity AS DOUBLE) * price) agrees with orders"),
    }
    assert project.list_members("lines") == ("orders", "lines")
    text = project.file.read_text()
    assert "# all 160 values in 4 loads are in orders" in text
    result, *_ = learn_datasets(workspace, "lines")
    assert project.file.read_text() == text
    assert result.next_command.startswith("nightgate run orders_group --from")


def test_init_totals_differ_on_one_date_omits_reconcile(workspace):
    write_shop(workspace, error=1)
    assert learn_datasets(workspace, "orders", "lines")[2] == {("lines", "order_id in orders")}


@pytest.mark.parametrize(("key_format", "expected"), [("{}", False), ("SO-{}", True)])
def test_init_unrelated_column_name_needs_distinctive_keys(workspace, key_format, expected):
    write_shop(workspace, "parent", key_format)
    titles = learn_datasets(workspace, "orders", "lines")[2]
    assert (("lines", "parent in orders") in titles) == expected


@pytest.mark.parametrize(
    ("column", "table", "expected"),
    [
        ("order_id", "raw_orders", True),
        ("CategoryID", "categories", True),
        ("billing_address_key", "addresses", True),
        ("order_count", "orders", False),
        ("order_line_no", "orders", False),
        ("id", "orders", False),
    ],
)
def test_is_named_after_matches_singular_table_name(column, table, expected):
    assert is_named_after(column, table) == expected


def test_init_third_export_joins_existing_group_and_publishes(workspace):
    write_shop(workspace)
    for day in range(1, DAY_COUNT + 1):
        rows = "".join(f"P-{n},{n}\n" for n in range(day * 40 - 39, day * 40 + 1, 2))
        workspace.write_export(day, f"id,order_id\n{rows}", "payments")
    project = learn_datasets(workspace, "orders", "lines", "payments")[1]
    assert project.list_members("orders") == ("orders", "lines", "payments")
    assert workspace.run_for_outcomes(1, datasets=["orders_group"]).split() == ["published"] * 3
