"""What a model is asked, what it says and what that costs, and the mishaps that a test asks for."""

import json
import logging
import math
import random
import re
import threading
import zlib
from collections import Counter, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce
from operator import getitem
from typing import Any, Literal

Json = dict[str, Any]

_BYTES_PER_TOKEN = 4
_REPAIR = "That answer was rejected."

log = logging.getLogger(__name__)

_OPERATIONS = ("upload", "create", "get", "list", "cancel", "download", "delete", "live")
FAULTS = ("throttle", "server", "lost_reply", "denied", "expired_credentials", "quota")

_SCHEMA_KEYWORDS = {"type", "properties", "$ref", "anyOf", "oneOf", "allOf", "enum"}
_FORMATTED_STRINGS = {
    "date": "2026-01-01",
    "date-time": "2026-01-01T00:00:00Z",
    "time": "00:00:00",
    "duration": "PT0S",
    "email": "someone@example.com",
    "uri": "https://example.com/",
    "uuid": "00000000-0000-4000-8000-000000000000",
}


def require_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def count_tokens(text: str) -> int:
    return -(-len(text.encode()) // _BYTES_PER_TOKEN)


@dataclass(frozen=True, slots=True)
class Call:
    """One request to a model. `prompt` is the text of the last user turn.

    A repair is another attempt at its row's `prompt`, and `feedback` is what it says of the answer before.
    """

    prompt: str
    system: str | None = None
    turns: list[tuple[str, str]] = field(default_factory=list)
    attachments: list[tuple[str, bytes]] = field(default_factory=list)
    schema: Json | None = None
    max_tokens: int | None = None
    model: str = ""
    body: Json = field(default_factory=dict)
    batch: bool = False
    attempt: int = 1
    feedback: str | None = None
    flex: bool = False


@dataclass(frozen=True, slots=True)
class Reply:
    """How the service treats one call.

    `error` is an HTTP status, sent with `message` in place of an answer. `line` is what becomes of
    the result line in a batch; live calls ignore it.
    """

    text: str = ""
    finish: Literal["stop", "length", "refusal"] = "stop"
    reasoning: str | None = None
    error: int | None = None
    message: str = "The model could not process this request."
    line: Literal["whole", "missing", "damaged", "repeated"] = "whole"

    def __post_init__(self) -> None:
        require_choice("finish", self.finish, ("stop", "length", "refusal"))
        require_choice("line", self.line, ("whole", "missing", "damaged", "repeated"))
        if self.error is not None and not 400 <= self.error <= 599:
            raise ValueError(f"error must be an HTTP status from 400 to 599; got {self.error}")


@dataclass(slots=True)
class Question:
    """A native request body, taken apart by the code that knows its format."""

    turns: list[tuple[str, str]]
    system: str | None = None
    attachments: list[tuple[str, bytes]] = field(default_factory=list)
    schema: Json | None = None
    max_tokens: int | None = None
    forced_tool: str | None = None
    wants_text: bool = True
    flex: bool = False  # it is served at the discounted tier

    @property
    def prompt(self) -> str:
        asked = [text for role, text in self.turns if role == "user"][: -1 if self.feedback else None]
        return asked[-1] if asked else ""

    @property
    def feedback(self) -> str | None:
        return self.turns[-1][1] if len(self.turns) > 2 and self.turns[-1][1].startswith(_REPAIR) else None

    @property
    def tokens(self) -> int:
        return count_tokens("".join([self.system or "", *(text for _, text in self.turns)]))


@dataclass(slots=True)
class Answer:
    """A reply that fits the request's token limit, with what it cost."""

    reply: Reply
    input_tokens: int = 0
    output_tokens: int = 0


def measure(question: Question, reply: Reply) -> Answer:
    """Cut the reply to `max_tokens`, which reasoning draws on first, and count both sides."""
    if not question.wants_text:
        return Answer(reply, question.tokens)
    reasoning = reply.reasoning or ""
    spent = count_tokens(reasoning + reply.text)
    if question.max_tokens is not None and spent > question.max_tokens:
        spent = question.max_tokens
        room = spent * _BYTES_PER_TOKEN
        reply = replace(
            reply,
            reasoning=_cut(reasoning, room) or None,
            text=_cut(reply.text, room - len(reasoning.encode())),
            finish="length",
        )
    return Answer(reply, question.tokens, spent)


def _cut(text: str, size: int) -> str:
    return text.encode()[: max(size, 0)].decode(errors="ignore")


@dataclass
class Bill:
    """Billed answers: `answers` counts them by prompt, `batch` and `live` by route. `flex` is a part of `live`."""

    answers: Counter[str] = field(default_factory=Counter, repr=False)
    batch: int = 0
    live: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    flex: int = 0

    @property
    def total(self) -> int:
        return self.batch + self.live


class ServiceError(Exception):
    """A refusal, which each stand-in words as its vendor would. `code` overrides the status's usual name."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code


class Script:
    """Counts operations, and holds the faults and callbacks that wait for them."""

    def __init__(self) -> None:
        self.operations: Counter[str] = Counter()
        self.revoked: set[str] = set()
        self._faults: dict[str, deque[str]] = {name: deque() for name in _OPERATIONS}
        self._callbacks: dict[str, list[Callable[[], object]]] = {name: [] for name in _OPERATIONS}
        self._lock = threading.Lock()

    def add_fault(self, operation: str, fault: str, times: int) -> None:
        require_choice("operation", operation, _OPERATIONS)
        require_choice("fault", fault, FAULTS)
        if fault == "quota" and operation != "create":
            raise ValueError(f"Only create can meet a quota fault; got {operation!r}")
        with self._lock:
            self._faults[operation].extend([fault] * times)

    def add_callback(self, operation: str, callback: Callable[[], object]) -> Callable[[], None]:
        require_choice("operation", operation, _OPERATIONS)
        self._callbacks[operation].append(callback)
        return lambda: self._callbacks[operation].remove(callback)

    def begin(self, operation: str | None, key: str | None) -> str | None:
        """Count a request and return the fault it meets, if any."""
        with self._lock:
            if operation:
                self.operations[operation] += 1
            if key in self.revoked:
                return "expired_credentials"
            if operation and self._faults[operation]:
                return self._faults[operation].popleft()
        return None

    def call_back(self, operation: str) -> None:
        for callback in list(self._callbacks[operation]):
            try:
                callback()
            except Exception:
                # An error reply here would tell the client that the operation had failed.
                log.exception("The callback after %s raised", operation)


def default_reply(call: Call) -> str:
    if call.schema is None:
        return "echo: " + call.prompt
    instance = _least_instance(call.schema, call.schema, zlib.crc32(call.prompt.encode()))
    return json.dumps(instance, ensure_ascii=False)


@lru_cache(maxsize=64)
def trailing_schema(text: str) -> Json | None:
    """The JSON schema that `text` ends with, bare or in a code fence."""
    text = text.rstrip().removesuffix("```").rstrip()
    if not text.endswith("}"):
        return None
    for brace in re.finditer(r'\{\s*"', text):
        try:
            found = json.loads(text[brace.start() :])
        except ValueError:
            continue
        return found if _SCHEMA_KEYWORDS & found.keys() else None
    return None


def unit_vector(text: str, dimensions: int) -> list[float]:
    """An embedding that depends only on the text and the number of dimensions."""
    direction = [byte - 127.5 for byte in random.Random(text).randbytes(dimensions)]
    length = math.hypot(*direction)
    return [component / length for component in direction]


def referenced(reference: str, root: Json) -> Json:
    return reduce(getitem, reference.split("/")[1:], root)


def _least_instance(schema: Json | bool, root: Json, seed: int) -> Any:
    if isinstance(schema, bool):
        return None
    if "$ref" in schema:
        return _least_instance(referenced(schema["$ref"], root), root, seed)
    if "const" in schema:
        return schema["const"]
    if "enum" in schema:
        return schema["enum"][seed % len(schema["enum"])]
    if choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        # Preferring null is what ends a recursive schema.
        return None if {"type": "null"} in choices else _least_instance(choices[0], root, seed)

    kind = schema.get("type", "object" if "properties" in schema else "null")
    if isinstance(kind, list):
        kind = "null" if "null" in kind else kind[0]
    match kind:
        case "object":
            fields = schema.get("properties", {})
            return {name: _least_instance(fields.get(name, {}), root, seed) for name in schema.get("required", [])}
        case "array":
            items = list(schema.get("prefixItems", []))
            items += [schema.get("items", {})] * (schema.get("minItems", 0) - len(items))
            return [_least_instance(item, root, seed + place) for place, item in enumerate(items)]
        case "string":
            return _FORMATTED_STRINGS.get(schema.get("format", ""), "x" * schema.get("minLength", 0))
        case "integer" | "number":
            return _least_number(schema)
        case "boolean":
            return False
    return None


def _least_number(schema: Json) -> float:
    low: Any = schema.get("minimum", schema.get("exclusiveMinimum", -math.inf))
    high: Any = schema.get("maximum", schema.get("exclusiveMaximum", math.inf))
    excluded = (schema.get("exclusiveMinimum"), schema.get("exclusiveMaximum"))
    step = schema.get("multipleOf", 1)
    nearest = math.floor(min(max(0, low), high) / step) * step
    for candidate in (nearest, nearest + step, nearest - step):
        if low <= candidate <= high and candidate not in excluded:
            return candidate
    return (low + high) / 2
