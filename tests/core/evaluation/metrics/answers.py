"""Variants whose answers a test dictates."""

from datetime import date
from typing import Literal

import pyarrow as pa
from pydantic import BaseModel

from airflow_provider_llm._core.evaluation.metrics import Variant
from airflow_provider_llm._core.evaluation.verdict import judge
from airflow_provider_llm._core.parsing.types import answer_type_for

Letter = Literal["a", "b", "c"]


class Ticket(BaseModel):
    category: Literal["card_arrival", "billing"] | None = "billing"
    urgent: bool = False
    amount: float = 0.0
    count: int = 0
    tags: list[str] = []
    due: date | None = None
    note: str = ""


def variant(answers, output_type=Letter, cost=None):
    """None is a row that failed."""
    values = [each.model_dump() if isinstance(each, BaseModel) else each for each in answers]
    column = pa.array(values, answer_type_for(output_type).arrow_type)
    statuses = ["invalid" if each is None else "ok" for each in answers]
    errors = ["The reply is not JSON." if each is None else None for each in answers]
    table = pa.table({"answer": column, "answer_status": statuses, "answer_error": errors})
    return Variant(table, output_type, {"projected_cost_usd": cost})


def judged(columns, expected, min_accuracy=None, **variants):
    sample = pa.table(columns)
    return judge(sample, expected, variants, rows=len(sample), min_accuracy=min_accuracy)
