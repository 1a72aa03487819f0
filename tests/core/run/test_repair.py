"""A row whose answer fails its check is asked again with the reason, and a check may see the row."""

import json
import logging

import pytest
from airflow.providers.common.compat.sdk import AirflowException
from pydantic import BaseModel, ValidationInfo, model_validator

from airflow_provider_llm.testing import Reply


class Invoice(BaseModel):
    lines: list[float]
    total: float

    @model_validator(mode="after")
    def adds_up(self):
        if round(sum(self.lines), 2) != self.total:
            raise ValueError(f"lines sum to {sum(self.lines):.2f}, not {self.total:.2f}")
        return self


class Quote(BaseModel):
    quote: str

    @model_validator(mode="after")
    def is_in_the_row(self, info: ValidationInfo):
        if self.quote not in info.context["row"]["page"]:
            raise ValueError(f"{self.quote} is not on the page {info.context['row'].page}")
        return self


RIGHT, WRONG = (json.dumps({"lines": lines, "total": 25.3}) for lines in ([10, 15.3], [15.3]))


def invoices(count):
    return [{"text": str(number)} for number in range(count)]


def wrong_until_told(every):
    return lambda call: RIGHT if int(call.prompt) % every or "15.30, not 25.30" in (call.feedback or "") else WRONG


@pytest.mark.parametrize("mode", ["auto", "batch", "live"])
def test_twenty_of_two_hundred_are_mended_for_twenty_more_requests(memory, mode):
    memory.service.respond = wrong_until_told(10)
    receipt = memory.run(invoices(200), output_type=Invoice, mode=mode)
    assert (receipt["counts"]["ok"], receipt["sent"], receipt["resent"]) == (200, 200, 20)
    assert memory.service.bill.live == {"auto": 20, "batch": 0, "live": 220}[mode]
    memory.next_day()
    assert memory.run(invoices(200), output_type=Invoice, mode=mode)["counts"]["ok"] == 200
    assert memory.service.bill.total == 220


def test_the_model_sees_its_answer_between_the_prompt_and_the_reason(bedrock):
    bedrock.service.respond = wrong_until_told(10)
    bedrock.run(invoices(3), output_type=Invoice)
    [repair] = [call for call in bedrock.service.calls if call.feedback]
    assert [turn[0] for turn in repair.turns] == ["user", "assistant", "user"]
    assert [turn[1] for turn in repair.turns[:2]] == ["0", WRONG]


def test_a_validators_words_are_in_the_table_and_nowhere_else(memory, caplog):
    memory.service.respond = lambda call: WRONG
    with caplog.at_level(logging.DEBUG), pytest.raises(AirflowException) as failed:
        memory.run(invoices(2), output_type=Invoice)
    assert all("lines sum to 15.30, not 25.30" in error for error in memory.column("answer_error"))
    assert "15.30" not in caplog.text + str(failed.value) + json.dumps(memory.ti.xcoms)


def test_a_repair_that_mends_nothing_is_not_bought_for_all_then_or_later(memory):
    memory.service.respond = lambda call: WRONG
    for _ in range(2):
        assert memory.run(invoices(300), output_type=Invoice, max_failed_fraction=1)["counts"]["invalid"] == 300
        assert memory.service.bill.total == 300 + 2 * 20
        memory.next_day()


@pytest.mark.parametrize("attempt", [2, 3])
def test_a_repair_that_helps_the_first_few_goes_to_all_with_all_their_rounds(memory, attempt):
    memory.service.respond = lambda call: RIGHT if call.attempt == attempt else WRONG
    assert memory.run(invoices(300), output_type=Invoice)["counts"]["ok"] == 300
    assert set(memory.service.bill.answers.values()) == {attempt}


def test_a_repair_that_meets_a_fault_is_still_a_repair(memory):
    replies = {1: WRONG, 2: Reply(error=500)}
    memory.service.respond = lambda call: replies.get(call.attempt, RIGHT if call.feedback else WRONG)
    assert memory.run(invoices(1), output_type=Invoice)["counts"]["ok"] == 1


def test_a_repair_that_is_too_long_leaves_the_invalid_answer_standing(memory):
    memory.service.respond = lambda call: Reply(error=400, message="prompt is too long") if call.feedback else WRONG
    for _ in range(2):
        memory.run(invoices(1), output_type=Invoice, max_failed_fraction=1)
        assert [(row["answer_status"], row["answer_raw"]) for row in memory.rows] == [("invalid", WRONG)]
        memory.next_day()
    assert memory.service.bill.total == 1


def test_the_bound_covers_the_longer_request(memory):
    memory.service.respond = lambda call: WRONG + " " * 3_900
    prices = {"input": 1e6, "batch_input": 1e6, "output": 0}
    # The first request is bound by under $1,000, and its repair would be billed more than that.
    receipt = memory.run(invoices(1), output_type=Invoice, prices=prices, max_cost_usd=1_000, max_failed_fraction=1)
    assert (receipt["sent"], receipt["resent"]) == (1, 0)


@pytest.mark.parametrize("order", [1, -1])
def test_rows_that_share_a_request_are_each_judged(memory, order):
    memory.service.respond = lambda call: '{"quote": "red"}'
    rows = [{"text": "same", "page": "a red fox"}, {"text": "same", "page": "a grey owl"}][::order]
    for _ in range(2):
        memory.run(rows, output_type=Quote, max_failed_fraction=1)
        assert memory.column("answer_status")[::order] == ["ok", "invalid"]
        assert "not on the page a grey owl" in memory.column("answer_error")[::order][1]
        memory.next_day()
    assert memory.service.bill.total == 1


def test_a_stored_answer_is_judged_against_the_row_as_it_is_tonight(memory):
    memory.service.respond = lambda call: json.dumps({"quote": "owl" if call.feedback else "fox"})
    memory.run([{"text": "same", "page": "a red fox"}], output_type=Quote)
    memory.next_day()
    memory.run([{"text": "same", "page": "a grey owl"}], output_type=Quote)
    assert memory.column("answer") == [{"quote": "owl"}]


def test_a_validator_that_crashes_costs_only_its_row(memory):
    memory.service.respond = lambda call: '{"quote": "fox"}'
    memory.run([{"text": "a", "page": "fox"}, {"text": "b", "page": None}], output_type=Quote, max_failed_fraction=1)
    assert memory.column("answer_status") == ["ok", "invalid"]
