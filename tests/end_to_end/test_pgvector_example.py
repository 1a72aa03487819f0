import json
import re
from pathlib import Path

import psycopg
import pytest

from airflow_provider_llm.testing import OpenAIStandIn
from tests.core.sql.conftest import running_postgres
from tests.core.sql.nights import tally
from tests.documents import docx, pdf, text

EXAMPLE = Path(__file__).parents[2] / "dags_examples" / "pgvector_folder.py"


@pytest.mark.slow
def test_the_table_follows_the_folder_night_after_night(lone_scene, tmp_path):
    cluster, vectors = lone_scene.cluster, {}

    def night(**files):
        for name, content in files.items():
            file = tmp_path / name.replace("_", ".")
            file.write_bytes(content) if content else file.unlink()
        before, run = openai.bill.total, lone_scene.trigger("pgvector_folder")
        assert run.wait() == "success", run.task("embed").log()
        rows = db.execute("SELECT path, page, text, embedding::text FROM passages ORDER BY path, chunk").fetchall()
        for *_, words, vector in rows:  # each text keeps a vector of its own, wherever it moves
            assert len(json.loads(vectors.setdefault(words, vector))) == 256
            assert vectors[words] == vector
        assert len(set(vectors.values())) == len(vectors)
        table = [(Path(path).name, page, words) for path, page, words, _ in rows]
        return table, openai.bill.total - before, tally(run.task("embed").xcom())

    def pages(*words):
        return pdf(*map(text, words))

    with (
        running_postgres() as fields,
        psycopg.connect(host=fields["host"], port=fields["port"], user="tester", dbname="postgres") as db,
        OpenAIStandIn() as openai,
    ):
        db.autocommit = True
        db.execute(re.search(r"CREATE EXTENSION.*?\n    \);", EXAMPLE.read_text(), re.S)[0])
        cluster.add_connection("warehouse", {"conn_type": "postgres", **fields})
        if cluster.api.find("/connections/openai_default"):
            cluster.api.call("DELETE", "/connections/openai_default")
        cluster.add_connection("openai_default", openai.connection)
        cluster.add_variable("documents_uri", str(tmp_path))
        try:
            a = [("a.pdf", 1, "one"), ("a.pdf", 2, "two"), ("a.pdf", 3, "three")]
            first = night(a_pdf=pages("one", "two", "three"), b_docx=docx("memo"))
            assert first[:2] == ([*a, ("b.docx", None, "memo")], 4)

            a[1] = ("a.pdf", 2, "edited")
            added = night(a_pdf=pages("one", "edited", "three"), c_html=b"<p>news</p><script>x()</script>")
            assert added[:2] == ([*a, ("b.docx", None, "memo"), ("c.html", None, "news")], 2)

            left = [("a.pdf", 1, "edited"), ("a.pdf", 2, "three"), ("c.html", None, "news")]
            assert night(a_pdf=pages("edited", "three"), b_docx=None)[:2] == (left, 0)
            assert night() == (left, 0, {"unchanged": 3})
        finally:
            for path in ("/connections/warehouse", "/connections/openai_default", "/variables/documents_uri"):
                cluster.api.call("DELETE", path)
