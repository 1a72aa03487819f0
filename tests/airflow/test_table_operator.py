import json
import logging
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from airflow.providers.common.compat.sdk import AirflowException, AirflowFailException, TaskDeferred
from airflow.sdk import DAG, task
from pydantic import BaseModel

from airflow_provider_llm.testing import Reply
from tests.harness import Triage, execute, fire, read_output, run_task, tickets


@pytest.mark.parametrize("deferrable", [False, True])
def test_a_table_comes_back_with_its_answers(bedrock, deferrable):
    bedrock.service.job_seconds = 0.3
    rows = tickets(250)
    receipt = bedrock.run(rows, deferrable=deferrable)

    bedrock.assert_each_row_has_its_answer(rows)
    bedrock.assert_billed_once(rows)
    assert list(bedrock.rows[0]) == [
        "id", "text", "answer", "answer_status", "answer_error", "answer_raw", "answer_model",
        "answer_input_tokens", "answer_output_tokens", "answer_cost_usd", "answer_reused",
    ]  # fmt: skip
    bill = bedrock.service.bill
    assert receipt | dict.fromkeys(["cost_usd", "run_cost_usd", "started_at", "finished_at"]) == {
        "format_version": 1,
        "model": bedrock.service.model,
        "started_at": None,
        "finished_at": None,
        "doubtful_usd": 0.0,
        "saved_usd": 0.0,
        "cache_read_tokens": 0,
        "cache_write_tokens": 0,
        "cache_saved_usd": 0.0,
        "value_counts": {},
        "predicted": 0,
        "prediction": None,
        "packing": None,
        "destination": str(bedrock.destination),
        "rows": 250,
        "counts": {"ok": 250, "invalid": 0, "truncated": 0, "refused": 0, "error": 0, "skipped": 0},
        "sent": 250,
        "resent": 0,
        "reused": 0,
        "changed": [],
        "input_tokens": bill.input_tokens,
        "output_tokens": bill.output_tokens,
        "cost_usd": None,
        "run_cost_usd": None,
        "jobs": [job.id for job in bedrock.service.jobs],
    }
    assert json.loads((bedrock.destination / "_manifest.json").read_text())["receipt"] == receipt


def test_typed_answers_are_a_struct_column(bedrock):
    bedrock.run(tickets(100), output_type=Triage)
    table = read_output(bedrock.destination)
    assert table.schema.field("answer").type == pa.struct([("category", pa.string()), ("urgent", pa.bool_())])
    assert {Triage(**answer).category for answer in table["answer"].to_pylist()} == {"billing", "technical", "shipping"}
    assert bedrock.service.bill.batch == 100


def test_source_columns_keep_their_types(bedrock):
    source = pa.table(
        {
            "text": ["a", "b"],
            "price": pa.array([Decimal("1.10"), None], pa.decimal128(9, 2)),
            "day": [date(2026, 1, 1), None],
            "tags": [[{"name": "x"}], []],
            "at": pa.array([1, 2], pa.timestamp("ns", "UTC")),
        }
    )
    pq.write_table(source, bedrock.folder / "in.parquet")
    bedrock.run(str(bedrock.folder / "in.parquet"))
    assert (
        read_output(bedrock.destination)
        .select(source.column_names)
        .equals(pq.read_table(bedrock.folder / "in.parquet"))
    )


def test_everything_on_s3_through_the_tasks_connection(bedrock):
    s3, lake = bedrock.service.s3, f"s3://{bedrock.service.bucket}"
    body = "id;text\r\n" + "".join(f"{n:03};ticket {n}\r\n" for n in range(120))
    s3.put_object(Bucket=bedrock.service.bucket, Key="tickets/2026-01-01/a.csv", Body=body)
    receipt = bedrock.run(
        lake + "/tickets/{{ ds }}/", destination=lake + "/triage/{{ ds }}/", work_dir=f"{lake}/_llm/", deferrable=True
    )
    assert receipt["destination"] == f"{lake}/triage/2026-01-01/"
    part = s3.get_object(Bucket=bedrock.service.bucket, Key="triage/2026-01-01/answers-000000.parquet")["Body"].read()
    table = pq.read_table(pa.BufferReader(part))
    assert table["id"].to_pylist() == [f"{n:03}" for n in range(120)]
    assert table["answer"].to_pylist() == [f"echo: ticket {n}" for n in range(120)]


def test_one_tasks_output_is_the_next_ones_source(bedrock):
    receipt = bedrock.run(tickets(3))
    bedrock.next_day()
    bedrock.run(receipt, prompt="{{ row.answer }}", output_column="second", destination=str(bedrock.folder / "next"))
    assert read_output(bedrock.folder / "next")["second"][2].as_py() == "echo: echo: ticket 2"


def test_jsonl_output(bedrock):
    bedrock.run([{"text": "a", "score": float("nan")}], output_type=Triage, output_format="jsonl")
    [row] = map(json.loads, (bedrock.destination / "answers-000000.jsonl").read_text().splitlines())
    assert (row["text"], row["score"], row["answer_status"]) == ("a", None, "ok")
    assert set(row["answer"]) == {"category", "urgent"}


def test_the_decorated_function_returns_the_source(bedrock):
    def make():
        arguments = bedrock.arguments(None, destination=str(bedrock.destination), deferrable=True)
        del arguments["source"]
        with DAG("d"):

            @task.llm_table(**arguments)
            def triage(count, ds=None) -> list[dict]:
                calls.append(ds)
                return [{"text": "{{ ds }} " + str(n)} for n in range(count)]

            return triage(100).operator

    calls = []
    bedrock.service.job_seconds = 0.3
    assert run_task(make)["rows"] == 100
    assert calls == ["2026-01-01"]
    assert bedrock.column("answer")[7] == "echo: {{ ds }} 7"


@pytest.mark.parametrize("source", [[], "header-only"])
def test_an_empty_day_succeeds_with_an_empty_table(bedrock, source):
    if source:
        source = bedrock.folder / "empty.csv"
        source.write_text("id,text\n")
    receipt = bedrock.run(source, output_type=Triage, mode="batch")
    table = read_output(bedrock.destination)
    assert (receipt["rows"], len(table), bedrock.service.calls) == (0, 0, [])
    assert pa.types.is_struct(table.schema.field("answer").type)


def test_row_text_reaches_the_model_as_it_is(bedrock, caplog):
    caplog.set_level(logging.INFO)
    rows = [{"text": text} for text in ("{{ var.value.k }}", "50{% off", "{# x #}", "<b>&\"'</b>", "a\0b")]
    bedrock.run(rows)
    bedrock.assert_each_row_has_its_answer(rows)
    assert "50{% off" not in caplog.text + str(bedrock.task(rows)().source)


def test_the_prompt_sees_the_context_and_asks_for_a_variable_once(bedrock):
    asked = []

    class Variables:
        def __getattr__(self, name):
            asked.append(name)
            return "brief"

        def get(self, name, default=None):
            return default

    make = bedrock.task(tickets(5), prompt="{{ ds }} {{ var.value.tone }} {{ row.text }}", system="{{ params.role }}")
    run_task(make, params={"role": "clerk"}, var={"value": Variables()})
    assert bedrock.column("answer")[1] == "echo: 2026-01-01 brief ticket 1"
    assert ({call.system for call in bedrock.service.calls}, asked) == ({"clerk"}, ["tone"])


def test_a_wake_up_uses_the_frozen_plan(bedrock):
    source = bedrock.folder / "in.jsonl"
    source.write_text("".join(json.dumps(row) + "\n" for row in tickets(100)))
    make = bedrock.task(str(source), deferrable=True)
    bedrock.service.hold()
    deferred = execute(make, bedrock.ti)
    assert isinstance(deferred, TaskDeferred)
    assert "ticket 1" not in json.dumps(deferred.trigger.serialize())
    source.unlink()
    bedrock.service.release()
    execute(make, bedrock.ti, fire(deferred.trigger))
    bedrock.assert_each_row_has_its_answer(tickets(100))


@pytest.mark.parametrize("mode", ["batch", "live"])
def test_only_a_finished_answer_is_ok(bedrock, mode):
    replies = {
        "ticket 0": Reply("half", finish="length"),
        "ticket 1": Reply("no", finish="refusal"),
        "ticket 2": Reply("", reasoning="hmm"),
        "ticket 3": Reply("<think>hmm</think>"),
        "ticket 4": Reply(error=400, message="bad"),
    }
    bedrock.service.respond = lambda call: replies.get(call.prompt, "fine")
    rows = [*tickets(100), {"text": None}, {"text": " "}]
    receipt = bedrock.run(rows, mode=mode, max_rounds=1, max_failed_fraction=0.05)
    assert bedrock.column("answer_status")[:6] == ["truncated", "refused", "invalid", "invalid", "error", "ok"]
    assert bedrock.column("answer")[:6] == [None] * 5 + ["fine"]
    assert bedrock.column("answer_raw")[0] == "half"
    assert all(bedrock.column("answer_error")[:5])
    assert receipt["counts"]["skipped"] == 2


def test_too_many_failed_rows_fail_the_task_after_the_output_is_written(bedrock):
    def respond(call):
        return Reply(error=400, message=f"Cannot read '{call.prompt}'") if "card" in call.prompt else "fine"

    bedrock.service.respond = respond
    with pytest.raises(AirflowException, match=r"2 of 10 rows failed.*2 error .*Cannot read") as failure:
        bedrock.run([*tickets(8), {"text": "card 4111 1111"}, {"text": "card 5500 0000"}])
    assert "4111" not in str(failure.value)
    assert "5500" not in str(failure.value)
    assert bedrock.column("answer_status").count("ok") == bedrock.ti.xcoms["receipt"]["counts"]["ok"] == 8


class Open(BaseModel):
    scores: dict[str, int]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"source": "/no/such/tickets.csv"}, "tickets.csv"),
        ({"source": None}, "source must be"),
        ({"prompt": "{{ row.body }}"}, "'body'"),
        ({"prompt": lambda row: row["body"]}, "'body'"),
        ({"prompt": "{{ text }}"}, "'text' is undefined"),
        ({"prompt": "{{ row.text "}, "broken on line 1"),
        ({"prompt": "{{ row.text | shout }}"}, "shout"),
        ({"prompt": "{{ params.tone }} {{ row.text }}"}, "tone"),
        ({"prompt": "{{ row.text.__class__ }}"}, "forbids"),
        ({"prompt": lambda row: 7}, "must return"),
        ({"prompt": None}, "prompt must be"),
        ({"model": "bedrok:x"}, "Unknown service 'bedrok'"),
        ({"model": "haiku"}, "service:model"),
        ({"conn_id": "misspelt"}, "no Airflow connection named 'misspelt'"),
        ({"options": {"role": "x"}}, "options.role: unknown setting"),
        ({"options": {"role_arn": None}}, "role_arn"),
        ({"options": {"limits": {"max_rows": 5}}}, "options.limits.max_rows"),
        ({"options": {"structured_output": "native"}, "output_type": Open}, "scores is a dict"),
        ({"output_type": "dict"}, "output_type"),
        ({"mode": "fast"}, "mode"),
        ({"task": "painting"}, "painting"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"request_params": {"max_tokens": 5}}, "max_tokens argument"),
        ({"request_params": {"toolConfig": {}}}, "toolConfig"),
        ({"source": [{"text": "a", "answer_status": "x"}]}, "'answer_status'.*output_column"),
        ({"destination": "/proc/nowhere"}, "cannot be written"),
        ({"work_dir": "/proc/nowhere"}, "work_dir .* cannot be written"),
        ({"destination": None}, "destination is missing"),
        ({"output_format": "xml"}, "output_format"),
    ],
)
def test_bad_input_fails_before_any_request_and_is_not_retried(bedrock, changes, cause):
    with pytest.raises(AirflowFailException, match=cause):
        bedrock.run(**{"source": tickets(100), **changes})
    assert not bedrock.service.operations
