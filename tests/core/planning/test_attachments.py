import pytest
from airflow.providers.common.compat.sdk import AirflowFailException

from tests.contract.samples import PDF, PNG


def test_a_files_content_is_part_of_the_key_and_its_path_is_not(bedrock):
    source = bedrock.folder / "in" / "scans.csv"
    source.parent.mkdir()
    sent = []
    for name, content in [("a.png", PNG), ("b.png", PNG), ("b.png", PNG + b"!")]:
        (source.parent / name).write_bytes(content)
        source.write_text(f"Scan,id\n{name},1\n")
        sent.append(bedrock.run(str(source), prompt="Describe it.", file_columns=["scan"])["sent"])
    assert sent == [1, 0, 1]
    assert bedrock.column("Scan") == ["b.png"]


def test_a_bad_file_fails_its_own_row(bedrock):
    (bedrock.folder / "notes.txt").write_text("plain")
    (bedrock.folder / "a.pdf").write_bytes(PDF)
    paths = [str(bedrock.folder / name) for name in ("a.pdf", "absent.png", "notes.txt", ".")]
    rows = [{"text": "Read it.", "scan": path} for path in [*paths, None]]
    bedrock.run(rows, file_columns=["scan"], max_failed_fraction=1)
    assert bedrock.column("answer_status") == ["ok", "error", "error", "error", "skipped"]


def test_a_path_in_another_column_is_only_text(bedrock):
    (bedrock.folder / "a.png").write_bytes(PNG)
    bedrock.run([str(bedrock.folder / "a.png")], prompt=lambda row: [row.text])
    assert bedrock.service.calls[0].attachments == []


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"model": "bedrock:meta.llama3-8b-instruct-v1:0", "options": {"invocation_type": "InvokeModel"}},
            "no attachments",
        ),
        ({"model": "bedrock:amazon.titan-embed-text-v2:0", "task": "embedding"}, "plain text"),
        ({"model": "local:"}, "no attachments"),
        ({"prompt": "{{ row.photo }}", "file_columns": []}, "file_columns"),
    ],
)
def test_a_model_that_takes_no_attachments_refuses_before_upload(bedrock, changes, cause):
    arguments = bedrock.task([{"text": "a", "photo": PNG}], **{"file_columns": ["photo"], **changes})()
    if changes.get("model") == "local:":
        arguments.options = None
    from tests.harness import run_task

    with pytest.raises(AirflowFailException, match=cause):
        run_task(lambda: arguments)
    assert not bedrock.service.operations
