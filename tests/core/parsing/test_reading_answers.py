"""Replies that hold a good answer in an unusual form, and their neighbours that do not."""

import json
from enum import Enum
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, RootModel

from airflow_provider_llm import parse_results
from airflow_provider_llm._core.parsing.types import answer_type_for
from airflow_provider_llm._formats import vertex

TEXT, CHOICE = answer_type_for(str), answer_type_for(Literal["billing", "shipping"])
HARMONY = "<|channel|>analysis<|message|>Maybe {a}.<|end|><|start|>assistant<|channel|>final"


class Note(BaseModel):
    text: str


NOTE = answer_type_for(Note)
LEAD_UPS = [
    "It could be {a} or {b}.\n</think>\n\n@",
    'A draft: {"text": "no"}</think>@',
    "So {it} is billing. </think> @",
    "so it is billing </think>\n\n@",
    'A 5" disk.</think>@',
    "</think>\n\n@",
    "I must not write `</think>` early.\n</think>\n@",
    "<think>I must not write `</think>` early.</think>@",
    "<think> let me see </think> @",
    "<think>a</think>\n<think>b</think>\n@",
    " " * 30 + "<THINKING>a</THINKING>@",
    "a.</seed:think>@",
    "<thought>a</thought>@",
    "[THINK]a[/THINK]@",
    "a.[/THINK]@",
    "◁think▷a◁/think▷@",
    "<think>a</think>\n<answer>\n@\n</answer>",
    "<|START_THINKING|>a<|END_THINKING|><|START_RESPONSE|>@<|END_RESPONSE|>",
    "<|channel>thought\na<channel|>@",
    HARMONY + "<|message|>@<|return|>",
    HARMONY + " <|constrain|>json<|message|>@",
    "<|channel|>final<|message|>@",
    "analysisMaybe {a}.assistantfinal@",
]


@pytest.mark.parametrize("reply", LEAD_UPS)
def test_reasoning_stays_out_of_the_answer(reply):
    assert TEXT.cell(reply.replace("@", "billing")) == "billing"
    assert CHOICE.cell(reply.replace("@", "billing")) == "billing"
    assert NOTE.cell(reply.replace("@", '{"text": "a </think> b"}')) == {"text": "a </think> b"}


def test_an_answer_after_reasoning_may_begin_in_lower_case():
    assert TEXT.cell("I weigh {a} and {b}</think> the second one") == "the second one"


@pytest.mark.parametrize("reply", ["<think>a", "a.\n</think>\n", "[THINK]a", "<|channel|>analysis<|message|>a<|end|>"])
def test_reasoning_alone_is_no_answer(reply):
    assert str(TEXT.problem(reply)) == "The model gave reasoning but no answer."


@pytest.mark.parametrize(
    "reply",
    [
        "Close it with </think> at the end.",
        "The closing tag is </think>",
        "The closing tag is </think>. Then comes the answer.",
        "Strip `</think>` first.",
        'It prints "done.</think>" twice.',
        "It prints '</think>' twice.",
        "</think> is the closing tag.",
        "<think> and </think> are tags.",
        "Models write <think>a.</think>Then they answer.",
        "Like so:\n```\na\n</think>\n\nb\n```",
        '{"log": "a.\\n</think>\\n\\nb"}',
        "The answer follows <|channel|>final<|message|> in that format.",
        "analysis of the data",
        "<answer>4</answer>",
    ],
)
def test_an_answer_that_quotes_a_mark_stays_whole(reply):
    assert TEXT.cell(reply) == reply


@pytest.mark.parametrize(
    "reply",
    [
        "```json\n@\n```",
        "```JSON\r\n@\r\n```\r\nFill in {name}.",
        "````json\n@\n````",
        "```json\n@",
        "~~~\n@\n~~~",
        "Run:\n```sh\necho ${HOME} {}\n```\nThen:\n```json\n@\n```",
        "Run:\n```sh\nls\n```\n@",
        'For example {"text": "no"}. Mine:\n```json\n@\n```',
        '```json\n{"other": 1}\n```\n```json\n@\n```',
        "```json\n@\n```\nAgain:\n```json\n@\n```",
        "{name} is filled in [1]: @ and so is {other}",
        'The form is {"text": <words>}, so: @',
        "An open { brace, then @ :-}",
    ],
)
def test_json_is_found_among_fences_and_braces(reply):
    note = {"text": 'Run ```json\n{"text": "x"}\n``` or ```ls }```'}
    assert NOTE.cell(reply.replace("@", json.dumps(note))) == note


@pytest.mark.parametrize(
    "reply",
    [
        '{"a": {"text": "x"}, oops}',
        '{"a": oops, "b": {"text": "x"}}',
        'Here: [{"text": "x"}, {"text": ',
        '{"a": {"text": "x"}}',
        'Like {"text": "x"}:\n```json\n{"text": oops}\n```',
        '{"a" ' * 5_000,
    ],
    ids=range(6),
)
def test_a_part_of_a_value_is_not_the_answer(reply):
    assert NOTE.problem(reply)


@pytest.mark.parametrize(
    "reply",
    [
        *("billing", "Billing", " BILLING\n", '"billing"', "'Billing'.", "**Billing**", "`billing`", "“billing”"),
        *("Label: billing", "```\nbilling\n```", '{"label": "Billing"}', '```json\n{"label": " \'billing\' "}\n```'),
    ],
)
def test_a_label_is_read_in_any_case_spacing_or_quoting(reply):
    assert CHOICE.cell(reply) == "billing"


@pytest.mark.parametrize(
    ("labels", "reply", "meant"),
    [
        (("needs_review", "done"), "Needs Review", "needs_review"),
        (("mW", "MW"), " MW", "MW"),
        (("mW", "MW"), "mw", None),
        (("a b", "a_b"), "A-B", None),
        (("A", "B"), "A-", None),
        (("A", "B"), "A*", None),
        (("C", "Go"), "C++", None),
        (("1", "12"), "-1", None),
        (("1", "12"), "1-2", None),
        (("1", "5"), ".5", None),
        ((1, 2), '{"label": "2"}', 2),
        (("billing", "shipping"), "not billing", None),
        (("billing", "shipping"), "billing, shipping", None),
        (("billing", "shipping"), "bill", None),
    ],
)
def test_a_label_is_taken_only_where_one_can_be_meant(labels, reply, meant):
    choice = answer_type_for(Literal[labels])
    assert (None if choice.problem(reply) else choice.cell(reply)) == meant


class Size(Enum):
    EXTRA_LARGE = "extra large"
    SMALL = "small"


class Cat(BaseModel):
    kind: Literal["cat"]
    mood: Literal["calm", "wild"]


class Dog(BaseModel):
    kind: Literal["dog"]
    mood: str


class Order(BaseModel):
    sizes: list[Size | None] = Field(alias="Sizes")
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]]
    stock: dict[Size, tuple[int, Size]]
    free: Literal["small"] | str


def test_labels_are_mended_at_any_depth_and_free_text_is_not():
    reply = {
        "Sizes": ["EXTRA_LARGE", None],
        "pets": [{"kind": "Cat", "mood": "Calm"}, {"kind": "DOG", "mood": "Calm"}],
        "stock": {"Small": [1, "Small "]},
        "free": "Small",
    }
    assert answer_type_for(Order).parse(json.dumps(reply)).model_dump(mode="json") == {
        "sizes": ["extra large", None],
        "pets": [{"kind": "cat", "mood": "calm"}, {"kind": "dog", "mood": "Calm"}],
        "stock": {"small": [1, "small"]},
        "free": "Small",
    }
    assert answer_type_for(RootModel[Size]).cell("Small") == "small"


def chat(text="billing", finish="stop"):
    choice = {"message": {"content": text}, "finish_reason": finish}
    return {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}


def claude(finish="end_turn"):
    content = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "billing"}]
    return {"content": content, "stop_reason": finish, "usage": {"input_tokens": 7, "output_tokens": 2}}


def gemini(finish="STOP"):
    candidate = {"content": {"parts": [{"text": "billing"}]}, "finishReason": finish}
    return {"candidates": [candidate], "usageMetadata": {"promptTokenCount": 7, "candidatesTokenCount": 2}}


RESPONSE = {
    "status": "completed",
    "error": None,
    "output": [{"type": "message", "content": [{"type": "output_text", "text": "billing"}]}],
    "usage": {"input_tokens": 7, "output_tokens": 2},
}


@pytest.fixture
def parsed(tmp_path):
    def parse(service, *lines):
        file = tmp_path / "results.jsonl"
        file.write_text("\n".join(map(json.dumps, lines)))
        return list(parse_results(file, service=service))

    return parse


@pytest.mark.parametrize("service", ["vertex", "gemini", "bedrock", "openai", "anthropic"])
def test_the_body_chooses_the_parser(parsed, service):
    lines = [
        line
        for body in (chat(), chat("Maybe {a}.\n</think>\n\nbilling"), claude(), gemini(), RESPONSE)
        for line in (
            {"custom_id": "r1", "request": {"messages": []}, "response": body, "status": ""},
            {"custom_id": "r1", "response": {"status_code": 200, "body": body}, "error": None},
            {"recordId": "r1", "modelOutput": body},
        )
    ]
    read = [(r.id, r.status, r.text, r.input_tokens, r.output_tokens) for r in parsed(service, *lines)]
    assert read == [("r1", "ok", "billing", 7, 2)] * len(lines)


def test_a_line_of_our_own_vertex_job_has_the_id_that_was_given(parsed):
    sent = json.loads(vertex.line("r1", {"contents": []}))
    lines = [sent | {"response": gemini()}, {"request": sent["request"], "response": gemini()}]
    assert [(result.id, result.text) for result in parsed("vertex", *lines)] == [("r1", "billing")] * 2


def test_vertex_errors_vectors_and_unknown_bodies(parsed):
    refusal = {"type": "error", "error": {"type": "invalid_request_error", "message": "No."}}
    vector = {"embeddings": {"values": [0.5], "statistics": {"token_count": 3}}}
    *errors, embedded, unknown = parsed(
        "vertex",
        {"custom_id": "r1", "response": refusal},
        {"custom_id": "r1", "response": {}, "status": "Bad Request: No."},
        {"custom_id": "r1", "response": {"status_code": 400, "body": {"error": {"message": "No."}}}},
        {"instance": {"key": "r2", "content": "a"}, "predictions": [vector], "status": ""},
        {"custom_id": "r3", "request": {"text": "private"}, "response": {"novel": "text"}},
    )
    assert [(e.id, e.status, e.retryable, e.error[-3:]) for e in errors] == [("r1", "error", False, "No.")] * 3
    assert (embedded.id, embedded.embedding, embedded.input_tokens) == ("r2", [0.5], 3)
    assert (unknown.id, unknown.status, unknown.text) == ("r3", "error", '{"novel":"text"}')


@pytest.mark.parametrize(
    "body", [claude("schema_enforcement_failed"), gemini("MALFORMED_RESPONSE"), chat(finish="new")]
)
def test_a_fault_or_an_unknown_finish_is_worth_another_round(parsed, body):
    [result] = parsed("vertex", {"custom_id": "r1", "response": body})
    assert (result.status, result.retryable, result.text, result.input_tokens) == ("error", True, "billing", 7)
