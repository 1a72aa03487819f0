"""A client for each trigger would stall the triggerer; `python -m benchmarks triggers` measures that."""

import time

import pytest

from airflow_provider_llm._airflow import access
from airflow_provider_llm._airflow.access import AirflowAccess
from airflow_provider_llm._backends import backends
from airflow_provider_llm._core.contract.settings import Target
from tests.harness import execute, fire, tickets


@pytest.fixture
def built(monkeypatch):
    """The AWS clients built so far."""
    clients, build = [], AirflowAccess.aws_client

    def recorded(*arguments, **settings):
        clients.append(build(*arguments, **settings))
        return clients[-1]

    monkeypatch.setattr(AirflowAccess, "aws_client", recorded)
    return clients


def poller(bench, **options):
    target = Target.parse(bench.service.model, bench.conn_id, bench.service.options | options)
    backend = backends(access.TriggerAccess()).batch(target)
    return lambda: list(backend.list_jobs())


def test_triggers_on_one_connection_share_a_client(bedrock, built):
    bedrock.service.hold()
    triggers = []
    for day in ("monday", "tuesday"):
        bedrock.next_day()
        options = {"staging_uri": f"s3://{bedrock.service.bucket}/{day}/"}
        triggers.append(execute(bedrock.task(tickets(100), options=options, deferrable=True), bedrock.ti).trigger)
    bedrock.service.release()
    built.clear()
    for trigger in triggers:
        fire(trigger)
    assert len(built) == 1


def test_another_key_or_region_gets_its_own_client(bedrock, built):
    poller(bedrock)()
    poller(bedrock, region_name="eu-west-1")()
    bedrock.connect(bedrock.service.connection | {"login": "rotated"})
    poller(bedrock)()
    assert [client.meta.region_name for client in built] == ["us-east-1", "eu-west-1", "us-east-1"]


def test_a_long_wait_moves_on_to_a_new_client(bedrock, built):
    poll = poller(bedrock)
    poll()
    access._current.cache.expire(time.monotonic() + 301)
    poll()
    assert len(built) == 2
