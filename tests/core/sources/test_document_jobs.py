"""Whole jobs over a folder of documents."""

import json

import pytest

from airflow_provider_llm import SQLTable, forget, run_table
from airflow_provider_llm._core.sources.files import documents
from airflow_provider_llm.testing import OpenAIStandIn
from tests.documents import SCAN, docx, pdf, text


@pytest.fixture
def run(tmp_path, monkeypatch):
    with OpenAIStandIn(lambda call: "fine") as service:
        monkeypatch.setenv("OPENAI_BASE_URL", service.url + "/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "testing")

        def run(**more):
            options = {"format": "documents", "split": {"max_chars": 100}}
            job = {"prompt": "{{ row.text }}", "model": service.model, "mode": "live", "max_failed_fraction": 1}
            table = run_table(tmp_path / "d", source_options=options, work_dir=tmp_path / "work", **job, **more)
            return table.to_arrow().to_pylist()

        yield run


@pytest.mark.parametrize("more", [{}, {"group": {"by": "path", "prompt": "Sum up"}}], ids=["rows", "groups"])
def test_the_log_names_a_library_whose_new_version_buys_a_text_again(put, run, monkeypatch, caplog, more):
    def warnings_with(version, read_as):
        monkeypatch.setattr(documents, "version", lambda name: version if name == "firecrawl-anydoc" else "1")
        monkeypatch.setattr(documents._Worker, "run", lambda _, order: reply(order, read_as))
        caplog.clear()
        run(**more)
        return [message.partition(".")[0] for message in caplog.messages if "is bought again" in message]

    def reply(order, read_as):
        with open(order["result"], "w") as result:
            result.write(f'{{"pages": ["{read_as}"]}}')

    put("d/a.docx", docx("Terms"))
    assert warnings_with("1", "Terms") == warnings_with("2", "Terms") == []
    assert warnings_with("3", "# Terms") == ["Changed since the last run: the version of firecrawl-anydoc"]


def test_a_night_with_no_changed_file_has_no_subject_and_hides_none(put, run, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_DB", json.dumps({"conn_type": "sqlite", "host": str(tmp_path / "a.db")}))
    job = {"destination": SQLTable("t", conn_id="db", key=["path", "chunk"]), "subject_column": "path"}
    put("d/a.txt", "Terms")
    (row,) = run(incremental=True, **job)
    assert run(incremental=True, **job) == []
    assert forget([row["path"]], work_dir=tmp_path / "work")["complete"]
    assert [row["answer_reused"] for row in run()] == [False]


def test_a_document_with_a_scanned_page_gets_no_answer_of_its_own(put, run):
    put("d/a.docx", docx("Whole"))
    put("d/b.pdf", pdf(text("Part"), SCAN))
    whole, part = run(group={"by": "path", "prompt": "Sum up"})
    assert (whole["answer"], part["answer_status"]) == ("fine", "error")
    assert "page 2 is a scan" in part["answer_error"]
