"""What the first release stored and misjudged is read rightly, at no cost."""

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_provider_llm.testing import Reply
from tests.frozen import version_1
from tests.frozen.make_sample import as_on_aws
from tests.harness import Triage

BILLING = '{"category": "billing", "urgent": false}'
LABELS = {
    "case": BILLING.replace("billing", "Billing"),
    "braces": f"For {{ticket}}: {BILLING}",
    "draft": BILLING.replace("billing", "shipping") + "</think>" + BILLING,
}
TEXTS = {"opened": "It could be {a}.\n</think>\n\nbilling", "fault": "billing", "no reason": "billing"}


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


def test_misjudged_answers_are_read_again_and_only_a_fault_is_bought_again(bedrock, monkeypatch):
    as_on_aws(monkeypatch)
    bedrock.service.respond = lambda call: Reply((LABELS | TEXTS)[call.prompt])
    texts, labels = ([{"text": text} for text in replies] for replies in (TEXTS, LABELS))
    settings = {"mode": "live", "max_failed_fraction": 1, "max_rounds": 1}
    version_1("misjudged", bedrock.work_dir)
    stored = [pq.read_table(file)["status"].to_pylist() for file in bedrock.work_dir.glob("answers/**/*.parquet")]
    assert ["invalid"] * 3 in stored
    store_as_unknown_finish(bedrock.work_dir, {1: "MALFORMED_RESPONSE", 2: None})

    bedrock.run(labels, output_type=Triage, **settings)
    assert bedrock.column("answer") == [{"category": "billing", "urgent": False}] * 3
    assert bedrock.column("answer_raw") == list(LABELS.values())
    bedrock.next_day()
    bedrock.run(texts, **settings)
    assert bedrock.column("answer") == ["billing", "billing", None]
    assert dict(bedrock.service.bill.answers) == {"fault": 1}
