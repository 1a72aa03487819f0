"""Bedrock's records: which body each model family takes, and how result lines read."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import msgspec

from airflow_provider_llm._core.contract.errors import InputError, RowError
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.results import Result, failure
from airflow_provider_llm._core.contract.settings import Generation
from airflow_provider_llm._formats import anthropic, converse, openai_chat
from airflow_provider_llm._formats.replies import answer, embedding, json_text

_LLAMA_MARKERS = re.compile(r"<\|\w+\|>")
_MISTRAL_MARKERS = re.compile(r"\[/?INST\]|</?s>")


def _llama3_prompt(request: Request) -> dict[str, Any]:
    return _llama(request, "<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>")


def _llama4_prompt(request: Request) -> dict[str, Any]:
    return _llama(request, "<|header_start|>{}<|header_end|>\n\n", "<|eot|>")


def _llama(request: Request, header: str, end: str) -> dict[str, Any]:
    turns = "".join(header.format(role) + text + end for role, text in _texts(request, _LLAMA_MARKERS))
    return {"prompt": f"<|begin_of_text|>{turns}{header.format('assistant')}"}


def _mistral_prompt(request: Request) -> dict[str, Any]:
    prompt, system = "<s>", ""
    for role, text in _texts(request, _MISTRAL_MARKERS):
        if role == "system":
            system = text + "\n\n"
        elif role == "user":
            prompt, system = f"{prompt}[INST] {system}{text} [/INST]", ""
        else:
            prompt += f" {text}</s>"
    return {"prompt": prompt}


def _texts(request: Request, markers: re.Pattern[str]) -> list[tuple[str, str]]:
    texts = [("system", request.system)] if request.system else []
    for turn in request.turns:
        if not all(isinstance(part, str) for part in turn["parts"]):
            raise InputError('This model family takes no attachments. Use invocation_type="Converse".')
        texts.append((turn["role"], "\n\n".join(map(str, turn["parts"]))))
    # The format has no way to escape them, and a row must not be able to speak as the system.
    if any(markers.search(text) for _, text in texts):
        raise RowError('The text holds one of the model\'s control markers. Use invocation_type="Converse".')
    return texts


def _parse_llama(body: dict[str, Any]) -> Result:
    tokens = body.get("prompt_token_count"), body.get("generation_token_count")
    return answer(body, body["generation"] or "", body.get("stop_reason"), *tokens)


def _parse_mistral(body: dict[str, Any]) -> Result:
    output = body["outputs"][0]
    return answer(body, output["text"] or "", output.get("stop_reason"), None, None)


FamilyName = Literal["anthropic", "nova", "llama", "llama4", "mistral", "mistral-chat", "gpt-oss", "titan-embed", "raw"]


class Family(NamedTuple):
    settings: Callable[[Generation], dict[str, Any]]
    prompt: Callable[[Request], dict[str, Any]]
    model_ids: str = "(?!)"


CONVERSE = Family(converse.settings, converse.prompt)
FAMILIES: dict[FamilyName, Family] = {
    "anthropic": Family(
        lambda g: {"anthropic_version": "bedrock-2023-05-31", **anthropic.settings(g)},
        anthropic.prompt,
        r"anthropic\.claude",
    ),
    "nova": Family(lambda g: converse.settings(g, nova=True), converse.prompt, r"amazon\.nova"),
    "llama": Family(lambda g: openai_chat.settings(g, "max_gen_len"), _llama3_prompt, r"meta\.llama3"),
    "llama4": Family(lambda g: openai_chat.settings(g, "max_gen_len"), _llama4_prompt, r"meta\.llama4"),
    "mistral": Family(openai_chat.settings, _mistral_prompt, r"mistral\.(mistral-7b|mixtral|.*-2402)"),
    "mistral-chat": Family(openai_chat.settings, openai_chat.prompt, r"mistral\."),
    "gpt-oss": Family(
        lambda g: openai_chat.settings(g, "max_completion_tokens"),
        lambda r: openai_chat.text_only(r, "gpt-oss"),
        r"openai\.gpt-oss",
    ),
    "titan-embed": Family(
        lambda g: g.request_params, lambda r: {"inputText": r.text}, r"amazon\.titan-embed-(text|g1)"
    ),
}

# These share a family's name but not its answers. They are asked with a dict.
_OWN_SHAPES = re.compile(r"nova-.*(canvas|reel|embed)|claude-(v\d|instant)")

# Refusals that concern the account, though some have the status of a bad request, and what to do about each.
_ACCOUNT_ADVICE = (
    (
        re.compile(r"(^|: )(Operation not allowed|Your account is not authorized to perform this action)"),
        "AWS does not let this account use the model or batch jobs yet. Ask AWS Support to verify the account.",
    ),
    (
        re.compile(r"Model use case details have not been submitted"),
        "Send Anthropic's use-case form once, from the model's page in the Bedrock console.",
    ),
    (
        re.compile(r"required AWS Marketplace actions"),
        "An account's first call to this model needs aws-marketplace:Subscribe, Unsubscribe and ViewSubscriptions.",
    ),
)

# Each shape is known by a key that only it has, together with the type of that key's value.
_PARSERS: tuple[tuple[str, type, Callable[[dict[str, Any]], Result]], ...] = (
    ("output", dict, converse.parse),
    ("content", list, anthropic.parse),
    ("choices", list, openai_chat.parse),
    ("generation", str, _parse_llama),
    ("outputs", list, _parse_mistral),
    ("embedding", list, lambda body: embedding(body, body["embedding"], body.get("inputTextTokenCount"))),
)


class _OutputRecord(msgspec.Struct, rename="camel", gc=False):
    """Leaves out `modelInput`, which is most of each line."""

    record_id: str | int | None = None
    model_output: Any = None
    error: dict[str, Any] | str | None = None


_decode_line = msgspec.json.Decoder(_OutputRecord).decode


def family_of(model: str) -> FamilyName | None:
    """From a model id, or an ARN that holds one. The ARN of an application profile tells nothing."""
    if re.search(r":(application-inference-profile|imported-model)/", model):
        return None
    return next((name for name, f in FAMILIES.items() if re.search(rf"(^|[./]){f.model_ids}", model)), None)


def answers_in_known_shape(model: str) -> bool:
    return family_of(model) is not None and not _OWN_SHAPES.search(model)


def account_refusal(message: object) -> str | None:
    """The message with advice added, if it concerns the account and not a row."""
    advice = next((advice for wording, advice in _ACCOUNT_ADVICE if wording.search(str(message))), None)
    return advice and f"{str(message).rstrip('. ')}. {advice}"


def parse_body(body: Any, strict: bool = False) -> Result:
    """A body of a shape that we do not know is the answer itself, as JSON. With `strict` it is unreadable."""
    if not isinstance(body, dict) and not strict:
        return answer(body, json_text(body), "stop", None, None)
    for key, kind, parse in _PARSERS:
        if isinstance(body.get(key), kind):
            return parse(body)
    if "stopReason" in body:
        return converse.parse({"output": None, **body})
    if not body or (strict and "embeddingsByType" not in body):  # Titan's binary vectors come only there
        raise ValueError("no answer in a known shape")
    first = body["results"][0] if isinstance(body.get("results"), list) and body["results"] else body
    reasons = (first.get(key) for key in ("finish_reason", "stop_reason", "completionReason"))
    return answer(body, json_text(body), next(filter(None, reasons), "stop"), None, None)


def parse_line(line: bytes, strict: bool = False) -> Result:
    record = _decode_line(line)
    error = record.error
    if isinstance(error, dict) and error:
        code = error.get("errorCode")
        result = failure(error.get("errorMessage"), code, int(str(code)) if str(code).isdecimal() else None)
    elif error:
        result = failure(error, "error")
    elif record.model_output is None:
        raise ValueError("neither an output nor an error")
    else:
        result = parse_body(record.model_output, strict)
    if error and (refusal := account_refusal(result.error)):
        result.error, result.http_status = refusal, 403
    result.id = None if record.record_id is None else str(record.record_id)
    return result
