"""The body and reply for each task, on OpenAI and on the servers that copy its API."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from airflow_provider_llm._core.contract.errors import RowError
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.results import SERVER_CONTEXT, Result
from airflow_provider_llm._core.contract.settings import Generation
from airflow_provider_llm._formats import openai_chat, openai_lines, schemas
from airflow_provider_llm._formats.cut_prompts import mark_as_cut, was_cut

_PATHS = {"chat": "/chat/completions", "completion": "/completions", "embedding": "/embeddings"}


class OpenAIBodies:
    def __init__(self, generation: Generation, max_tokens_name: str) -> None:
        self._generation, self._max_tokens_name = generation, max_tokens_name
        self._embedding = generation.task == "embedding"
        self.cuts_on_request = any(map(generation.request_params.get, ("truncate_prompt_tokens", "truncate")))
        self.path = _PATHS[generation.task]
        self.rows_per_call = 32 if self._embedding and not generation.prepared else 1

    def build(self, requests: Sequence[Request], model: str) -> dict[str, Any]:
        first = requests[0]
        if isinstance(first.content, dict) and (self._generation.prepared or not self._embedding):
            return self._generation.request_params | first.content | {"model": model}
        if self._embedding:
            texts = [request.text for request in requests]
            return self._generation.request_params | {"model": model, "input": texts if texts[1:] else texts[0]}
        prompt = openai_chat.prompt(first) if self._generation.task == "chat" else {"prompt": first.text}
        return self._settings | prompt | {"model": model}

    def parse(self, body: Any, requests: Sequence[Request]) -> list[Result]:
        if body.get("error"):
            return [openai_lines.error_result(body, None) for _ in requests]
        cut = not self.cuts_on_request and was_cut(requests, body, embedding=self._embedding)
        if len(requests) > 1:
            if cut:  # they are then sent apart, which shows whose it was
                raise RowError("The server cut an input to fit its context.", SERVER_CONTEXT)
            return openai_lines.embeddings(body, [len(request.text) for request in requests])
        result = openai_lines.parse_body(body)
        if cut:
            mark_as_cut(result, body)
        return [result]

    def schema_settings(self, schema: dict[str, Any]) -> dict[str, Any]:
        return schemas.response_format(schema)

    @cached_property
    def _settings(self) -> dict[str, Any]:
        settings, schema = openai_chat.settings(self._generation, self._max_tokens_name), self._generation.output_schema
        return settings | self.schema_settings(schema) if schema else settings
