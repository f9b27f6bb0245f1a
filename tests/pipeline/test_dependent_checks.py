import pytest

LOOKUP = "{type: relationships, column: order_id, to: orders, field: order_id}"
TOTAL = "{type: reconcile, metric: count(*), to: orders}"
ANTI_JOIN = "{type: sql, query: FROM lines ANTI JOIN published.orders USING (order_id)}"


def write_project(workspace, check=LOOKUP, orders="grain: []", lines="grain: []", top=""):
    workspace.write(
        "nightgate.yml",
        f"""{top}
datasets:
  orders: {{export: "orders_{{date}}.csv", {orders}}}
  lines: {{export: "lines_{{date}}.csv", checks: [{check}], {lines}}}
""",
    )


def run_day(workspace, day_number, **keys_by_dataset):
    for name, keys in keys_by_dataset.items():
        rows = "".join(f"{key}-key,{index},{day_number}\n" for index, key in enumerate(keys))
        workspace.write_export(day_number, f"order_id,id,day\n{rows}", name)
    return workspace.run_for_outcomes(day_number)


def get_failure(workspace):
    """Return the reason that dashboards see for the failing checks of lines, if any."""
    [(state, why)] = workspace.query(
        "SELECT state, why FROM nightgate.status WHERE table_name = 'lines'"
    )
    assert "After a change" not in why or state == "stale"
    return why if "After a change" in why else None


@pytest.mark.parametrize("check", [LOOKUP, TOTAL, ANTI_JOIN])
def test_restated_parent_marks_child_until_it_passes(workspace, webhook, check):
    write_project(workspace, check, top=f"alerts: {webhook.url}")
    run_day(workspace, 1, orders="AB", lines="AB")
    run_day(workspace, 1, orders="A")
    why = get_failure(workspace)
    assert "orders, the published load for 2026-01-01 fails 1 check" in why
    assert "B-key" not in why
    assert workspace.query("SELECT count(*) FROM lines") == [(2,)]
    workspace.run(1)
    messages = [alert["message"] for alert in webhook.received]
    assert sum("lines fails its checks after a change" in text for text in messages) == 1
    assert "nightgate run lines --date 2026-01-01" in messages[-1]
    run_day(workspace, 1, lines="A")
    assert get_failure(workspace) is None
    assert "lines is well again" in webhook.received[-1]["message"]


def test_retracted_parent_marks_later_dates_until_released(workspace):
    write_project(workspace)
    run_day(workspace, 1, orders="A", lines="A")
    run_day(workspace, 2, orders="B", lines="B")
    run_day(workspace, 3, orders="C", lines="AC")
    workspace.gate.retract("orders", workspace.get_date(1), reason="wrong")
    assert "loads for 2026-01-03, 2026-01-01 fail" in get_failure(workspace)
    workspace.gate.release("orders", workspace.get_date(1), reason="right")
    assert get_failure(workspace) is None


def test_removed_check_clears_reason(workspace):
    write_project(workspace)
    run_day(workspace, 1, orders="AB", lines="AB")
    run_day(workspace, 1, orders="A")
    write_project(workspace, check="")
    workspace.run(1)
    assert get_failure(workspace) is None


def test_released_failures_count_only_if_they_increase(workspace):
    write_project(workspace)
    run_day(workspace, 1, orders="AB", lines="ABX")
    workspace.gate.release("lines", workspace.get_date(1), reason="known")
    run_day(workspace, 1, orders="ABC")
    assert get_failure(workspace) is None
    run_day(workspace, 1, orders="A")
    assert get_failure(workspace)


@pytest.mark.parametrize("check", [LOOKUP, ANTI_JOIN])
def test_restated_old_snapshot_compares_loads_of_its_date(workspace, check):
    write_project(workspace, check, orders="grain: [], mode: snapshot")
    run_day(workspace, 1, orders="A", lines="A")
    run_day(workspace, 2, orders="B", lines="B")
    run_day(workspace, 1, orders="AC")
    assert get_failure(workspace) is None


def test_check_on_model_follows_restated_input(workspace):
    lookup = LOOKUP.replace("orders", "m")
    write_project(workspace, lookup, top="models: {m: {grain: [], sql: FROM orders}}")
    run_day(workspace, 1, orders="AB", lines="AB")
    run_day(workspace, 1, orders="A")
    assert "order_id in m" in get_failure(workspace)


def test_upsert_child_passes_once_orphan_is_overwritten(workspace):
    write_project(workspace, lines="grain: [id], mode: upsert")
    run_day(workspace, 1, orders="AB", lines="AB")
    run_day(workspace, 1, orders="A")
    assert get_failure(workspace)
    run_day(workspace, 2, orders="C", lines="AC")
    assert get_failure(workspace) is None


def test_private_key_is_absent_from_alert(workspace, webhook):
    private = "grain: [], columns: {order_id: {private: true}}"
    write_project(workspace, lines=private, top=f"alerts: {webhook.url}")
    run_day(workspace, 1, orders="AB", lines="AB")
    run_day(workspace, 1, orders="A")
    assert "fails its checks" in str(webhook.received)
    assert "B-key" not in str(webhook.received)


def test_restated_group_marks_member_on_later_date(workspace):
    write_project(workspace, top="groups: {shop: {datasets: [orders, lines]}}")
    run_day(workspace, 1, orders="AB", lines="A")
    run_day(workspace, 2, orders="C", lines="BC")
    run_day(workspace, 1, orders="A")
    assert "load for 2026-01-02 fails" in get_failure(workspace)


def test_retracted_parent_evaluates_only_loads_with_orphans(workspace, caplog):
    write_project(workspace)
    for day_number, keys in enumerate(["A", "B", "C", "DA"], 1):
        run_day(workspace, day_number, orders=keys[0], lines=keys)
    with caplog.at_level("DEBUG", "nightgate.checks.suite"):
        workspace.gate.retract("orders", workspace.get_date(1), reason="wrong")
    assert "loads for 2026-01-04, 2026-01-01 fail" in get_failure(workspace)
    assert "on lines: fail" in caplog.text
    assert "on lines: pass" not in caplog.text


def test_missing_child_file_does_not_block_parent(workspace):
    write_project(workspace)
    run_day(workspace, 1, orders="AB", lines="A")
    for file in workspace.home.glob("tables/lines/data/2026*"):
        file.unlink()
    workspace.gate.retract("orders", workspace.get_date(1), reason="wrong")
    assert workspace.query("SELECT count(*) FROM orders") == [(0,)]
