"""A user's own inference server, whose context length is a setting and not a fact about any row."""

from __future__ import annotations

import threading
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

from airflow_provider_llm._backends.endpoint import Endpoint
from airflow_provider_llm._core.contract.backend import Access
from airflow_provider_llm._core.contract.errors import (
    AccessError,
    Busy,
    LLMError,
    RowError,
    ServerError,
    TransientError,
    Unreachable,
)
from airflow_provider_llm._core.contract.rejections import too_long
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.results import SERVER_CONTEXT, Result
from airflow_provider_llm._core.contract.settings import Generation, Target
from airflow_provider_llm._formats.cut_prompts import blame_context
from airflow_provider_llm._formats.replies import MALFORMED

_PROBE_SECONDS = 5.0
_REJECTIONS_PER_CHECK = 16
_DOES_NOT_FIT = "The request does not fit the server's context. Raise its context length, or shorten the prompt."


class ServerFacts(NamedTuple):
    context: int | None = None
    kind: str | None = None  # "tei" or "ollama", which cut a long text unless they are told not to


class ModelServer(Endpoint):
    def __init__(self, target: Target, generation: Generation, access: Access) -> None:
        super().__init__(target, generation, access)
        self._facts: ServerFacts | None = None
        self._probing = threading.Lock()
        self._rejections = count(1)

    @property
    @abstractmethod
    def root(self) -> str | None:
        """The URL above `/v1`. None for a vendor's server."""

    @property
    def wire(self) -> str:
        context = self.facts().context
        return f"/context={context}" if context else ""

    def facts(self) -> ServerFacts:
        """What the server says of itself. One that is not up yet is asked again next time."""
        with self._probing:
            if self._facts is None:
                last_reply = self.last_reply
                with suppress(Busy, Unreachable):
                    self._facts = self._probe() if self.root else ServerFacts()
                self.last_reply = last_reply
            return self._facts or ServerFacts()

    def send(self, requests: Sequence[Request]) -> list[Result]:
        try:
            return super().send(requests)
        except (RowError, ServerError) as error:  # llama.cpp reports a long embedding input as a fault of its own
            if self.root and too_long(getattr(error, "code", None), str(error)):
                raise RowError(f"{_DOES_NOT_FIT} {error}", SERVER_CONTEXT) from None
            if isinstance(error, RowError) and self.root and next(self._rejections) % _REJECTIONS_PER_CHECK == 0:
                self._require_serving(str(error))
            raise

    def get(self, path: str) -> Any:
        return self.request("GET", f"{self.root}{path}", timeout=min(_PROBE_SECONDS, self.options.timeout)).json()

    def _require_serving(self, rejection: str) -> None:
        """What the server also says to a call that holds no row is not about any row."""
        try:
            self.get("/v1/models")
        except (LLMError, *MALFORMED) as error:
            if str(error) == rejection:
                raise AccessError(f"The server refuses every call. Mend it, and run the task again. {error}") from None

    def blame_context(self, result: Result, body: dict[str, Any]) -> None:
        if result.status == "truncated" and self.root:
            blame_context(result, body.get("max_completion_tokens") or body.get("max_tokens"), self.facts().context)

    def _probe(self) -> ServerFacts:
        for path in ("/v1/models", "/info", "/props", "/api/version"):
            try:
                if any(facts := _read(self.get(path), self.target.model)):
                    return facts
            except (Busy, Unreachable):
                raise
            except (AccessError, ServerError, *MALFORMED):
                continue
            except TransientError:
                break
        return ServerFacts()


def _read(told: dict[str, Any], model: str) -> ServerFacts:
    if "data" in told:  # vLLM and SGLang. An adapter has the length of the model that it adapts
        lengths = {entry["id"]: int(entry["max_model_len"]) for entry in told["data"] if entry.get("max_model_len")}
        return ServerFacts(lengths.get(model) or max(lengths.values(), default=None))
    if "max_total_tokens" in told:  # TGI
        return ServerFacts(int(told["max_total_tokens"]))
    if "max_input_length" in told:
        return ServerFacts(int(told["max_input_length"]), "tei")
    if told.keys() == {"version"}:
        return ServerFacts(None, "ollama")
    return ServerFacts(int(told["default_generation_settings"]["n_ctx"]))  # llama.cpp
