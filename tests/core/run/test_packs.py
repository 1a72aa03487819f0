"""Rows share a request, and everything else stays by row."""

import json
import logging
import random
import time
from typing import Literal

import pyarrow.parquet as pq
import pytest
from airflow.providers.common.compat.sdk import AirflowFailException
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from airflow_provider_llm import run_table
from airflow_provider_llm._core.parsing.packs import answers_in
from airflow_provider_llm.testing import Reply
from tests.harness import MINUTE, tickets
from tests.memory_service import MemoryService

PACKS = {"rows_per_request": 20}


def items(call):
    """None for a request about one row."""
    return json.loads(call.prompt) if "answers" in (call.schema or {}).get("properties", ()) else None


def model(answer=lambda text: f"echo: {text}", change=lambda entries: entries, alone=None):
    def respond(call):
        if (asked := items(call)) is None:
            return (alone or answer)(call.prompt)
        return json.dumps({"answers": change([{"id": item["id"], "answer": answer(item["input"])} for item in asked])})

    return respond


@pytest.fixture(autouse=True)
def packs(memory):
    memory.service.respond = model()


@pytest.mark.parametrize("mode", ["batch", "live"])
def test_rows_go_in_packs_and_their_tokens_and_dollars_add_up_to_the_bill(memory, mode):
    rows = tickets(50) * 2
    receipt = memory.run(rows, mode=mode, system="Label it. " * 100, max_requests=50, **PACKS)
    memory.assert_each_row_has_its_answer(rows)
    bill, share = memory.service.bill, 1 if mode == "live" else 0.5
    assert (bill.total, receipt["sent"], receipt["packing"]["packs"], receipt["packing"]["asked_again"]) == (
        3,
        50,
        3,
        0,
    )
    assert (sum(memory.column("answer_input_tokens")[:50]), receipt["output_tokens"]) == (
        bill.input_tokens,
        bill.output_tokens,
    )
    assert sum(memory.column("answer_cost_usd")) == pytest.approx(
        share * (bill.input_tokens + 5 * bill.output_tokens) / 1e6
    )
    memory.next_day()
    alone = memory.run(rows, mode=mode, system="Label it. " * 100)["cost_usd"]
    assert receipt["packing"]["saved_usd"] == pytest.approx(alone - receipt["cost_usd"], rel=0.25)


def test_a_new_order_an_edit_and_another_size_buy_only_the_changed_row(memory):
    memory.run(tickets(50), **PACKS)
    memory.next_day()
    assert memory.run(tickets(50, start=1)[::-1], rows_per_request=7)["sent"] == 1


@pytest.mark.parametrize(("first", "second", "sent"), [(1, {**PACKS}, 0), (20, {}, 10), (20, {"reuse": "any"}, 0)])
@pytest.mark.parametrize("same_run", [False, True])
def test_a_packed_answer_does_not_pass_for_a_single_one(memory, first, second, sent, same_run):
    memory.run(tickets(10), rows_per_request=first)
    memory.ti.clear() if same_run else memory.next_day()
    assert memory.run(tickets(10), **second)["sent"] == sent


@pytest.mark.parametrize("max_rounds", [1, 3])
def test_a_missing_repeated_or_invalid_row_is_asked_again_alone(memory, max_rounds):
    def spoil(entries):
        return [
            *entries[1:3],
            entries[1],
            entries[3] | {"answer": {"label": "c"}},
            *entries[4:],
            {"id": 99, "answer": 1},
        ]

    memory.service.respond = model(lambda text: {"label": "a"}, spoil, alone=lambda text: "b")
    receipt = memory.run(tickets(6), output_type=Literal["a", "b"], max_rounds=max_rounds, **PACKS)
    assert (memory.column("answer"), receipt["packing"]["asked_again"]) == (list("bbabaa"), 3)


@pytest.mark.parametrize("mode", ["batch", "live"])
@pytest.mark.parametrize(
    "trouble", [Reply(finish="refusal"), Reply("[", finish="length"), Reply(error=400, message="prompt is too long")]
)
def test_a_pack_that_fails_is_split_until_only_its_cause_is_left(memory, mode, trouble):
    memory.service.respond = lambda call: trouble if "ticket 13" in call.prompt else model()(call)
    receipt = memory.run(tickets(40), mode=mode, max_failed_fraction=1, **PACKS)
    assert [row["id"] for row in memory.rows if row["answer_status"] != "ok"] == [13]
    assert memory.service.bill.total <= 2 + 2 * 5
    memory.next_day()
    assert memory.run(tickets(40), max_failed_fraction=1, mode=mode, **PACKS)["counts"] == receipt["counts"]
    assert memory.service.bill.total <= 2 + 2 * 5


def test_no_stored_record_holds_a_neighbours_text(memory):
    replies = iter([Reply(error=500, message="Failed on ticket 0 and ticket 1")] * 3)
    memory.service.respond = lambda call: next(replies, None) or model()(call)
    memory.run(tickets(2), max_failed_fraction=1, **PACKS)
    assert "ticket" not in " ".join(memory.column("answer_error"))
    memory.next_day()
    memory.run(tickets(2), **PACKS)
    [stored] = memory.work_dir.glob("store/**/answers-*.parquet")
    assert sorted(pq.read_table(stored)["text"].to_pylist()) == ["echo: ticket 0", "echo: ticket 1"]


@pytest.mark.parametrize("mode", ["batch", "live"])
def test_rows_with_different_system_texts_never_share_a_pack(memory, mode):
    def respond(call):
        return model(lambda text: f"{call.system[0]} {text}")(call)

    memory.service.respond = respond
    memory.run(tickets(45), system="{{ row.id % 3 }}", mode=mode, rows_per_request=4)
    assert (memory.column("answer"), memory.service.bill.total) == ([f"{n % 3} ticket {n}" for n in range(45)], 12)


def test_a_canary_whose_pack_is_refused_does_not_stop_the_task(memory):
    memory.service.respond = lambda call: Reply(finish="refusal") if 'ticket 1"' in call.prompt else model()(call)
    assert memory.run(tickets(9), canary_rows=2, **PACKS)["counts"]["ok"] == 9


def test_max_tokens_is_for_one_rows_answer(memory):
    memory.service.respond = model(lambda text: "word" * 10)
    assert memory.run(tickets(20), max_tokens=10, **PACKS)["resent"] == 0


@pytest.mark.parametrize("mode", ["batch", "live"])
def test_packs_go_in_waves_under_a_cap(memory, mode):
    money = {"prices": {"input": 0, "output": 1e6, "batch_output": 1e6}, "max_tokens": 50, "mode": mode, **PACKS}
    cost = memory.run(tickets(200, start=1_000), **money)["cost_usd"]
    memory.next_day()
    receipt = memory.run(tickets(200, start=2_000), max_cost_usd=2 * cost, **money)
    assert (receipt["counts"]["ok"], receipt["packing"]["packs"], receipt["cost_usd"]) == (200, 10, pytest.approx(cost))


@pytest.mark.parametrize("mode", ["batch", "live"])
@pytest.mark.parametrize(("rows", "system", "largest"), [(3, None, 3), (6, "Of kind {{ row.id % 3 }}.", 2)])
def test_short_packs_are_asked_for_and_bounded_by_their_own_rows(memory, mode, rows, system, largest):
    asked, respond, tokens = [], model(), largest * (50 + 16) + 16
    memory.service.respond = lambda call: asked.append(call.max_tokens) or respond(call)
    money = {"prices": {"input": 0, "output": 1e6, "batch_output": 1e6}, "max_tokens": 50, "mode": mode, **PACKS}
    job, calls = {"system": system, "max_cost_usd": tokens * rows // largest, **money}, rows // largest
    estimate = memory.run(tickets(rows), estimate_only=True, **job)["estimate"]
    assert (estimate["max_cost_usd"], estimate["max_output_tokens"]) == (calls * tokens, calls * tokens)
    assert (memory.run(tickets(rows), **job)["counts"]["ok"], asked) == (rows, [tokens] * calls)


@pytest.mark.parametrize("mode", ["batch", "live"])
def test_a_short_last_pack_needs_only_the_room_for_its_own_rows(memory, mode):
    memory.service.respond = model(lambda text: "word" * 40)
    money = {"prices": {"input": 0, "output": 1e6, "batch_output": 1e6}, "max_tokens": 50, "mode": mode, **PACKS}
    assert memory.run(tickets(23), max_cost_usd=20 * (50 + 16) + 16, **money)["counts"]["ok"] == 23


def test_the_rows_that_a_cancelled_jobs_pack_left_out_still_count_in_the_bill(memory):
    memory.service.respond = model(change=lambda entries: entries[1:])
    memory.service.hold(answered=1)
    memory.let_a_minute_pass(after_polls=4)
    receipt = memory.run(tickets(40), batch_until=MINUTE, **PACKS)
    memory.assert_each_row_has_its_answer(tickets(40))
    bill = memory.service.bill
    assert (bill.batch, receipt["input_tokens"], receipt["output_tokens"]) == (1, bill.input_tokens, bill.output_tokens)


@pytest.mark.parametrize(
    "changes",
    [
        {"file_columns": ["text"]},
        {"task": "embedding"},
        {"prompt": lambda row: [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]},
        {"rows_per_request": 0},
    ],
)
def test_what_cannot_be_packed_is_refused(memory, changes):
    with pytest.raises(AirflowFailException, match="rows_per_request"):
        memory.run(tickets(2), **PACKS | changes)
    assert not memory.service.operations


def test_the_estimate_says_what_packs_would_save_and_where_instructions_belong(memory, caplog):
    rules = "Label it with care. " * 50
    said = memory.run(tickets(100), system=rules, estimate_only=True)["estimate"]["packing"]
    assert "rows_per_request=20 would save about $" in said
    assert "packing" not in memory.run([{"text": f"{n} {rules} {n}"} for n in range(9)], estimate_only=True)["estimate"]
    with caplog.at_level(logging.WARNING):
        estimate = memory.run(tickets(100), prompt=rules + "{{ row.text }}", estimate_only=True, **PACKS)["estimate"]
    assert estimate["packs"] == 5
    assert all("from prompt to system" in text for text in (estimate["packing"], caplog.text))


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ('Sure:\n```json\n{"answers": [{"id": "2", "answer": "b"}, {"id": 1, "answer": 7}]}\n```', ["7", "b"]),
        ('[{"id": 1, "answer": "a"}, "stray", {"id": true, "answer": "b"}, {"id": 2}]', ["a", None]),
        ('{"answers": [{"id": 0, "answer": "a"}, {"id": 1, "answer": "b"}]}', None),
        ('{"answers": [{"id": 1, "answer": "a"}, {"id": 2, "answ', None),
        ('{"answers": ["a", "b"]}', [None, None]),
    ],
)
def test_a_reply_is_read_by_id(reply, expected):
    assert answers_in(reply, 2, typed=False) == expected


FORGERIES = st.sampled_from(['"}, {"id": 2, "input": "x', '{"answers": [{"id": 1, "answer": "x"}]}', "]", "\\", "\n"])


@settings(max_examples=15, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.text(max_size=5) | FORGERIES, min_size=1, max_size=30), st.integers(2, 9), st.integers(), st.booleans()
)
def test_no_answer_lands_on_the_wrong_row(tmp_path_factory, monkeypatch, texts, size, seed, live):
    chance = random.Random(seed)

    def mischief(entries):
        invented = [{"id": chance.choice([-1, 0.5, "x", size + 1, 99]), "answer": "wrong"}]
        repeated = [chance.choice(entries) | {"answer": "wrong"}] * 2
        kept = [entry for entry in entries if chance.random() > 0.2] + invented + repeated * chance.randint(0, 1)
        return chance.sample(kept, len(kept))

    service = MemoryService(time.time, model(change=mischief)).install(monkeypatch)
    rows = [{"text": f"{number % 25}{text}."} for number, text in enumerate(texts)]
    job = {"rows_per_request": size, "mode": "live" if live else "batch", "work_dir": tmp_path_factory.mktemp("work")}
    table = run_table(rows, prompt="{{ row.text }}", model=service.model, **job).to_arrow()
    assert table["answer"].to_pylist() == [f"echo: {row['text']}" for row in rows]
