"""The tables that releases wrote go on, with nothing bought again. Never change these expectations."""

import shutil
from decimal import Decimal

import pytest

from tests.core.sql.nights import all_modes, everywhere
from tests.frozen import FROZEN
from tests.frozen.make_tables import SOURCES, respond, run

pytestmark = everywhere


version_2 = pytest.mark.parametrize("version", [2])


@pytest.fixture(autouse=True)
def _restored(night, version):
    sample = FROZEN / f"v{version}_tables" / night.dialect
    shutil.copytree(sample / "work", night.bench.work_dir)
    night.sql(*(sample / "tables.sql").read_text().splitlines())
    night.service.respond = respond


@pytest.mark.parametrize("version", [3])
@all_modes
def test_a_table_with_its_states_keeps_every_answer_and_correction(night, mode):
    for into in SOURCES:
        night.sql(f"UPDATE {into} SET answer__category = 'shipping' WHERE id = 2")
        before = night.read("id, text, answer__category, answer_status", into)
        assert run(night, into, **mode)["sent"] == 0
        assert night.read("id, text, answer__category, answer_status", into) == before


@version_2
@all_modes
def test_a_table_gains_its_new_columns_and_loses_nothing(night, mode):
    for into in SOURCES:
        night.sql(f"UPDATE {into} SET answer__category = 'shipping' WHERE id = 2")
        before = night.cells(into)
        assert run(night, into, **mode)["sent"] == 0
        receipt = run(night, into, **mode)
        assert (receipt["rows"], receipt["unchanged"], night.service.bill.total) == (0 if mode else 4, 4, 0)
        for old, new in zip(before, night.cells(into), strict=True):
            assert {name: new.get(name) for name in old} == old
            assert set(new) - set(old) == {"answer_at", "answer_state"}


@pytest.mark.parametrize("version", [2, 3])
@all_modes
def test_the_rows_of_a_separate_table_are_ours(night, mode):
    night.edit(1, "edited")
    night.sql(f"UPDATE tickets SET price = 9.99, updated_at = {night.now()} WHERE id = 2")
    night.delete(3)
    receipt = run(night, "triage", delete_missing=True, **mode)
    assert (receipt["deleted"], dict(night.service.bill.answers)) == (1, {"edited": 1})
    assert [
        (text, Decimal(str(price)), urgent) for text, price, urgent in night.read("text, price, answer__urgent")
    ] == [
        ("edited", Decimal("12.5"), False),
        ("b", Decimal("9.99"), False),
        ("bad", Decimal("12.5"), None),
    ]


@version_2
def test_the_rows_of_a_table_that_the_source_reads_are_the_users(night):
    theirs = night.theirs("notes")
    run(night, "notes", prompt="again {{ row.text }}")
    run(night, "notes", source=night.query("SELECT id, UPPER(text) AS text FROM notes"))
    run(night, "notes", source=[{"id": 1, "text": "other"}], delete_missing=True)
    assert night.theirs("notes") == theirs
