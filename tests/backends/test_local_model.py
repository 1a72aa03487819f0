from enum import Enum
from typing import Literal

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException
from pydantic import BaseModel, Field

from airflow_provider_llm import LLMTableOperator
from tests.harness import read_output, run_task

pytest.importorskip("mistralrs")


class Colour(Enum):
    RED = "red"
    GREEN = "green"


class Look(BaseModel):
    colour: Colour
    ripe: bool


class Fruit(BaseModel):
    look: Look
    count: int = Field(ge=1, le=9)


@pytest.fixture
def ask(tmp_path):
    def rows_for(*texts, **changes):
        arguments = {
            "task_id": "ask",
            "source": [{"text": text} for text in texts],
            "prompt": "{{ row.text }}",
            "model": "local:",
            "destination": str(tmp_path / "out"),
            "work_dir": str(tmp_path / "work"),
            "max_failed_fraction": 1,
        }
        run_task(lambda: LLMTableOperator(**arguments | changes))
        return read_output(tmp_path / "out").to_pylist()

    return rows_for


def test_output_type_is_enforced_on_a_prompt_that_asks_for_prose(ask):
    [row] = ask("Write a poem about the sea.", output_type=Fruit, max_tokens=60)
    assert row["answer_status"] == "ok"
    assert Fruit.model_validate_json(row["answer_raw"]).model_dump(mode="json") == row["answer"]
    assert row["answer_cost_usd"] == 0


def test_a_tagged_union_is_enforced(ask):
    class Cat(BaseModel):
        kind: Literal["cat"]

    class Dog(BaseModel):
        kind: Literal["dog"]

    class Owner(BaseModel):
        pet: Cat | Dog = Field(discriminator="kind")

    [row] = ask("I have a dog.", output_type=Owner, max_tokens=30)
    assert row["answer_status"] == "ok"
    assert Owner.model_validate_json(row["answer_raw"]).pet.kind in ("cat", "dog")


def test_a_cut_off_answer_is_truncated(ask):
    [row] = ask("Tell a long story.", max_tokens=3)
    assert (row["answer_status"], row["answer"], row["answer_output_tokens"]) == ("truncated", None, 3)


def test_an_over_long_prompt_fails_only_its_row(ask):
    long, short = ask("word " * 9000, "An apple.", output_type=Look, max_tokens=30)
    assert (long["answer_status"], short["answer_status"]) == ("error", "ok")
    assert "context of 8,192 tokens" in long["answer_error"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"request_params": {"tools": []}}, "request_params.tools: unknown setting"),
        ({"request_params": {"top_k": -1}}, "request_params.top_k"),
        ({"options": {"dtype": "F8"}}, "options.dtype"),
        ({"model": "local:./no-such-folder"}, "no model folder"),
        ({"mode": "batch"}, "no batch API"),
    ],
)
def test_bad_settings_fail_before_anything_is_stored(ask, tmp_path, changes, cause):
    with pytest.raises(AirflowFailException, match=cause):
        ask("Hello", **changes)
    assert not (tmp_path / "work").exists()


def test_a_schema_that_cannot_be_enforced_is_refused(ask):
    class Tags(BaseModel):
        tags: set[str]

    with pytest.raises(AirflowFailException, match=r"cannot be enforced.*uniqueItems"):
        ask("Hello", output_type=Tags)


def test_a_folder_without_weights_is_refused(ask, tmp_path):
    with pytest.raises(AirflowFailException, match="safetensors"):
        ask("Hello", model=f"local:{tmp_path}")
