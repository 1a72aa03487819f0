import json
import re
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_provider_llm._core.contract.errors import InputError, RowError
from airflow_provider_llm._core.planning.prompts import Prompter, Row, Skip
from tests.core.planning.asking import ask


@given(st.text().filter(str.strip))
def test_row_text_is_never_rendered(text):
    assert ask("<{{ row.text }}>", {"text": text}) == f"<{text}>"


@pytest.mark.parametrize(
    ("prompt", "row", "expected"),
    [
        ("{{ row.text }}", {"Text ": "a"}, "a"),
        (lambda row: row.text + row["text"], {"Text ": "a"}, "aa"),
        (lambda row: row.get("note", "none"), {"text": "a"}, "none"),
        ("{{ row.items }} {{ row.order.values }}", {"items": 2, "order": {"values": 3}}, "2 3"),
        ("{{ row['the text'] }}", {"the text": "a"}, "a"),
        ("{{ row.note | default('none') }}", {"note": None}, "none"),
        ("{{ row.note or 'none' }}", {"note": None}, "none"),
        ("a{% if row.note is not none %}{{ row.note }}{% endif %}", {"note": None}, "a"),
        ("{{ row.a }}/{{ row.b }}", {"a": "", "b": 0}, "/0"),
        ("{{ row | tojson }}", {"a": "<é>", "b": None}, '{"a": "<é>", "b": null}'),
        ("{% for k, v in row.items() %}{{ k }}={{ v }};{% endfor %}", {"a": 1, "b": 2}, "a=1;b=2;"),
        (lambda row: [{"role": "user", "content": row.text}], {"text": "a"}, "a"),
    ],
)
def test_what_a_prompt_gives(prompt, row, expected):
    assert ask(prompt, row) == expected


@pytest.mark.parametrize(
    ("prompt", "row"),
    [
        ("Triage: {{ row.text }}", {"text": None}),
        ("Triage: {{ row.text }}", {"text": float("nan")}),
        ("Triage: {{ row.text }}", {"text": " "}),
        ("{{ row.text | upper }}", {"text": None}),
        ("{{ row.text[:5] }}", {"text": None}),
        ("{{ row.text.strip() }}", {"text": None}),
        ("{{ 'a' ~ row.text }}", {"text": None}),
        ("{{ row.text | truncate(9) }}", {"text": None}),
        ("{{ row.order.note }}", {"order": {"note": None}}),
        ("{{ row.order.note }}", {"order": None}),
        (lambda row: None, {"text": "a"}),
        (lambda row: "", {"text": "a"}),
        (lambda row: "a" + row.text, {"text": None}),
    ],
)
def test_a_row_with_nothing_to_ask_is_skipped(prompt, row):
    with pytest.raises(Skip):
        ask(prompt, row)


def test_a_prompt_that_raises_fails_its_row_without_quoting_it():
    with pytest.raises(RowError) as failure:
        ask(lambda row: str(int(row.text)), {"text": "private"})
    assert str(failure.value) == "The prompt raised ValueError"


def test_a_malformed_conversation_is_bad_input():
    with pytest.raises(InputError, match="role"):
        ask(lambda row: [{"role": "robot", "content": "a"}], {})


def no_answer(row):
    return None


def changes_its_row(row):
    return "a" + row.pop("text")


def outcomes(prompt, row):
    """Over enough calls for Python to specialise the function, which moves the instruction that raises."""
    prompter, seen = Prompter(prompt), set()
    for _ in range(40):
        with pytest.raises((Skip, RowError)) as raised:
            prompter(Row(row))
        seen.add(raised.type)
    return seen


@pytest.mark.parametrize(
    "prompt",
    [
        lambda row: row.text.strip(),
        lambda row: row.text[:5],
        lambda row: str(len(row.text)),
        lambda row: "".join([row.title, row.text]),
        lambda row: re.sub("a", "b", row.text),
        lambda row: row.title.replace("a", row.text),
        lambda row: str(row.text * 2 + 1),
        lambda row: str(row.text + row.note),
        lambda row: f"{row.text:.2f}",
        lambda row: json.loads(row.text),
        lambda row: textwrap.shorten(row.text, 9),
        lambda row: ("" if row.note is None else row.note.strip()) + row.text,
        changes_its_row,
        "{{ row.get('text') + 'a' }}",
        "{{ row.text | round }}",
        "{{ row.text | abs }}",
        "{{ row.text // 2 }}",
        "{{ -row.text }}",
        "{{ 2 ** row.text }}",
    ],
)
def test_a_prompt_that_uses_a_null_as_a_value_skips_the_row(prompt):
    assert outcomes(prompt, {"title": "a", "note": None, "text": None}) == {Skip}


def test_nan_used_as_text_skips_the_row():
    assert outcomes(lambda row: "a" + row.text, {"text": float("nan")}) == {Skip}


@pytest.mark.parametrize(
    "prompt",
    [
        lambda row: re.match("z", row.title).group(),
        lambda row: "a" + no_answer(row),
        lambda row: str(len(no_answer(row))),
        lambda row: "".join([row.note or "", no_answer(row)]),
        lambda row: (row.note or "") + re.match("z", row.title).group(),
        lambda row: ("" if row.note is None else row.note.strip()) + no_answer(row),
        lambda row: (0 if row.note is None else row.note) + row.title,
        lambda row: row.title.split(row.note, "one"),
        lambda row: f"{row.note}" + no_answer(row),
        lambda row: str(int(f"NoneType {row.note}")),
        "{{ row.note or '' }}{{ row.title + none }}",
    ],
)
def test_a_bug_is_an_error_even_in_a_row_with_a_null(prompt):
    assert outcomes(prompt, {"title": "a", "note": None}) == {RowError}
