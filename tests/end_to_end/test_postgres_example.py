import json

import psycopg
import pytest

from airflow_provider_llm.testing import OpenAIStandIn
from tests.core.sql.conftest import running_postgres
from tests.core.sql.nights import tally

ANSWER = json.dumps({"category": "billing", "urgent": False, "summary": "A summary"})


@pytest.mark.slow
def test_editing_ten_tickets_reads_buys_and_rewrites_ten_rows(lone_scene):
    cluster = lone_scene.cluster

    def night():
        run = lone_scene.trigger("postgres_nightly")
        assert run.wait() == "success", run.task("triage").log()
        # A row's xmin changes whenever it is written.
        rows = db.execute("SELECT id, xmin::text, answer_cost_usd, answer__category FROM triage").fetchall()
        return set(rows), run.task("triage")

    with (
        running_postgres() as fields,
        psycopg.connect(host=fields["host"], port=fields["port"], user="tester", dbname="postgres") as db,
        OpenAIStandIn(lambda call: ANSWER) as openai,
    ):
        db.autocommit = True
        db.execute("CREATE TABLE tickets (id int PRIMARY KEY, text text, updated_at timestamptz)")
        db.execute("INSERT INTO tickets SELECT n, 'ticket ' || n, now() FROM generate_series(1, 200) AS n")
        cluster.add_connection("warehouse", {"conn_type": "postgres", **fields})
        if cluster.api.find("/connections/openai_default"):
            cluster.api.call("DELETE", "/connections/openai_default")
        cluster.add_connection("openai_default", openai.connection)
        try:
            first, _ = night()
            assert (len(first), openai.bill.total) == (200, 200)
            assert all(cost > 0 and category == "billing" for _, _, cost, category in first)

            db.execute("UPDATE tickets SET text = text || ', edited', updated_at = now() WHERE id <= 10")
            second, task = night()
            assert (sorted(row[0] for row in second - first), openai.bill.total) == (list(range(1, 11)), 210)
            assert tally(task.xcom()) == {"rows": 10, "rewritten": 10, "unchanged": 190}

            db.execute("DELETE FROM tickets WHERE id > 150")
            third, task = night()
            assert (third, openai.bill.total) == ({row for row in second if row[0] <= 150}, 210)
            assert tally(task.xcom()) == {"unchanged": 150, "deleted": 50}
        finally:
            for name in ("warehouse", "openai_default"):
                cluster.api.call("DELETE", f"/connections/{name}")
