"""Brings whatever a prompt returned into the one form that keys and services work from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.requests import Content, File, Turn, encode_content
from airflow_provider_llm._core.planning.attachments import any_file, attachment
from airflow_provider_llm._core.planning.printing import Skip, is_null

_SHAPES = 'text, a list of {"role": ..., "content": ...} messages, a request body as a dict, or None'


def normalise(system: Any, prompt: Any) -> tuple[str | None, Content]:
    if system is not None and not isinstance(system, str):
        raise InputError(f"The system function must return text or None, not {type(system).__name__}.")
    if isinstance(prompt, bytes):
        prompt = {"inputs": prompt}
    if isinstance(prompt, dict):
        prompt = _body(prompt)
    elif isinstance(prompt, list | tuple):
        system, prompt = _conversation(system, prompt)
    elif is_null(prompt):
        raise Skip("the prompt is null")
    elif not isinstance(prompt, str | dict):
        raise InputError(f"The prompt function must return {_SHAPES}, not {type(prompt).__name__}.")
    if not prompt or (isinstance(prompt, str) and prompt.isspace()):
        raise Skip("the prompt is empty")
    return system or None, prompt


def _body(body: dict[str, Any]) -> dict[str, Any]:
    """As it will be read back from the plan, so that what is checked is what is sent. Bytes become a `File`."""
    files = {name: any_file(value) for name, value in body.items() if isinstance(value, bytes)}
    return msgspec.json.decode(encode_content(body | files))


def _conversation(system: str | None, messages: list[Any] | tuple[Any, ...]) -> tuple[str, Content]:
    if messages and not any(isinstance(message, Mapping) and "role" in message for message in messages):
        messages = [{"role": "user", "content": messages}]  # the parts of one message
    instructions = [system] if system else []
    turns: list[Turn] = []
    for message in messages:
        if not isinstance(message, Mapping) or set(message) != {"role", "content"}:
            raise InputError(f"The prompt function must return {_SHAPES}.")
        role, content = message["role"], message["content"]
        parts = [_part(part) for part in (content if isinstance(content, list | tuple) else [content])]
        parts = [part for part in parts if not isinstance(part, str) or part.strip()]
        if role == "system" and all(isinstance(part, str) for part in parts):
            instructions.extend(map(str, parts))
        elif role not in ("user", "assistant"):
            raise InputError("A message's role must be user, assistant or, for text only, system.")
        elif not parts:
            raise Skip("a message is empty")
        else:
            turns.append({"role": role, "parts": parts})
    match turns:
        case [{"role": "user", "parts": [str(text)]}]:
            return "\n\n".join(instructions), text  # the same request as plain text, so the same key
    return "\n\n".join(instructions), turns


def _part(part: Any) -> str | File:
    if isinstance(part, Mapping) and part.get("type") == "text":
        part = part.get("text")
    if is_null(part):
        raise Skip("a message's content is null")
    if isinstance(part, bytes):
        return attachment(part)
    if not isinstance(part, str):
        raise InputError(f"A message's content must be text or the bytes of a file, not {type(part).__name__}.")
    return part
