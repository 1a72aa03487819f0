"""The demo's model. It knows the made-up tickets and contracts, and fills whatever schema it is given."""

from __future__ import annotations

import json
import re
import zlib
from collections import Counter
from dataclasses import dataclass
from typing import Any

from airflow_provider_llm._demo.data import ABUSIVE, GARBLED, PROBLEMS, URGENT
from airflow_provider_llm.testing._calls import Call, Json, Reply, default_reply, referenced

_CLAUSE = re.compile(r"([A-Z]\w+ Ltd) shall [\w ]+")  # in a group's JSON, the n of a line break comes before it
_NOTED = re.compile(rf"(\d+) about ({'|'.join(set(PROBLEMS.values()))})")  # as `Reading.summary` writes it
_PRESSING = {"urgent", "high", "critical", "yes"}
_MOST_DEPTH = 6  # of a schema that refers to itself


@dataclass(frozen=True)
class Reading:
    """What the model makes of one row, of a group's rows, or of its own notes on them."""

    text: str

    @property
    def problems(self) -> Counter[str]:
        return +Counter({problem: self.text.count(problem) for problem in PROBLEMS})

    @property
    def categories(self) -> Counter[str]:
        found = Counter(PROBLEMS[problem] for problem in self.problems.elements())
        for count, category in _NOTED.findall(self.text):
            found[category] += int(count)
        return found

    @property
    def category(self) -> str:
        return next((name for name, _ in self.categories.most_common()), "technical")

    @property
    def urgent(self) -> bool:
        return URGENT in self.text

    @property
    def clauses(self) -> dict[str, str]:
        """Each with the party that it binds."""
        return {found[0]: found[1] for found in _CLAUSE.finditer(self.text)}

    @property
    def summary(self) -> str:
        if self.clauses:
            return " ".join(f"{clause}." for clause in self.clauses)
        if self.categories.total() > 1 or _NOTED.search(self.text):
            return f"Tickets: {', '.join(f'{count} about {name}' for name, count in self.categories.most_common())}."
        return next((f'The customer writes: "{problem}."' for problem in self.problems), "Nothing stands out.")

    @property
    def seed(self) -> int:
        """Rows about one problem get one answer, so that a classifier can learn it."""
        return zlib.crc32(next(iter(self.problems), re.sub(r"\d", "", self.text)).encode())


def respond(call: Call) -> str | Reply:
    schema = call.schema
    if schema and (rows := _packed_rows(call)):
        entry = _resolved(schema["properties"]["answers"]["items"], schema)["properties"]["answer"]
        # A row that is left out is asked about alone, and fails by itself.
        sound = (row for row in rows if not _failure(row["input"]))
        answers = [{"id": row["id"], "answer": _value(entry, schema, Reading(row["input"]))} for row in sound]
        return json.dumps({"answers": answers})
    reading = Reading(call.prompt)
    if reading.categories.total() < 2 and (failure := _failure(call.prompt)):
        return failure
    return json.dumps(_value(schema, schema, reading)) if schema else _text(reading)


def _packed_rows(call: Call) -> list[Json]:
    is_pack = "answers" in (call.schema or {}).get("properties", {}) and call.prompt.startswith('[{"id"')
    return list(json.loads(call.prompt)) if is_pack else []


def _failure(prompt: str) -> Reply | None:
    if GARBLED in prompt:
        return Reply(error=400, message="The input holds content that cannot be decoded.")
    return Reply("I cannot help with that.", finish="refusal") if ABUSIVE in prompt else None


def _text(reading: Reading) -> str:
    if "reply" in reading.text and reading.categories.total() == 1:
        return f"We are sorry about this. Our {reading.category} team is on it and will write to you today."
    return reading.summary


def _resolved(schema: Json, root: Json) -> Json:
    """With references followed, and the first choice that is not null taken."""
    if "$ref" in schema:
        return _resolved(referenced(schema["$ref"], root), root)
    if choices := [each for each in schema.get("anyOf") or schema.get("oneOf") or () if each.get("type") != "null"]:
        return _resolved(choices[0], root)
    if isinstance(kinds := schema.get("type"), list):
        return schema | {"type": next((kind for kind in kinds if kind != "null"), "null")}
    return schema


def _value(given: Json, root: Json, reading: Reading, name: str = "", depth: int = 0) -> Any:
    schema = _resolved(given, root)
    if depth > _MOST_DEPTH:
        return _least(given, root)
    match schema:
        case {"enum": choices}:
            return _choice([each for each in choices if each is not None] or choices, reading)
        case {"const": only}:
            return only
        case {"properties": fields}:
            return {field: _value(each, root, reading, field, depth + 1) for field, each in fields.items()}
        case {"type": "array", "items": dict(item)}:
            return _items(schema, item, root, reading, name, depth + 1)
        case {"type": "boolean"}:
            return reading.urgent
        case {"type": "integer" | "number", "minimum": low, "maximum": high}:
            return low + reading.seed % (int(high - low) + 1)
        case {"type": "integer" | "number"} if schema.keys() <= {"type", "title", "description", "default"}:
            return reading.categories.total() or len(reading.clauses)
        case {"type": "string"} if "format" not in schema:
            text = reading.category if name == "category" else _text(reading)
            return text[: schema.get("maxLength")].ljust(schema.get("minLength", 0), ".")
    return _least(schema, root)


def _items(schema: Json, item: Json, root: Json, reading: Reading, name: str, depth: int) -> list[Any]:
    found: list[Any] = []
    if (plain := _resolved(item, root)).get("type") == "string" and not plain.keys() & {"enum", "const", "format"}:
        facts = reading.clauses.values() if name == "parties" else [*reading.clauses, *reading.problems]
        found = list(dict.fromkeys(facts or reading.categories))
    missing = max(1, schema.get("minItems", 0)) - len(found)
    return [*found, *[_value(item, root, reading, name, depth)] * missing][: schema.get("maxItems")]


def _choice(choices: list[Any], reading: Reading) -> Any:
    named = {str(each).lower(): each for each in choices}
    if reading.category in named:
        return named[reading.category]
    fitting = [each for word, each in named.items() if (word in _PRESSING) == reading.urgent] or choices
    return fitting[reading.seed % len(fitting)]


def _least(schema: Json, root: Json) -> Any:
    return json.loads(default_reply(Call("", schema={"$defs": root.get("$defs", {})} | schema)))
