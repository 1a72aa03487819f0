"""Typed output, conversations, attachments and embeddings, on every service and in both modes."""

from enum import Enum
from typing import Any

import pyarrow as pa
import pytest
from airflow.providers.common.compat.sdk import AirflowFailException
from pydantic import BaseModel, Field

from airflow_provider_llm import LLMBatchResultsOperator
from airflow_provider_llm.testing import Reply
from tests.contract.conftest import DIALECTS, vendors
from tests.contract.samples import PDF, PNG
from tests.contract.steps import elsewhere, hook_for
from tests.harness import execute, read_output, tickets

both_modes = pytest.mark.parametrize("mode", ["batch", "live"])
with_embeddings = pytest.mark.parametrize(
    "stand_in", vendors(["bedrock", "openai", "azure", "gemini"], by_default=DIALECTS), indirect=True
)


class Unit(Enum):
    BOX = "box"
    KILO = "kilo"


class Line(BaseModel):
    name: str = Field(max_length=20)
    quantity: int = Field(ge=1)
    unit: Unit = Field(default=Unit.BOX, description="How it is sold")


class Order(BaseModel):
    lines: list[Line]
    note: str | None = None


class Loose(BaseModel):
    anything: Any


def native(bench):
    return {"structured_output": "native"} if bench.service.model.startswith("bedrock") else {}


@both_modes
def test_nested_objects_are_closed_and_list_all_their_fields(bench, mode):
    bench.service.respond = lambda call: '{"lines":[{"name":"tea","quantity":2,"unit":"kilo"}],"note":null}'
    bench.run(tickets(10), output_type=Order, mode=mode, options=native(bench))
    assert bench.column("answer")[0] == {"lines": [{"name": "tea", "quantity": 2, "unit": "kilo"}], "note": None}
    call = bench.service.calls[0]
    assert call.batch == (mode == "batch")
    line = call.schema.get("$defs", {}).get("Line") or call.schema["properties"]["lines"]["items"]
    if call.batch and bench.service.model.startswith(("gemini", "vertex")):  # whose jobs' schema is always closed
        assert (call.schema["required"], line["required"]) == (["lines", "note"], ["name", "quantity", "unit"])
        return
    assert call.system is None
    for part in (call.schema, line):
        assert (part["additionalProperties"], part["required"]) == (False, list(part["properties"]))
    assert {"type": "null"} in call.schema["properties"]["note"]["anyOf"]


def test_a_schema_that_cannot_be_strict_fails_before_upload(bench):
    with pytest.raises(AirflowFailException, match=r"output_type\.anything"):
        bench.run(tickets(10), output_type=Loose, options=native(bench))
    assert not bench.service.operations


@both_modes
def test_a_conversation_with_attachments(bench, mode):
    def prompt(row):
        return [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Ready?"},
            {"role": "assistant", "content": "Yes."},
            {"role": "user", "content": [row.text, row.photo, row.scan]},
        ]

    (bench.folder / "scan.pdf").write_bytes(PDF)
    rows = [row | {"photo": PNG, "scan": str(bench.folder / "scan.pdf")} for row in tickets(10)]
    bench.run(rows, prompt=prompt, file_columns=["scan"], mode=mode)
    bench.assert_each_row_has_its_answer(rows)
    call = bench.service.calls[0]
    assert (call.system, call.turns[:2]) == ("Be brief.", [("user", "Ready?"), ("assistant", "Yes.")])
    assert call.attachments == [("image/png", PNG), ("application/pdf", PDF)]


@both_modes
@with_embeddings
def test_embeddings_are_a_fixed_size_float32_column(bench, mode):
    bench.service.respond = lambda call: Reply(error=400, message="too long") if "bad" in call.prompt else ""
    rows = [*tickets(40), {"text": "bad"}, {"text": None}, {"text": "ticket 3"}]
    arguments = {"task": "embedding", "model": bench.service.embedding_model, "max_failed_fraction": 0.05}
    bench.run(rows, mode=mode, **arguments)
    table = read_output(bench.destination)
    vectors = table["answer"].to_pylist()
    size = len(vectors[0]) if int(pa.__version__.partition(".")[0]) >= 26 else -1  # tests/install runs an older one
    assert table.schema.field("answer").type == pa.list_(pa.float32(), size)
    assert table["answer_status"].to_pylist() == ["ok"] * 40 + ["error", "skipped", "ok"]
    assert (len({tuple(vector) for vector in vectors[:40]}), vectors[40:]) == (40, [None, None, vectors[3]])
    bench.assert_billed_once(tickets(40))

    bench.next_day()
    bench.run([{"text": "ticket 7"}], mode="live", reuse=False, **arguments)
    assert bench.column("answer") == [pytest.approx(vectors[7])]
    bench.next_day()
    assert bench.run(rows, mode=mode, **arguments)["sent"] == 0


@both_modes
def test_each_kind_of_bad_row_affects_only_itself_and_says_why(bench, mode):
    replies = {
        "ticket 0": Reply("no", finish="refusal"),
        "ticket 1": Reply("half", finish="length"),
        "ticket 2": Reply(error=400),
    }
    bench.service.respond = lambda call: replies.get(call.prompt, "fine")
    bench.run([*tickets(12), {"text": "half a pair \ud83d"}], mode=mode, max_failed_fraction=1)
    assert bench.column("answer_status") == ["refused", "truncated", "error", *["ok"] * 9, "error"]
    assert [bool(error) for error in bench.column("answer_error")] == [True] * 3 + [False] * 9 + [True]


def test_every_service_has_a_price_with_a_batch_discount(bench):
    live, batch = (
        bench.run(tickets(10, start), mode=mode)["cost_usd"] for start, mode in ((10, "live"), (20, "batch"))
    )
    assert 0 < batch == pytest.approx(live / 2)


def test_a_job_in_bedrocks_shape(bench):
    import botocore.session

    shape = botocore.session.get_session().get_service_model("bedrock").shape_for("GetModelInvocationJobResponse")
    hook = hook_for(bench)
    bench.service.hold()
    running = hook.create_job(["a"] * 10).to_bedrock()
    bench.service.release()
    done = hook.get_job(running["jobArn"]).to_bedrock()
    assert running["status"] in ("Submitted", "Validating", "Scheduled", "InProgress")
    assert (done["status"], done["totalRecordCount"], done["successRecordCount"]) == ("Completed", 10, 10)
    assert done.keys() <= shape.members.keys()


@with_embeddings
def test_embeddings_of_a_job_made_elsewhere(bench):
    hook = hook_for(bench)
    hook.model = bench.service.embedding_model
    job = hook.create_job([f"ticket {n}" for n in range(10)], task="embedding")
    rows = execute(elsewhere(bench, LLMBatchResultsOperator, job.id))
    assert len({tuple(row["answer"]) for row in rows}) == 10
