import pytest

from nightgate.warehouse.sql_analysis import find_date_lineage, find_volatile_call


@pytest.mark.parametrize(
    ("query", "expected_column"),
    [
        ("FROM d", "day"),
        ('SELECT DAY AS "Größe" FROM D', "Größe"),
        ("SELECT d.*, town FROM d LEFT JOIN r USING (id)", "day"),
        ("SELECT e.day AS x, sum(n) FROM r JOIN d AS e USING (id) GROUP BY ALL", "x"),
        ("SELECT x FROM (SELECT day::DATE AS x FROM d GROUP BY 1 HAVING count(*) > 1)", "x"),
        ("SELECT day FROM d WHERE id IN (SELECT id FROM r)", "day"),
        (
            "WITH a AS (SELECT day AS x FROM d), b AS (FROM a), c AS (FROM r) SELECT x FROM b, c",
            "x",
        ),
        ("WITH a AS (FROM d) FROM a WHERE n > (SELECT avg(n) FROM a)", None),
        ("WITH a AS (FROM d LIMIT 1) FROM a", None),
        ("WITH a(day) AS (FROM d) FROM a", None),
        ("WITH a AS (FROM d) FROM main.a", None),
        ("SELECT id FROM d", None),
        ("SELECT max(day) AS day FROM d", None),
        ("SELECT day + 1 AS day FROM d", None),
        ("SELECT day, sum(n) OVER () FROM d", None),
        ("SELECT day, sum(n) FROM d GROUP BY ROLLUP (day)", None),
        ("SELECT DISTINCT ON (id) day FROM d", None),
        ("FROM d ORDER BY n LIMIT 1", None),
        ("FROM d USING SAMPLE 1", None),
        ("FROM d WHERE n > (SELECT avg(n) FROM d)", None),
        ("FROM d UNION FROM r", None),
        ("WITH d AS (FROM r) FROM d", None),
        ("SELECT d.day FROM r LEFT JOIN d USING (id)", None),
        ("SELECT d.day FROM d FULL JOIN r USING (id)", None),
        ("SELECT d.day FROM r ASOF JOIN d ON r.n >= d.n", None),
        ("SELECT d.day FROM d POSITIONAL JOIN r", None),
        ("SELECT r.day FROM d JOIN r USING (id)", None),
        ("SELECT * FROM r JOIN d USING (id)", None),
        ("SELECT * REPLACE (day + 1 AS day) FROM d", None),
        ("SELECT other AS day, d.* FROM d", None),
        ("SELECT other AS x, day AS x FROM d", None),
        ("SELECT day FROM d AS e(day)", None),
    ],
)
def test_date_lineage_is_found_only_if_dates_are_independent(query, expected_column):
    assert find_date_lineage(query, {"d": "day"}) == (expected_column and ("d", expected_column))


@pytest.mark.parametrize(
    ("query", "expected_call"),
    [
        ("SELECT NOW()", "now()"),
        ("FROM d WHERE day > CURRENT_DATE - 7", "current_date"),
        ("WITH c AS (SELECT today()) FROM c", "today()"),
        ("FROM d ORDER BY random()", "random()"),
        ("SELECT age(t) FROM d", "age()"),
        ("FROM d USING SAMPLE 5", "SAMPLE"),
        ("SELECT age(t, u), today, 'now()' FROM d", None),
    ],
)
def test_volatile_call_is_found_in_syntax_tree(query, expected_call):
    assert find_volatile_call(query) == expected_call
