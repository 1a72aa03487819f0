"""Whole jobs over a folder of documents."""

import pytest

from airflow_provider_llm import run_table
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


def test_a_document_with_a_scanned_page_gets_no_answer_of_its_own(put, run):
    put("d/a.docx", docx("Whole"))
    put("d/b.pdf", pdf(text("Part"), SCAN))
    whole, part = run(group={"by": "path", "prompt": "Sum up"})
    assert (whole["answer"], part["answer_status"]) == ("fine", "error")
    assert "page 2 is a scan" in part["answer_error"]
