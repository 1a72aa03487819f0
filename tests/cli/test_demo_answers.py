"""The demo's model, through the engine and a stand-in."""

import json
from datetime import date
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from airflow_provider_llm import run_table
from airflow_provider_llm._demo import data
from airflow_provider_llm._demo.answers import respond

TICKETS = [json.loads(line) for line in data.undated_files()["labelled/tickets.jsonl"].splitlines()]


class Part(BaseModel):
    name: str | None
    mood: Literal["calm", "angry"] | None


class Everything(BaseModel):
    stars: Annotated[int, Field(ge=1, le=5)]
    share: Annotated[float, Field(gt=0, lt=1)]
    due: date
    title: Annotated[str, Field(max_length=12)]
    parts: list[Part]
    tags: Annotated[list[str], Field(min_length=2)]


@pytest.fixture
def answered(memory):
    memory.service.respond = respond

    def run(rows, **changes):
        job = memory.arguments(rows, **{"prompt": "{{ row.text }}", "max_tokens": 4_000} | changes)
        return run_table(**{k: v for k, v in job.items() if k not in ("task_id", "conn_id")}).to_arrow().to_pylist()

    return run


@pytest.mark.parametrize("pack", [1, 8])
@pytest.mark.parametrize("kind", [None, bool, int, Literal["low", "high"], Literal[1, 2, 3], list[str], Everything])
def test_any_type_gets_a_valid_answer_with_no_nulls(answered, kind, pack):
    rows = answered(TICKETS[:8], output_type=kind, rows_per_request=pack)
    assert {row["answer_status"] for row in rows} == {"ok"}
    assert "None" not in str([row["answer"] for row in rows])


def test_a_pack_gets_the_right_labels_and_its_bad_row_fails_alone(answered, memory):
    labels = Literal["billing", "technical", "shipping"]
    rows = answered(TICKETS[30:50], output_type=labels, rows_per_request=10, max_failed_fraction=1)
    assert [row["id"] for row in rows if row["answer"] != row["category"]] == [41]
    assert memory.service.bill.total <= 4


def test_a_line_break_is_no_part_of_a_partys_name(answered):
    class Terms(BaseModel):
        parties: list[str]

    rows = [{"path": "a", "text": "Alder Ltd shall pay.\n\nBirch Ltd shall build."}]
    [row] = answered(rows, group={"by": "path", "prompt": "Who?"}, output_type=Terms)
    assert row["answer"]["parties"] == ["Alder Ltd", "Birch Ltd"]


def test_a_group_is_counted_through_levels_of_notes(answered):
    rows = answered(TICKETS[:100], group={"by": "category", "prompt": "What is this about?", "max_chars": 1_000})
    assert {row["category"]: row["answer"] for row in rows} == {
        name: f"Tickets: {count} about {name}."
        for name, count in {"billing": 39, "technical": 30, "shipping": 30}.items()
    }
