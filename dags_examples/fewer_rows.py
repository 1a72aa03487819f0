"""Sorts a backlog of tickets, and pays for only some of them: a small classifier learns to answer the rest.

Needs the extras `aws` and `predict`, the connection `aws_default` and two variables: `lake_uri` (such as
`s3://my-lake`) and `bedrock_role_arn`. It reads tickets with a `text` column from `<lake_uri>/backlog/`.
"""

from typing import Literal

from airflow.sdk import DAG

from airflow_provider_llm import LLMTableOperator

LAKE = "{{ var.value.lake_uri }}"

with DAG("fewer_rows", schedule=None, tags=["llm"]):
    LLMTableOperator(
        task_id="sort",
        source=LAKE + "/backlog/",
        prompt="Which team should take this ticket? {{ row.text }}",
        output_type=Literal["billing", "technical", "shipping"],
        min_agreement=0.95,
        destination=LAKE + "/teams/",
        model="bedrock:us.anthropic.claude-haiku-4-5-20251001-v1:0",
        conn_id="aws_default",
        options={"role_arn": "{{ var.value.bedrock_role_arn }}", "staging_uri": LAKE + "/staging/"},
        work_dir=LAKE + "/_llm/",
        max_cost_usd=20,
        poll_interval=10,
        deferrable=True,
    )
