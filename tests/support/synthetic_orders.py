"""Seeded daily loads of orders, and functions that inject faults into them."""

import csv
import io
import random
from datetime import date, datetime, timedelta

FIRST_DATE = date(2026, 1, 1)
REGION_WEIGHTS = {"North": 30, "South": 30, "East": 25, "West": 15}
HOUR_WEIGHTS = [1, 1, 1, 1, 1, 2, 4, 8, 14, 20, 24, 26, 26, 24, 22, 20, 18, 16, 14, 12, 8, 5, 3, 2]
WORDS = ["red", "linen", "oak", "garden", "crème", "small", "folding", "glass", "lamp", "chair"]
COLUMNS = """
    columns:
      placed_at: timestamp
      quantity: integer
      amount: decimal(18,4)
      tax: double
"""
SUITE = f"    grain: []{COLUMNS}    checks:\n      - {{type: drift}}\n"


def generate_orders(day_number, count=300):
    rng = random.Random(day_number)
    midnight = datetime.combine(FIRST_DATE + timedelta(day_number - 1), datetime.min.time())
    rows = []
    for number in range(round(count * rng.uniform(0.96, 1.04))):
        amount = round(rng.lognormvariate(4, 0.6), 2)
        hour = rng.choices(range(24), HOUR_WEIGHTS)[0]
        rows.append(
            {
                "order_id": f"A{day_number:03}-{number:05}",
                "placed_at": midnight + timedelta(hours=hour, seconds=rng.randrange(3600)),
                "region": rng.choices([*REGION_WEIGHTS], REGION_WEIGHTS.values())[0],
                "postcode": f"{rng.randrange(40000):05}",
                "item": " ".join(rng.sample(WORDS, 3)),
                "quantity": rng.choice([1, 1, 1, 2, 2, 3, 5]),
                "amount": f"{amount:.2f}",
                "tax": round(amount * 0.2, 2),
            }
        )
    return sorted(rows, key=lambda row: row["placed_at"])


def to_csv(rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def map_column(rows, column, transform, every=1):
    return [
        row | {column: transform(row[column])} if index % every == 0 else row
        for index, row in enumerate(rows)
    ]


def scale_amounts(rows, factor, every=1):
    return map_column(rows, "amount", lambda amount: f"{float(amount) * factor:.4f}", every)


def rename_region(rows):
    return map_column(rows, "region", lambda region: "Nord" if region == "North" else region)


def shift_times(rows, **offset):
    return map_column(rows, "placed_at", lambda timestamp: timestamp + timedelta(**offset))


def swap_columns(rows, left, right):
    return [row | {left: row[right], right: row[left]} for row in rows]


def load_history(workspace, suite=SUITE, day_count=9, make_rows=generate_orders, top=""):
    workspace.write_suite(suite, top)
    for day_number in range(1, day_count + 1):
        workspace.write_export(day_number, to_csv(make_rows(day_number)))
    assert set(workspace.run_for_outcomes(1, day_count).split()) == {"published"}
    return workspace


def list_causes(report):
    return [(cause.kind, cause.column) for cause in report.causes]
