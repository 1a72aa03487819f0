"""Servers that copy OpenAI's API: vLLM, TGI, TEI, llama.cpp and Ollama."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal
from urllib.parse import urlsplit

import msgspec
from pydantic import Field

from airflow_provider_llm._backends.endpoint import EndpointOptions
from airflow_provider_llm._backends.failures import Rejected
from airflow_provider_llm._backends.model_server import ModelServer
from airflow_provider_llm._backends.web import endpoint_name
from airflow_provider_llm._core.contract.backend import Access
from airflow_provider_llm._core.contract.errors import RowError
from airflow_provider_llm._core.contract.rejections import too_long
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.results import SERVER_CONTEXT, Result
from airflow_provider_llm._core.contract.settings import Generation, Target
from airflow_provider_llm._formats import cut_prompts, schemas
from airflow_provider_llm._formats.openai_bodies import OpenAIBodies

_TASK_PATH = re.compile(r"/(chat/completions|completions|embeddings)$")
_VERSION_IN_PATH = re.compile(r"/v\d+((alpha|beta)\d*)?(/openai)?$")
_SURELY_FITS = 1_024  # characters: about the 256 tokens of the smallest embedding models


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
        if self._bodies.rows_per_call > 1:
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
            cut_prompts.mark_as_cut(result, reply)
        self.blame_context(result, body)
        return [result]

    def _embed(self, body: dict[str, Any], requests: Sequence[Request]) -> Any:
        """TEI and Ollama can be told not to cut a text, but only on routes of their own."""
        if self.generation.prepared or self._bodies.cuts_on_request:
            return self.post_json(self.url_for(self._bodies.path), body)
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
            return self.post_json(self.url_for(self._bodies.path), body)
        return {"data": [{"embedding": vector} for vector in vectors], "usage": {"prompt_tokens": tokens}}

    def _ollama_cut(self, body: dict[str, Any], reply: dict[str, Any]) -> bool:
        """Asks its own route, where the count looks like a cut or whole turns may have been dropped."""
        turns = [turn for turn in body.get("messages") or () if turn["role"] != "system"]
        if not (turns[1:] or cut_prompts.is_context_size(cut_prompts.count_of(reply))) or self.facts().kind != "ollama":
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
        return request._replace(system="\n\n".join(filter(None, (request.system, self.instruction))))
