import pytest

from nightgate.config.yaml_reader import parse_yaml
from nightgate.config.yaml_writer import format_inline_yaml


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"path": "a.csv"}, "{path: a.csv}"),
        ({"metric": "count(*)", "tolerance": "0.25"}, "{metric: count(*), tolerance: 0.25}"),
        ({"min": -1, "strict": True, "where": None}, "{min: -1, strict: true, where: null}"),
        (["null", "a,b", ""], """["null", 'a,b', ""]"""),
    ],
)
def test_format_inline_yaml_quotes_only_if_required(value, expected):
    assert format_inline_yaml(value) == expected


@pytest.mark.parametrize("text", ["007", "NO", "a:", "?a", "- a", "a #b", "it's", "a\u200b\n"])
def test_format_inline_yaml_round_trips_strings(text):
    document = parse_yaml(f"key: {format_inline_yaml({'item': text})}", "test.yml")
    assert document.data == {"key": {"item": text}}
