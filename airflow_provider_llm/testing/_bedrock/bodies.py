"""Bedrock's request and response bodies: Converse, and each model family's own for InvokeModel."""

import base64
import json
import mimetypes
import re
from functools import lru_cache

from airflow_provider_llm.testing._bedrock.validation import check_request
from airflow_provider_llm.testing._calls import Answer, Json, Question, ServiceError, unit_vector
from airflow_provider_llm.testing._chat_bodies import (
    ANTHROPIC_KEYS,
    BodyFormat,
    allow_keys,
    check_complexity,
    check_roles,
    check_settings,
    malformed,
    parse_anthropic,
    parse_openai_chat,
    require_text,
    tool_input,
    write_anthropic,
    write_openai_chat,
)

_UNUSED_BLOCK_MEMBERS = dict.fromkeys(
    ("text", "image", "document", "video", "toolUse", "toolResult", "guardContent", "reasoningContent")
)
_LLAMA_TURN = re.compile(
    r"<\|(?:start_header_id|header_start)\|>(\w+)<\|(?:end_header_id|header_end)\|>\n{0,2}"
    r"(.*?)<\|eot(?:_id)?\|>",
    re.DOTALL,
)
_MISTRAL_TURN = re.compile(r"\[INST\] ?(.*?) ?\[/INST\](?: ?(.*?)</s>)?", re.DOTALL)
_LLAMA_DEFAULT_MAX_TOKENS = 512
_TITAN_DIMENSIONS = (256, 512, 1024)

_parse_schema = lru_cache(maxsize=64)(json.loads)


def _parse_converse(body: Json) -> Question:
    # The model is named outside the body, but the operation's shape requires it.
    check_request("bedrock-runtime", "Converse", {**body, "modelId": "model"})
    question = Question([], max_tokens=(body.get("inferenceConfig") or {}).get("maxTokens"))
    for message in body["messages"]:
        question.turns.append((message["role"], _converse_text(message["content"], question)))
    check_roles(question.turns, ("user", "assistant", "system"))
    if question.turns[0][0] != "user":
        raise ServiceError(400, "A conversation must start with a user message.")
    if body.get("system"):
        question.system = _converse_text(body["system"], question)
    tools = body.get("toolConfig") or {}
    if text_format := (body.get("outputConfig") or {}).get("textFormat"):
        question.schema = _parse_schema(text_format["structure"]["jsonSchema"]["schema"])
    elif forced := tools.get("toolChoice", {}).get("tool"):
        specs = {tool["toolSpec"]["name"]: tool["toolSpec"] for tool in tools["tools"] if "toolSpec" in tool}
        question.forced_tool = forced["name"]
        question.schema = specs[forced["name"]]["inputSchema"]["json"]
    return question


def _converse_text(blocks: list[Json], question: Question) -> str:
    if not blocks:
        raise malformed("a message's content is empty")
    texts = []
    for block in blocks:
        if block.get("text") is not None:
            texts.append(require_text(block["text"]))
            continue
        for kind in ("image", "document", "video", "audio"):
            if (media := block.get(kind)) and media["source"].get("bytes"):
                media_type = _media_type(kind, media.get("format", "txt"))
                question.attachments.append((media_type, base64.b64decode(media["source"]["bytes"])))
    return "\n".join(texts)


def _media_type(kind: str, extension: str) -> str:
    if kind != "document":
        return f"{kind}/{extension}"
    return mimetypes.guess_type(f"file.{extension}")[0] or "application/octet-stream"


def _parse_batch_converse(body: Json) -> Question:
    if "toolConfig" in body:
        raise ServiceError(400, "toolConfig is not supported in batch inference with Converse.")
    return _parse_converse(body)


def _write_converse(question: Question, answer: Answer, model: str) -> Json:
    reply = answer.reply
    stop_reason = {"stop": "end_turn", "length": "max_tokens", "refusal": "content_filtered"}[reply.finish]
    content: list[Json] = []
    if reply.reasoning:
        content.append({"reasoningContent": {"reasoningText": {"text": reply.reasoning}}})
    if (arguments := tool_input(question, answer)) is not None:
        content.append({"toolUse": {"toolUseId": "tool1", "name": question.forced_tool, "input": arguments}})
        stop_reason = "tool_use" if reply.finish == "stop" else stop_reason
    elif reply.text:
        content.append({"text": reply.text})
    return {
        "output": {"message": {"role": "assistant", "content": content}},
        "stopReason": stop_reason,
        "usage": {
            "inputTokens": answer.input_tokens,
            "outputTokens": answer.output_tokens,
            "totalTokens": answer.input_tokens + answer.output_tokens,
        },
        "metrics": {"latencyMs": 1},
    }


def _write_batch_converse(question: Question, answer: Answer, model: str) -> Json:
    body = _write_converse(question, answer, model)
    message = body["output"]["message"]
    message["content"] = [_UNUSED_BLOCK_MEMBERS | block for block in message["content"]]
    body["usage"].update(cacheReadInputTokens=None, cacheWriteInputTokens=None)
    body.update(additionalModelResponseFields=None, trace=None)
    return body


def _parse_claude(body: Json) -> Question:
    allow_keys(body, ANTHROPIC_KEYS | {"anthropic_version", "anthropic_beta"})
    if body["anthropic_version"] != "bedrock-2023-05-31":
        raise malformed("anthropic_version must be bedrock-2023-05-31")
    return parse_anthropic(body)


def _parse_nova(body: Json) -> Question:
    allow_keys(body, ("schemaVersion", "messages", "system", "inferenceConfig", "toolConfig"))
    question = _parse_converse({key: body[key] for key in ("messages", "system", "toolConfig") if key in body})
    settings = body.get("inferenceConfig", {})
    question.max_tokens = settings.get("maxTokens", settings.get("max_new_tokens"))
    return question


def _write_nova(question: Question, answer: Answer, model: str) -> Json:
    body = _write_converse(question, answer, model)
    del body["metrics"]
    body["usage"].update(cacheReadInputTokenCount=0, cacheWriteInputTokenCount=0)
    return body


def _parse_llama(body: Json) -> Question:
    allow_keys(body, ("prompt", "max_gen_len", "temperature", "top_p", "images"))
    prompt = require_text(body["prompt"])
    turns = _LLAMA_TURN.findall(prompt) or [("user", prompt)]
    return Question(
        [turn for turn in turns if turn[0] != "system"],
        system=dict(turns).get("system"),
        max_tokens=body.get("max_gen_len", _LLAMA_DEFAULT_MAX_TOKENS),
    )


def _write_llama(question: Question, answer: Answer, model: str) -> Json:
    return {
        "generation": answer.reply.text,
        "prompt_token_count": answer.input_tokens,
        "generation_token_count": answer.output_tokens,
        "stop_reason": _stop_or_length(answer),
    }


def _stop_or_length(answer: Answer) -> str:
    """Completion bodies have no word for a refusal."""
    return "length" if answer.reply.finish == "length" else "stop"


def _parse_mistral_prompt(body: Json) -> Question:
    allow_keys(body, ("prompt", "max_tokens", "stop", "temperature", "top_p", "top_k"))
    prompt = require_text(body["prompt"])
    turns = []
    for asked, answered in _MISTRAL_TURN.findall(prompt):
        turns += [("user", asked), ("assistant", answered)] if answered else [("user", asked)]
    return Question(turns or [("user", prompt)], max_tokens=body.get("max_tokens"))


def _write_mistral_prompt(question: Question, answer: Answer, model: str) -> Json:
    return {"outputs": [{"text": answer.reply.text, "stop_reason": _stop_or_length(answer)}]}


def _write_gpt_oss(question: Question, answer: Answer, model: str) -> Json:
    body = write_openai_chat(question, answer, model)
    if reasoning := answer.reply.reasoning:
        body["choices"][0]["message"]["content"] = f"<reasoning>{reasoning}</reasoning>{answer.reply.text}"
    return body


def _titan_format(dimensions: int) -> BodyFormat:
    def parse(body: Json) -> Question:
        allow_keys(body, ("inputText", "dimensions", "normalize", "embeddingTypes"))
        if dimensions not in _TITAN_DIMENSIONS:
            raise malformed(f"dimensions must be one of {_TITAN_DIMENSIONS}")
        return Question([("user", require_text(body["inputText"]))], wants_text=False)

    def write(question: Question, answer: Answer, model: str) -> Json:
        return {"embedding": unit_vector(question.prompt, int(dimensions)), "inputTextTokenCount": answer.input_tokens}

    return BodyFormat(parse, write)


def _parse_unknown(body: Json) -> Question:
    texts = [body[key] for key in ("prompt", "inputText", "inputs") if isinstance(body.get(key), str)]
    return Question([("user", texts[0] if texts else json.dumps(body, ensure_ascii=False))])


def _write_unknown(question: Question, answer: Answer, model: str) -> Json:
    return {"echo": question.prompt, "reply": answer.reply.text}


CONVERSE = BodyFormat(_parse_converse, _write_converse)
BATCH_CONVERSE = BodyFormat(_parse_batch_converse, _write_batch_converse)
_CLAUDE = BodyFormat(_parse_claude, write_anthropic)
_MISTRAL_CHAT = BodyFormat(parse_openai_chat, write_openai_chat)
_UNKNOWN = BodyFormat(_parse_unknown, _write_unknown)
_FAMILIES = {
    "anthropic.": _CLAUDE,
    "amazon.nova": BodyFormat(_parse_nova, _write_nova),
    "meta.llama": BodyFormat(_parse_llama, _write_llama),
    "mistral.": BodyFormat(_parse_mistral_prompt, _write_mistral_prompt),
    "openai.gpt-oss": BodyFormat(parse_openai_chat, _write_gpt_oss),
}


def check_for_model(model: str, body: Json, question: Question) -> None:
    """What the model's maker refuses, whichever body carries it."""
    if "anthropic.claude" not in model:
        return
    config = body.get("inferenceConfig") or {}
    sampling = {
        "max_tokens": question.max_tokens,
        "temperature": config.get("temperature"),
        "top_p": config.get("topP"),
    }
    check_settings(model, sampling | (body.get("additionalModelRequestFields") or {}) | body)
    if question.schema and not question.forced_tool:
        check_complexity(question.schema)


def invoke_format(model: str, body: Json) -> BodyFormat:
    if "amazon.titan-embed-text" in model:
        return _titan_format(body.get("dimensions", _TITAN_DIMENSIONS[-1]))
    if "mistral." in model and "messages" in body:
        return _MISTRAL_CHAT
    for marker, body_format in _FAMILIES.items():
        if marker in model:
            return body_format
    # An application profile's ARN hides its model, but a Claude body names itself.
    return _CLAUDE if "anthropic_version" in body else _UNKNOWN
