"""The DAGs that the LLM tab is tested on."""

from typing import Literal

from airflow.sdk import DAG

from airflow_provider_llm import (
    GPUShapeSelectOperator,
    LLMBatchCreateOperator,
    LLMBatchResultsOperator,
    LLMBatchSensor,
    LLMEvaluateOperator,
    LLMTableOperator,
)

FOLDER = "{{ dag_run.conf.folder }}"
ASK = {
    "prompt": "{{ row.text }}",
    "model": "bedrock:us.anthropic.claude-haiku-4-5-20251001-v1:0",
    "conn_id": "{{ dag_run.conf.conn_id }}",
    "options": {"role_arn": "{{ dag_run.conf.role_arn }}", "staging_uri": "{{ dag_run.conf.staging_uri }}"},
    # In S3, so that the API server has to resolve the connection.
    "work_dir": "{{ dag_run.conf.work_dir }}",
    "destination": FOLDER + "/out/{{ ti.map_index }}",
    "poll_interval": 1,
    "max_tokens": 64,
    "max_cost_usd": 2,
    "max_failed_fraction": 0.5,
    "deferrable": False,
}

with DAG("support_tickets"):
    LLMTableOperator(task_id="triage", source=FOLDER + "/tickets.jsonl", **ASK)

with DAG("tab_mapped"):
    LLMTableOperator.partial(task_id="triage", **ASK).expand(source=[[{"text": "first"}], [{"text": "second"}]])

with DAG("tab_steps"):
    source, creating = (
        FOLDER + "/tickets.jsonl",
        {k: v for k, v in ASK.items() if k not in ("destination", "deferrable")},
    )
    create = LLMBatchCreateOperator(task_id="create", source=source, **creating)
    LLMTableOperator(task_id="price", source=source, estimate_only=True, **ASK) >> create
    create >> LLMTableOperator(task_id="broken", source=FOLDER + "/absent.csv", **ASK)
    LLMBatchSensor(task_id="wait", job=create.output, deferrable=True)

with DAG("tab_apart"):
    create = LLMBatchCreateOperator(task_id="create", source=source, **creating)
    wait = LLMBatchSensor(task_id="wait", job=create.output, poke_interval=1)
    wait >> LLMBatchResultsOperator(task_id="results", job=create.output, destination=FOLDER + "/out/apart")

with DAG("tab_broken"):
    LLMTableOperator(task_id="template", source="{{ var.value.absent }}", **ASK)
    LLMTableOperator.partial(task_id="unbuilt", source=source, **ASK).expand(mode=["bach"])
    GPUShapeSelectOperator(task_id="shape", model="{{ params.absent }}")

with DAG("tab_evaluated"):
    job = ASK | {"source": FOLDER + "/tickets.jsonl", "output_type": Literal["billing", "technical", "shipping"]}
    variants = {"plain": {}, "hasty": {"prompt": "Quick! {{ row.text }}"}}
    LLMEvaluateOperator(
        task_id="evaluate", expected="label", variants=variants, **job | {"destination": FOLDER + "/report"}
    ) >> LLMTableOperator(task_id="triage", **job)

with DAG("tab_groups"):
    LLMTableOperator(
        task_id="themes",
        source=FOLDER + "/tickets.jsonl",
        group={"by": "shop", "prompt": "What do the customers of {{ group.shop }} want?", "max_chars": 400},
        **ASK | {"deferrable": True},
    )

with DAG("fallback"):
    dear = {
        "model": "bedrock:us.anthropic.claude-sonnet-4-5-20250929-v1:0",
        "conn_id": "{{ dag_run.conf.dear.conn_id }}",
        "options": {name: f"{{{{ dag_run.conf.dear.{name} }}}}" for name in ("role_arn", "staging_uri")},
    }
    LLMTableOperator(
        task_id="ask",
        source=FOLDER + "/tickets.jsonl",
        fallback=[dear],
        retries=2,
        retry_delay=1,
        **ASK | {"destination": FOLDER + "/out/ask", "work_dir": FOLDER + "/work", "deferrable": True},
    )
