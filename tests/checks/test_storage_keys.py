"""The ledger keys of measures, which existing stores depend on."""

from dataclasses import dataclass

from nightgate.checks.measures import Aggregate, Grouped


def test_storage_key_matches_format_1():
    assert Aggregate("count(*)").storage_key == "Aggregate(sql='count(*)', where=None)"
    grouped = Grouped("sum(x)", "shop", "y = 'a'")
    assert grouped.storage_key == """Grouped(sql='sum(x)', by='shop', where="y = 'a'")"""


def test_storage_key_of_subclass_is_repr():
    @dataclass(frozen=True)
    class Scaled(Aggregate):
        factor: int = 2

    assert Scaled("sum(x)").storage_key == repr(Scaled("sum(x)"))
