import csv
import io
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightgate.core.errors import UsageError

# (type of x, the check, the values of x, the verdict)
CASES = [
    ("text", "not_null", ["a", "", " \u00a0", "0"], "fail 2"),
    ("integer", "not_null", ["1", "twelve", ""], "fail 1"),
    ("text", "unique", ["a", "a", "a", "b", "b", "A", "", ""], "fail 2"),
    ("integer", "unique", ["1", "01", "x", "y", "x"], "fail 2"),
    ("text", "accepted_values, values: [paid]", ["paid", "PAID", "paid ", ""], "fail 2"),
    (
        "text",
        "accepted_values, values: [NO, null, 007, 1.10]",
        ["NO", "null", "007", "7"],
        "fail 1",
    ),
    ("integer", "accepted_values, values: [1.5, 3]", ["1", "2", "3", "three"], "fail 3"),
    ("integer", "accepted_values, values: [one]", ["1"], "broken"),
    ("boolean", "accepted_values, values: [true]", ["true", "false"], "fail 1"),
    ("date", "accepted_values, values: [2026-01-01]", ["2026-01-01", "2026-01-02"], "fail 1"),
    ("double", "range, min: 0, max: 0.1", ["0", "0.1", "0.11", "-1e-9", "x", ""], "fail 3"),
    ("double", "range, min: 0", ["NaN", "inf", "1"], "fail 2"),
    ("double", "range, min: 0", ["inf", "1"], "fail 1"),
    ("double", "range, max: 1e999", ["inf", "1"], "fail 1"),
    ("double", "range, max: 0", ["0.1", "-1"], "fail 1"),
    ("double", "range, min: 0.1, max: 0.3", ["0.1", "", "0.3"], "pass"),
    ("integer", "range, max: 0", ["-1", "0", "1"], "fail 1"),
    ("integer", "range, min: 0.5", ["0", "1"], "fail 1"),
    ("integer", "range, max: 9007199254740992", ["9007199254740993"], "fail 1"),
    ("text", "range, min: 1, max: 20", ["9", "10", "0x10", "1_0", "21", "ten"], "fail 4"),
    ("text", "range, min: 2026-01-02", ["2026-01-01", "2026-01-02", "infinity"], "fail 2"),
    ("timestamp", "range, max: 2026-01-09", ["2026-01-09 23:59:00", "2026-01-10 00:00"], "fail 1"),
    ("timestamp", "range, max: '2026-01-09 12:00'", ["2026-01-09 12:00:01"], "fail 1"),
    ("date", "range, min: 5", ["2026-01-01"], "broken"),
    ("text", r"pattern, regex: 'A\d'", ["A1", "A12", "xA1", ""], "fail 2"),
    ("text", "pattern, regex: '('", ["a"], "broken"),
    ("text", "not_null, where: CAST(id AS INT) > 1", ["", "", "a"], "pass"),
    ("text", "not_null, fail_above: 25%", ["", "a", "b", "c"], "warn 1"),
    ("text", "not_null, fail_above: 24%", ["", "a", "b", "c"], "fail 1"),
    (
        "text",
        "not_null, fail_above: 49%, where: CAST(id AS INT) < 2",
        ["", "a", "b", "c"],
        "fail 1",
    ),
    ("text", "not_null, warn_above: 1, fail_above: 2", ["", "a"], "pass 1"),
    ("text", "not_null, severity: warn, warn_above: 1", ["", "", "a"], "warn 2"),
    ("text", "null_rate, max_percent: 25", ["", "a", "b", "c"], "pass"),
    ("text", "null_rate, max_percent: 0", ["", "a", "b", "c"], "fail 1"),
]


def build_csv(**columns):
    text = io.StringIO()
    rows = enumerate(zip(*columns.values(), strict=True))
    csv.writer(text).writerows([["id", *columns], *([index, *row] for index, row in rows)])
    return text.getvalue()


@pytest.mark.parametrize(("column_type", "check", "values", "verdict"), CASES)
def test_row_check_statuses(workspace, column_type, check, values, verdict):
    workspace.write_suite(
        f"grain: []\ncolumns: {{x: {column_type}}}\nchecks: [{{name: c, column: x, type: {check}}}]"
    )
    assert workspace.get_verdict(workspace.check(build_csv(x=values)), "c") == verdict


def test_failure_message_has_count_examples_and_row_numbers(workspace):
    workspace.write_suite("grain: []\nchecks: [{type: accepted_values, column: x, values: [paid]}]")
    result = workspace.find_result(
        workspace.check(build_csv(x=["paid", "PAID", "paid ", "PAID"])), "accepted_values"
    )
    assert result.message == "3 rows with another value: PAID, 'paid ' (rows 3, 4, 5)"


@pytest.mark.parametrize(
    ("left_type", "right_type", "values", "verdict"),
    [
        ("text", "text", ["1", "9", ""], "fail 1"),
        ("integer", "text", ["1", "9", "one"], "fail 2"),
        ("text", "integer", ["1", "01", "x"], "fail 1"),
        ("double", "integer", ["1.0", "1.5"], "fail 1"),
    ],
)
def test_relationships_across_types(workspace, left_type, right_type, values, verdict):
    workspace.write("r.csv", "k,note\n1,a\n,b\n")
    workspace.write_suite(
        f"grain: []\ncolumns: {{x: {left_type}}}\n"
        "checks: [{type: relationships, column: x, to: r, field: K}]",
        f"references: {{r: {{path: r.csv, columns: {{k: {right_type}}}}}}}",
    )
    assert workspace.get_verdict(workspace.check(build_csv(x=values)), "relationships") == verdict


@pytest.mark.parametrize(
    ("reference", "expected_text"),
    [(None, "There is no"), ("k\n1\n1\n", "1 repeated key"), ("j\n1\n", "no column k")],
)
def test_invalid_reference_breaks_its_checks(workspace, reference, expected_text):
    if reference:
        workspace.write("r.csv", reference)
    workspace.write_suite(
        "grain: []\nchecks: [{type: relationships, column: id, to: r, field: k}]",
        "references: {r: {path: r.csv, grain: [k]}}",
    )
    report = workspace.check("id\n1\n")
    assert (report.outcome, workspace.get_verdict(report, "relationships")) == (
        "quarantined",
        "broken",
    )
    assert expected_text in workspace.find_result(report, "relationships").message


def test_select_runs_only_tagged_checks(workspace):
    workspace.write_suite("""
        grain: [id]
        checks:
          - {name: a, type: not_null, column: x, tags: [money]}
          - {name: b, type: not_null, column: y}""")
    report = workspace.check("id,x,y\n1,2,\n", select=["money"])
    assert report.passed
    assert "b" not in [result.name for result in report.checks]
    with pytest.raises(UsageError, match="Did you mean `money`"):
        workspace.check("id\n1\n", select=["mony"])


def test_private_values_are_never_quoted(workspace):
    workspace.write_suite("""
        grain: [x]
        columns: {x: {type: integer, private: true}, y: text}
        checks:
          - {type: pattern, column: x, regex: '1'}
          - {type: expression, sql: cast(y as integer) > x}
          - {type: sql, query: select * from d}""")
    report = workspace.check("x,y\n7654321,secret\n7654321,secret\nsecret,secret\n")
    assert report.failed_count == 5
    assert not re.search("secret|7654321", str(report.to_dict()))


SUITE = r"""
grain: []
columns: {n: integer}
checks:
  - {name: not_null, type: not_null, column: n}
  - {name: unique, type: unique, column: t}
  - {name: pair, type: unique, columns: [n, t]}
  - {name: accepted, type: accepted_values, column: t, values: [a, "b'"]}
  - {name: range, type: range, column: n, min: -1, max: 2}
  - {name: pattern, type: pattern, column: t, regex: '[a-z]+'}
  - {name: expression, type: expression, sql: n <> length(t)}
  - {name: filtered, type: not_null, column: t, where: n > 0}
  - {name: related, type: relationships, columns: [n, t], to: r, fields: [n, t]}
  - {name: total, type: metric, metric: sum(n), min: 0}
"""
rows = st.lists(
    st.tuples(
        st.sampled_from(["", " ", "-2", "-1", "0", "1", "2", "3", "1.5", "x"]),
        st.sampled_from(["", "\t", "a", "A", "a ", "b'", "ab", "é", 'q"', "x,y"]),
    ),
    min_size=1,
    max_size=12,
)


def write_reference_suite(workspace):
    workspace.write("r.csv", "n,t\n1,a\n2,ab\n,A\n3,\n")
    return workspace.write_suite(SUITE, "references: {r: {path: r.csv, columns: {n: integer}}}")


@settings(max_examples=40)
@given(rows)
def test_row_checks_agree_with_plain_python(create_workspace, rows):
    ns, ts = zip(*rows, strict=True)
    report = write_reference_suite(create_workspace()).check(build_csv(n=ns, t=ts))
    numbers = {n: int(n) for n in ns if re.fullmatch(r"-?\d+", n)}
    texts = [t for t in ts if t.strip()]
    pairs = [(n, t) for n, t in rows if n.strip() and t.strip()]
    expected = {
        "not_null": sum(not n.strip() for n in ns),
        "unique": sum(copies > 1 for copies in Counter(texts).values()),
        "pair": sum(copies > 1 for copies in Counter(pairs).values()),
        "accepted": sum(t not in ("a", "b'") for t in texts),
        "range": sum(not -1 <= numbers.get(n, 99) <= 2 for n in ns if n.strip()),
        "pattern": sum(not re.fullmatch("[a-z]+", t) for t in texts),
        "expression": sum(numbers.get(n) == len(t) for n, t in pairs),
        "filtered": sum(numbers.get(n, 0) > 0 and not t.strip() for n, t in rows),
        "related": sum(pair not in [("1", "a"), ("2", "ab")] for pair in pairs),
        "n is integer": sum(n not in numbers for n in ns if n.strip()),
    }
    assert {r.name: r.failures for r in report.checks if r.name in expected} == expected
    assert "broken" not in [result.status for result in report.checks]


@settings(max_examples=20)
@given(rows, rows)
def test_multipart_results_match_single_file(create_workspace, one, other):
    workspace = write_reference_suite(create_workspace())

    def evaluate_parts(*parts):
        files = []
        for index, part in enumerate(parts):
            ns, ts = zip(*part, strict=True)
            files.append(
                workspace.write(
                    f"{index}.csv", build_csv(t=ts, n=ns) if index else build_csv(n=ns, t=ts)
                )
            )
        return [
            (r.name, r.status, r.failures, r.details)
            for r in workspace.gate.check("d", *files).checks
        ]

    assert evaluate_parts(one, other) == evaluate_parts(one + other)


@pytest.mark.parametrize(
    ("setting", "text", "failing"),
    [
        ("", "id;x\n1;12,50\n2;1.234,56\n", ["'1.234,56'"]),
        ("decimal_mark: ','", "id;x\n1;2.500\n2;2,5\n", ["2.500"]),
    ],
)
def test_undeclared_text_uses_export_conversion_rules(workspace, setting, text, failing):
    workspace.write_suite(
        f"grain: []\n{setting}\nchecks: [{{type: range, column: x, min: 0, max: 1000}}]"
    )
    assert workspace.find_result(workspace.check(text), "range").details["examples"] == failing


@pytest.mark.parametrize(
    ("column_type", "cell"),
    [("integer", "007"), ("double", "5"), ("boolean", "Y"), ("date", "13/01/2026")],
)
def test_typed_key_matches_undeclared_reference_column(workspace, column_type, cell):
    workspace.write("r.csv", f"k\n{cell}\n")
    workspace.write_suite(
        f"""
        grain: []
        columns: {{k: {column_type}}}
        checks:
          - {{type: relationships, column: k, to: r, field: k}}
          - {{type: reconcile, metric: count(*), to: r, by: k}}""",
        "references: {r: {path: r.csv}}",
    )
    assert workspace.check(f"k\n{cell}\n").failed == []
