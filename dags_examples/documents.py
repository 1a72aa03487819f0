"""Gives the parties, the obligations and a brief for each contract in a folder of PDF and Word files, however long.

Needs the extras `aws` and `documents`, the connection `aws_default` and two variables: `lake_uri` (such as
`s3://my-lake`) and `bedrock_role_arn`. It reads the files under `<lake_uri>/contracts/`.
"""

from airflow.sdk import DAG
from pydantic import BaseModel

from airflow_provider_llm import LLMTableOperator

LAKE = "{{ var.value.lake_uri }}"


class Terms(BaseModel):
    parties: list[str]
    obligations: list[str]
    brief: str


with DAG("documents", schedule=None, tags=["llm"]):
    LLMTableOperator(
        task_id="brief",
        source=LAKE + "/contracts/",
        source_options={"format": "documents", "split": {"max_chars": 4000}},
        prompt="{{ row.text }}",
        group={"by": "path", "prompt": "List the parties and the obligations of this contract, and write a brief."},
        output_type=Terms,
        destination=LAKE + "/contract_briefs/",
        model="bedrock:us.anthropic.claude-haiku-4-5-20251001-v1:0",
        conn_id="aws_default",
        options={"role_arn": "{{ var.value.bedrock_role_arn }}", "staging_uri": LAKE + "/staging/"},
        work_dir=LAKE + "/_llm/",
        max_cost_usd=20,
        poll_interval=10,
        deferrable=True,
    )
