"""Writes the sample of today's stored formats: `python -m tests.frozen.make_sample tests/frozen/v3`.

Freeze one only when a new format version is released. A released sample is never changed.
"""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tests.conftest  # noqa: F401  (sets dummy credentials)
from airflow_provider_llm import LLMBatchCancelOperator, LLMBatchCreateOperator, forget
from airflow_provider_llm._airflow.handle import Handle
from airflow_provider_llm._backends.bedrock.backend import Bedrock
from airflow_provider_llm._core.ledger.events import Duplicated
from airflow_provider_llm._core.maintenance.purge import purge
from airflow_provider_llm._core.run import decisions
from airflow_provider_llm._core.run.clock import Clock
from airflow_provider_llm._core.run.live_worker import LiveParts
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm.testing import BedrockStandIn, Reply
from tests.contract.conftest import SmallJobs
from tests.core.evaluation import conftest as evaluating
from tests.core.learning import conftest as predicting
from tests.crashes import Crash
from tests.harness import Bench, TaskInstance, Triage, execute, tickets
from tests.memory_service import MemoryService

ARGUMENTS = {"output_type": Triage, "system": "Be brief.", "max_failed_fraction": 1, "max_rounds": 2}
ROWS = [*tickets(12), {"id": 12, "text": None}]
EVALUATION = {"variants": {"careful": {}, "sloppy": evaluating.SLOPPY}, "max_cost_usd": 1}
GROUPS = {"group": {"by": [], "prompt": "Sum up.", "max_chars": 200}, "subject_column": "id"}
PACKS = {"rows_per_request": 4, "max_tokens": 20, "budget": {"name": "team", "usd": 1, "per": "month"}}
STEPS = {"mode": "live", "fallback": [{"model": "dear:large", "mode": "batch"}], "deferrable": True}
KILLED_ROWS = tickets(3, 200)
REPLIES = {
    "ticket 0": Reply('{"cat', finish="length"),
    "ticket 1": Reply("no", finish="refusal"),
    "ticket 2": Reply("prose"),
    "ticket 3": Reply(error=400, message="bad"),
}


def as_on_aws(patches):
    """The stand-in's port would otherwise be part of every key."""
    identity = Bedrock.identity
    patches.setattr(Bedrock, "identity", lambda self: identity(self) | {"endpoint": ""})


def killed_before(owner, method, work):
    """A killed process deletes nothing on its way out."""
    with (
        mock.patch.object(Location, "delete"),
        mock.patch.object(owner, method, side_effect=Crash),
        pytest.raises(Crash),
    ):
        work()


def main(target):
    def respond(call):
        return REPLIES.get(call.prompt, '{"category": "billing", "urgent": false}')

    patches = pytest.MonkeyPatch()
    as_on_aws(patches)
    with BedrockStandIn(respond, min_records=10, bucket="lake") as service, tempfile.TemporaryDirectory() as folder:
        bench = SmallJobs(service, folder, patches)
        bench.conn_id = "aws"
        bench.connect(service.connection)
        arguments = ARGUMENTS | {"work_dir": "s3://lake/work"}

        bench.ti = TaskInstance("triage", run_id="finished")
        service.fail_next("create", "quota")
        service.end_next("failed", message="Too many concurrent jobs")
        bench.run(ROWS, destination="s3://lake/out", **arguments)

        bench.ti = TaskInstance("triage", run_id="borrowing")
        other = {"request_params": {"top_p": 0.5}, "reuse": "any", "subject_column": "id"}
        execute(lambda: LLMBatchCreateOperator(**bench.arguments(ROWS[4:], **arguments, **other)), bench.ti)

        bench.ti = TaskInstance("triage", run_id="cancelled")
        service.hold()
        cancelled = execute(lambda: LLMBatchCreateOperator(**bench.arguments(tickets(12, 100), **arguments)), bench.ti)
        execute(lambda: LLMBatchCancelOperator(task_id="cancel", job=cancelled))

        ledger = Handle.model_validate(cancelled).open().space.ledger
        ledger.append(Duplicated(part_id=next(iter(ledger.state.parts)), job_id="a-job-that-appeared-late"))

        bench.ti = TaskInstance("triage", run_id="running")
        handle = execute(lambda: LLMBatchCreateOperator(**bench.arguments(tickets(20, 4), **arguments)), bench.ti)
        bench.ti.retry()
        deferred = execute(bench.task(tickets(20, 4), deferrable=True, **arguments), bench.ti)

        bench.ti = TaskInstance("triage", run_id="waiting")
        execute(bench.task(tickets(2, 20), deferrable=True, **arguments), bench.ti)

        bench.ti = TaskInstance("triage", run_id="killed")
        killed_before(LiveParts, "close", lambda: bench.run(KILLED_ROWS, mode="live", **arguments))

        bench.ti = TaskInstance("triage", run_id="purged")
        bench.run(tickets(2, 300), destination="s3://lake/empty", subject_column="id", **ARGUMENTS)
        with mock.patch.object(Clock, "set_by"):  # which deletes a file too
            killed_before(Location, "delete", lambda: forget(["300"], work_dir=bench.work_dir))
            shutil.copytree(bench.work_dir / "erasures", target / "work/erasures")
            killed_before(Location, "delete", lambda: purge(Location.local(bench.work_dir), 0, time.time))
        for kept in ("runs", "spend"):
            shutil.copytree(bench.work_dir / kept, target / "work" / kept)

        for item in service.s3.list_objects_v2(Bucket="lake")["Contents"]:
            if item["Key"].startswith(("work/", "out/")):
                (target / item["Key"]).parent.mkdir(parents=True, exist_ok=True)
                service.s3.download_file("lake", item["Key"], str(target / item["Key"]))
        in_airflow = {"handle": handle, "trigger": deferred.trigger.serialize()}
        (target / "in_airflow.json").write_text(json.dumps(in_airflow, indent=2) + "\n")


def learning(target):
    """Two days of min_agreement and two evaluations: in each case one that finished and one that did not."""
    patches = pytest.MonkeyPatch()
    bench = Bench(MemoryService(time.time, predicting.respond).install(patches), target, patches)
    bench.conn_id = "memory"
    bench.connect(bench.service.connection)
    target.mkdir()
    patches.chdir(target)
    for day, start in (("first", 0), ("second", 400)):
        pq.write_table(pa.Table.from_pylist(predicting.table(400, start, noise=0.15)), f"{day}.parquet")
    with tempfile.TemporaryDirectory() as folder:
        bench.work_dir, bench.destination = Path(folder, "work"), Path(folder, "out")
        bench.ti = TaskInstance("triage", run_id="first")
        bench.run("first.parquet", **predicting.PREDICTING)
        bench.ti = TaskInstance("triage", run_id="second")
        with pytest.raises(Exception, match="max_requests"):
            bench.run("second.parquet", **predicting.PREDICTING, max_requests=0)
        desk, ti = evaluating.Desk(bench), TaskInstance("evaluate")
        execute(desk.task(evaluating.labelled(6), **EVALUATION), ti)
        bench.service.hold()
        deferred = execute(desk.task(evaluating.labelled(9), deferrable=True), TaskInstance("evaluate", run_id="open"))
        stored = {"xcoms": ti.xcoms, "trigger": deferred.trigger.serialize()}
        Path("in_airflow.json").write_text(json.dumps(stored, indent=2) + "\n")
        shutil.copytree(bench.work_dir, "work")
        for file in target.rglob("*.json"):
            file.write_text(file.read_text().replace(folder, ""))
    patches.undo()


def answer_packs(call):
    if not call.schema:
        return "Noted."
    return json.dumps({"answers": [{"id": item["id"], "answer": "Packed."} for item in json.loads(call.prompt)]})


def second_attempts(target):
    """Packs under a budget and groups, both finished. A budget's hold, a late job and a fallback, all under way."""
    patches = pytest.MonkeyPatch()
    bench = Bench(MemoryService(time.time, answer_packs).install(patches), target, patches)
    dear = MemoryService(time.time).install(patches, "dear")
    bench.conn_id = "memory"
    bench.connect(bench.service.connection)

    def begin(name, rows, **arguments):
        return execute(bench.task(rows, task_id=name, **arguments), TaskInstance(name))

    with tempfile.TemporaryDirectory() as folder:
        bench.work_dir, bench.destination = Path(folder, "work"), Path(folder, "out")
        begin("packs", tickets(10), **PACKS)
        begin("groups", tickets(30), **GROUPS)
        begin("late", tickets(2), batch_until=0)
        bench.service.hold()
        dear.hold()
        begin("held", tickets(10), deferrable=True, **PACKS)
        bench.service.fail_next("live", "server", times=100)
        patches.setattr(decisions, "OUTAGE_SECONDS", 0)
        trigger = begin("steps", tickets(3), **STEPS).trigger.serialize()
        shutil.copytree(bench.work_dir, target / "work")
        (target / "in_airflow.json").write_text(json.dumps({"trigger": trigger}, indent=2) + "\n")
        for file in target.rglob("*.json"):
            file.write_text(file.read_text().replace(folder, ""))
    patches.undo()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    learning(Path(sys.argv[1], "learning").resolve())
    second_attempts(Path(sys.argv[1], "second_attempts").resolve())
