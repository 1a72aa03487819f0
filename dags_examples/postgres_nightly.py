"""Keeps the Postgres table `triage` up to date, with a row and its answer for each ticket.

Only new and edited tickets are read, bought and written, and a deleted ticket's row is removed. Needs the connections
`openai_default` and `warehouse`, which leads to a database with the table `tickets (id, text, updated_at)`.

It starts paused. Unpausing it runs it at once, and then each night. Every run reads the tickets as they are now, so
a backfill buys nothing more.
"""

from datetime import UTC, datetime
from typing import Literal

from airflow.sdk import DAG
from pydantic import BaseModel

from airflow_provider_llm import LLMTableOperator, Query, SQLTable


class Triage(BaseModel):
    category: Literal["billing", "technical", "shipping"]
    urgent: bool
    summary: str


with DAG(
    "postgres_nightly",
    schedule="@daily",
    start_date=datetime(2025, 1, 1, tzinfo=UTC),
    catchup=False,
    is_paused_upon_creation=True,
    tags=["llm"],
    max_active_runs=1,
):
    LLMTableOperator(
        task_id="triage",
        source=Query("SELECT id, text, updated_at FROM tickets", conn_id="warehouse"),
        prompt="Triage this support ticket: {{ row.text }}",
        output_type=Triage,
        model="openai:gpt-5-mini",
        conn_id="openai_default",
        destination=SQLTable("triage", conn_id="warehouse", key="id", delete_missing=True),
        incremental="updated_at",
        max_cost_usd=20,
        poll_interval=10,
        deferrable=True,
    )
