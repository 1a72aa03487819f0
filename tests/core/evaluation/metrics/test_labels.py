from datetime import date, datetime
from decimal import Decimal
from typing import Literal

import pyarrow as pa
import pytest
from pydantic import BaseModel, Field

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.evaluation.labels import check_sample, is_labelled
from tests.core.evaluation.metrics.answers import Letter, Ticket, judged, variant


@pytest.mark.parametrize(
    ("field", "answer", "same", "different"),
    [
        ("category", "card_arrival", ["Card Arrival", " CARD_ARRIVAL\n", "card-arrival", "card\xa0 arrival"], ["card"]),
        ("category", None, ["none", "NULL", "n/a"], ["billing"]),
        ("urgent", True, [True, "TRUE", " true", 1, 1.0, "1", "Yes", "y", Decimal("1.0")], [False, 0, "no", 2]),
        ("urgent", False, [False, "FALSE", 0, 0.0, "0", "No"], [True, "maybe"]),
        ("count", 11, [11, 11.0, "11", " 11.0 ", "011", "+11"], [12, 11.5, "eleven"]),
        ("count", 1200, ["1,200", "1 200", "1.2e3"], ["1.200"]),
        ("count", 2**60 + 1, [2**60 + 1], [2**60]),
        ("amount", 0.3, [0.1 + 0.2, "0.30", "$0.30", "0,3", ".3", pa.scalar(0.3, pa.float32())], [0.31, "-0.3"]),
        ("tags", ["a", "b"], [["B", "a"], "a, b", "b;a", '["a","b"]', "['a', 'b']"], ["a", "a, b, c"]),
        ("due", date(2026, 3, 1), [date(2026, 3, 1), datetime(2026, 3, 1), "2026-03-01 "], ["2026-01-03"]),  # noqa: DTZ001
        ("note", "Café  Rouge\n", ["cafe\u0301 rouge", "\ufeffCAFÉ ROUGE"], ["cafe"]),
        ("note", "007", [7, 7.0, "007"], ["7"]),
        ("note", "yes", [True], [False]),
    ],
)
def test_labels_match_as_people_type_them(field, answer, same, different):
    def is_right(label):
        answers = variant([Ticket(**{field: answer})], Ticket)
        try:
            return judged({"label": [label]}, {field: "label"}, only=answers).dissent == [0]
        except InputError:
            return False

    assert [label for label in same if not is_right(label)] == []
    assert [label for label in different if is_right(label)] == []


@pytest.mark.parametrize(
    ("choices", "answers", "labels", "dissent"),
    [
        ((10, 11), [11, 10], ["11.0", "11"], [0, 1]),
        (("10", "11"), ["11", "10"], [11.0, 11.0], [0, 1]),
        (("yes", "no", "unsure"), ["yes", "no"], [True, True], [0, 1]),
        (("a", "A"), ["a", "a"], ["a ", "A"], [0, 1]),
        (("A", "F"), ["F", "F"], ["f", "no"], [0, 1]),
        ((-1, 1), [-1, 1], ["-1", "-1"], [0, 1]),
    ],
)
def test_a_literal_keeps_its_choices_apart(choices, answers, labels, dissent):
    assert judged({"label": labels}, "label", only=variant(answers, Literal[choices])).dissent == dissent


def test_a_field_may_have_choices_of_several_types():
    class Guests(BaseModel):
        count: Literal[1, "many"]

    stored = variant([{"count": '"many"'}, {"count": "1"}, {"count": "1"}], Guests)
    assert judged({"label": ["Many", "many", "1.0"]}, "label", only=stored).dissent == [0, 1, 0]


def test_blank_cells_are_no_labels():
    rows = pa.table(
        {
            "text": pa.array(["a", "", " \xa0", None, None, None]).dictionary_encode(),
            "number": [None, None, float("nan"), 0.0, None, None],
            "flag": [None, None, None, None, False, None],
            "empty": pa.nulls(6),
        }
    )
    found = is_labelled(rows, {name: name for name in rows.column_names})
    assert found.to_pylist() == [True, False, False, True, True, False]


@pytest.mark.parametrize(
    ("expected", "output_type", "min_accuracy", "message"),
    [
        ({"catgory": "label"}, Ticket, None, "field 'catgory'.*Did you mean 'category'"),
        ({"category": "lable"}, Ticket, None, "column 'lable'.*Did you mean 'label'"),
        ("label", Ticket, None, "Say which it labels"),
        ({"category": "label"}, Letter, None, "has no fields"),
        ("blank", Letter, None, "no labels"),
        ("label", Letter, None, "never give any label.*'billing'"),
        ({}, Ticket, None, "expected must be"),
        (["label"], Letter, None, "expected must be"),
        (None, Letter, 0.9, "needs expected"),
        ("label", str, 90, "such as 0.9"),
    ],
)
def test_bad_input_is_refused(expected, output_type, min_accuracy, message):
    with pytest.raises(InputError, match=message):
        check_sample(pa.table({"label": ["billing"], "blank": [" "]}), expected, {"only": output_type}, min_accuracy)


def test_labels_that_can_never_be_given_are_listed_and_wrong():
    summary = judged({"label": ["A", "spam", "spam", "z"]}, "label", only=variant("aaaa")).summary
    assert "'spam' (2), 'z' (1)" in summary["warnings"][0]
    assert summary["variants"]["only"]["fields"]["answer"]["impossible_labels"] == {"spam": 2, "z": 1}
    assert summary["variants"]["only"]["accuracy"] == 0.25


def test_a_row_is_judged_on_the_fields_that_it_has_labels_for():
    columns = {"c": ["billing", None, "card arrival"], "u": [None, "no", "no"]}
    only = judged(columns, {"category": "c", "urgent": "u"}, only=variant([Ticket()] * 3, Ticket)).summary["variants"]
    assert only["only"]["accuracy"] == 2 / 3
    assert [(field["accuracy"], field["judged"]) for field in only["only"]["fields"].values()] == [(0.5, 2), (1, 2)]


def test_variants_may_have_different_output_types():
    class Reasoned(BaseModel):
        why: str = ""
        category: Letter = Field(alias="Category")

    variants = {"typed": variant([Reasoned(Category="a")] * 2, Reasoned), "plain": variant("ab")}
    summary = judged({"label": ["a", "b"]}, {"category": "label"}, **variants, text=variant("BB", str)).summary
    assert [each["accuracy"] for each in summary["variants"].values()] == [0.5, 1, 0.5]
    with pytest.raises(InputError, match="variant 'typed' does not have"):
        check_sample(pa.table({"label": [1]}), {"urgent": "label"}, {"other": Ticket, "typed": Reasoned})
