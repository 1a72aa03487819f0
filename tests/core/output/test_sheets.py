# ruff: noqa: DTZ001
import json
import sys
import zipfile
from datetime import UTC, date, datetime
from decimal import Decimal
from xml.etree import ElementTree

import pyarrow as pa
import pytest
from airflow.providers.common.compat.sdk import AirflowFailException
from airflow.sdk import DAG
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from airflow_provider_llm import LLMBatchCreateOperator, LLMBatchResultsOperator, Query
from airflow_provider_llm._cli.main import main
from airflow_provider_llm._core.contract.errors import Interrupted
from airflow_provider_llm._core.output.sheets import write_sheet
from airflow_provider_llm._core.output.single_file import SingleFile
from airflow_provider_llm._core.output.sink import Delivery
from airflow_provider_llm._core.run.clock import Clock
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm.testing import OpenAIStandIn
from tests.core.output.sheet_records import read_sheet, records
from tests.harness import TaskInstance, run_task, tickets

RUNNING = ["=1+1", "+1+1", "-1+1", "@SUM(A1)", "\t=1", "\r=1", " =1+1", "\uff1d1+1", "\u00a0=1", "-1\n=2", "'=1"]
STILL = [
    "'a",
    "'-5",
    "007",
    "-5",
    "-1.5",
    "a=b",
    "",
    'a "b",\nc',
    "{=1+1}",
    "<r>x</r>",
    "mailto:a",
    "_x0041_",
    "a\0b",
    " a ",
]


class Verdict(BaseModel):
    category: str
    tags: list[str]


def written(file, values, output_format=None):
    write_sheet(file, pa.table({"=name": values, "n": [1] * len(values)}), output_format)
    return [row[0] for row in read_sheet(file)]


def test_csv_makes_harmless_only_what_a_spreadsheet_would_run(tmp_path):
    assert written(tmp_path / "a.csv", RUNNING + STILL) == [f"'{text}" for text in ["=name", *RUNNING]] + STILL


@pytest.mark.parametrize(("name", "output_format"), [("a.csv", "csv_exact"), ("a.xlsx", None)])
def test_text_is_kept_exactly(tmp_path, name, output_format):
    assert written(tmp_path / name, RUNNING + STILL, output_format) == ["=name", *RUNNING, *STILL]


PIECES = ["_", "x0041", "_x005F_", "\0", "\r", "\n", " ", "&", "&lt;", "<", "]]>", "é", "😀"]


@settings(max_examples=25)
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=6).map("".join), min_size=1))
def test_any_text_comes_back_from_a_workbook(tmp_path_factory, texts):
    file = tmp_path_factory.mktemp("book") / "a.xlsx"
    assert written(file, texts)[1:] == texts
    assert ElementTree.fromstring(zipfile.ZipFile(file).read("xl/worksheets/sheet1.xml")).tag.endswith("worksheet")


def test_each_cell_of_a_workbook_has_its_place_and_style(tmp_path):
    table = pa.table({"n": [10**15, None, 7], "day": [None, date(1899, 1, 2), date(2026, 1, 2)], "odd": ["\uffff"] * 3})
    write_sheet(tmp_path / "a.xlsx", [table[:0], table[:1], table[1:]])
    sheet, styles = (
        ElementTree.fromstring(zipfile.ZipFile(tmp_path / "a.xlsx").read(f"xl/{name}.xml"))
        for name in ("worksheets/sheet1", "styles")
    )
    codes = {"0": None, "1": "0"} | {f.get("numFmtId"): f.get("formatCode") for f in styles.iterfind(".//{*}numFmt")}
    formats = [codes[style.get("numFmtId")] for style in styles.find("{*}cellXfs")]
    cells = {c.get("r"): ("".join(c.itertext()), formats[int(c.get("s", 0))]) for c in sheet.iterfind(".//{*}c")}
    assert sheet.find("{*}dimension").get("ref") == "A1:C4"
    assert {place: cell for place, cell in cells.items() if place[1] != "1"} == {
        "A2": ("1000000000000000", None),
        "B3": ("1899-01-02", None),
        "A4": ("7", "0"),
        "B4": ("46024", "yyyy-mm-dd"),
        **dict.fromkeys(["C2", "C3", "C4"], ("_xFFFF_", None)),
    }


def test_a_workbook_has_no_formula_or_link(tmp_path):
    written(tmp_path / "a.xlsx", RUNNING + STILL)
    sheet = zipfile.ZipFile(tmp_path / "a.xlsx").read("xl/worksheets/sheet1.xml")
    assert b"<f" not in sheet
    assert b"hyperlink" not in sheet


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        (10**15 - 1, 10**15 - 1),
        (10**15 + 1, "1000000000000001"),
        (0.1 + 0.2, 0.1 + 0.2),
        (float("-inf"), "-inf"),
        (Decimal("-12.50"), -12.5),
        (Decimal("0.1234567890123456"), "0.1234567890123456"),
        (True, True),
        (date(2026, 1, 2), date(2026, 1, 2)),
        (date(1899, 1, 2), "1899-01-02"),
        (datetime(2026, 1, 2, 3, 4, 5), datetime(2026, 1, 2, 3, 4, 5)),
        (datetime(2026, 1, 2, 3, 4, 5, 6_000), datetime(2026, 1, 2, 3, 4, 5, 6_000)),
        (datetime(2026, 1, 2, 3, 4, 5, 6), "2026-01-02T03:04:05.000006"),
        (datetime(2026, 1, 2, tzinfo=UTC), "2026-01-02T00:00:00Z"),
        ({"a": [1]}, '{"a":[1]}'),
    ],
)
def test_a_cell_has_excels_type_only_where_that_keeps_the_value(tmp_path, value, cell):
    assert written(tmp_path / "a.xlsx", [value])[1] == cell


def test_text_too_long_for_a_cell_is_cut_and_counted(tmp_path, caplog):
    _, whole, *cut = written(tmp_path / "a.xlsx", ["a" * 32_767, "a" * 32_768, "😀" * 20_000])
    assert whole == "a" * 32_767
    assert [(text[-6:], len(text.encode("utf-16-le")) // 2) for text in cut] == [("…[cut]", 32_767), ("…[cut]", 32_766)]
    assert "2 values of '=name' were cut" in caplog.text


@pytest.mark.parametrize("extension", ["csv", "xlsx"])
def test_a_name_with_the_extension_is_one_file_with_a_column_for_each_field(memory, extension):
    memory.service.respond = lambda call: '{"category": "bug", "tags": ["a"]}' if "0" in call.prompt else "no"
    file = memory.destination / f"triage.{extension}"
    receipt = memory.run(tickets(2), destination=str(file), output_type=Verdict, max_failed_fraction=1)
    assert list(memory.destination.iterdir()) == [file]
    assert receipt["destination"] == str(file)
    assert [(row["answer__category"], row["answer__tags"], row["answer_status"]) for row in records(file)] == [
        ("bug", '["a"]', "ok"),
        ("", "", "invalid"),
    ]


@pytest.mark.parametrize(("name", "output_format"), [("a.csv", None), ("parts", "csv"), ("parts.csv/", "csv_exact")])
def test_the_receipt_is_the_next_tasks_source(memory, name, output_format):
    first = memory.run(tickets(2), destination=f"{memory.folder}/{name}", output_format=output_format)
    assert (memory.folder / name).is_file() == (output_format is None)
    memory.next_day()
    memory.run(first, prompt="{{ row.answer }}", output_column="second")
    assert memory.column("second") == ["echo: echo: ticket 0", "echo: echo: ticket 1"]


@pytest.mark.parametrize("way", ["receipt", "path", "query"])
@pytest.mark.parametrize("output_format", ["csv", "csv_exact"])
@pytest.mark.parametrize("name", ["a.csv", "parts"])
def test_our_own_csv_reads_back_unchanged(memory, name, output_format, way):
    texts, place = ["+44 20 7946", "''+44", *RUNNING, "'a", "'-5", "-5"], f"{memory.folder}/{name}"
    rows = [{"@text": text, "a\nb": "x"} for text in texts]
    receipt = memory.run(rows, prompt="<{{ row['@text'] }}", destination=place, output_format=output_format)
    source = {"receipt": receipt, "path": place, "query": Query("FROM t", tables={"t": receipt})}[way]
    memory.next_day()
    assert memory.run(source, prompt="<{{ row['@text'] }}", output_column="second")["sent"] == 0
    assert memory.column("@text") == texts


def test_the_apostrophes_of_another_csv_file_stay(memory):
    (file := memory.folder / "theirs.csv").write_text('"text"\n"\'+44"\n')
    memory.run(str(file))
    assert memory.column("text") == ["'+44"]


@pytest.mark.parametrize("name", ["a.xlsx", "parts"])
@pytest.mark.parametrize("value", ["a" * 40_000, "😀" * 17_000, ["a"] * 9_000, b"a" * 30_000], ids=type)
def test_a_value_that_a_cell_would_cut_is_refused_before_buying(memory, name, value):
    rows = [{"text": "a", "body": None}, {"text": "b", "body": value}]
    with pytest.raises(AirflowFailException, match="'body' is longer in row 2 than the 32,767"):
        memory.run(rows, destination=f"{memory.folder}/{name}", output_format="xlsx")
    assert not memory.service.bill.total


@pytest.mark.parametrize("name", ["a.xlsx", "parts"])
@pytest.mark.parametrize("output_type", [str, Verdict])
def test_a_row_whose_answer_was_cut_says_so(memory, name, output_type):
    memory.service.respond = lambda call: json.dumps({"category": "a" * 40_000 * ("1" in call.prompt), "tags": []})
    place = memory.folder / name
    job = {"output_format": "xlsx", "output_type": output_type, "max_tokens": 20_000, "max_failed_fraction": 1}
    memory.run(tickets(2), destination=str(place), **job)
    whole, cut = records(place if place.is_file() else place / "answers-000000.xlsx")
    assert (whole["answer_status"], cut["answer_status"], cut["answer_raw"][-6:]) == ("ok", "invalid", "…[cut]")
    assert "so it was cut" in cut["answer_error"]


def test_a_folder_changes_its_format_and_keeps_it_under_any_name(memory):
    folder = memory.folder / "parts.csv"
    memory.run(tickets(1), destination=f"{folder}/", output_format="xlsx")
    assert len(records(folder / "answers-000000.xlsx")) == 1
    memory.next_day()
    memory.run(tickets(1), destination=str(folder))
    assert [file.name for file in folder.glob("answers*")] == ["answers-000000.parquet"]


@pytest.mark.parametrize("extension", ["csv", "xlsx"])
def test_no_rows_give_a_header(memory, extension):
    file = memory.folder / f"a.{extension}"
    memory.run(pa.table({"text": pa.array([], pa.string())}), destination=str(file))
    assert [row[:3] for row in read_sheet(file)] == [["text", "answer", "answer_status"]]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"destination": "in/a.csv"}, "overlaps the source"),
        ({"destination": "in/b.xlsx", "source": "in"}, "overlaps the source"),
        ({"destination": "link.csv"}, "overlaps the source"),
        ({"destination": "in/a.csv/b.csv", "source": tickets(1)}, "cannot be written"),
        ({"destination": "b.csv", "output_format": "xlsx"}, "ends in .csv"),
        ({"destination": "b.csv", "output_type": Verdict}, "'Answer__Tags', like a field"),
        ({"destination": "b.xlsx"}, "2 rows, and an Excel sheet holds 1"),
        ({"destination": "b.xlsx", "limit": 1}, "11 columns"),
    ],
)
def test_what_cannot_be_written_is_refused_before_buying(memory, monkeypatch, changes, words):
    monkeypatch.chdir(memory.folder)
    monkeypatch.setattr("airflow_provider_llm._core.output.sheets.SHEET_ROWS", 2)
    monkeypatch.setattr("airflow_provider_llm._core.output.sheets.SHEET_COLUMNS", 10)
    (memory.folder / "in").mkdir()
    (memory.folder / "in/a.csv").write_text("text,Answer__Tags\na,1\nb,2\n")
    (memory.folder / "link.csv").symlink_to("in/a.csv")
    with pytest.raises(AirflowFailException, match=words):
        memory.run(**{"source": "in/a.csv", **changes})
    assert not memory.service.bill.total


def test_a_missing_extra_is_named_before_buying(memory, monkeypatch):
    monkeypatch.setitem(sys.modules, "xlsxwriter", None)
    with pytest.raises(AirflowFailException, match=r"\[excel\]"):
        memory.run(tickets(1), output_format="xlsx")
    assert not memory.service.bill.total


@pytest.mark.parametrize("remote", [False, True])
def test_a_try_that_is_superseded_during_its_upload_leaves_the_file_alone(tmp_path, remote):
    import fsspec

    folder = Location(fsspec.filesystem("memory"), str(tmp_path)) if remote else Location.local(tmp_path / "out")
    sink = SingleFile(folder / "a.csv", "a.csv", "csv")

    def publish(answer, require_current):
        parts = [sink.build(n, pa.table({"answer": [answer]}), "answer", tmp_path) for n in range(2)]
        sink.publish(Delivery(parts, tmp_path, {}, Clock(), require_current))

    def superseded_once_uploaded():
        if len(folder.files()) > 1:
            raise Interrupted("newer")

    publish("new", lambda: None)
    with pytest.raises(Interrupted):
        publish("old", superseded_once_uploaded)
    assert [(file.name, file.read()) for file in folder.files()] == [("a.csv", b'"answer"\n"new"\n"new"\n')]


def test_mapped_instances_cannot_share_a_file(memory):
    task = memory.task(tickets(1), destination=str(memory.folder / "a.csv"))
    run_task(task, TaskInstance("triage", map_index=0))
    with pytest.raises(AirflowFailException, match=r"a-\{\{ ti.map_index \}\}.csv"):
        run_task(task, TaskInstance("triage", map_index=1))


def test_the_results_task_writes_a_file_but_not_over_the_source(memory):
    source = memory.folder / "2026-01-01.csv"
    source.write_text("text\nhello\n")
    with DAG("steps"):
        create = LLMBatchCreateOperator(**memory.arguments(f"{memory.folder}/{{{{ ds }}}}.csv", mode="live"))
        over = LLMBatchResultsOperator(task_id="over", job={}, destination=str(source))
        beside = LLMBatchResultsOperator(task_id="beside", job={}, destination=str(memory.folder / "a.xlsx"))
    template = create.source
    over.job = beside.job = run_task(lambda: create)
    create.source = template
    with pytest.raises(AirflowFailException, match="overlaps the source"):
        run_task(lambda: over)
    run_task(lambda: beside)
    assert records(memory.folder / "a.xlsx")[0]["answer"] == "echo: hello"


def test_the_create_task_refuses_what_its_results_task_could_not_write(memory, monkeypatch):
    monkeypatch.setattr("airflow_provider_llm._core.output.sheets.SHEET_ROWS", 2)
    with DAG("steps"):
        create = LLMBatchCreateOperator(**memory.arguments(tickets(2)))
        LLMBatchResultsOperator(task_id="results", job=create.output, destination=f"{memory.folder}/{{{{ ds }}}}.xlsx")
    with pytest.raises(AirflowFailException, match="an Excel sheet holds"):
        run_task(lambda: create)
    assert not memory.service.bill.total


def test_a_workbooks_receipt_gives_its_text_back(memory):
    first = memory.run([{"text": "=1+1", "code": "007"}], destination=str(memory.folder / "a.xlsx"))
    memory.next_day()
    memory.run(first, prompt="{{ row.code }} {{ row.answer }}", output_column="second")
    assert memory.column("second") == ["echo: 007 echo: =1+1"]


def test_the_command_line_writes_a_workbook(tmp_path, monkeypatch, capsys):
    (tmp_path / "a.csv").write_text("text\n007\n")
    with OpenAIStandIn() as service:
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("OPENAI_BASE_URL", service.connection["host"])
        monkeypatch.setenv("OPENAI_API_KEY", service.connection["password"])
        flags = f"--model {service.model} --mode live --destination a.xlsx --work-dir work --json"
        main(["run", "a.csv", "--prompt", "{{ row.text }}", *flags.split()])
    assert json.loads(capsys.readouterr().out)["rows"] == 1
    assert [(row["text"], row["answer"]) for row in records(tmp_path / "a.xlsx")] == [("007", "echo: 007")]


@pytest.mark.slow
@pytest.mark.sweep
def test_a_file_in_s3_is_one_object_and_can_be_read_again(bedrock):
    bucket = bedrock.service.bucket
    receipt = bedrock.run(tickets(1), destination=f"s3://{bucket}/reports/a.csv", mode="live")
    listed = bedrock.service.s3.list_objects_v2(Bucket=bucket, Prefix="reports")["Contents"]
    assert [entry["Key"] for entry in listed] == ["reports/a.csv"]
    bedrock.next_day()
    bedrock.run(receipt, output_column="second", mode="live")
    assert bedrock.column("answer") == ["echo: ticket 0"]
