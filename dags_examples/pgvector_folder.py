"""Keeps the pgvector table `passages` equal to a folder of documents, with a row and a vector for each chunk.

Only new and edited files are opened, and only chunks with a new text are bought. The rows of a deleted file are
removed, and so are the last rows of one that got shorter. Needs the extras `openai`, `sql` and `documents`, the
variable `documents_uri` (such as `s3://aws_default@my-lake/manuals/`), and the connections `openai_default` and
`warehouse`, which leads to a database with this table:

    CREATE EXTENSION IF NOT EXISTS vector;
    CREATE TABLE passages (
        path text, chunk int, page int, text text, embedding vector(256), PRIMARY KEY (path, chunk)
    );

It starts paused. Unpausing it runs it at once, and then each night.
"""

from datetime import UTC, datetime

from airflow.sdk import DAG

from airflow_provider_llm import LLMTableOperator, SQLTable

with DAG(
    "pgvector_folder",
    schedule="@daily",
    start_date=datetime(2025, 1, 1, tzinfo=UTC),
    catchup=False,
    is_paused_upon_creation=True,
    tags=["llm"],
    max_active_runs=1,
):
    LLMTableOperator(
        task_id="embed",
        source="{{ var.value.documents_uri }}",
        source_options={"format": "documents", "split": {"max_chars": 2000, "overlap": 200}},
        prompt="{{ row.text }}",
        task="embedding",
        model="openai:text-embedding-3-small",
        conn_id="openai_default",
        request_params={"dimensions": 256},
        output_column="embedding",
        destination=SQLTable("passages", conn_id="warehouse", key=["path", "chunk"], delete_missing=True),
        incremental=True,
        max_cost_usd=5,
        poll_interval=10,
        deferrable=True,
    )
