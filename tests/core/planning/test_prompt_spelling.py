"""What a template may not send to a model: a placeholder that was never filled, or Python's spelling of a value."""

import json
import re
from datetime import date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import jinja2
import pandas as pd
import pytest
from airflow.providers.common.compat.sdk import AirflowFailException
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2.sandbox import SandboxedEnvironment

from airflow_provider_llm import LLMTableOperator
from airflow_provider_llm._core.planning.printing import Null, Skip, is_null
from airflow_provider_llm._core.planning.prompts import Prompter, Row
from tests.core.planning.asking import ask
from tests.harness import tickets

DAY = date(2026, 3, 1)
OF_ROW = ["{row.text}", "{ row.text }", "{row[text]}", "{row['text']}", "${row.text}", "{row.text!r}", "$row.text"]
BARE = ["{text}", "{ Text }", "${text}", "$text", "%(text)s", "{text!r}", "{text:>9}", "{text | upper}"]


@pytest.mark.parametrize("name", ["prompt", "system"])
@pytest.mark.parametrize("placeholder", [*OF_ROW, '{"a": "{row.text}"}', "{{ row.id }} {row.text | upper}"])
def test_single_braces_are_refused_when_the_dag_is_parsed(name, placeholder):
    arguments = {"prompt": "{{ row.text }}", name: f"Classify: {placeholder}"}
    with pytest.raises(Exception, match=re.escape("Write {{ row.text }}")):
        LLMTableOperator(task_id="t", source="in.csv", destination="out", model="openai:m", **arguments)


@pytest.mark.parametrize("name", ["prompt", "system"])
@pytest.mark.parametrize("placeholder", [*BARE, "{{ row.id }}: {text}", "{row}"])
def test_a_placeholder_that_names_a_column_is_refused_before_buying(memory, name, placeholder):
    with pytest.raises(AirflowFailException, match=r"(?i)Write \{\{ row(\.text| \| tojson) \}\}"):
        memory.run(tickets(2), **{name: f"Classify: {placeholder}"})
    assert not memory.service.bill.total


@pytest.mark.parametrize(
    "text",
    [
        "Tell a joke.",
        'Reply as {"text": "...", "row": {"id": 1}}, or {} or {text: string, id: 1} or {row: 1}.',
        '{"$id": "a"} costs $5, or 5%(roughly)',
        r"Put it in \boxed{text}, as {label}.",
        "{% raw %}{row.text} {text}{% endraw %}{# {row.text} #}",
        "Start with 'Dear {text}' for {{ row.text }}",
    ],
)
def test_other_braces_are_text(text):
    prompter = Prompter(text)
    prompter.check(["id", "text"])
    assert prompter(Row(text="a"))[1] == jinja2.Template(text).render(row={"text": "a"})


@pytest.mark.parametrize("null", [None, float("nan")])
@pytest.mark.parametrize(
    "template",
    [
        "{{ row.tags | join(', ') }}",
        "{{ row.tags }}",
        "{{ row }}",
        "{{ row.values() | list }}",
        "{{ 'a' ~ row.tags }}",
        "{{ 'a' ~ row.tags[1] }}",
        "{{ row.tags | map('upper') | join }}",
        "{{ row.tags | pprint }}",
        "{{ '%s %s' % (row.tags[0], row.tags[1]) }}",
        "{{ '%s' | format(row.tags[1]) }}",
        "{{ '{}'.format(row.tags[1]) }}",
        "{{ 'a' | replace('a', row.tags[1]) }}",
        "{% for tag in row.tags %}{{ tag | title }}{% endfor %}",
        "{% for tag in row.tags %}{{ tag | int }}{% endfor %}",
        "{% for k, v in row.order.items() %}{{ k ~ v }}{% endfor %}",
        "{{ [row.order] | map(attribute='note') | list }}",
    ],
)
def test_a_null_inside_a_value_skips_the_row(template, null):
    with pytest.raises(Skip):
        ask(template, {"tags": ["late", null], "order": {"note": null}})


@pytest.mark.parametrize(
    "template", ["row.n | sum", "row.n | sort", "row.n[1] + 1", "row.n[1].real", "' '.join(row.n[1:])"]
)
def test_a_null_that_is_computed_with_skips_the_row(template):
    with pytest.raises(Skip):
        ask("{{ " + template + " }}", {"n": [1, None]})


@pytest.mark.parametrize(
    ("template", "value", "expected"),
    [
        ("{{ row.v | select | join(', ') }}", ["a", None, "b"], "a, b"),
        ("{{ row.v | map('default', '-') | join }}", ["a", None], "a-"),
        ("{{ row.v | tojson }}", [None, float("nan"), DAY], '[null, null, "2026-03-01"]'),
        ("{{ row.v }}", [DAY], "['2026-03-01']"),
        ("{{ row }}", DAY, "{'v': '2026-03-01'}"),
        ("{{ 'on ' ~ row.v | sort }}", [DAY], "on ['2026-03-01']"),
        ("{{ row.v | join }}", [{"at": datetime.fromisoformat("2026-03-01T09:00")}], "{'at': '2026-03-01 09:00:00'}"),
        (
            "{{ row.v | string }}",
            [pd.Timestamp("2026-03-01"), timedelta(hours=1)],
            "['2026-03-01 00:00:00', '1:00:00']",
        ),
        ("{{ row.v }}", [Decimal("1.50"), UUID(int=0)], f"[1.50, '{UUID(int=0)}']"),
        ("{{ row.v | pprint }}", DAY, "'2026-03-01'"),
        ("{{ row.v | select }}", ["a"], "['a']"),
        (
            "{{ '%(n).1f' % row.v }} {{ '{0[on]:%Y}'.format(row.v) }}",
            {"n": Decimal(1), "on": DAY, "x": None},
            "1.0 2026",
        ),
    ],
)
def test_what_a_nested_value_prints_as(template, value, expected):
    assert ask(template, {"v": value}) == expected


class Released(SandboxedEnvironment):
    """The rules of release b5572c2: only a dict's null, and a null that is printed alone, were looked at."""

    def getattr(self, obj, attribute):
        is_key = isinstance(obj, dict) and attribute in obj
        return self.getitem(obj, attribute) if is_key else super().getattr(obj, attribute)

    def getitem(self, obj, argument):
        value = super().getitem(obj, argument)
        return Null() if isinstance(obj, dict) and is_null(value) else value


def as_released(template, row):
    environment = Released(undefined=jinja2.StrictUndefined, finalize=lambda value: Null() if is_null(value) else value)
    environment.tests["none"] = lambda value: value is None or isinstance(value, Null)
    environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False, default=str)
    return environment.from_string(template).render(row=row)


LEAVES = st.none() | st.booleans() | st.integers(-9, 9) | st.floats(-9, 9) | st.text("ab <'é", max_size=3)
LEAVES |= st.sampled_from([DAY, Decimal("1.50"), timedelta(1)])
VALUES = st.recursive(
    LEAVES, lambda v: st.lists(v, max_size=3) | st.dictionaries(st.sampled_from("ab"), v), max_leaves=4
)
STEPS = [
    *(f"(@ | {name})" for name in ("upper", "string", "trim", "e", "tojson", "length", "first", "list", "pprint")),
    *("(@ | join(', '))", "(@ | select | list)", "(@ | reject('none') | join)", "(@ | replace('b', 'x'))", "@.a"),
    *("(@ | map('string') | list)", "(@ | default('-', true))", "(@ or '-')", "(@ ~ '!')", "(@ is none)", "@[0]"),
    *("('%s' % (@,))", "('%s' | format(@))", "'{}'.format(@)", "(@ % 2)", "[@, 1]", "@.items()", "(@ | sort)"),
]
FRAMES = ["{{ @ }}", "{% for x in @ %}{{ x }};{% endfor %}", "{% for x in @ if x %}{{ x ~ '' }}{% endfor %}"]
PYTHON = re.compile(r"none|datetime\.|decimal\(", re.I)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(VALUES, st.lists(st.sampled_from(STEPS), max_size=2), st.sampled_from(FRAMES))
def test_a_prompt_that_was_right_is_the_same_and_no_other_spells_python(value, steps, frame):
    expression, stages = "row.v", []
    for step in steps:
        stages.append(expression := step.replace("@", expression))
    template, row = "<" + frame.replace("@", expression), {"v": value, "id": 1}
    try:
        before = as_released(template, row)
    except Exception:
        return
    try:
        now = Prompter(template + "{{ '' * row.id }}")(Row(row))[1]
    except Skip:
        now = None
    # A later step can hide the spelling that an earlier one made, as in taking its length.
    made = [before, *(as_released(f"{{{{ {stage} if {stage} is string else '' }}}}", row) for stage in stages)]
    assert not PYTHON.search(now or "") if PYTHON.search("".join(made)) else now == before
