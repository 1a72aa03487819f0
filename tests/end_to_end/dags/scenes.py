"""The DAGs of the end-to-end tests. Each run's conf names its own stand-in and folder."""

from datetime import UTC, datetime, timedelta

from airflow.sdk import DAG, task

from airflow_provider_llm import (
    LLMBatchCreateOperator,
    LLMBatchResultsOperator,
    LLMBatchSensor,
    LLMTableOperator,
    LLMTableTaskGroup,
)

TICKETS = [{"text": f"ticket {number}"} for number in range(250)]
FOLDER = "{{ dag_run.conf.folder }}"
OUT = FOLDER + "/out/{{ task.task_id }}"
ASK = {
    "prompt": "{{ row.text }}",
    "model": "bedrock:us.anthropic.claude-haiku-4-5-20251001-v1:0",
    "conn_id": "{{ dag_run.conf.conn_id }}",
    "options": {"role_arn": "{{ dag_run.conf.role_arn }}", "staging_uri": "{{ dag_run.conf.staging_uri }}"},
    "work_dir": FOLDER + "/work",
    "poll_interval": 1,
}
RETRIES = {"retries": 2, "retry_delay": timedelta(seconds=1)}


def awkward_rows(origin):
    return [{"text": f"{origin} {text}"} for text in ("{{ var.value.k }}", "50{% off", "notes.sql")]


with DAG("row_text"):

    @task(show_return_value_in_logs=False)
    def extract():
        return awkward_rows("upstream")

    @task.llm_table(destination=OUT, **ASK)
    def decorated(rows, more):
        return [{"text": row["text"].replace("upstream", "decorated")} for row in rows[:1]] + more

    extracted = extract()
    LLMTableOperator(task_id="inline", source=awkward_rows("inline"), destination=OUT, **ASK)
    LLMTableOperator(task_id="upstream", source=extracted, destination=OUT, **ASK)
    decorated(extracted, more=awkward_rows("decorated")[1:])

with DAG("mapped"):
    LLMTableOperator.partial(task_id="ask", destination=OUT + "{{ ti.map_index }}", deferrable=True, **ASK).expand(
        source=[FOLDER + "/0.jsonl", FOLDER + "/1.jsonl"]
    )

with DAG("mapped_row_text"):
    LLMTableOperator.partial(task_id="ask", source=awkward_rows("shared"), **ASK).expand(destination=[OUT])
    LLMTableOperator.partial(task_id="each", destination=OUT, **ASK).expand(source=[awkward_rows("expanded")])

with DAG("group"):
    LLMTableTaskGroup("ask", source=TICKETS, destination=FOLDER + "/out/ask", rows_per_part=125, **ASK)

with DAG("bad_input"):
    LLMTableOperator(task_id="ask", source=TICKETS, destination=OUT, **ASK | {"prompt": "{{ row.txet }}"}, **RETRIES)

with DAG("awkward_values"):
    created = LLMBatchCreateOperator(task_id="create", source=FOLDER + "/in.parquet", **ASK)
    LLMBatchResultsOperator(task_id="results", job=created.output)

with DAG("sensors"):
    job = LLMBatchCreateOperator(task_id="create", source=TICKETS, **ASK).output
    LLMBatchSensor(task_id="poke", job=job, poke_interval=1)
    LLMBatchSensor(task_id="reschedule", job=job, poke_interval=5, mode="reschedule")
    LLMBatchSensor(task_id="deferrable", job=job, poke_interval=1, deferrable=True)

for waiting in ("deferred", "blocking"):
    arguments = {"task_id": "ask", "source": TICKETS, "destination": OUT, "deferrable": waiting == "deferred"}
    arguments |= ASK | RETRIES
    with DAG(waiting):
        LLMTableOperator(**arguments)
    with DAG(f"{waiting}_left_running"):
        LLMTableOperator(cancel_on_kill=False, **arguments)
    with DAG(f"{waiting}_timed_out", dagrun_timeout=timedelta(seconds=90)):
        LLMTableOperator(**arguments)

# It has ended, so the only runs are those of a backfill, which does not heed its max_active_runs.
with DAG(
    "daily",
    schedule="@daily",
    max_active_runs=1,
    start_date=datetime(2025, 1, 1, tzinfo=UTC),
    end_date=datetime(2025, 3, 31, tzinfo=UTC),
):
    LLMTableOperator(
        task_id="ask", source=FOLDER + "/{{ ds }}.jsonl", destination=OUT + "{{ ds }}", deferrable=True, **ASK
    )

with DAG(
    "budgeted",
    schedule="@daily",
    start_date=datetime(2025, 1, 1, tzinfo=UTC),
    end_date=datetime(2025, 1, 16, tzinfo=UTC),
):
    LLMTableOperator(
        task_id="ask",
        source=FOLDER + "/{{ ds }}.jsonl",
        destination=OUT + "{{ ds }}",
        budget={"name": "backfill", "usd": "{{ var.value.backfill_usd }}"},
        prices={"input": 0, "output": 1_250, "batch_output": 1_250},
        max_tokens=4,
        deferrable=True,
        **ASK | RETRIES,
    )
