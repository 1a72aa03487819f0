"""The page in Airflow's navigation, without Airflow's database or a browser."""

import re
import shutil
import threading
from datetime import UTC, date, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_provider_llm import purge, spend
from airflow_provider_llm._core.maintenance.spend import Line
from airflow_provider_llm._core.status.account import Figures
from airflow_provider_llm._ui import overview
from airflow_provider_llm._ui.overview import PERIODS, SpendSource, figures, of_model, read_spend, sources_in
from airflow_provider_llm._ui.rendering import render
from airflow_provider_llm._ui.running import RunningTask
from tests.harness import TaskInstance, tickets

TODAY = date(2026, 3, 31)


@pytest.fixture(autouse=True)
def _read_at_each_call_and_wait_for_it(monkeypatch):
    monkeypatch.setattr(overview, "_REST_FACTOR", 0)
    wait(monkeypatch, 60)


def wait(monkeypatch, seconds):
    for name in ("_FIRST_WAIT_SECONDS", "_LATER_WAIT_SECONDS"):
        monkeypatch.setattr(overview, name, seconds)


def run(bench, dag_id, rows, run_id="first", **changes):
    bench.ti = TaskInstance("triage", run_id=run_id, dag_id=dag_id)
    bench.run(rows, destination=str(bench.folder / dag_id / run_id), **changes)
    [source] = sources_in(dag_id, bench.ti.xcoms["llm_run"])
    return source


def total(*sources):
    return figures(read_spend(sources).lines, "all", datetime.now(UTC).date()).total


def line(day=TODAY, dag_id="dag", model="model", **amounts):
    return Line("work", 1, dag_id, "task", model, day, Figures(**amounts))


def page(*lines, **changes):
    values = {"gaps": [], "budgets": [], "running": [], "deployments": [], "unasked": [], "matches_nothing": False}
    values |= {"query": {"days": "30"}} | changes
    return render("overview.html", figures=figures(lines, "30", TODAY), periods=PERIODS, busy=False, **values)


def test_the_figures_are_those_of_spend_before_and_after_a_purge(memory):
    sources = [run(memory, "a", tickets(5)), run(memory, "b", tickets(3))]
    assert total(*sources) == spend(work_dir=memory.work_dir)["total"]
    run(memory, "a", tickets(7), "second")
    before = total(*sources)
    assert before == spend(work_dir=memory.work_dir)["total"]
    assert (before["requests"], before["reused"]) == (10, 5)
    assert min(before["cost_usd"], before["saved_usd"]) > 0
    purge(work_dir=memory.work_dir, older_than=timedelta(0))
    assert list(memory.work_dir.glob("runs/**/ledger/*.json")) == []
    assert total(*sources) == before
    assert total(sources[1])["requests"] == 3


def test_a_shared_work_dir_and_a_forged_xcom_show_nothing_of_another_dag(memory):
    own = run(memory, "open", tickets(2))
    run(memory, "secret", tickets(9))
    theirs = memory.ti.xcoms["llm_run"]
    assert list(sources_in("open", theirs)) == list(sources_in("open", {"variants": {"a": theirs}})) == []
    renamed = theirs | {"task": theirs["task"] | {"dag_id": "open"}}
    assert total(own, *sources_in("open", renamed))["requests"] == 2

    [mine], [other] = (memory.work_dir.glob(f"runs/{name}-*") for name in ("open", "secret"))
    shutil.rmtree(mine)
    other.rename(mine)
    assert total(own)["requests"] == 0


def test_a_work_dir_under_two_names_counts_once(memory):
    source = run(memory, "a", tickets(2))
    assert total(source, source._replace(work_dir=f"file://{source.work_dir}"))["requests"] == 2


def test_an_evaluation_names_its_work_dir_through_its_variants():
    handle = {"work_dir": "s3://lake/work", "conn_id": "aws", "task": {"dag_id": "a", "run_id": "first/small"}}
    assert list(sources_in("a", {"variants": {"small": handle}})) == [SpendSource("a", "s3://lake/work", "aws")]


@pytest.mark.parametrize("xcom", [None, "text", [1], {"variants": 3}, {"variants": {"a": []}}, {"work_dir": {}}])
def test_an_xcom_of_any_shape_is_passed_over(xcom):
    assert list(sources_in("a", xcom)) == []


def test_only_runs_that_changed_are_read_again(memory, monkeypatch):
    source, read, real = run(memory, "a", tickets(2)), [], overview.run_lines
    total(source)
    monkeypatch.setattr(overview, "run_lines", lambda top, folder: read.append(folder) or real(top, folder))
    run(memory, "a", tickets(3), "second")
    assert [total(source)["requests"] for _ in range(2)] == [3, 3]
    assert [folder.name.partition("-")[0] for folder in read] == ["second"]


def test_a_work_dir_that_is_unreadable_missing_or_damaged_costs_its_own_dag_only(memory, tmp_path):
    good, damaged = run(memory, "good", tickets(2)), run(memory, "damaged", tickets(3))
    next(memory.work_dir.glob("runs/damaged-*/**/000001.json")).write_text("{")
    found = read_spend(
        [good, damaged, SpendSource("lost", "nowhere://bucket"), SpendSource("unseen", str(tmp_path / "no"))]
    )
    assert {each.dag_id for each in found.lines} == {"good"}
    notes = {gap.dag_id: gap.note for gap in found.gaps}
    expected = {"damaged": "are damaged", "lost": "cannot be read", "unseen": "cannot see work_dir"}
    assert {name: expected[name] in note for name, note in notes.items()} == dict.fromkeys(expected, True)


def test_a_slow_work_dir_is_named_and_its_figures_come_later(memory, monkeypatch):
    quick, slow = run(memory, "quick", tickets(2)), run(memory, "slow", tickets(3), work_dir=str(memory.folder / "far"))
    total(quick)
    arrived, real = threading.Event(), overview.run_folders

    def listing(work_dir, dag_id):
        assert dag_id != "slow" or arrived.wait(60)
        return real(work_dir, dag_id)

    monkeypatch.setattr(overview, "run_folders", listing)
    wait(monkeypatch, 0.1)
    found = read_spend([quick, slow])
    arrived.set()
    assert ({each.dag_id for each in found.lines}, [(gap.dag_id, gap.slow) for gap in found.gaps]) == (
        {"quick"},
        [("slow", True)],
    )
    wait(monkeypatch, 60)
    assert total(quick, slow)["requests"] == 5


cents = st.integers(0, 10_000).map(lambda count: count / 100)
days = st.dates(date(2025, 1, 1), TODAY + timedelta(days=1))
names = st.sampled_from("abc")


@settings(max_examples=30)
@given(
    st.lists(st.builds(line, days, names, names, cost_usd=cents, saved_usd=cents), max_size=8),
    st.sampled_from([*PERIODS, "1", "14", "400"]),
)
def test_days_dags_and_models_each_add_up_to_the_total(lines, period):
    shown = figures(lines, period, TODAY)
    within = [each for each in lines if period == "all" or (TODAY - each.day).days < int(period)]
    for name in ("cost_usd", "saved_usd"):
        expected = pytest.approx(sum(getattr(each.figures, name) for each in within))
        for rows in ([shown.total], shown.by_dag, shown.by_model, [bar.row for bar in shown.bars if bar.row]):
            assert sum(row[name] for row in rows) == expected
    assert all(0 <= top <= top + height <= 100.01 for bar in shown.bars for _, top, height in bar.pieces)


def test_an_unknown_price_is_not_zero():
    unpriced = line(model="own", requests=1, unpriced_requests=1)
    assert "<dd>unknown</dd>" in page(unpriced)
    html = page(unpriced, line(requests=1, cost_usd=2.0, predicted=4, prediction_saved_usd=8.0))
    assert [text for text in ("at least $2.00", "leave out 1 request to", "<dd>$8.00</dd>") if text not in html] == []


def test_what_prediction_saved_with_an_unpriced_model_is_not_zero():
    unpriced = line(model="own", requests=1, cost_usd=1.0, predicted=4, unpriced_predicted=4)
    assert "<dd>unknown</dd>" in page(unpriced)
    assert "<dd>at least $8.00</dd>" in page(unpriced, line(predicted=4, prediction_saved_usd=8.0))


def test_a_bars_tooltip_has_its_date_and_leaves_out_no_unknown_price():
    html = page(line(requests=2, cost_usd=2.0, unpriced_requests=1))
    assert f"<title>{TODAY}: spent at least $2.00," in html


def test_a_filter_by_model_holds_for_running_tasks_and_budgets(memory):
    source = run(memory, "a", tickets(2), model="memory:small", budget={"name": "small", "usd": 5})
    run(memory, "a", tickets(2), "first_again", model="memory:large")
    running = [RunningTask("a", run_id, "triage", -1, "deferred", None) for run_id in ("first", "first_again")]
    for model, tasks, budgets in (("small", running[:1], ["small"]), ("large", running[1:], []), ("no", [], [])):
        _, found, bars = of_model(f"memory:{model}", read_spend([source]), running)
        assert (found, [bar.name for bar in bars]) == (tasks, budgets)


def test_no_records_are_missed_of_a_task_that_never_began(tmp_path):
    source = SpendSource("a", str(tmp_path))
    assert [len(read_spend([source], unused).gaps) for unused in ([source], [])] == [0, 1]


def test_names_stay_text_and_links_stay_in_the_frame():
    hostile = '"><i>&x=/'
    running = [RunningTask("dag", hostile, hostile, 2, "deferred", datetime.now(UTC))]
    html = page(line(model=hostile, cost_usd=1.0), running=running, query={"days": "30", "model": hostile})
    assert ("<i>" in html, "target=" in html) == (False, False)
    assert {link[0] for link in re.findall(r'<a href="([^"]*)"', html)} == {"?", "."}
    assert "run?run_id=%22%3E%3Ci%3E%26x%3D%2F" in html


def test_a_budget_has_one_bar_and_only_for_the_dags_that_are_asked_about(memory):
    name = "<b>team</b>"
    sources = [run(memory, dag_id, tickets(2), budget={"name": name, "usd": 5}) for dag_id in "ab"]
    run(memory, "secret", tickets(2), budget={"name": name, "usd": 5})
    run(memory, "secret", tickets(3), "second", budget={"name": "hidden", "usd": 5})
    for _ in range(2):
        [bar] = read_spend(sources).budgets
        [told] = (budget for budget in spend(work_dir=memory.work_dir)["budgets"] if budget["name"] == name)
        assert (bar.dag_ids, bar.status._asdict().items() <= told.items()) == (["a", "b"], True)
        purge(work_dir=memory.work_dir, older_than=timedelta(0))
    assert [text in page(budgets=[bar]) for text in ("left of $5.00", name)] == [True, False]

    max(memory.work_dir.glob("budgets/b-team*/*.json")).write_text("{}")
    html = page(budgets=read_spend(sources).budgets)
    assert [text in html for text in ("Its record is damaged", "left of")] == [True, False]
