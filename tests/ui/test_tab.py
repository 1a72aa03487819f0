import re
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.resources import files

import pytest

from airflow_provider_llm._core.contract.words import dollars
from airflow_provider_llm._ui.cards import shown_state
from airflow_provider_llm._ui.history import charts, totals_by_run
from airflow_provider_llm._ui.records import group_by_run
from airflow_provider_llm._ui.rendering import percent
from airflow_provider_llm.testing import Reply
from tests.harness import execute, tickets
from tests.tab import tab, task_of
from tests.ui.cards import task


def page(*tasks):
    return tab(*tasks).html


def by_run(tasks):
    return totals_by_run(group_by_run(tasks), {})


def test_row_text_answers_and_errors_are_escaped(bedrock):
    bedrock.service.respond = lambda call: Reply(error=400, message="<i>why") if "bad" in call.prompt else "<i>answer"
    bedrock.run([{"text": "<i>good", "<i>column": 1}, {"text": "<i>bad", "<i>column": 2}], max_failed_fraction=1)
    html = page(task_of(bedrock.ti))
    assert "<i>" not in html
    assert [text for text in ("why", "answer", "good", "bad", "column") if f"&lt;i&gt;{text}" not in html] == []


def test_an_empty_table_is_complete(bedrock):
    bedrock.run([])
    assert "100% · 0 of 0 rows done" in tab(task_of(bedrock.ti)).text


def test_a_quota_is_shown_only_while_a_task_waits_for_it(bedrock):
    bedrock.service.max_active_jobs = 1
    bedrock.service.hold()
    execute(bedrock.task(tickets(200), deferrable=True, options={"limits": {"max_records": 100}}), bedrock.ti)
    assert "Waiting: " in page(task_of(bedrock.ti, "deferred"))
    failed = page(task_of(bedrock.ti, "failed"))
    assert ("Waiting: " in failed, "badge running" in failed, "The task failed." in failed) == (False, False, True)


def test_purged_records(bedrock):
    bedrock.run(["a"])
    shutil.rmtree(bedrock.work_dir)
    assert "They were purged" in page(task_of(bedrock.ti))


@pytest.mark.parametrize("elsewhere", [{"dag_id": "other"}, {"run_id": "other"}])
def test_a_handle_of_another_dag_run_is_not_opened(bedrock, elsewhere):
    bedrock.run(["secret"])
    assert "secret" in page(task_of(bedrock.ti))
    html = page(replace(task_of(bedrock.ti), **elsewhere))
    assert ("secret" in html, "another DAG run" in html) == (False, True)


def test_storage_that_cannot_be_opened_is_explained():
    ask = task("ask")
    lost = replace(ask, handle=ask.handle.model_copy(update={"work_dir": "nowhere://bucket/work"}))
    assert "The records cannot be read. nowhere://" in page(lost)


@pytest.mark.parametrize(
    ("recorded", "task_states", "shown"),
    [
        ("running", {"success", "deferred"}, "running"),
        ("running", {"failed", "running"}, "running"),
        ("running", {"success", "failed"}, "failed"),
        ("finished", {"failed"}, "failed"),
        ("waiting", {"up_for_retry"}, "retrying"),
        ("running", {"success"}, "unattended"),
        ("finished", {"queued"}, "queued"),
        ("finished", {"success"}, "finished"),
    ],
)
def test_airflow_has_the_last_word_on_the_state(recorded, task_states, shown):
    assert shown_state(recorded, task_states) == shown


def test_tasks_that_share_a_run_are_shown_and_counted_once():
    figures = {"rows": 10, "reused": 5, "counts": {"ok": 9, "error": 1}, "run_cost_usd": 2.0}
    tasks = [task("create"), *(task(name, begun_by="create", **figures) for name in "ab"), task("other", **figures)]
    assert [len(group) for group in group_by_run(tasks)] == [3, 1]
    [run] = by_run(tasks)
    assert (run.rows, run.cost_usd, run.share_reused, run.failed, run.unread) == (20, 4, 0.5, 2, False)


def test_an_unknown_cost_is_not_zero():
    newest_first = [
        task("ask", "priced", rows=1, run_cost_usd=3.0),
        task("ask", "free", rows=1, run_cost_usd=0.0),
        task("ask", "half priced", rows=1, run_cost_usd=1.0),
        task("more", "half priced", rows=1, run_cost_usd=None),
        task("ask", "estimated", rows=1, estimate={"to_send": 1}),
        task("ask", "no receipt"),
    ]
    assert [
        (bar.text, bar.height and round(bar.height), bar.partial) for bar in charts(by_run(newest_first))[0].bars
    ] == [
        ("unknown", None, False),
        ("unknown", None, False),
        ("at least $1.00", 33, True),
        ("$0.00", 0, False),
        ("$3.00", 100, False),
    ]
    assert tab(*newest_first[2:4])["Total cost"] == "at least $1.00"


def test_figures_are_not_rounded_into_nothing_or_all():
    assert [dollars(value) for value in (0, 1e-6, 0.0042, 1234.5)] == ["$0.00", "$0.0000010", "$0.0042", "$1,234.50"]
    assert [dollars(value) for value in (0.0234, 0.0999, 0.5, None)] == ["$0.023", "$0.10", "$0.50", "unknown"]
    assert [percent(share) for share in (0.29, 0.9999, 1)] == ["29%", "99%", "100%"]
    assert [percent(share) for share in (0, 1e-5, 0.001, 18 / 2_500, 0.01)] == [
        "0%",
        "under 0.1%",
        "0.1%",
        "0.7%",
        "1%",
    ]


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("/srv/lake/contracts/2026/a long name, signed.pdf", "…/2026/a long name, signed.pdf"),
        ("s3://lake/contracts/2026/part-0001", "…/2026/part-0001"),
        ("contracts/a.pdf", "contracts/a.pdf"),
        ("Yes and/or no, see a/b/c/d.pdf", None),
    ],
)
def test_a_path_beside_an_answer_keeps_its_files_name(memory, value, shown):
    memory.run([{"text": "question", "path": value}])
    assert f'<td class="{"text" if shown else "aside"}" title="{value}">{shown or value}</td>' in page(
        task_of(memory.ti)
    )


@pytest.mark.parametrize(("theme", "page_colour"), [(":root {", "#ffffff"), (":root.dark {", "#111827")])
def test_badges_and_links_can_be_read_in_both_themes(theme, page_colour):
    def channels(colour):
        return [value / 255 for value in bytes.fromhex(colour[1:])]

    def luminance(colour):
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in colour]
        return 0.05 + 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    def over(colour, share, below):
        return [share * top + (1 - share) * under for top, under in zip(colour, below, strict=True)]

    styles = (files("airflow_provider_llm._ui") / "assets/tab.css").read_text()
    tones = re.findall(
        r"--(?:muted|ok|bad|active|reused|warn): (#\w{6});", styles.partition(theme)[2].partition("}")[0]
    )
    tile = over(channels("#8492a6"), 0x1F / 255, channels(page_colour))
    pairs = [sorted(map(luminance, (tone, over(tone, 0.14, tile)))) for tone in map(channels, tones)]
    assert [light / dark >= 4.5 for dark, light in pairs] == [True] * 6


def test_the_plugin_loads_no_pages():
    script = "import sys, airflow_provider_llm._ui.plugin; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {"airflow_provider_llm._ui.app", "airflow_provider_llm._core", "fastapi", "pyarrow"} & set(loaded) == set()
