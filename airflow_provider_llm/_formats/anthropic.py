"""Anthropic's Messages bodies, on its own API and on Bedrock."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import msgspec

from airflow_provider_llm._core.contract.errors import InputError, RowError
from airflow_provider_llm._core.contract.requests import File, Request
from airflow_provider_llm._core.contract.results import Result, failure
from airflow_provider_llm._core.contract.settings import Generation
from airflow_provider_llm._formats import schemas
from airflow_provider_llm._formats.replies import Block, answer_in, input_total, token_count

# Other errors can pass.
_HTTP_STATUSES = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
}
_OUT_OF_MONEY = re.compile(
    r"reached your [\w ]{0,30}usage limits|enforced_spend_limit_reached|credit balance is too low", re.IGNORECASE
)
_BILLED_APART = ("compaction", "advisor_message")

_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d)(?:-(\d))?(?!\d)")
_LEAST_BUDGET = 1024

Schema = dict[str, Any]

# Claude's limits for a whole schema, from Anthropic's guide to structured outputs, December 2026.
_MAX_UNIONS = 16
_MAX_OPTIONAL = 24
_UNSUPPORTED = schemas.BOUNDS.union(
    ("minProperties", "maxProperties", "patternProperties", "propertyNames", "dependentRequired", "dependentSchemas"),
    ("contains", "minContains", "maxContains", "not", "if", "then", "else"),
)


def settings(generation: Generation) -> dict[str, Any]:
    params: dict[str, Any] = dict(generation.request_params)
    if stop := params.pop("stop", None):
        params["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    return {"max_tokens": generation.max_tokens, **params}


def prompt(request: Request) -> dict[str, Any]:
    messages = [{"role": turn["role"], "content": [_block(p) for p in turn["parts"]]} for turn in request.turns]
    return {"messages": messages, "system": request.system} if request.system else {"messages": messages}


def _block(part: str | File) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = "image" if part["media_type"].startswith("image/") else "document"
    return {"type": kind, "source": {"type": "base64", **part}}


def with_schema(settings: dict[str, Any], schema: dict[str, Any], *, claude: bool = True) -> dict[str, Any]:
    output_format = {"format": {"type": "json_schema", "schema": fitted(schema, claude=claude)}}
    return settings | {"output_config": settings.get("output_config", {}) | output_format}


def parse(body: dict[str, Any]) -> Result:
    blocks = map(_read_block, body["content"] or [])
    return answer_in(body, blocks, body.get("stop_reason"), model=body.get("model"), **_tokens(body.get("usage") or {}))


def _read_block(block: dict[str, Any]) -> tuple[Block, Any]:
    kind = block.get("type") or ""
    if kind == "text":
        return Block.TEXT, block["text"]
    if kind == "tool_use":
        return Block.CALL, block["input"]
    if kind in ("thinking", "redacted_thinking"):
        return Block.REASONING, None
    is_step = kind.endswith(("_tool_use", "_tool_result")) or kind in ("compaction", "fallback", "mcp_tool_listing")
    return Block.STEP if is_step else Block.UNKNOWN, block


def _tokens(usage: dict[str, Any]) -> dict[str, int | None]:
    """Anthropic counts the cache beside `input_tokens`, and some of its own calls beside the reply's."""
    own_calls = (call for call in usage.get("iterations") or () if call.get("type") in _BILLED_APART)
    tokens: dict[str, int | None] = {"input_tokens": None, "output_tokens": None}
    for call in (usage, *own_calls):
        fresh, read, written = map(call.get, ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"))
        counts = {
            "input_tokens": input_total(fresh, read, written),
            "output_tokens": call.get("output_tokens"),
            "reasoning_tokens": (call.get("output_tokens_details") or {}).get("thinking_tokens"),
            "cache_read_tokens": read,
            "cache_write_tokens": written,
            "cache_write_1h_tokens": (call.get("cache_creation") or {}).get("ephemeral_1h_input_tokens"),
        }
        for name, count in counts.items():
            if count is not None:
                tokens[name] = (tokens.get(name) or 0) + (token_count(count) or 0)
    return tokens


def account_advice(message: object) -> str | None:
    """What to do about an error that reads like a bad request or a rate limit, but concerns the account."""
    if not _OUT_OF_MONEY.search(str(message)):
        return None
    return "This concerns the account, not a row. Raise the limit or add credit in Anthropic's console."


class _MessageBatchLine(msgspec.Struct, gc=False):
    custom_id: str
    result: dict[str, Any]


_decode_line = msgspec.json.Decoder(_MessageBatchLine).decode


def parse_line(line: bytes) -> Result:
    record = _decode_line(line)
    kind = record.result["type"]
    if kind == "succeeded":
        result = parse(record.result["message"])
    elif kind == "errored":
        error = record.result["error"].get("error") or record.result["error"]
        if advice := account_advice(error):
            result = failure(f"{error.get('message')} {advice}", error.get("type"), _HTTP_STATUSES["billing_error"])
        else:
            result = failure(error.get("message"), error.get("type"), _HTTP_STATUSES.get(error.get("type")))
    elif kind in ("canceled", "expired"):
        result = failure(f"The request was {kind} before it ran.", kind)
    else:
        raise ValueError("a result of an unknown type")
    result.id = record.custom_id
    return result


@cache
def version(model: str) -> float | None:
    """4.5 for claude-haiku-4-5, also inside a Bedrock id. None where the name shows no version of Claude."""
    found = _VERSION.search(model)
    return float(f"{found[1]}.{found[2] or 0}") if found else None


def check_settings(model: str, request: Request, body: Mapping[str, Any], betas: Sequence[str] = ()) -> None:
    """`body` has the names of the Messages API. A row that brings its own body fails alone."""
    if problem := next(_problems(model, body, betas), None):
        raise (RowError if isinstance(request.content, dict) else InputError)(problem)
    enforced = isinstance(body.get("output_config"), dict) and body["output_config"].get("format")
    if enforced and isinstance(request.content, list) and request.content[-1]["role"] == "assistant":
        raise RowError("Claude cannot enforce output_type on a conversation that ends with the assistant's turn.")


def _problems(model: str, body: Mapping[str, Any], betas: Sequence[str]) -> Iterator[str]:
    number, thinking = version(model) or 0, body.get("thinking")
    temperature, top_p, top_k = (body.get(name) for name in ("temperature", "top_p", "top_k"))
    has_budget = isinstance(thinking, dict) and thinking.get("type") == "enabled"
    fixed_sampling = 4.7 <= number < 6
    if has_budget and fixed_sampling:
        yield f'{model} takes no thinking budget. Use "thinking": {{"type": "adaptive"}} in request_params.'
    if has_budget:
        yield from _budget_problems(body, betas)
    if fixed_sampling or has_budget:
        changed = {
            "temperature": temperature not in (None, 1),
            "top_p": isinstance(top_p, int | float) and top_p < (0.99 if fixed_sampling else 0.95),
            "top_k": top_k is not None,
        }
        if names := " and ".join(name for name, is_changed in changed.items() if is_changed):
            when = "" if fixed_sampling else " while it thinks"
            yield f"{model} refuses a changed {names}{when}. Leave that out of request_params."
    if 4.1 <= number < 4.7 and temperature is not None and top_p is not None:
        yield f"{model} takes temperature or top_p, but not both. Leave one out of request_params."


def _budget_problems(body: Mapping[str, Any], betas: Sequence[str]) -> Iterator[str]:
    budget, max_tokens = body["thinking"].get("budget_tokens"), body.get("max_tokens")
    # Thinking between tool calls has one budget for many replies.
    spans_replies = body.get("tools") and "interleaved-thinking" in str(betas)
    if not isinstance(budget, int | float) or budget < _LEAST_BUDGET:
        yield f"thinking.budget_tokens must be a number of at least {_LEAST_BUDGET}."
    elif isinstance(max_tokens, int) and budget >= max_tokens and not spans_replies:
        yield (
            f"max_tokens={max_tokens} must be above thinking.budget_tokens={budget}, since it holds both the thinking "
            f"and the answer. Raise it, for example to {int(budget) + _LEAST_BUDGET}."
        )


def check_schema(schema: Schema) -> None:
    """What neither service can enforce, whatever the model."""
    for node in (node for root in _roots(schema) for node in _nodes(root)):
        if not node.get("$ref", "#/$defs/").startswith("#/$defs/"):
            raise InputError("output_type refers to a schema outside itself, which this service cannot enforce.")
        if any(isinstance(value, dict | list) for value in (*node.get("enum", ()), node.get("const"))):
            raise InputError("output_type has a choice among lists or objects, which this service cannot enforce.")
    if schemas.depth(schema) == math.inf:
        raise InputError("output_type refers to itself, which this service's structured output cannot enforce.")


def fitted(schema: Schema, *, claude: bool = True) -> Schema:
    check_schema(schema)
    # Neither a reference inside allOf nor definitions beside a union or a reference are taken.
    has_all_of = any("allOf" in node for root in _roots(schema) for node in _nodes(root))
    if has_all_of or schema.keys() & {"anyOf", "oneOf", "$ref"}:
        schema = _inlined(schema, schema.get("$defs", {}))
    if not claude:
        return schemas.closed(schema, without=_UNSUPPORTED)
    # Whether a model that is used twice counts twice is not documented, so that reading is tried first.
    for uses in (_uses(schema), Counter(["", *schema.get("$defs", {})])):
        strict = schemas.closed(schema, without=_UNSUPPORTED)
        if (unions := _trade_unions(schema, strict, uses)) <= _MAX_UNIONS:
            return strict
    raise InputError(
        f"output_type has too many fields that may be null or have several types: {unions - _MAX_UNIONS} more than "
        f"Claude can enforce. It takes {_MAX_UNIONS}, and {_MAX_OPTIONAL} more that have one type and the default "
        "None. Give more fields that default or a single type, or split output_type over two tasks."
    )


def _trade_unions(schema: Schema, strict: Schema, uses: Counter[str]) -> int:
    """Where a field defaults to None, leaving it out says the same as null and needs no union.

    Changes as few fields of `strict` as it takes, and returns the number of unions that are left.
    """
    fields = [
        (uses[name], given["properties"][key], model, key)
        for name, given_root, root in zip(["", *schema.get("$defs", {})], _roots(schema), _roots(strict), strict=True)
        for given, model in zip(_models(given_root), _models(root), strict=True)
        for key, field in model["properties"].items()
        if "anyOf" in field or isinstance(field.get("type"), list)
    ]
    unions, optional = sum(count for count, *_ in fields), 0
    for count, given, model, key in reversed(fields):  # Claude writes optional fields last
        field = model["properties"][key]
        types = [option for option in field.get("anyOf", ()) if option.get("type") != "null"]
        can_be_left_out = given.get("default", ...) is None and len(types) == 1 and "anyOf" not in types[0]
        if unions > _MAX_UNIONS and can_be_left_out and optional + count <= _MAX_OPTIONAL:
            notes = " ".join(filter(None, (field.get("description"), types[0].get("description"))))
            described = {"description": notes} if notes and "$ref" not in types[0] else {}
            model["properties"][key] = types[0] | described
            model["required"].remove(key)
            unions, optional = unions - count, optional + count
    return unions


def _roots(schema: Schema) -> list[Schema]:
    return [schema, *schema.get("$defs", {}).values()]


def _nodes(schema: Schema) -> Iterator[Schema]:
    """The schema and all inside it, without following references."""
    yield schema
    options = (option for key in ("anyOf", "oneOf", "allOf") for option in schema.get(key, ()))
    for part in (*schema.get("properties", {}).values(), *options, schema.get("items")):
        if isinstance(part, dict):
            yield from _nodes(part)


def _models(schema: Schema) -> list[Schema]:
    return [node for node in _nodes(schema) if "properties" in node]


def _uses(schema: Schema) -> Counter[str]:
    """How often each definition occurs once all references are followed. The schema itself is named ""."""

    def reached(part: Schema) -> Iterator[str]:
        for node in _nodes(part):
            if name := node.get("$ref", "").rpartition("/")[2]:
                yield name
                yield from reached(schema["$defs"][name])

    return Counter(["", *reached(schema)])


def _inlined(schema: Schema, definitions: Schema) -> Schema:
    result = {key: value for key, value in schema.items() if key != "$defs"}
    if "$ref" in result:
        return _inlined(definitions[result.pop("$ref").rpartition("/")[2]] | result, definitions)
    if "properties" in result:
        result["properties"] = {name: _inlined(part, definitions) for name, part in result["properties"].items()}
    for key in result.keys() & {"anyOf", "oneOf", "allOf"}:
        result[key] = [_inlined(part, definitions) for part in result[key]]
    if "items" in result:
        result["items"] = _inlined(result["items"], definitions)
    return result
