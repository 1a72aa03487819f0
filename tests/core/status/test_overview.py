import shutil
from operator import attrgetter

import pytest
from airflow.sdk import Asset

from airflow_provider_llm._airflow.handle import Handle
from airflow_provider_llm._airflow.lineage import dataset_name
from airflow_provider_llm._core.status.overview import read_overview
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm.testing import Reply
from tests.harness import execute, fire, run_task, tickets


def seen(bedrock, *keys):
    found = read_overview(Location.local(bedrock.work_dir), Handle(**bedrock.ti.xcoms["llm_run"]).run_folder())
    return attrgetter(*keys)(found) if keys else found


def test_a_run_from_start_to_purge(bedrock):
    bedrock.run(tickets(10))
    bedrock.next_day()
    flaky = {"ticket 20": Reply(error=400, message="bad"), "ticket 21": Reply(error=500)}
    bedrock.service.respond = lambda call: flaky.get(call.prompt, "<b>") if call.attempt == 1 else "<b>"
    bedrock.service.max_active_jobs = 1
    bedrock.service.hold()
    options = {"limits": {"max_records": 100}}
    make = bedrock.task([*tickets(210), {"text": None}], deferrable=True, max_cost_usd=9, options=options)
    trigger = execute(make, bedrock.ti).trigger
    assert seen(bedrock, "phase", "to_send", "sent") == ("running", 200, 100)
    assert seen(bedrock, "rows.total", "rows.skipped", "rows.reused", "rows.done") == (211, 1, 10, 11)
    assert "quota" in seen(bedrock).waiting_for

    bedrock.service.hold(answered=60)
    trigger._wait["until"] += 3_600
    with pytest.raises(TimeoutError):
        fire(trigger, timeout=3)
    calls = bedrock.service.operations.total()
    assert seen(bedrock, "rows.done", "rows.failed", "cap_usd") == (71, 2, 9)
    assert seen(bedrock).figures["run_cost_usd"] == 0
    at_most = seen(bedrock).under_way_usd
    assert bedrock.service.operations.total() == calls

    bedrock.service.release()
    receipt = run_task(make, bedrock.ti)
    assert seen(bedrock, "phase", "rows.done", "rows.failed", "round", "receipt") == ("finished", 211, 1, 2, receipt)
    assert seen(bedrock).under_way_usd == 0 < receipt["cost_usd"] < at_most < 9
    assert seen(bedrock).figures.items() <= receipt.items()
    assert seen(bedrock, "sent", "to_send") == (receipt["sent"], 200)
    assert [job.status for job in seen(bedrock).jobs] == ["completed"] * 2

    shutil.rmtree(bedrock.work_dir)
    assert seen(bedrock) is None


def test_links_asset_event_and_metrics(bedrock, monkeypatch):
    from airflow.sdk.execution_time.context import OutletEventAccessors

    counted, events, asset = {}, OutletEventAccessors(), Asset("triage")
    monkeypatch.setattr(
        "airflow_provider_llm._airflow.reporting.Stats.incr", lambda name, count=1, **_: counted.update({name: count})
    )
    task = bedrock.task(tickets(100), destination=f"s3://{bedrock.service.bucket}/a b/", outlets=[asset])()
    receipt = run_task(lambda: task, bedrock.ti, task=task, outlet_events=events)
    assert [link.get_link(task, ti_key=None) for link in task.operator_extra_links] == [
        "https://us-east-1.console.aws.amazon.com/bedrock/home?region=us-east-1#/batch-inference",
        f"https://s3.console.aws.amazon.com/s3/buckets/{bedrock.service.bucket}?prefix=a%20b/",
    ]
    assert events[asset].extra == {"receipt": receipt}
    assert (counted["llm.rows.ok"], counted["llm.tokens.output"]) == (100, receipt["output_tokens"])
    assert counted["llm.cost_micro_usd"] == round(receipt["cost_usd"] * 1e6)


@pytest.mark.parametrize(
    ("place", "name"),
    [
        ("s3://conn@lake/tickets/day=1/", ("s3://lake", "tickets/day=1")),
        ("gs://lake/tickets/*.csv", ("gs://lake", "tickets")),
        ("abfss://conn@lake@a.dfs.core.windows.net/in", ("abfss://lake@a.dfs.core.windows.net", "in")),
        ("abfss://lake@a.dfs.core.windows.net/in", ("abfss://lake@a.dfs.core.windows.net", "in")),
        ("/data/in.csv", ("file", "/data/in.csv")),
        ({"destination": "s3://lake/out"}, ("s3://lake", "out")),
        (None, None),
    ],
)
def test_lineage_names(place, name):
    assert dataset_name(place) == name
