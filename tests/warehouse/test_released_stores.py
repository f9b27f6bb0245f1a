"""Every released store format must open without data loss. `stores/` has a project in each."""

from decimal import Decimal

import pytest

from nightgate.warehouse.ledger.database import STORE_FORMAT
from support.released_stores import extract_store


@pytest.mark.parametrize("version", range(1, STORE_FORMAT + 1))
def test_released_store_opens_without_data_loss(workspace, version):
    extract_store(workspace, version)
    assert workspace.run_command("verify") == 0
    assert [report.outcome for report in workspace.gate.loads("d")] == [
        *("published", "published", "released", "retracted", "discarded", "quarantined", "missing")
    ]
    assert workspace.gate.show("d", workspace.get_date(3)).decisions[0].reason == "a second shop"
    assert workspace.query("SELECT count(*), sum(amount) FROM d") == [(14, Decimal("140.00"))]
    assert workspace.query("SELECT id, v FROM latest ORDER BY id") == [("a", "2"), ("b", "1")]
    assert workspace.query("SELECT count(*) FROM stock_history") == [(3,)]
    assert workspace.query("SELECT town, amount FROM by_town") == [("Ayr", Decimal("140.00"))]
    assert workspace.query("SELECT sum(value) FROM metrics.revenue") == [(Decimal("140.00"),)]
    assert workspace.query("SELECT text FROM nightgate.annotations WHERE kind = 'note'") == [
        ("opening",)
    ]

    workspace.write_row_counts(9, first=8)
    assert (
        workspace.find_result(workspace.run(8, datasets=["d"])[0], "rows").details["high"] == 13.5
    )
    assert workspace.rerun(6)[0].outcome == "quarantined"
    assert workspace.gate.release("d", workspace.get_date(4), "back").rows == 9
