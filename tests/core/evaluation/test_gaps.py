"""What says nothing of accuracy decides no evaluation."""

from datetime import date, time
from decimal import Decimal
from typing import Literal
from uuid import UUID

import pyarrow as pa
import pytest
from pydantic import BaseModel, create_model

from airflow_provider_llm import LLMError
from airflow_provider_llm._core.contract.errors import FinalError
from airflow_provider_llm._core.evaluation.labels import check_sample
from airflow_provider_llm.testing import Reply
from tests.core.evaluation.conftest import labelled, respond

VARIANTS = {"good": {}, "worse": {"prompt": "miss8 {{ row.text }}"}}


@pytest.mark.parametrize(("mode", "status"), [("batch", 500), ("batch", 429), ("live", 500)])
def test_a_passing_fault_fails_the_try_and_the_next_fills_the_gap(desk, mode, status):
    desk.service.respond = lambda call: Reply(error=status) if call.prompt == "ticket 7" else respond(call)
    job = {"variants": VARIANTS, "mode": mode, "max_rounds": 1, "destination": str(desk.folder / "report")}
    with pytest.raises(LLMError, match="1 row of good") as raised:
        desk.evaluate(labelled(12), **job)
    assert not isinstance(raised.value, FinalError)
    assert not (desk.folder / "report" / "summary.json").exists()
    desk.service.respond = respond
    summary = desk.evaluate(labelled(12), **job)
    assert (summary["best"], summary["variants"]["good"]["accuracy"], desk.bought) == ("good", 1, 24)


@pytest.mark.parametrize("gate", [{}, {"min_accuracy": 0}])
def test_there_is_no_best_where_none_is_ever_right(desk, gate):
    desk.service.respond = lambda call: Reply("No.", finish="refusal")
    with pytest.raises(FinalError, match="No variant got any row right"):
        desk.evaluate(labelled(6), variants=VARIANTS, **gate)


class Stay(BaseModel):
    nights: int


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (date, "2026-03-01", "03/01/2026"),
        (date | None, "none", "soon"),
        (time, "09:30:00", "morning"),
        (Decimal, "12.50", "twelve"),
        (UUID, str(UUID(int=1)), "ticket-1"),
        (list[int], "1, 2", "1, two"),
        (list[int], "1, 2", "1.5"),
        (list[bool], "yes", "maybe"),
        (list[date], "2026-03-01", "March"),
        (list[Literal["late", "badly_packed"]], "Late, badly packed", "late, lost"),
        (Stay, '{"nights": 2}', "two nights"),
        (Stay, '{"nights": 2}', '{"nights": "two"}'),
        (Stay, '{"nights": 2}', '{"days": 2}'),
        (dict[str, int], '{"a": 2}', "a is 2"),
    ],
)
def test_a_label_that_cannot_be_read_is_reported(kind, good, bad):
    def check(*labels):
        return check_sample(pa.table({"label": labels}), "label", {"a": create_model("One", value=(kind, ...))})

    [warning] = check(good, bad)
    assert warning.endswith(f"count as wrong: {bad!r} (1).")
    with pytest.raises(LLMError, match="can never give any label"):
        check(bad)
