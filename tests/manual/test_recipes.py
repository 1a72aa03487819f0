"""Each recipe runs as it is printed, with a folder in place of its bucket."""

import json
import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pytest
from airflow.sdk.definitions._internal.contextmanager import DagContext

from airflow_provider_llm import spend
from airflow_provider_llm.testing import OpenAIStandIn, Reply
from tests.core.sql.conftest import heavy, postgres, postgres_server, sqlite  # noqa: F401
from tests.documents import docx, pdf, text
from tests.end_to_end.cluster import Cluster
from tests.harness import TaskInstance, execute, read_output, run_task
from tests.manual.pages import blocks, section

BILLING = '{"category": "billing", "urgent": false}'


def recipe(heading, language="python"):
    (code,) = blocks(section("docs/recipes.md", heading), language)
    return code


class Reader:
    """Someone who has copied a recipe, and runs it night after night."""

    def __init__(self, lake, openai):
        self.lake, self.openai, self.nights = lake, openai, 0

    def code(self, heading):
        return recipe(heading).replace("s3://lake", str(self.lake))

    def task(self, heading):
        exec(compile(self.code(heading), "<recipe>", "exec", dont_inherit=True), {"__name__": "recipe"})
        ((dag, _),) = DagContext.autoregistered_dags
        DagContext.autoregistered_dags.clear()
        (task,) = dag.tasks
        task.poll_interval = 0.02
        return task

    def run(self, heading, **context):
        self.nights += 1
        return run_task(lambda: self.task(heading), TaskInstance("task", run_id=str(self.nights)), **context)

    def put(self, name, content):
        file = self.lake / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else "\n".join(map(json.dumps, content)).encode())

    def rows(self, folder):
        return read_output(self.lake / folder).to_pylist()


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.setattr(DagContext, "current_autoregister_module_name", __name__)
    monkeypatch.setattr(DagContext, "autoregistered_dags", set())
    monkeypatch.setenv("AIRFLOW__LLM__WORK_DIR", str(tmp_path / "work"))
    with OpenAIStandIn() as openai:
        monkeypatch.setenv("AIRFLOW_CONN_OPENAI_DEFAULT", json.dumps(openai.connection))
        yield Reader(tmp_path / "lake", openai)


@pytest.fixture
def warehouse(request, monkeypatch):
    db = request.getfixturevalue(getattr(request, "param", "sqlite"))
    monkeypatch.setenv("AIRFLOW_CONN_WAREHOUSE", json.dumps(db.fields))
    return db


@pytest.fixture
def tickets(warehouse):
    warehouse.run(
        "CREATE TABLE tickets (id integer, text text, updated_at text)",
        "INSERT INTO tickets VALUES (1, 'charge', 'mon'), (2, 'parcel', 'mon'), (3, 'refund', 'mon')",
    )
    return warehouse


def test_the_nightly_table_follows_its_tickets(reader, tickets):
    reader.openai.respond = lambda call: BILLING.replace("billing", "technical") if "crash" in call.prompt else BILLING
    assert reader.run("A nightly table")["added"] == 3
    tickets.run(
        "UPDATE tickets SET text = 'crash', updated_at = 'tue' WHERE id = 2",
        "DELETE FROM tickets WHERE id = 3",
        "INSERT INTO tickets VALUES (4, 'invoice', 'tue')",
    )
    assert reader.run("A nightly table")["rows"] == 2
    table = tickets.run("SELECT id, answer__category, answer__urgent FROM triage ORDER BY id")
    assert table == [(1, "billing", False), (2, "technical", False), (4, "billing", False)]
    assert reader.openai.bill.total == 5


@heavy
@pytest.mark.parametrize("warehouse", ["postgres"], indirect=True)
def test_the_vectors_follow_their_documents(reader, warehouse):
    warehouse.run(recipe("Documents to pgvector", "sql"))
    reader.put("manuals/a.pdf", pdf(text("one"), text("two")))
    reader.put("manuals/b.docx", docx("memo"))
    assert reader.run("Documents to pgvector")["added"] == 3
    reader.put("manuals/a.pdf", pdf(text("one"), text("edited")))
    (reader.lake / "manuals/b.docx").unlink()
    reader.run("Documents to pgvector")
    rows = warehouse.run("SELECT path, page, text, vector_dims(embedding) FROM passages ORDER BY chunk")
    assert [(Path(path).name, *rest) for path, *rest in rows] == [("a.pdf", 1, "one", 256), ("a.pdf", 2, "edited", 256)]
    assert reader.openai.bill.total == 4


@heavy
def test_invoices_are_repaired_until_they_add_up_and_quote_their_text(reader):
    def respond(call):
        number = int(re.search(r"Invoice (\d)", call.prompt)[1])
        total = "9.00" if number == 0 or (number == 1 and "add up to 12.50" not in (call.feedback or "")) else "12.50"
        quote = "Gold" if number == 2 and "'Gold' is not in" not in (call.feedback or "") else "Bolts 12.50"
        return json.dumps({"lines": [{"item": "Bolts", "amount": "12.50", "quote": quote}], "total": total})

    reader.openai.respond = respond
    for number in range(10):
        reader.put(f"invoices/2026-01-01/{number}.pdf", pdf(text(f"Invoice {number}", "Bolts 12.50")))
    reader.run("Line items with a rule and checked quotes")
    hopeless, *others = reader.rows("line_items/2026-01-01")
    line = {"item": "Bolts", "amount": Decimal("12.50"), "quote": "Bolts 12.50"}
    assert [row["answer"] for row in others] == [{"lines": [line], "total": Decimal("12.50")}] * 9
    assert hopeless["answer_status"] == "invalid"
    assert "The lines add up to 12.50, but the total is 9.00." in hopeless["answer_error"]
    assert reader.openai.bill.total == 14


@pytest.mark.parametrize("late", [False, True])
def test_the_dear_model_gets_only_the_hard_rows_and_a_late_job_is_left(reader, late):
    def respond(call):
        if "rude" in call.prompt and "mini" in call.model:
            return Reply("No.", finish="refusal")
        return json.dumps({"category": "billing", "sure": "vague" not in call.prompt})

    def task(**changes):
        built = reader.task("A cheap model before a dear one, due by morning")
        vars(built).update(changes)
        return built

    reader.openai.respond = respond
    now = datetime.now(UTC)
    day = str(now.date() + timedelta(days=1))
    reader.put(f"tickets/{day}/a.jsonl", [{"text": words} for words in ("plain", "vague", "rude", "clear")])
    if late:  # the test cannot wait for five o'clock, so it moves that time into the past
        reader.openai.hold(answered=1)
        execute(task, ds=day)
        run_task(lambda: task(batch_until=now.isoformat()), ds=day)
    else:
        run_task(task, ds=day)
    rows = reader.rows(f"triage/{day}")
    assert {row["answer_status"] for row in rows} == {"ok"}
    assert ["mini" in row["answer_model"] for row in rows] == [True, False, False, True]
    assert (reader.openai.bill.batch, reader.openai.bill.live) == ((1, 5) if late else (6, 0))


@pytest.mark.slow
def test_the_backfill_waits_for_approval_and_its_days_share_a_budget(reader, tmp_path):
    code = reader.code("A backfill under one budget, with a person's approval").replace("range(1, 32)", "range(1, 3)")
    (tmp_path / "backfill.py").write_text(code)
    for day in ("2026-01-01", "2026-01-02"):
        reader.put(f"tickets/{day}/a.jsonl", [{"text": day}, {"text": "each day"}])
    environment = {"AIRFLOW__LLM__WORK_DIR": str(tmp_path / "work")}
    with Cluster(tmp_path / "airflow", [tmp_path / "backfill.py"], environment=environment) as cluster:
        cluster.add_connection("openai_default", reader.openai.connection)
        run = cluster.trigger("backfill")
        question = f"{run.path}/taskInstances/approve/-1/hitlDetails"
        cluster.wait(lambda: cluster.api.find(question), "the question")
        assert cluster.api.find(question)["body"] == "3 requests should cost $0.00."
        assert reader.openai.bill.total == 0
        cluster.api.call("PATCH", question, json={"chosen_options": ["Approve"]})
        assert run.wait() == "success"
    assert [row["answer"][-8:] for row in reader.rows("summaries/2026-01-02")] == ["26-01-02", "each day"]
    assert reader.openai.bill.total == 3
    report = spend(work_dir=str(tmp_path / "work"))
    (budget,) = report["budgets"]
    assert (budget["name"], budget["usd"], budget["reserved_usd"]) == ("january", 200, 0)
    assert budget["spent_usd"] == pytest.approx(report["total_usd"])
    assert budget["spent_usd"] > 0


@heavy
def test_a_reviewed_answer_stays_and_serves_as_a_label(reader, tickets):
    reader.openai.respond = lambda call: BILLING
    reader.run("A nightly table")
    tickets.run(recipe("Reviewing answers", "sql"), "UPDATE triage SET answer_status = 'reviewed' WHERE id = 1")
    tickets.run("UPDATE tickets SET text = 'lost parcel', updated_at = 'tue' WHERE id = 2")
    assert reader.run("A nightly table")["sent"] == 0
    assert tickets.run("SELECT answer__category, answer_status FROM triage WHERE id = 2") == [("shipping", "reviewed")]

    reader.openai.respond = lambda call: (
        "shipping" if "parcel" in call.prompt and "mini" not in call.model else "billing"
    )
    summary = reader.run("Reviewing answers")
    assert {name: found["accuracy"] for name, found in summary["variants"].items()} == {"small": 0.5, "large": 1}
    assert (summary["sample"], summary["best"]) == (2, "large")


@heavy
def test_each_product_gets_its_themes_and_a_new_review_buys_little(reader):
    def respond(call):
        themes = sorted(set(re.findall(r"leaks|noisy|rusts", call.prompt)))
        return json.dumps({"summary": "Poor.", "themes": themes}) if call.schema else " ".join(themes)

    reader.openai.respond = respond
    reviews = [{"product": "kettle", "stars": 1, "text": f"{number} leaks" + " a lot" * 300} for number in range(120)]
    reader.put("reviews/a.jsonl", [*reviews, {"product": "fan", "stars": 2, "text": "noisy"}])
    first = reader.run("Summaries and themes")
    reader.put("reviews/b.jsonl", [{"product": "kettle", "stars": 2, "text": "rusts"}])
    assert reader.run("Summaries and themes")["sent"] <= 3 < first["sent"] / 2
    found = {row["product"]: (row["rows"], row["answer"]["themes"]) for row in reader.rows("themes")}
    assert found == {"fan": (1, ["noisy"]), "kettle": (121, ["leaks", "rusts"])}


@heavy
def test_a_payment_is_matched_only_to_a_supplier_that_was_offered(reader, warehouse):
    def respond(call):
        if "is ACME LTD?" in call.prompt:
            return json.dumps({"answer": 1 if "7 is not one of" in (call.feedback or "") else 7})
        return json.dumps({"answer": None})

    reader.openai.respond = respond
    names = ["Acme Limited", "Acme Tools", "Acorn Ltd", "Alma Ltd", "Apex Ltd", "Globex", "Zyx"]
    warehouse.run(
        "CREATE TABLE suppliers (id integer, name text)",
        "INSERT INTO suppliers VALUES " + ", ".join(map(str, enumerate(names, 1))),
        "CREATE TABLE payments (id integer, payee text)",
        "INSERT INTO payments VALUES (10, 'ACME LTD'), (11, 'Cash'), (12, NULL)",
    )
    reader.run("Matching two tables")
    matches = warehouse.run("SELECT id, supplier, supplier_status FROM matches ORDER BY id")
    assert matches == [(10, 1, "ok"), (11, None, "ok"), (12, None, "skipped")]
    assert reader.run("Matching two tables")["unchanged"] == 3
    assert reader.openai.bill.total == 3
