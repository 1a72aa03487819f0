"""Servers that copy OpenAI's API: vLLM, TGI, TEI, llama.cpp and Ollama."""

from __future__ import annotations

import re
import threading
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import count
from typing import Any, ClassVar, Literal, NamedTuple
from urllib.parse import urlsplit

import msgspec
from pydantic import Field

from airflow_provider_llm._backends.endpoint import Endpoint, EndpointOptions
from airflow_provider_llm._backends.http import Rejected, endpoint_name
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
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.results import SERVER_CONTEXT, Result, too_long
from airflow_provider_llm._core.contract.settings import Generation, Target
from airflow_provider_llm._formats import replies, schemas
from airflow_provider_llm._formats.openai import OpenAIBodies
from airflow_provider_llm._formats.replies import MALFORMED, blame_context

_PROBE_SECONDS = 5.0
_REJECTIONS_PER_CHECK = 16
_DOES_NOT_FIT = "The request does not fit the server's context. Raise its context length, or shorten the prompt."

_TASK_PATH = re.compile(r"/(chat/completions|completions|embeddings)$")
_VERSION_IN_PATH = re.compile(r"/v\d+((alpha|beta)\d*)?(/openai)?$")
_SURELY_FITS = 1_024  # characters: about the 256 tokens of the smallest embedding models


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


class CompatibleOptions(EndpointOptions):
    typed_output: Literal["json_schema", "tgi", "prompt"] = "json_schema"
    show_schema: bool = True
    rows_per_call: int = Field(default=32, ge=1, le=2048)  # of embeddings


class OpenAICompatible(ModelServer):
    Options: ClassVar[type[CompatibleOptions]] = CompatibleOptions
    tasks = ("chat", "completion", "embedding")

    def __init__(self, target: Target, generation: Generation, access: Access) -> None:
        super().__init__(target, generation, access)
        self._bodies = _SelfHostedBodies(generation, self.options)
        if self._bodies.takes_many_rows:
            self.rows_per_call = self.options.rows_per_call

    @cached_property
    def api_root(self) -> str:
        """The same for a host that was given with `/v1`, without it, or with a task's whole path."""
        path = urlsplit(self.url).path
        origin, path = self.url.removesuffix(path), _TASK_PATH.sub("", path)
        return origin + (path if _VERSION_IN_PATH.search(path) else f"{path}/v1")

    @property
    def root(self) -> str:
        return self.api_root.removesuffix("/v1")

    def url_for(self, path: str) -> str:
        return self.api_root + path

    def identity(self) -> dict[str, Any]:
        identity = super().identity() | {"endpoint": self.options.endpoint_name or endpoint_name(self.api_root)}
        return identity | {"show_schema": True} if self._bodies.instruction else identity

    @property
    def wire(self) -> str:
        return (self.options.typed_output if self.generation.output_schema else "") + super().wire

    def encode(self, request: Request) -> bytes:
        return msgspec.json.encode(self._bodies.build([request], self.target.model))

    def ask(self, requests: Sequence[Request]) -> list[Result]:
        body = self._bodies.build(requests, self.target.model)
        if self.generation.task == "embedding":
            return self._bodies.parse(self._embed(body, requests), requests)
        reply = self.post_json(self.url_for(self._bodies.path), body)
        [result] = self._bodies.parse(reply, requests)
        if result.status != "error" and not self._bodies.cuts_on_request and self._ollama_cut(body, reply):
            replies.mark_as_cut(result, reply)
        self.blame_context(result, body)
        return [result]

    def _embed(self, body: dict[str, Any], requests: Sequence[Request]) -> Any:
        """TEI and Ollama can be told not to cut a text, but only on routes of their own."""
        post = partial(self.post_json, self.url_for(self._bodies.path))
        if self.generation.prepared or self._bodies.cuts_on_request:
            return self._bodies.in_base64(post, body, len(requests))
        facts, uncut = self.facts(), body | {"truncate": False}
        if facts.kind == "tei":
            reply = self.request("POST", f"{self.root}/embed", json={"inputs": uncut.pop("input"), **uncut})
            vectors, tokens = msgspec.json.decode(reply.content), int(reply.headers.get("x-compute-tokens", 0))
        elif facts.kind == "ollama":
            told = self.post_json(f"{self.root}/api/embed", uncut)
            vectors, tokens = told["embeddings"], told.get("prompt_eval_count")
        else:
            if not facts.context and requests[1:] and any(len(request.text) > _SURELY_FITS for request in requests):
                raise RowError("A long text needs a count of its own.", SERVER_CONTEXT)  # so the engine splits the call
            return self._bodies.in_base64(post, body, len(requests))
        return {"data": [{"embedding": vector} for vector in vectors], "usage": {"prompt_tokens": tokens}}

    def _ollama_cut(self, body: dict[str, Any], reply: dict[str, Any]) -> bool:
        """Asks its own route, where the count looks like a cut or whole turns may have been dropped."""
        turns = [turn for turn in body.get("messages") or () if turn["role"] != "system"]
        if not (turns[1:] or replies.is_context_size(replies.count_of(reply))) or self.facts().kind != "ollama":
            return False
        check = {"model": body["model"], "stream": False, "truncate": False, "options": {"num_predict": 1}}
        said = [{"role": turn["role"], "content": _text_in(turn.get("content"))} for turn in body.get("messages") or ()]
        route, prompt = ("chat", {"messages": said}) if said else ("generate", {"prompt": body["prompt"]})
        last_reply = self.last_reply
        try:
            self.post_json(f"{self.root}/api/{route}", check | prompt)
        except Rejected as error:
            return too_long(error.code, str(error))
        finally:
            self.last_reply = last_reply
        return False


def _text_in(content: Any) -> str:
    return "\n".join(part.get("text", "") for part in content) if isinstance(content, list) else content or ""


class _SelfHostedBodies(OpenAIBodies):
    def __init__(self, generation: Generation, options: CompatibleOptions) -> None:
        super().__init__(generation, "max_tokens")
        self._dialect = options.typed_output
        self._completion = generation.task == "completion"
        # A grammar only limits what the model may write. It does not tell the model what the fields mean.
        schema, shown = generation.output_schema, options.show_schema or self._dialect == "prompt"
        self.instruction = schemas.instruction(schema) if schema and shown else None

    def build(self, requests: Sequence[Request], model: str) -> dict[str, Any]:
        return super().build([self._instructed(request) for request in requests], model)

    def schema_settings(self, schema: dict[str, Any]) -> dict[str, Any]:
        if self._dialect == "prompt":
            return {}
        schema = schemas.without_unlisted_keys(schema)
        if self._dialect == "tgi":
            return {"response_format": {"type": "json", "value": schema}}
        # Not `strict`: these servers enforce the schema regardless, and a gateway would apply OpenAI's limits.
        standard = {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}
        # For a completion, llama.cpp reads only its own field.
        return standard | {"json_schema": schema} if self._completion else standard

    def _instructed(self, request: Request) -> Request:
        if not self.instruction or isinstance(request.content, dict):
            return request
        if self._completion:
            return request._replace(content=f"{self.instruction}\n\n{request.text}")
        return schemas.instructed(request, self.instruction)
