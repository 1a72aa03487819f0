"""A digest changes with whatever could change a prompt, and with nothing that differs from night to night."""

import os
import subprocess
import sys
from datetime import date
from types import SimpleNamespace
from typing import Literal

import pytest

from airflow_provider_llm._airflow.runtime import _Remembered
from airflow_provider_llm._core.planning.prompt_digest import prompt_digest, validators_digest
from airflow_provider_llm._core.planning.prompts import Inputs, Prompter, Row, with_labels

IMPORTS = """
import dataclasses, datetime, enum, functools, json, logging, os, pathlib, random, re, string, sys, textwrap, time
from typing import Annotated
from pydantic import AfterValidator, BaseModel, Field, computed_field, field_serializer, field_validator
from pydantic import model_validator
"""
# In each, @@ stands for a text that the prompt depends on.
FUNCTIONS = [
    "prompt = lambda row: '@@' + row.text",
    "prompt = lambda row: [word + '@@' for word in row.text]",
    "def prompt(row, tone='@@'): return tone",
    "def prompt(row, *, tone='@@'): return tone",
    "prompt = (lambda tone: lambda row: [tone for _ in row])('@@')",
    "T = {'a': ['@@', {1.5, 'x', 'y'}, datetime.date(2020, 1, 1)]}\nprompt = lambda row: json.dumps(T)",
    "T = '@@'\ndef inner(n): return inner(n - 1) if n else T\nprompt = lambda row: textwrap.dedent(inner(2))",
    "@functools.cache\ndef inner(): return '@@'\nprompt = lambda row: inner()",
    "prompt = lambda row: row.text in {'a', 'b', 'c', '@@'}",
    "P = re.compile('a' * 300 + '@@')\nprompt = lambda row: P.sub('', row.text)",
    "T = string.Template('@@ $text')\nprompt = lambda row: T.substitute(row)",
    "prompt = '@@ {text}'.format_map",
    "prompt = functools.partial(lambda tone, row: tone, '@@')",
    "class E(enum.Enum):\n A = 'a'\n B = '@@'\nS = {E.A, E.B}\nprompt = lambda row: sorted(e.value for e in S)",
    "class M(BaseModel):\n a: str = Field(description='@@')\nprompt = lambda row: str(M.model_json_schema())",
    "class M(BaseModel):\n a: str\n b: int = 1\nm = M(a='@@', b=2)\nprompt = lambda row: m.a",
    "@dataclasses.dataclass(frozen=True)\nclass P:\n tone: str\n def __call__(s, row): return s.tone\nprompt = P('@@')",
    "class P:\n def ask(s, row): return s.tone\n @property\n def tone(s): return '@@'\nprompt = P().ask",
    "m = type(os)('helpers')\nm.TONE = '@@'\nprompt = lambda row: m.TONE",
    "def prompt(row):\n import json\n return json.dumps('@@')",
    "prompt = lambda row: row.day - datetime.timedelta(days=len('@@'))",
    "log = logging.getLogger(__name__)\ndef prompt(row):\n log.info('a'); logging.info('b')\n return '@@'",
    "def prompt(row):\n print(row, file=sys.stderr)\n return '@@'",
]
INNER = "\nclass Answer(BaseModel):\n parts: list[Inner | None]\n more: 'Answer | None' = None"
MODELS = [
    "class Inner(BaseModel):\n a: str\n" + body + INNER
    for body in (
        " @field_validator('a')\n @classmethod\n def v(cls, a): return a + T + os.environ['X']\nT = '@@'",
        " @model_validator(mode='after')\n def v(s): return s.ok()\n def ok(s): return '@@', datetime.date.today()",
        " b: Annotated[str, AfterValidator(lambda b: b in {'x', 'y', '@@'})]",
        " metadata: Annotated[str, AfterValidator(lambda b: open('@@'))]",
        " @field_serializer('a')\n def s(s, a):\n  import os\n  return '@@'",
        " @computed_field\n @property\n def c(s) -> str: return '@@'",
    )
]


def defined(code, name="prompt", text="one", module="dag"):
    names = {"__name__": module}
    exec(IMPORTS + code.replace("@@", text), names)
    return names[name]


def digest(prompt, *more, **named):
    return prompt_digest(Prompter(prompt, *more, **named))


def all_digests():
    template = digest("{{ row.a | f }} {{ s | sort }}", context={"s": set("abcdef")}, filters={"f": lambda a: a + "!"})
    functions = [digest(defined(code)) for code in FUNCTIONS]
    return [template, *functions, *(validators_digest(defined(code, "Answer")) for code in MODELS)]


@pytest.mark.parametrize("code", FUNCTIONS)
def test_a_function_is_known_by_what_it_does_and_not_by_its_place(code):
    first = digest(defined(code))
    assert first == digest(defined("\n\n" + code, module="moved"))
    assert len({None, first, digest(defined(code, text="another"))}) == 3


@pytest.mark.parametrize(
    "code",
    [
        *(
            f"prompt = lambda row: {body}"
            for body in ("open('f').read()", "os.environ['A']", "os.getenv('A')", "pathlib.Path('f').read_text()")
        ),
        *(
            f"prompt = lambda row: {body}"
            for body in ("datetime.datetime.now()", "time.time()", "random.random()", "eval('1')", "hash(row.text)")
        ),
        "clock = datetime.date.today\nprompt = lambda row: clock()",
        "P = pathlib.Path('f')\ndef inner(): return P.read_text()\nprompt = lambda row: inner()",
        "from airflow.sdk import Variable\nprompt = lambda row: Variable.get('a')",
        "import threading\nthing = threading.Lock()\nprompt = lambda row: str(thing)",
        "def prompt(row):\n import os\n return os.getcwd()",
        "numbers = iter([1, 2])\nprompt = lambda row: next(numbers)",
        "seen = []\ndef prompt(row):\n seen.append(row)\n return str(seen)",
        "n = 0\ndef prompt(row):\n global n\n n += 1\n return str(n)",
    ],
)
def test_a_function_that_sees_more_than_its_row_has_no_digest(code):
    assert digest(defined(code)) is None
    assert digest("{{ row.text }}", defined(code)) is None
    assert digest("{{ row.text | f }}", filters={"f": defined(code)}) is None


def test_what_a_function_only_records_is_left_out():
    seen, by_text, calls = [], {"all": 0}, 0

    def prompt(row):
        nonlocal calls
        calls += 1
        seen.append(row)
        by_text[row.text] = row
        by_text["all"] += 1
        return row.text

    before = digest(prompt)
    assert calls == 0
    prompt(Row(text="a"))
    assert digest(prompt) == before is not None


class Variables(SimpleNamespace):
    __module__ = "airflow.sdk"

    def get(self, name, default=None):
        return getattr(self, name, default)


def context(tone="kind", labels="x", variable="v", macro="m", other=1):
    return {
        "params": {"tone": tone, "labels": {"a": labels}, "other": other},
        "var": {"value": _Remembered(Variables(x=variable, other=other))},
        "shout": lambda text: text + macro,
        "ds": date(2020, 1, other),
        "task": Variables(name=other),
    }


@pytest.mark.parametrize(
    ("template", "depends_on"),
    [
        ("{{ row.text | upper | tojson }} {{ range(2) | list }}", None),
        ("{% for task in row.tasks %}{{ task.name }}{% endfor %}", None),
        ("{{ params.absent.deeper if params.absent is defined }}", None),
        ("{{ params.tone }}", "tone"),
        ("{{ params['tone'].upper() }}", "tone"),
        ("{{ params.get('tone', 'plain') }}", "tone"),
        ("{{ params.labels[row.kind] }}", "labels"),
        ("{{ params.labels.get(row.kind) }}", "labels"),
        ("{{ row[params.tone] }}", "tone"),
        ("{{ var.value.x }}", "variable"),
        ("{{ var.value.get('x', default='') }}", "variable"),
        ("{{ shout(row.text) }}", "macro"),
        ("{{ 'constant' | loud }}", "macro"),
        ("{{ row.words | map('loud') | join }}", "macro"),
    ],
)
def test_a_template_depends_on_just_what_it_uses(template, depends_on):
    def digest_with(**changes):
        names = context(**changes)
        return digest(template, context=names, filters={"loud": names["shout"]})

    first = digest_with()
    assert first == digest_with(other=2) is not None
    changed = [name for name in ("tone", "labels", "variable", "macro") if digest_with(**{name: "new"}) != first]
    assert changed == ([depends_on] if depends_on else [])


@pytest.mark.parametrize(
    "body", ["row.words | random", "lipsum()", "var.value[row.kind]", "var.value.absent", "task", "row.day.today()"]
)
def test_a_template_that_sees_more_than_can_be_listed_has_no_digest(body):
    assert digest("{{ " + body + " }}", context=context()) is None


def test_every_part_of_a_prompter_counts():
    digests = [
        None,
        digest("a"),
        digest("b"),
        digest("a", "b"),
        digest("b", "a"),
        digest("a", file_columns=["scan"]),
        *(digest(Inputs(columns)) for columns in ("a", "b", {"question": "a"})),
        *(digest("a", with_labels(None, labels), context={"choices": labels}) for labels in (["x", "y"], ["x", "z"])),
        *(digest("a", with_labels(lambda row: "b", labels)) for labels in (("x", "y"), ("x", "z"))),
    ]
    assert len(set(digests)) == len(digests)


@pytest.mark.parametrize("code", MODELS)
def test_validators_count_at_any_depth(code):
    first = validators_digest(defined(code, "Answer"))
    assert first == validators_digest(defined("\n\n" + code, "Answer", module="moved"))
    assert first != validators_digest(defined(code, "Answer", text="another"))


def test_texts_and_labels_have_no_validators():
    assert validators_digest(str) == validators_digest(Literal["a", "b"]) == validators_digest(Literal[1, 2])


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("seed", ["1", "2"])
def test_another_process_finds_the_same_digests(seed):
    program = [sys.executable, "-c", f"from {__name__} import all_digests; print(*all_digests())"]
    printed = subprocess.check_output(program, env=os.environ | {"PYTHONHASHSEED": seed}, text=True)
    assert printed.splitlines()[-1].split() == all_digests()
