"""Purges of a work_dir that the first release and today's code share."""

import shutil

import pytest

from airflow_provider_llm import purge
from tests.core.maintenance.ageing import age, left_behind
from tests.harness import tickets
from tests.released import Release

TWO_DAYS = """
import os, pathlib, time
from airflow_provider_llm import LLMTableOperator
from tests.harness import TaskInstance, run_task
run_task(lambda: LLMTableOperator(**given), TaskInstance("triage", run_id="old"))
for file in pathlib.Path(given["work_dir"]).rglob("*"):
    os.utime(file, (time.time() - 100 * 86_400,) * 2)
given["source"] = given["source"][:3]
result = run_task(lambda: LLMTableOperator(**given), TaskInstance("triage", run_id="recent"))["sent"]
"""
PURGE_AND_RUN = """
from airflow.providers.common.compat.sdk import AirflowFailException
from airflow_provider_llm import LLMTableOperator
from airflow_provider_llm._cli.main import main
from tests.harness import TaskInstance, run_task
main(["purge", "--older-than", "90d", "--work-dir", given["work_dir"]])
try:
    run_task(lambda: LLMTableOperator(**given), TaskInstance("triage", run_id="old worker"))
except AirflowFailException as error:
    result = str(error)
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return Release(tmp_path_factory.mktemp("release"))


@pytest.mark.slow
@pytest.mark.sweep
def test_the_releases_answers_are_merged_and_purged_in_either_order(release, bedrock, tmp_path):
    assert release.run(TWO_DAYS, **bedrock.arguments(tickets(5), destination=str(bedrock.destination))) == 0
    shutil.copytree(bedrock.work_dir, tmp_path / "released")
    for merged_first in (False, True):
        shutil.rmtree(bedrock.work_dir)
        shutil.copytree(tmp_path / "released", bedrock.work_dir)
        if merged_first:
            assert bedrock.run(tickets(3))["sent"] == 0
        report = purge("90d", work_dir=bedrock.work_dir)
        assert (report["runs"], report["damaged"]) == (1, [])
        assert [file.name for file in bedrock.work_dir.glob("answers/**/*.parquet")] == ["version-2.parquet"]
        bedrock.next_day()
        assert bedrock.run(tickets(3))["sent"] == 0
        bedrock.assert_each_row_has_its_answer(tickets(3))
        age(bedrock, 91)
        purge("90d", work_dir=bedrock.work_dir)
        assert left_behind(bedrock) == []
    bedrock.assert_billed_once(tickets(5))


def test_the_releases_purge_and_runs_lose_and_buy_nothing(release, bedrock):
    bedrock.run(tickets(5))
    age(bedrock, 100)
    bedrock.next_day()
    bedrock.run(tickets(5))
    refusal = release.run(PURGE_AND_RUN, **bedrock.arguments(tickets(5), destination=str(bedrock.destination)))
    assert "Upgrade this worker" in refusal
    assert purge("90d", work_dir=bedrock.work_dir)["damaged"] == []
    bedrock.next_day()
    assert bedrock.run(tickets(5))["sent"] == 0
    bedrock.assert_billed_once(tickets(5))
