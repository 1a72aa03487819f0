"""The Anthropic Messages and OpenAI chat bodies, which several services carry."""

import base64
import json
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from airflow_provider_llm.testing._calls import Answer, Json, Question, ServiceError

ANTHROPIC_KEYS = frozenset(
    {"max_tokens", "messages", "system", "temperature", "top_p", "top_k", "stop_sequences"}
    | {"tools", "tool_choice", "thinking", "metadata", "output_config"}
)


@dataclass(frozen=True)
class BodyFormat:
    """How one family of models is asked, and how it answers."""

    parse: Callable[[Json], Question]
    write: Callable[[Question, Answer, str], Json]

    def read(self, body: Json) -> Question:
        try:
            question = self.parse(body)
        except KeyError as error:
            raise malformed(f"required key [{error.args[0]}] not found") from error
        except (TypeError, ValueError, AttributeError, IndexError) as error:
            raise malformed(f"a value has the wrong type or form ({error})") from error
        limit = question.max_tokens
        if limit is not None and (type(limit) is not int or limit < 1):
            raise malformed("the token limit must be a positive integer")
        return question


def malformed(reason: str) -> ServiceError:
    return ServiceError(400, f"Malformed input request: {reason}, please reformat your input and try again.")


def allow_keys(body: Json, allowed: Collection[str]) -> None:
    for key in body:
        if key not in allowed:
            raise malformed(f"extraneous key [{key}] is not permitted")


def require_text(text: Any) -> str:
    if not isinstance(text, str) or not text.strip():
        raise malformed("text must be a string that is not blank")
    return text


def check_roles(turns: Iterable[tuple[str, str]], allowed: Collection[str]) -> None:
    roles = {role for role, _ in turns}
    if unknown := roles.difference(allowed):
        raise malformed(f"the role [{unknown.pop()}] is not permitted in messages")
    if "user" not in roles:
        raise malformed("messages must include one from the user")


def tool_input(question: Question, answer: Answer) -> Json | None:
    """The reply as the arguments of the tool that the request forces, if it can be."""
    if question.forced_tool is None:
        return None
    try:
        arguments = json.loads(answer.reply.text)
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def parse_anthropic(body: Json) -> Question:
    question = Question([], max_tokens=body["max_tokens"])
    for message in body["messages"]:
        question.turns.append((message["role"], _anthropic_text(message["content"], question)))
    check_roles(question.turns, ("user", "assistant"))
    if body.get("system"):
        question.system = _anthropic_text(body["system"], question)
    if output_format := body.get("output_config", {}).get("format"):
        question.schema = output_format["schema"]
    elif name := body.get("tool_choice", {}).get("name"):
        question.forced_tool = name
        question.schema = {tool["name"]: tool for tool in body["tools"]}[name]["input_schema"]
    return question


def _anthropic_text(content: str | list[Json], question: Question) -> str:
    if isinstance(content, str):
        return require_text(content)
    texts = []
    for block in content:
        if block["type"] == "text":
            texts.append(require_text(block["text"]))
        elif block["type"] in ("image", "document") and "data" in (source := block["source"]):
            data = source["data"]
            raw = base64.b64decode(data, validate=True) if source["type"] == "base64" else data.encode()
            question.attachments.append((source["media_type"], raw))
    return "\n".join(texts)


def write_anthropic(question: Question, answer: Answer, model: str) -> Json:
    reply = answer.reply
    stop_reason = {"stop": "end_turn", "length": "max_tokens", "refusal": "refusal"}[reply.finish]
    content: list[Json] = []
    if reply.reasoning:
        content.append({"type": "thinking", "thinking": reply.reasoning, "signature": "c3RhbmQtaW4="})
    if (arguments := tool_input(question, answer)) is not None:
        content.append({"type": "tool_use", "id": "toolu_1", "name": question.forced_tool, "input": arguments})
        stop_reason = "tool_use" if reply.finish == "stop" else stop_reason
    elif reply.text:
        content.append({"type": "text", "text": reply.text})
    return {
        "id": "msg_standin",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": content,
        "stop_reason": stop_reason,
        "stop_sequence": None,
        "usage": {"input_tokens": answer.input_tokens, "output_tokens": answer.output_tokens},
    }


def parse_openai_chat(body: Json) -> Question:
    question = Question([], max_tokens=body.get("max_completion_tokens", body.get("max_tokens")))
    instructions = []
    for message in body["messages"]:
        text = _openai_text(message["content"], question)
        if message["role"] in ("system", "developer"):
            instructions.append(text)
        else:
            question.turns.append((message["role"], text))
    check_roles(question.turns, ("user", "assistant", "tool"))
    question.system = "\n".join(instructions) or None
    if body.get("response_format", {}).get("type") == "json_schema":
        question.schema = body["response_format"]["json_schema"]["schema"]
    return question


def _openai_text(content: str | list[Json] | None, question: Question) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content:
        if part["type"] == "text":
            texts.append(part["text"])
            continue
        url = part.get("image_url", {}).get("url") or part.get("file", {}).get("file_data", "")
        if url.startswith("data:"):
            media_type, data = url.removeprefix("data:").split(";base64,")
            question.attachments.append((media_type, base64.b64decode(data, validate=True)))
    return "\n".join(texts)


def write_openai_chat(question: Question, answer: Answer, model: str) -> Json:
    reply = answer.reply
    return {
        "id": "chatcmpl-standin",
        "object": "chat.completion",
        "created": 0,
        "model": model,
        "choices": [
            {
                "index": 0,
                "message": {"role": "assistant", "content": reply.text, "refusal": None},
                "finish_reason": "content_filter" if reply.finish == "refusal" else reply.finish,
            }
        ],
        "usage": {
            "prompt_tokens": answer.input_tokens,
            "completion_tokens": answer.output_tokens,
            "total_tokens": answer.input_tokens + answer.output_tokens,
        },
    }
