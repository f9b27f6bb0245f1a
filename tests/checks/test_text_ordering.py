import pytest


@pytest.mark.parametrize(
    ("sql", "columns", "row", "expected"),
    [
        ("paid <= total", "{}", "100,20", "broken"),
        ("paid < '20'", "{}", "100,20", "broken"),
        ("paid <= total", "{paid: integer, total: integer}", "100,20", "fail 1"),
        ("paid <= total", "{paid: text, total: text}", "100,20", "pass"),
        ("paid::INT <= total::INT", "{}", "100,20", "fail 1"),
        ("paid <> total", "{}", "100,20", "pass"),
        ("paid <= total", "{}", "2026-01-02,2026-01-10", "pass"),
        ("paid <= total", "{}", "20260110,20260102", "fail 1"),
        ("paid <= total", "{}", ",", "pass"),
    ],
)
def test_expression_never_orders_undeclared_numbers_as_text(workspace, sql, columns, row, expected):
    check = f'{{name: c, type: expression, sql: "{sql}"}}'
    workspace.write_suite(f"grain: []\ncolumns: {columns}\nchecks: [{check}]")
    assert workspace.get_verdict(workspace.check(f"id,paid,total\n1,{row}\n"), "c") == expected
