"""Rows about people, and the search for their traces."""

import time
from datetime import timedelta

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_provider_llm import LLMBatchCreateOperator, LLMBatchResultsOperator, forget
from airflow_provider_llm._core.planning.subjects import subject_hash
from airflow_provider_llm._core.storage.locations import Location
from tests.harness import TaskInstance, run_task

ALICE, SECRET = "alice@example.com", "zebra"
OTHERS = [{"customer": f"c{number}", "text": f"ticket {number}"} for number in range(12)]
HERS = [{"customer": ALICE, "text": f"my {SECRET} is ill"}, {"customer": ALICE, "text": None}]
ROWS = [HERS[0], *OTHERS, HERS[1], {"customer": ALICE, "text": f"the {SECRET} again"}]
HER_WORDS = (ALICE, SECRET, subject_hash(ALICE).hex())
BY_CUSTOMER = {"subject_column": "Customer"}


def decoded(data):
    if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
        rows = pq.read_table(pa.BufferReader(data)).to_pylist()
        return " ".join(f"{cell} {cell.hex() if isinstance(cell, bytes) else ''}" for r in rows for cell in r.values())
    return data.decode(errors="replace")


def traces(work_dir, words=HER_WORDS):
    folder = work_dir if isinstance(work_dir, Location) else Location.local(work_dir)
    texts = {file.path: file.path + decoded(file.read()) for file in folder.files()}
    return [path for path, text in texts.items() if any(word in text for word in words)]


def age_of_now():
    """Gives the age at which a purge takes what is there now, and spares what comes later."""
    now = time.time()
    time.sleep(0.5)
    return lambda: timedelta(seconds=time.time() - now)


def erase(bench, subjects=ALICE, **arguments):
    return forget(subjects, work_dir=bench.work_dir, **arguments)


def three_tasks(bench, rows, **changes):
    create = bench.arguments(rows, task_id="triage", **changes)
    handle = run_task(lambda: LLMBatchCreateOperator(**create), bench.ti)

    def results():
        arguments = {"task_id": "results", "job": handle, "destination": str(bench.destination)}
        return run_task(lambda: LLMBatchResultsOperator(**arguments), TaskInstance("results", bench.ti.run_id))

    return results


def run_folder(bench):
    [folder] = bench.work_dir.glob("runs/*/*/*")
    return folder
