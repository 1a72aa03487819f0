from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from typing import Any

import pyarrow as pa
import pytest
from pydantic import BaseModel, Field, RootModel, field_validator

from airflow_provider_llm._core.parsing.types import answer_type_for


class Total(BaseModel, extra="forbid"):
    total: int

    @field_validator("total")
    @classmethod
    def positive(cls, total):
        if total < 0:
            raise ValueError(f"{total} is negative")
        return total


@pytest.mark.parametrize(
    "text",
    [
        'Here it is.\n```json\n{"total":12}\n```',
        'The answer is {"total":12}, I think.',
        '<think>{"total":1}</think> {"total":12}',
        ' {"total": 12}\n',
    ],
)
def test_json_is_found_in_prose(text):
    assert answer_type_for(Total).cell(text) == {"total": 12}


@pytest.mark.parametrize(
    "text",
    [
        "The private total is twelve.",
        '{"total":null}',
        '{"total":"private"}',
        '{"total":1,"private":2}',
        '{"total":-4111}',
        '```{"total":1}``` or ```{"total":2}```',
        '{"total":1} or {"total":2}',
        "[" * 100_000,
        "",
    ],
)
def test_other_answers_are_invalid_and_not_quoted(text):
    problem = str(answer_type_for(Total).problem(text) or "")
    assert problem
    assert "private" not in problem
    assert "4111" not in problem


class Size(Enum):
    SMALL = "s"


class Node(BaseModel):
    children: list["Node"] = []


class Everything(BaseModel):
    size: Size
    lines: list[Total]
    note: str | None = None
    day: date
    at: datetime
    price: Decimal
    scores: dict[str, float]
    either: int | str
    anything: Any
    tree: Node
    class_: str = Field(alias="class")


def test_the_column_is_typed_from_the_model():
    typed = answer_type_for(Everything)
    text = """{"size": "s", "lines": [{"total": 1}], "day": "2026-01-02", "at": "2026-01-02T04:00:00+01:00",
        "price": "1.10", "scores": {"a": 1}, "either": 1, "anything": [1], "tree": {"children": [{}]}, "class": "c"}"""
    assert pa.array([typed.cell(text)], typed.arrow_type).to_pylist() == [
        {
            "size": "s",
            "lines": [{"total": 1}],
            "note": None,
            "day": date(2026, 1, 2),
            "at": datetime(2026, 1, 2, 3, tzinfo=UTC),
            "price": "1.10",
            "scores": [("a", 1.0)],
            "either": "1",
            "anything": "[1]",
            "tree": {"children": ['{"children": []}']},
            "class_": "c",
        }
    ]


def test_a_root_model_is_its_own_type():
    typed = answer_type_for(RootModel[list[str]])
    assert (typed.arrow_type, typed.cell('["a"]')) == (pa.list_(pa.string()), ["a"])


def test_a_number_too_large_for_its_column_costs_only_its_row(bedrock):
    bedrock.service.respond = lambda call: f'{{"total": {call.prompt}}}'
    bedrock.run(["1", "9" * 30], output_type=Total, max_failed_fraction=1)
    assert bedrock.column("answer_status") == ["ok", "invalid"]
