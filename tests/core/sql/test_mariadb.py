"""MariaDB, which Airflow reaches as MySQL."""

import pytest

from tests.core.sql.nights import both_modes, tally

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("night", ["mariadb"], indirect=True)]


@both_modes
def test_a_night_costs_what_changed(night, incremental):
    night.fill("a", "b", "c")
    night.run(incremental=incremental, delete_missing=True)
    night.edit(1, "A")
    night.delete(2)
    night.add(4, "d")
    receipt = night.run(incremental=incremental, delete_missing=True)
    assert sorted(night.asked) == ["A", "d"]
    assert tally(receipt) == {"rows": 2, "unchanged": 1, "added": 1, "rewritten": 1, "deleted": 1}
    assert night.read() == [(1, "echo: A"), (3, "echo: c"), (4, "echo: d")]
    assert tally(night.run(incremental=incremental, delete_missing=True)) == {"unchanged": 3}


def test_text_keys_that_differ_by_case_accent_or_a_last_space_stay_apart(night):
    rows = [{"id": key, "text": f"about <{key}>"} for key in ("a", "A", "á", "a ")]
    night.run(rows, incremental=True, delete_missing=True)
    assert dict(night.read()) == {row["id"]: f"echo: {row['text']}" for row in rows}
    assert tally(night.run(rows[1:], incremental=True, delete_missing=True)) == {"unchanged": 3, "deleted": 1}
    assert {key for key, _ in night.read()} == {"A", "á", "a "}


def test_a_column_is_widened_for_a_later_value(night):
    night.run([{"id": 1, "text": "a", "price": 1}])
    night.run([{"id": 2, "text": "b", "price": 2.5}])
    assert night.read("id, price, answer") == [(1, 1, "echo: a"), (2, 2.5, "echo: b")]


def test_answers_go_into_the_source_table_and_a_review_stays(night):
    night.fill("a", "b")
    before = night.theirs()
    night.run(into="tickets", incremental=True)
    assert night.theirs() == before
    night.correct(1, "mine", "tickets", reviewed=True)
    night.edit(2, "B")
    night.run(into="tickets", incremental=True)
    assert night.read(table="tickets") == [(1, "mine"), (2, "echo: B")]
