"""What the first release stored and misjudged is read rightly, at no cost."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_llm.testing import OpenAIStandIn, Reply
from tests.harness import Bench, Triage, read_output
from tests.released import Release

pytestmark = [pytest.mark.slow, pytest.mark.sweep]

BILLING = '{"category": "billing", "urgent": false}'
LABELS = {
    "case": BILLING.replace("billing", "Billing"),
    "braces": f"For {{ticket}}: {BILLING}",
    "draft": BILLING.replace("billing", "shipping") + "</think>" + BILLING,
}
TEXTS = {"opened": "It could be {a}.\n</think>\n\nbilling", "fault": "billing", "no reason": "billing"}
RELEASED = """
from airflow_provider_llm import LLMTableOperator
from tests.harness import TaskInstance, Triage, run_task
run_task(lambda: LLMTableOperator(**given["texts"]))
labels = lambda: LLMTableOperator(**given["labels"], output_type=Triage)
run_task(labels, TaskInstance("triage", run_id="labels"))
"""


def store_as_unknown_finish(work_dir, reasons):
    """The stand-in has no such finish reasons, so this writes what the release made of them."""
    for file in work_dir.rglob("*.parquet"):
        table = pq.read_table(file)
        if "error_code" not in table.column_names:
            continue
        rows = table.to_pylist()
        for row in rows:
            if row["status"] == "ok" and row["row"] in reasons:
                error = f"The service does not say that the model finished (reason: {reasons[row['row']]})."
                row.update(status="truncated", error_code="unknown_finish", error=error)
        pq.write_table(pa.Table.from_pylist(rows, table.schema), file)


def test_misjudged_answers_are_read_again_and_only_a_fault_is_bought_again(tmp_path, monkeypatch):
    with OpenAIStandIn() as service:
        service.respond = lambda call: Reply((LABELS | TEXTS)[call.prompt])
        bench = Bench(service, tmp_path, monkeypatch)
        texts, labels = ([{"text": text} for text in replies] for replies in (TEXTS, LABELS))
        settings = {"mode": "live", "max_failed_fraction": 1, "max_rounds": 1}
        given = {
            name: bench.arguments(rows, destination=str(tmp_path / name), **settings)
            for name, rows in (("texts", texts), ("labels", labels))
        }
        Release(tmp_path / "release").run(RELEASED, **given)
        assert read_output(tmp_path / "labels")["answer_status"].to_pylist() == ["invalid"] * 3
        store_as_unknown_finish(bench.work_dir, {1: "MALFORMED_RESPONSE", 2: None})

        bench.next_day()
        bench.run(labels, output_type=Triage, **settings)
        assert bench.column("answer") == [{"category": "billing", "urgent": False}] * 3
        assert bench.column("answer_raw") == list(LABELS.values())
        bench.next_day()
        bench.run(texts, **settings)
        assert bench.column("answer") == ["billing", "billing", None]
        assert dict(service.bill.answers) == dict.fromkeys(LABELS | TEXTS, 1) | {"fault": 2}
