"""Defaults do not turn a reply about something else into an answer, and a raw line break spoils none."""

import json
from dataclasses import dataclass
from uuid import UUID, uuid4

import pytest
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, RootModel, model_validator

from airflow_provider_llm._core.parsing.types import TypedAnswer


class Contact(BaseModel):
    name: str | None = None
    emails: list[str] = []


@dataclass
class Place:
    city: str | None = None


class Letter(BaseModel):
    subject: str
    to: list[Contact] = []
    place: Place | None = None


class Stamped(Contact):
    id: UUID = Field(default_factory=uuid4)


class Aliased(BaseModel):
    name: str | None = Field(None, validation_alias=AliasChoices("name", "who"))


class Unwrapping(Contact):
    @model_validator(mode="before")
    @classmethod
    def unwrap(cls, value):
        return value.get("contact", value)


class Open(Contact):
    model_config = ConfigDict(extra="allow")


@pytest.mark.parametrize(
    ("model", "reply"),
    [
        (Contact, {"contact": {"name": "Ann Lee"}}),
        (Contact, {"error": "I cannot help."}),
        (Contact, {"name": None, "person": "Ann Lee"}),
        (Contact, {"name": "Ann Lee", "Emails": ["a@example.com"]}),
        (Contact, {"name": "Ann Lee", "email": "a@example.com"}),
        (Contact, {"full_name": "Ann Lee", "emails": ["a@example.com"]}),
        (Contact, {"name": "Ann Lee", "details": {"emails": ["a@example.com"]}}),
        (Contact, Contact.model_json_schema()),
        (Stamped, {"contact": {"name": "Ann Lee"}}),
        (Letter, {"subject": "Hi", "to": [{"name": "Bo"}, {"contact": {"name": "Ann Lee"}}]}),
        (Letter, {"subject": "Hi", "place": {"town": "Oslo"}}),
        (RootModel[dict[str, Contact]], {"a": {"contact": {"name": "Ann Lee"}}}),
    ],
)
@pytest.mark.parametrize("frame", ["{}", "Here it is:\n```json\n{}\n```"])
def test_values_under_other_keys_are_no_answer(model, reply, frame):
    assert "other keys in their place" in str(TypedAnswer(model).problem(frame.format(json.dumps(reply))))


@pytest.mark.parametrize(
    ("model", "reply", "name"),
    [
        (Contact, {}, None),
        (Contact, {"name": None, "emails": [], "note": "Nobody is named."}, None),
        (Contact, {"name": "Ann Lee", "confidence": 0.9}, "Ann Lee"),
        (Aliased, {"who": "Ann Lee"}, "Ann Lee"),
        (Unwrapping, {"contact": {"name": "Ann Lee"}}, "Ann Lee"),
        (Open, {"phone": "123"}, None),
    ],
)
def test_an_answer_that_loses_nothing_stands(model, reply, name):
    assert TypedAnswer(model).parse(json.dumps(reply)).name == name


def test_the_row_is_invalid_and_has_no_value(memory):
    memory.service.respond = lambda call: '{"contact": {"name": "Ann Lee"}}'
    memory.run(["a"], output_type=Contact, max_failed_fraction=1)
    assert (memory.column("answer_status"), memory.column("answer")) == (["invalid"], [None])


@pytest.mark.parametrize("name", ["Ann\nLee", "Ann\r\n\tLee", "a\n{}", "a\x0c\n```\nb\n```"])
@pytest.mark.parametrize("frame", ["{}", "```json\n{}\n```", "<think>Hm.</think>{}", "Found:\n{}\nThat is all."])
def test_a_raw_control_character_in_a_string_is_text(name, frame):
    assert TypedAnswer(Contact).parse(frame.format(f'{{\n\t"name": "{name}"\n}}')).name == name


def test_a_mark_of_reasoning_between_raw_line_breaks_is_text():
    assert TypedAnswer(Contact).parse('{"name": "a\n</think>\n{}"}').name == "a\n</think>\n{}"


@pytest.mark.parametrize("reply", ['{"name": "Ann\nLee', '{"name": "a\n}", "boss": {"name": "Bo"}, "emails": ["a'])
def test_a_cut_off_answer_with_a_line_break_is_not_completed(reply):
    assert str(TypedAnswer(Contact).problem(reply)) == "The answer holds no JSON that can be read."


def test_a_line_break_is_billed_once(memory):
    memory.service.respond = lambda call: '{"name": "Ann\nLee"}'
    memory.run(["a"], output_type=Contact)
    assert (memory.column("answer")[0]["name"], memory.service.bill.total) == ("Ann\nLee", 1)
