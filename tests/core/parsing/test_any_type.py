import json
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Annotated, Literal

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, PrivateAttr, model_validator
from typing_extensions import TypedDict

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.output_types import require_closed
from airflow_provider_llm._core.evaluation.fields import fields_of
from airflow_provider_llm._core.parsing.types import Invalid, answer_type_for
from airflow_provider_llm._core.planning.prompt_digest import validators_digest

Money = Annotated[Decimal, Field(max_digits=30, decimal_places=2)]


def in_text(value, info):
    if value not in info.context["row"]["text"]:
        raise ValueError(f"{value!r} is not in the text")
    return value


Quote = Annotated[str, AfterValidator(in_text)]
Named = Annotated[Literal["red", "blue"], AfterValidator(in_text)]


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Line(BaseModel):
    quote: Quote


class Pair(TypedDict):
    a: int


@dataclass
class Flag:
    on: bool


class Private(BaseModel):
    _seen: int = PrivateAttr(0)
    a: int

    @model_validator(mode="after")
    def crash(self):
        return self.a / 0


class Hooked(BaseModel):
    a: int

    def model_post_init(self, context):
        assert self.a == context["row"]["a"]


class Tagged(BaseModel):
    colour: Named = Field(alias="Colour")
    sure: bool = True


@pytest.mark.parametrize(
    ("kind", "bare", "value"),
    [
        (bool, "true", True),
        (int, "42", 42),
        (float, "1.5", 1.5),
        (Money, "1234567890123456789012.34", Decimal("1234567890123456789012.34")),
        (Decimal, "0.12345678901234567890123", "0.12345678901234567890123"),
        (date, '"2026-01-02"', date(2026, 1, 2)),
        (Colour, '"Red"', "red"),
        (Named, '"red"', "red"),
        (list[Line], '[{"quote": "red"}]', [{"quote": "red"}]),
        (list[Money | None], "[1.1, null]", [Decimal("1.10"), None]),
        (dict[str, int], '{"a": 1}', [("a", 1)]),
        (int | None, "null", None),
        (int | str, '"x"', '"x"'),
        (Line | None, '{"quote": "red"}', {"quote": "red"}),
    ],
)
def test_a_value_comes_wrapped_or_bare(kind, bare, value):
    answer_type = answer_type_for(kind)
    assert answer_type.schema["type"] == "object"
    for frame in ("%s", '{"answer": %s}', '{"result": %s}', 'Here:\n```json\n{"label": %s}\n```'):
        assert answer_type.column([answer_type.cell(frame % bare, {"text": "a red hat"})]).to_pylist() == [value]


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (bool, "True", True),
        (date, "2026-01-02", date(2026, 1, 2)),
        (Pair, '{"a": 1}', {"a": 1}),
        (Flag, '{"on": true}', {"on": True}),
    ],
)
def test_other_spellings_and_objects(kind, text, value):
    assert answer_type_for(kind).cell(text) == value


@pytest.mark.parametrize(
    ("kind", "text", "detail"),
    [
        (Quote, "secret", "'secret' is not in the text"),
        (list[Line], '[{"quote": "secret"}]', "0.quote: 'secret' is not in the text"),
        (Named, "blue", "'blue' is not in the text"),
        (Colour, "secret", "Input should be 'red' or 'blue'"),
        (Line, "{}", "quote: Field required"),
        (Line, '{"quote": "secret', "EOF while parsing"),
        (Private, '{"a": 1}', "ZeroDivisionError: division by zero"),
        (Annotated[str, Field(max_length=3)], "secret", "at most 3 characters"),
        (Money, "1.234", "2 decimal places"),
        (Annotated[Decimal, Field(decimal_places=2)], "1e40", "decimal128(38, 2)"),
        (Annotated[Money, AfterValidator(lambda value: value / 3)], "1", "does not fit"),
        (int, str(2**64), "does not fit"),
        (str | None, "I cannot say, it is secret.", "no JSON"),
    ],
)
def test_the_detail_says_why_and_the_message_quotes_nothing(kind, text, detail):
    problem = answer_type_for(kind).problem(text, {"text": "a red hat"})
    assert detail in problem.detail
    assert "Value error" not in problem.detail
    assert "secret" not in str(problem)


class Forgetful(BaseModel):
    a: int

    @model_validator(mode="after")
    def check(self):
        assert self.a


def returning(kind, value):
    return Annotated[kind, AfterValidator(lambda _: value)]


@pytest.mark.filterwarnings("ignore:A custom validator is returning")
@pytest.mark.parametrize(
    ("kind", "text", "reason"),
    [
        (returning(int, 2.5), "5", "not of its type"),
        (list[returning(int, 2.5)], "[5]", "not of its type"),
        (returning(list[str], "a,b"), '["a", "b"]', "not of its type"),
        (returning(set[str], "a,b"), '["a", "b"]', "not of its type"),
        (returning(int, "3"), "3", "not of its type"),
        (returning(list[Pair], None), '[{"a": 1}]', "returned None"),
        (returning(Pair, None), '{"a": 1}', "returned None"),
        (Forgetful, '{"a": 1}', "returned None"),
    ],
)
def test_what_a_validator_returns_is_never_bent_to_fit_and_buys_no_repair(kind, text, reason):
    answer_type = answer_type_for(kind)
    with pytest.raises(Invalid, match=reason):
        answer_type.cell(text)
    assert answer_type.problem(text) is None


@pytest.mark.parametrize(("kind", "value"), [(int, 2.0), (float, 2), (int | None, None), (list[int], [1, None])])
def test_a_validator_may_return_what_the_column_holds(kind, value):
    answer_type = answer_type_for(returning(kind, value))
    assert answer_type.column([answer_type.cell("[1]" if kind == list[int] else "1")]).to_pylist() == [value]


@pytest.mark.parametrize("validator", [BeforeValidator, AfterValidator])
def test_digits_that_are_stated_after_a_validator_make_a_decimal_column(validator):
    answer_type = answer_type_for(
        Annotated[Decimal, validator(lambda value: value), Field(max_digits=8, decimal_places=2)] | None
    )
    assert (answer_type.arrow_type, answer_type.cell("1.5")) == (pa.decimal128(8, 2), Decimal("1.50"))


def test_a_set_has_the_same_order_in_every_process():
    assert answer_type_for(set[str]).cell(json.dumps(list("hgfedcba"))) == list("abcdefgh")
    assert answer_type_for(frozenset[int | None]).cell("[1000, null, 9, -1]") == [-1, 9, 1000, None]
    assert answer_type_for(Annotated[list[int], Field(json_schema_extra={"uniqueItems": True})]).cell("[2, 1]") == [
        2,
        1,
    ]


def test_space_around_a_text_goes_only_where_it_would_fail_a_check():
    assert answer_type_for(Annotated[str, Field(pattern="^[A-Z]{2}$")]).cell("DE\n") == "DE"
    assert answer_type_for(Quote).cell(" red\n", {"text": "a red hat"}) == "red"
    assert answer_type_for(Quote).cell(" red", {"text": "a red hat"}) == " red"


def test_a_long_detail_is_clipped():
    assert len(answer_type_for(Quote).problem("x" * 5000, {"text": ""}).detail) == 1000


def test_a_check_without_its_row_does_not_pass():
    assert "reads the row" in str(answer_type_for(Line).problem('{"quote": "a"}'))


def test_which_types_read_rows():
    assert all(answer_type_for(kind).reads_rows for kind in (Quote, Named, dict[str, list[Line]], Hooked))
    assert not any(answer_type_for(kind).reads_rows for kind in (str, int, Private, Money, Colour, Flag))
    assert answer_type_for(Hooked).problem('{"a": 1}', {"a": 1}) is None


def test_a_validator_changes_no_schema():
    assert answer_type_for(Quote).schema is None
    assert answer_type_for(Named).schema == answer_type_for(Literal["red", "blue"]).schema
    assert answer_type_for(Annotated[Line, AfterValidator(in_text)]).schema == Line.model_json_schema()


@pytest.mark.parametrize("kind", [None, "int", 3, in_text, [int], pa.Table, Flag(True)])
def test_what_is_no_type_of_an_answer_is_refused(kind):
    with pytest.raises(InputError, match="output_type"):
        answer_type_for(kind)


@given(st.decimals(-(10**27), 10**27, places=2))
def test_a_decimal_never_passes_through_a_float(number):
    assert MONEY.cell(f"[{number}]") == [number]


MONEY = answer_type_for(list[Money])


@pytest.mark.parametrize(
    ("kind", "text", "spelling"),
    [
        (bool, "true", {"answer": True}),
        (Colour, "RED", {"answer": "red"}),
        (Named, "blue", {"label": "blue"}),
        (Flag, '{"on": false}', {"on": False}),
        (Tagged, '{"Colour": "Blue"}', {"Colour": "blue", "sure": True}),
    ],
)
def test_a_classifier_learns_closed_answers_without_their_rows(kind, text, spelling):
    require_closed(kind)
    assert json.loads(answer_type_for(kind).spelling(text)) == spelling


def test_the_digest_follows_the_validators_of_any_type():
    def kind(limit):
        return list[Annotated[int, AfterValidator(lambda value: min(value, limit))]]

    assert validators_digest(kind(1)) == validators_digest(kind(1)) != validators_digest(kind(2))
    assert len({validators_digest(one) for one in (str, Quote, int, Flag, Pair, Colour)}) == 6


@pytest.mark.parametrize("kind", [Money, Decimal, Decimal | None])
def test_an_evaluation_compares_decimals_as_numbers(kind):
    field = fields_of(kind)["answer"]
    assert field.key(answer_type_for(kind).cell("15.3")) == field.key("$15.30")
    assert not field.can_give("many")
