"""With reuse="any", a change of model, parameters or schema keeps the answers that are stored."""

import json
import logging
import os
import shutil
import time
from datetime import timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel, Field, create_model, field_validator

from airflow_provider_llm import LLMTableOperator, purge, run_table
from airflow_provider_llm._cli.main import main
from airflow_provider_llm._core.cache.store import Cache
from airflow_provider_llm._core.maintenance.inventory import caches
from airflow_provider_llm._core.migrations.work_dir import migrate
from airflow_provider_llm._core.run import earlier_caches
from airflow_provider_llm._core.run.clock import Clock
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm.testing import Reply
from tests.frozen import backdate, version_1
from tests.harness import execute

OLD, MIDDLE, NEW = "memory:old", "memory:middle", "memory:new"
ANY = {"model": NEW, "reuse": "any"}


class Verdict(BaseModel):
    urgent: bool


class Ruling(BaseModel):
    urgent: bool


class Alarm(BaseModel):
    urgent: bool

    @field_validator("urgent")
    @classmethod
    def is_set(cls, urgent):
        assert urgent
        return urgent


def day(bench, rows, **changes):
    bench.next_day()
    return bench.run(rows, **changes)


def later(monkeypatch, seconds):
    monkeypatch.setattr(Clock, "now", lambda self: time.time() + seconds)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def files_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_only_the_rest_is_sent_and_each_row_names_who_answered(memory):
    day(memory, ["a", "b"], model=OLD)
    receipt = day(memory, ["a", "c", "b", "a"], **ANY, max_requests=1)
    assert (receipt["sent"], receipt["reused"], memory.billed_twice()) == (1, 3, 0)
    assert memory.column("answer") == ["echo: a", "echo: c", "echo: b", "echo: a"]
    assert memory.column("answer_model") == ["old", "new", "old", "old"]
    assert [cost > 0 for cost in memory.column("answer_cost_usd")] == [False, True, False, False]


def test_a_later_run_without_any_buys_the_new_models_own_answer(memory):
    day(memory, ["a"], model=OLD)
    day(memory, ["a", "b"], **ANY)
    assert day(memory, ["a", "b"], model=NEW)["sent"] == 1
    assert memory.column("answer_model") == ["new", "new"]


def test_an_exact_match_wins_and_then_the_newest(memory):
    day(memory, ["a"], model=NEW)
    day(memory, ["a", "b", "c"], model=OLD)
    day(memory, ["a", "b", "d"], model=MIDDLE)
    day(memory, ["d"], model=OLD)
    assert day(memory, ["a", "b", "c", "d"], **ANY)["sent"] == 0
    assert memory.column("answer_model") == ["new", "middle", "old", "old"]


@pytest.mark.parametrize("retry_failed", [False, True])
def test_a_stored_failure_hides_no_good_answer_and_is_never_borrowed(memory, retry_failed):
    day(memory, ["a"], model=OLD)
    memory.service.respond = lambda call: "fine" if call.prompt == "d" else Reply("no", finish="refusal")
    day(memory, ["a", "c"], model=MIDDLE, max_failed_fraction=1)
    day(memory, ["a", "b", "d"], model=NEW, max_failed_fraction=1)
    memory.service.respond = lambda call: "bought"
    receipt = day(memory, ["a", "b", "c", "d"], **ANY, max_failed_fraction=1, retry_failed=retry_failed)
    assert memory.column("answer") == ["echo: a", "bought" if retry_failed else None, "bought", "fine"]
    assert (receipt["sent"], memory.column("answer_output_tokens")[0] > 0) == (1 + retry_failed, True)


def test_a_renamed_class_buys_nothing(memory):
    memory.service.respond = lambda call: '{"urgent": true}'
    day(memory, ["a", "b"], output_type=Verdict)
    assert day(memory, ["a", "b"], output_type=Ruling, reuse="any")["sent"] == 0
    assert memory.column("answer") == [{"urgent": True}] * 2


def test_an_answer_that_fails_todays_type_gives_way_to_an_older_one_or_is_bought(memory):
    memory.service.respond = lambda call: '{"urgent": true}'
    day(memory, ["a"], model=OLD, output_type=Verdict)
    memory.service.respond = lambda call: '{"urgent": false}'
    day(memory, ["a", "b"], model=MIDDLE, output_type=Verdict)
    memory.service.respond = lambda call: '{"urgent": true}'
    assert day(memory, ["a", "b"], **ANY, output_type=Alarm)["sent"] == 1
    assert memory.column("answer_model") == ["old", "new"]


def nested(names, doc=None):
    inner = [create_model(name, __doc__=doc, title=(kind, None)) for name, kind in zip(names, (int, str), strict=True)]
    return create_model(names, urgent=(bool, ...), one=(inner[0] | None, None), other=(list[inner[1]], []))


@pytest.mark.parametrize(("today", "sent"), [(nested("ZY"), 0), (nested("AB", "Another matter."), 1)])
def test_only_the_names_of_nested_classes_may_differ(memory, today, sent):
    memory.service.respond = lambda call: '{"urgent": true}'
    day(memory, ["a"], output_type=nested("AB"))
    assert day(memory, ["a"], output_type=today, reuse="any")["sent"] == sent


@pytest.mark.parametrize("has_records", [True, False])
def test_a_catalog_that_names_no_question_learns_it_from_the_runs(memory, has_records):
    memory.service.respond = lambda call: '{"urgent": true}'
    day(memory, ["a"], model=OLD, output_type=Verdict)
    [place] = caches(Location.local(memory.work_dir))
    place.cache.catalog.update(
        lambda now: now.but(format_version=2, kind=now.kind.model_copy(update={"question": None}))
    )
    (memory.work_dir / "format.json").unlink()
    if has_records:
        purge(older_than=timedelta(days=1), work_dir=memory.work_dir)
    shutil.rmtree(memory.work_dir / "runs")
    assert day(memory, ["a"], **ANY, output_type=Ruling)["reused"] == has_records


@pytest.mark.parametrize(
    ("before", "today"),
    [
        ({}, {"output_type": Verdict}),
        ({"output_type": Verdict}, {}),
        *(
            ({"output_type": Verdict}, {"output_type": create_model("Verdict", **question)})
            for question in (
                {"urgent": (bool, Field(description="Is it a threat?"))},
                {"urgent": (bool, ...), "__doc__": "Whether it is a threat."},
                {"urgent": (bool, ...), "score": (int | None, None)},
            )
        ),
        ({"system": "Be brief."}, {"system": "Be kind."}),
        ({"reuse_scope": "one"}, {"reuse_scope": "another"}),
        ({}, {"prompt": "About {{ row.text }}"}),
    ],
)
def test_another_kind_system_text_scope_or_prompt_is_neither_borrowed_nor_advised(memory, caplog, before, today):
    memory.service.respond = lambda call: '{"urgent": true}'
    day(memory, ["a"], model=OLD, **before)
    assert day(memory, ["a"], model=NEW, **today, estimate_only=True)["estimate"]["to_send"] == 1
    assert (day(memory, ["a"], **ANY, **today)["sent"], warnings(caplog)) == (1, [])


def test_the_answers_of_another_task_are_not_borrowed(memory, monkeypatch):
    monkeypatch.setattr("tests.memory_service.MemoryBackend.tasks", ("chat", "completion"))
    day(memory, ["a"], model=OLD, task="completion")
    assert day(memory, ["a"], **ANY)["sent"] == 1


def test_samples_stay_distinct(memory):
    memory.service.respond = lambda call: f"{call.prompt}{call.attempt}"
    sampled = {"request_params": {"temperature": 0.7}, "mode": "live", "concurrency": 1}
    day(memory, ["a", "a", "a"], model=OLD, **sampled)
    day(memory, ["b", "b"], model=MIDDLE)
    day(memory, ["a"], model=NEW, **sampled)
    assert day(memory, ["a", "b", "a", "b", "a", "a"], **ANY, **sampled)["sent"] == 2
    assert memory.column("answer") == ["a4", "b1", "a2", "b2", "a3", "a5"]


def test_conversations_and_whole_bodies_are_borrowed(bedrock):
    def prompt(row):
        if row.text == "body":
            return {"messages": [{"role": "user", "content": [{"text": "a"}]}], "inferenceConfig": {"maxTokens": 9}}
        return [{"role": role, "content": "é"} for role in ("user", "assistant", "user")]

    day(bedrock, ["body", "turns"], prompt=prompt)
    assert (
        day(bedrock, ["body", "turns"], prompt=prompt, model="bedrock:amazon.nova-lite-v1:0", reuse="any")["counts"][
            "ok"
        ]
        == 2
    )
    assert bedrock.service.bill.total == 2


def test_rows_are_borrowed_across_chunks_and_blocks(memory):
    rows = [{"text": f"ticket {n}"} for n in range(10_500)]
    day(memory, rows[5:], model=OLD)
    assert day(memory, rows, **ANY)["sent"] == 5
    memory.assert_each_row_has_its_answer(rows)
    assert day(memory, rows[-3:], **ANY)["sent"] == 0


def test_reuse_for_bounds_the_age(memory, monkeypatch):
    day(memory, ["a"], model=OLD)
    later(monkeypatch, 7_200)
    day(memory, ["b"], model=OLD)
    day(memory, ["a", "b"], **ANY, reuse_for=3_600)
    assert memory.column("answer_model") == ["new", "old"]


@pytest.mark.parametrize("reuse", ["any", True, False])
def test_clearing_a_finished_run_buys_nothing_and_changes_no_answer(memory, monkeypatch, reuse):
    day(memory, ["a"], model=OLD)
    day(memory, ["a", "b"], **ANY, reuse_for=3_600)
    finished = memory.ti
    later(monkeypatch, 7_200)
    day(memory, ["a"], model=MIDDLE)
    memory.ti = finished
    for _ in range(2):
        assert memory.run(["a", "b"], model=NEW, reuse=reuse, reuse_for=3_600)["sent"] == 0
        assert memory.column("answer_model") == ["old", "new"]


def test_a_borrowed_answer_counts_at_once_as_used_on_its_own_cache(memory, monkeypatch):
    day(memory, ["a", "b"], model=OLD)
    [folder] = [catalog.parent for catalog in memory.work_dir.glob("store/*/*/catalog")]
    later(monkeypatch, 7_200)
    memory.service.hold()
    memory.next_day()
    execute(memory.task(["a", "c"], **ANY, deferrable=True), memory.ti)  # its job may run for days
    cache = Cache(Location.local(folder))
    uses = pa.concat_tables(table for file in cache.catalog.read().uses for table in cache.uses(file)).to_pylist()
    answers = pq.read_table(next(folder.glob("answers-*"))).to_pylist()
    texts = {answer["key"]: answer["text"] for answer in answers}
    assert {texts[use["key"]]: use["used_at"] > time.time() for use in uses} == {"echo: a": True, "echo: b": False}


def test_a_purge_keeps_what_was_borrowed_since(memory, monkeypatch):
    later(monkeypatch, -3 * 86_400)
    day(memory, ["a", "b"], model=OLD)
    for file in memory.work_dir.rglob("*"):
        os.utime(file, (0, 0))
    later(monkeypatch, 0)
    day(memory, ["a"], **ANY)
    purge(older_than=timedelta(days=1), work_dir=memory.work_dir)
    day(memory, ["a", "b"], **ANY)
    assert memory.column("answer_model") == ["old", "new"]


def test_only_what_is_still_pending_is_reserved(memory):
    day(memory, ["a", "b"], model=OLD)
    reserved = []

    def respond(call):
        reserved.extend(pq.read_metadata(file).num_rows for file in memory.work_dir.rglob("*.reserved.parquet"))
        return "fine"

    memory.service.respond = respond
    day(memory, ["a", "b", "c"], **ANY)
    assert reserved == [1]


def test_other_caches_are_not_looked_at_without_need(memory, monkeypatch):
    day(memory, ["a"], model=OLD)
    day(memory, ["a"], model=NEW)
    monkeypatch.setattr(earlier_caches, "digests_in", lambda *scopes: pytest.fail("the scope was listed"))
    assert day(memory, ["a", "b"], model=NEW)["sent"] == 1
    assert day(memory, ["a", "b"], **ANY)["sent"] == 0
    assert day(memory, ["a"], model=NEW, prompt="About {{ row.text }}")["sent"] == 1


@pytest.mark.parametrize("changes", [{}, {"estimate_only": True}, {"max_requests": 0}])
def test_the_log_says_how_many_are_bought_again_and_how_to_keep_them(memory, caplog, changes):
    day(memory, ["a", "b"], model=OLD)
    if "max_requests" in changes:
        with pytest.raises(Exception, match="max_requests"):
            day(memory, ["a", "b", "c"], model=NEW, **changes)
    else:
        day(memory, ["a", "b", "c"], model=NEW, **changes)
    assert warnings(caplog)[0] == (
        "2 of the requests to send were already answered under other settings (changed since the last run: model). "
        'With reuse="any", those answers are kept and only the rest is sent.'
    )


def test_damage_to_another_cache_stops_only_a_run_that_borrows(memory):
    day(memory, ["a"], model=OLD)
    next(memory.work_dir.glob("store/*/*/answers-*")).write_bytes(b"damaged")
    with pytest.raises(Exception, match="is damaged"):
        day(memory, ["a"], **ANY)
    assert day(memory, ["a"], model=NEW)["sent"] == 1


def test_an_estimate_counts_borrowed_answers_and_expects_their_length(memory):
    memory.service.respond = lambda call: "word " * 50
    day(memory, ["a", "b"], model=OLD)
    tokens, before = memory.column("answer_output_tokens")[0], files_in(memory.work_dir)
    for reuse, to_send in [("any", 1), (True, 3)]:
        receipt = day(memory, ["a", "b", "c"], model=NEW, reuse=reuse, estimate_only=True)
        assert (receipt["estimate"]["to_send"], receipt["reused"]) == (to_send, 3 - to_send)
        assert receipt["estimate"]["expected_from"] == f"{tokens} output tokens a request, the mean of 2 stored answers"
    assert files_in(memory.work_dir) == before


def test_a_template_a_call_and_the_command_line_take_it(memory, tmp_path, capsys):
    day(memory, ["a"], model=OLD, reuse_scope="command-line", output_type=str)
    assert day(memory, ["a"], model=NEW, reuse="{{ 'any' }}", reuse_scope="command-line")["sent"] == 0
    assert run_table(["a"], prompt="{{ row.text }}", work_dir=memory.work_dir, **ANY).receipt["sent"] == 0
    (source := tmp_path / "rows.csv").write_text("text\na\n")
    places = ["--work-dir", str(memory.work_dir), "--destination", str(tmp_path / "table")]
    capsys.readouterr()
    main(["run", str(source), "--prompt", "{{ row.text }}", "--model", NEW, "--reuse", "any", "--json", *places])
    assert (json.loads(capsys.readouterr().out)["reused"], memory.service.bill.total) == (1, 1)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"reuse": "any", "task": "embedding"}, "for chat prompts only, not for task='embedding'"),
        ({"reuse": "all"}, 'reuse: must be a boolean or "any"'),
    ],
)
def test_what_cannot_work_is_refused_as_the_dag_is_parsed(memory, changes, problem):
    with pytest.raises(Exception, match=problem):
        LLMTableOperator(**memory.arguments(["a"], destination="out", **changes))


def test_a_template_that_renders_to_any_is_refused_for_another_task(memory):
    with pytest.raises(Exception, match="for chat prompts only"):
        memory.run(["a"], task="embedding", reuse="{{ 'any' }}")


@pytest.fixture
def upgraded(memory):
    """A typed run over a and b, and a run over a and c whose text happens to be JSON. Their service is gone."""
    version_1("kinds", memory.work_dir)
    memory.service.respond = lambda call: '{"urgent": false}'
    return memory


def assert_kinds_are_kept_apart(bench):
    day(bench, ["a", "b", "c"], **ANY, output_type=Ruling)
    assert [answer["urgent"] for answer in bench.column("answer")] == [True, True, False]
    day(bench, ["a", "b", "c"], **ANY)
    assert [json.loads(answer)["urgent"] for answer in bench.column("answer")] == [True, False, True]


@pytest.mark.slow
@pytest.mark.sweep
def test_what_the_release_stored_is_borrowed(upgraded, caplog):
    migrate(Location.local(upgraded.work_dir))
    before = files_in(upgraded.work_dir)
    estimate = day(upgraded, ["a", "b", "c"], model=NEW, output_type=Ruling, estimate_only=True)["estimate"]
    assert warnings(caplog)[0].startswith("2 of the requests to send were already answered")
    assert estimate["expected_from"].endswith("the mean of 2 stored answers")
    assert files_in(upgraded.work_dir) == before
    assert_kinds_are_kept_apart(upgraded)


def test_kinds_outlast_the_purge_of_the_runs_that_told_them(upgraded):
    backdate(upgraded.work_dir / "runs", days=2)
    assert purge(older_than=timedelta(days=1), work_dir=upgraded.work_dir)["runs"] == 2
    assert_kinds_are_kept_apart(upgraded)


def test_kinds_are_on_record_after_the_migration(upgraded):
    migrate(Location.local(upgraded.work_dir))
    shutil.rmtree(upgraded.work_dir / "runs")
    assert_kinds_are_kept_apart(upgraded)


def test_answers_of_unknown_kind_are_not_used_and_the_log_says_so(upgraded, caplog):
    shutil.rmtree(upgraded.work_dir / "runs")
    assert day(upgraded, ["a"], **ANY)["sent"] == 1
    assert ["cannot be told what kind" in line for line in warnings(caplog)] == [True, True]
