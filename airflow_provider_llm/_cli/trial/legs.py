"""What a trial asks, and what the answers show. No I/O."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from pydantic import BaseModel

from airflow_provider_llm._backends.findings import Finding
from airflow_provider_llm._core.contract.backend import Backend, BatchBackend, Connection
from airflow_provider_llm._core.contract.requests import Request

_FEWEST_ROWS = 3
_CODE = re.compile(r"\bK\d{5,}\b")

_NOTED = ("send", "stage", "create", "find", "get", "results", "tidy")
_SECRET_NAME = re.compile(r"key|secret|token|passw|passphrase|credential|auth|header|cookie", re.IGNORECASE)
_SHORTEST_SECRET = 8  # of those that only their name gives away
_MASKS = (
    (re.compile(r"(://)[^/\s@]+@"), r"\1***@"),
    (re.compile(r"(https?://[^\s?\"']+\?)[^\s\"']+"), r"\1***"),  # a signed address
    (re.compile(r"\b(Bearer |sk-|hf_|AIza|AKIA|ASIA|ya29\.)[\w.*=+/-]{8,}"), r"\1***"),
    (re.compile(r"(?i)(x-amz-security-token[:=] ?)[\w%+/=.-]+"), r"\1***"),  # AWS quotes it when a signature fails
    (re.compile(r"(arn:[\w-]+:[\w-]+:[\w-]*:)\d{12}"), r"\1***"),
)


class RequestShape(BaseModel):
    # No prompt hints at these names, so only the schema can lead a model to them.
    zx_reply: str
    zx_tone: Literal["q7", "v2"]


class Leg(NamedTuple):
    """One table job of the trial."""

    in_batch: bool
    typed: bool
    size: int

    @property
    def name(self) -> str:
        return f"{'batch' if self.in_batch else 'on demand'}, {'typed' if self.typed else 'plain'}"

    @property
    def arguments(self) -> dict[str, Any]:
        first = 10_000 * (1 + 2 * self.in_batch + self.typed)  # so that no leg can reuse another's answers
        return {
            "source": [{"code": f"K{first + row}"} for row in range(self.size)],
            "prompt": "Repeat this code, and say nothing else: {{ row.code }}",
            "output_type": RequestShape if self.typed else str,
            "mode": "batch" if self.in_batch else "live",
            "max_rounds": 1,
            "max_requests": self.size,
            "canary_rows": 0,
            "max_failed_fraction": 1,
            "poll_interval": 10,
        }


def legs_for(backend: Backend) -> list[Leg]:
    legs = [Leg(False, typed, _FEWEST_ROWS) for typed in (False, True)]
    if isinstance(backend, BatchBackend):
        legs += [Leg(True, typed, max(_FEWEST_ROWS, backend.limits.min_records)) for typed in (False, True)]
    return legs


def verdict(leg: Leg, rows: Sequence[Mapping[str, Any]], *, schema_in_prompt: bool) -> Finding:
    """`rows` are those of the output table."""

    def share(some: Sequence[object]) -> str:
        return f"{len(some)} of {len(rows)}"

    if leg.typed and (unfit := [row for row in rows if row["answer_status"] == "invalid"]):
        where = "in batch" if leg.in_batch else "on demand"
        fault = "The model does not follow" if schema_in_prompt else "The service does not honour"
        first = str(unfit[0]["answer_raw"] or "")[:80]
        return Finding(leg.name, "failed", f"{fault} the schema {where}: {share(unfit)} answers miss it, as {first!r}.")
    if bad := [row for row in rows if row["answer_status"] != "ok"]:
        first = f"The first is {bad[0]['answer_status']}: {bad[0]['answer_error']}"
        return Finding(leg.name, "failed", f"{share(bad)} rows have no good answer. {first}")
    if strays := [row for row in rows if _is_for_another(row, rows)]:
        return Finding(leg.name, "failed", f"{share(strays)} rows got the answer to another row.")
    held = f"{share(rows)} {'answers fit the schema' if leg.typed else 'rows were answered'}."
    if leg.typed and schema_in_prompt:
        held += " These options put it in the system text, so that does not show that the service enforces it."
    elif leg.typed:
        held += " The prompt gave no hint of it."
    if any(row["answer_input_tokens"] is None or row["answer_output_tokens"] is None for row in rows):
        held += " The service did not count the tokens."
    return Finding(leg.name, "ok", held)


def _is_for_another(row: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]) -> bool:
    named = set(_CODE.findall(str(row["answer"])))
    return row["code"] not in named and any(other["code"] in named for other in rows)


class Exchanges:
    def __init__(self) -> None:
        self.noted: list[dict[str, Any]] = []
        self._thread = threading.local()

    def watch(self, backend: Backend, leg: str) -> None:
        for name in _NOTED:
            if hasattr(backend, name):
                setattr(backend, name, self._noting(backend, leg, name, getattr(backend, name)))

    def _noting(self, backend: Backend, leg: str, name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def noted_call(*arguments: Any) -> Any:
            if getattr(self._thread, "in_call", False):  # a search for our job reads other people's too
                return call(*arguments)
            sent = [_shown(backend, each) for each in arguments if not callable(each)]
            entry: dict[str, Any] = {"check": leg, "call": name, "sent": sent}
            self._thread.in_call = True
            try:
                reply = call(*arguments)
                entry["reply"] = reply = list(reply) if name == "results" else reply
                return iter(reply) if name == "results" else reply
            except Exception as error:
                entry["error"] = f"{type(error).__name__}: {error}"
                raise
            finally:
                self._thread.in_call = False
                entry = msgspec.to_builtins(entry, enc_hook=str, str_keys=True)
                if entry not in self.noted:  # most polls bring no news
                    self.noted.append(entry)

        return noted_call


def _shown(backend: Backend, argument: Any) -> Any:
    if isinstance(argument, Path):
        with argument.open(encoding="utf-8") as lines:
            return [line.rstrip() for line in islice(lines, 3)]
    if isinstance(argument, list | tuple) and all(isinstance(each, Request) for each in argument):
        return [backend.encode(request).decode(errors="replace") for request in argument]
    return argument


def secrets_in(connection: Connection, *settings: Mapping[str, Any]) -> list[str]:
    """Longest first, since one may hold another."""
    named = (value for each in (connection.extra, *settings) for value in _named_as_secret(each))
    found = {value for value in (*named, connection.login or "") if len(value) >= _SHORTEST_SECRET}
    return sorted(found | set(filter(None, [connection.password])), key=len, reverse=True)


def _named_as_secret(node: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(node, Mapping):
        for name, value in node.items():
            yield from _named_as_secret(value, is_secret or bool(_SECRET_NAME.search(str(name))))
    elif is_secret and isinstance(node, str):
        yield from (node, *node.split())  # as in "Bearer ..."


def without_secrets(node: Any, secrets: list[str]) -> Any:
    if isinstance(node, dict):
        return {name: without_secrets(value, secrets) for name, value in node.items()}
    if isinstance(node, list | tuple):
        return [without_secrets(each, secrets) for each in node]
    if isinstance(node, str):
        for secret in secrets:
            node = node.replace(secret, "***")
        for pattern, mask in _MASKS:
            node = pattern.sub(mask, node)
    return node
