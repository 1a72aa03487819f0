from typing import Annotated

from pydantic import AfterValidator

from tests.core.sql.nights import both_modes


def has_owner(text, info):
    if info.context["row"]["owner"] == "nobody":
        raise ValueError("it has no owner")
    return text


def night_after_night(night, **job):
    job |= {"prompt": "{{ row.text }}", "output_type": Annotated[str, AfterValidator(has_owner)]}
    night.fill("a", "b")
    for owner, status in (("me", "ok"), ("nobody", "invalid"), ("you", "ok")):
        night.sql(f"UPDATE tickets SET owner = '{owner}', updated_at = {night.now()} WHERE id = 2")
        night.run(night.query("SELECT id, text, owner, updated_at FROM tickets"), max_failed_fraction=1, **job)
        rows = night.read("answer_status, answer IS NULL", job["into"])
        assert rows == [("ok", False), (status, status != "ok")]


@both_modes
def test_a_column_that_only_a_check_reads_has_the_row_judged_again(night, incremental):
    night_after_night(night, into="triage", incremental=incremental)


@both_modes
def test_so_it_has_in_the_users_own_table(night, incremental):
    night_after_night(night, into="tickets", incremental=incremental)
