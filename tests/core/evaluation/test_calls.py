"""`evaluate` and `airflow-llm evaluate`."""

import json
import signal
import threading

import pyarrow as pa
import pyarrow.csv
import pytest

from airflow_provider_llm import LLMError, Query, evaluate, forget, purge, run_table, spend
from airflow_provider_llm._cli.main import main
from airflow_provider_llm._core.output.sheets import write_sheet
from airflow_provider_llm._core.sources import SourceOptions, open_source
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm.testing import Reply
from tests.core.evaluation.conftest import CHEAP, LABELS, SLOPPY, Desk, labelled, respond

TWO = {"large": {}, "small": CHEAP}


def test_adding_a_variant_and_running_the_winner_buy_only_what_is_new(desk):
    rows = labelled(100)
    first = desk.evaluate(rows, sample=40, variants={"large": {}, "sloppy": SLOPPY}, min_accuracy=0.8)
    assert (first["rows"], first["sample"], first["best"], desk.bought) == (100, 40, "large", 80)
    assert first["variants"]["large"]["accuracy"] == 1 > first["variants"]["sloppy"]["accuracy"]

    again = desk.evaluate(iter(rows[::-1]), sample=40, variants={"small": CHEAP, "large": {}}, min_accuracy=0.8)
    assert (again["best"], again["model"], desk.bought) == ("small", "memory:small", 120)
    assert again["variants"]["large"]["cost_usd"] == 0
    assert again["variants"]["large"]["projected_cost_usd"] == first["variants"]["large"]["projected_cost_usd"]
    paid = sum(each["cost_usd"] for summary in (first, again) for each in summary["variants"].values())
    assert spend(work_dir=desk.bench.work_dir)["total_usd"] == pytest.approx(paid)

    receipt = run_table(**desk.job(rows, **CHEAP)).receipt
    assert (receipt["reused"], receipt["sent"]) == (40, 60)


def test_no_variant_borrows_and_identical_ones_pay_once(desk, caplog):
    run_table(**desk.job(labelled(10), model="memory:earlier"))
    variants = TWO | {"same": {}}
    summary = desk.evaluate(labelled(10), variants=variants, reuse="any", min_agreement=0.9, max_requests=20)
    assert [each["sent"] for each in summary["variants"].values()] == [10, 10, 0]
    assert (desk.bought, "reuse=" in caplog.text) == (30, False)


@pytest.mark.parametrize("order", [1, -1])
def test_a_variant_with_less_room_is_not_judged_on_longer_answers(desk, order):
    variants = dict([("roomy", {}), ("tight", {"max_tokens": 1})][::order])
    for _ in range(2):
        figures = desk.evaluate(labelled(6), variants=variants)["variants"]
        assert (figures["roomy"]["accuracy"], figures["tight"]["accuracy"], figures["tight"]["failed"]) == (1, 0, 6)


@pytest.mark.parametrize("mode", ["batch", "live"])
def test_failed_rows_are_wrong_and_fail_nothing(desk, mode):
    desk.service.respond = lambda call: Reply("No.", finish="refusal") if "miss" in call.prompt else respond(call)
    figures = desk.evaluate(labelled(6), variants={"a": {}, "b": SLOPPY}, mode=mode)["variants"]
    assert [(each["accuracy"], each["failed"]) for each in figures.values()] == [(1, 0), (0, 6)]


@pytest.mark.parametrize(("mode", "least"), [("auto", 100), ("live", 1), ("auto", 1000)])
def test_the_projection_is_what_the_full_run_pays(desk, mode, least):
    rows = [{"text": f"ticket {n} " + "word " * (n * n % 97), "label": LABELS[n % 3]} for n in range(150)] * 2
    job = {"mode": mode, "options": {"limits": {"min_records": least}}}
    projected = desk.evaluate(rows, sample=20, **job)["variants"]["default"]["projected_cost_usd"]
    assert desk.service.bill.batch == 0
    assert projected == pytest.approx(run_table(**desk.job(rows, reuse=False, **job)).receipt["cost_usd"], rel=0.03)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"variants": {"a": {}, "b": {"prompt": "{{ row.body }}"}}}, "Variant 'b'.*no column 'body'"),
        ({"variants": {"a": {}, "b": {"model": "nowhere:x"}}}, "Variant 'b'"),
        ({"variants": {"b": {"modell": "x"}}}, "Did you mean 'model'"),
        ({"variants": {"b": {"max_cost_usd": 1}}}, "holds for all variants"),
        ({"variants": ["a"]}, "variants must map"),
        ({"variants": TWO, "max_requests": 19}, "raise max_requests to 20"),
        ({"expected": "truth"}, "'truth'"),
        ({"expected": None, "min_accuracy": 0.9}, "min_accuracy needs expected"),
        ({"min_accuracy": 90}, "min_accuracy"),
        ({"sample": 0}, "sample"),
        ({"source": [{"text": "ticket 1", "label": ""}]}, "no labels"),
        ({"source": []}, "no rows"),
        ({"destination": "report.html"}, "named like a file"),
    ],
)
def test_bad_input_fails_before_anything_is_stored_or_sent(desk, changes, message):
    with pytest.raises(LLMError, match=message):
        desk.evaluate(**{"source": labelled(10)} | changes)
    assert (desk.service.jobs, desk.bought, desk.bench.work_dir.exists()) == ([], 0, False)


def test_one_budget_covers_all_variants_and_their_retry_rounds(desk):
    job = {"variants": {"a": {}, "b": {"model": "memory:other"}}}
    estimate = desk.evaluate(labelled(10), estimate_only=True, **job)["estimate"]
    assert (estimate["to_send"], desk.bench.work_dir.exists()) == (20, False)
    bound = estimate["max_cost_usd"]
    with pytest.raises(LLMError, match="together would cost"):
        desk.evaluate(labelled(10), max_cost_usd=estimate["expected_cost_usd"] * 0.99, **job)
    assert desk.bought == 0

    desk.service.respond = lambda call: "no label at all " * 3
    with pytest.raises(LLMError, match="No variant got any row right") as raised:
        desk.evaluate(labelled(10), max_cost_usd=bound * 1.01, max_rounds=9, **job)
    summary = raised.value.result.summary
    assert 20 <= desk.bought < 180
    assert sum(each["cost_usd"] for each in summary["variants"].values()) <= bound * 1.01


def test_a_failed_gate_writes_its_report_and_keeps_the_evaluation(desk):
    with pytest.raises(LLMError, match="No variant is shown") as raised:
        desk.evaluate(labelled(20), min_accuracy=0.9, destination=desk.folder / "out", **SLOPPY)
    evaluation = raised.value.result
    assert evaluation.summary == json.loads((desk.folder / "out/summary.json").read_text())
    assert (evaluation.summary["best"], evaluation.summary["model"]) == (None, None)
    assert all("50.0%" in shown for shown in (repr(evaluation), evaluation._repr_html_()))
    assert "50.0%" in (desk.folder / "out/report.html").read_text()


@pytest.mark.parametrize("kind", ["xlsx", "csv"])
def test_the_labelled_sheet_buys_nothing_again(desk, kind):
    shapes = ["ticket {}", "=ticket {}", "- ticket {}", " ticket {} \n", 'ticket {}, "é"\r\n_x000D_']
    rows = [{"text": shapes[n % 5].format(n), "answer": "mine", "n": n} for n in range(40)]
    job = {"variants": {"a": {}, "b": SLOPPY}, "sample": 20, "destination": desk.folder / "out", "output_format": kind}
    summary = desk.evaluate(rows, expected=None, **job)
    assert (summary["measure"], summary["sheet"]) == ("agreement", str(desk.folder / f"out/sample.{kind}"))
    with pytest.raises(LLMError, match="overlaps the source"):
        desk.evaluate(summary["sheet"], expected=None, **job)

    sheet = open_source(Location.local(summary["sheet"]), needed=(), scratch=desk.folder, options=SourceOptions())
    filled = [
        row | {"label": LABELS[int(row["n"]) % 3].upper()} for b in sheet.batches() for row in b.table.to_pylist()
    ]
    write_sheet(
        desk.folder / f"out/sample.{kind}", pa.Table.from_pylist(filled), "csv_exact" if kind == "csv" else kind
    )
    summary = desk.evaluate(summary["sheet"], expected=summary["sheet_expected"], **job)
    assert (summary["variants"]["a"]["accuracy"], summary["sample"], desk.bought) == (1, 20, 40)


def test_forget_and_purge_reach_the_rows(desk):
    def holders(text):
        return [file for file in desk.bench.work_dir.rglob("*") if file.is_file() and text in file.read_bytes()]

    rows = [row | {"text": row["text"] + f" secret{row['id']}."} for row in labelled(4)]
    query = Query("SELECT * FROM rows", tables={"rows": rows})
    desk.evaluate(query, variants={"a": {}, "b": SLOPPY}, subject_column="id")
    assert holders(b"secret2.")
    forget("2", work_dir=desk.bench.work_dir)
    assert (holders(b"secret2."), bool(holders(b"secret0."))) == ([], True)
    purge("0s", work_dir=desk.bench.work_dir)
    assert holders(b"secret") == []


def test_ctrl_c_leaves_the_jobs_for_the_same_call(desk):
    def interrupt():
        while len(desk.service.jobs) < 2 and not ended.wait(0.01):
            pass
        signal.raise_signal(signal.SIGINT)

    desk.service.hold()
    ended, job = (
        threading.Event(),
        desk.job(labelled(5), expected="label", variants=TWO | {"same": {}}, max_requests=10),
    )
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt, match="Still running"):
        evaluate(**job)
    desk.service.release()
    assert evaluate(**job).summary["variants"]["same"]["accuracy"] == 1
    assert (len(desk.service.jobs), desk.bought) == (2, 10)


def test_the_command_prints_a_table_or_the_summary(desk, capsys):
    pyarrow.csv.write_csv(pa.Table.from_pylist(labelled(12)), desk.folder / "in.csv")
    command = ["evaluate", str(desk.folder / "in.csv"), "--prompt", "{{ row.text }}", "--model", "memory:echo"]
    command += ["--expected", "Label", "--work-dir", str(desk.folder / "work"), "--choices", ",".join(LABELS)]
    command += ["--variants", json.dumps({"a": {}, "b": SLOPPY})]
    assert main(command) == 0
    assert "a (best)" in capsys.readouterr().out
    assert main([*command, "--json", "--min-accuracy", "0.99"]) == 1
    assert (json.loads(capsys.readouterr().out)["variants"]["b"]["accuracy"], desk.bought) == (0.5, 24)


def test_limit_and_split_apply_once_and_before_the_draw(desk):
    rows = [{"text": f"ticket {3 * n}\n\nticket {3 * n + 300}", "label": "billing"} for n in range(20)]
    summary = desk.evaluate(rows, source_options={"split": {"max_chars": 12}}, limit=10, sample=8)
    assert (summary["rows"], summary["variants"]["default"]["accuracy"], desk.bought) == (10, 1, 8)


@pytest.mark.slow
@pytest.mark.sweep
def test_attachments_are_found_beside_the_source_and_a_variant_has_its_own_connection(bedrock):
    desk = Desk(bedrock)
    (desk.folder / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(30))
    (desk.folder / "in.csv").write_text("text,photo,label\nticket 0,a.png,billing\n")
    variants = {
        "blind": {"conn_id": bedrock.conn_id},
        "seeing": {"file_columns": ["photo"], "conn_id": bedrock.conn_id},
    }
    figures = desk.evaluate(desk.folder / "in.csv", variants=variants)["variants"]
    assert [(each["failed"], each["sent"]) for each in figures.values()] == [(0, 1), (0, 1)]
