"""Hugging Face: Inference Endpoints, the serverless router and servers built on api-inference-community."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import msgspec
from pydantic import Field

from airflow_provider_llm._backends.endpoint import EndpointOptions
from airflow_provider_llm._backends.openai_compatible import ModelServer
from airflow_provider_llm._core.contract.backend import Access, Connection
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.contract.settings import Generation, Target
from airflow_provider_llm._core.parsing.types import AnswerType
from airflow_provider_llm._formats.huggingface_bodies import (
    TASKS,
    TEI_TASKS,
    HubBodies,
    Payload,
    Server,
    checked_request_params,
)
from airflow_provider_llm._formats.huggingface_checks import Parameters
from airflow_provider_llm._formats.openai import OpenAIBodies

ROUTER_URL = "https://router.huggingface.co"
_MODEL_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_API_PATH = re.compile(r"/(v1(/chat/completions)?|hf-inference(/models)?)$")
# One model serves both, so the router needs the task in the path.
_NAMED_IN_PATH = ("feature-extraction", "sentence-similarity")


class HubOptions(EndpointOptions):
    server: Server | None = None  # by default the router or an endpoint, as the host says
    accept: str | None = Field(default=None, pattern=r"^(image|audio)/[a-z0-9.+-]+$")
    rows_per_call: int = Field(default=32, ge=1, le=2048)  # of feature-extraction


class HuggingFace(ModelServer):
    Options = HubOptions
    tasks = ("chat", *TASKS)

    def __init__(self, target: Target, generation: Generation, access: Access) -> None:
        super().__init__(target, generation, access)
        self._bodies: HubBodies | OpenAIBodies
        if generation.task == "chat":
            if self.options.server == "community" or self.options.accept:
                raise InputError('The default task, "chat", does not fit these options. Name the server\'s task.')
            checked_request_params(generation, Parameters)
            self._bodies = (_TGIChat if self.options.server == "tgi" else OpenAIBodies)(generation, "max_tokens")
        else:
            self._bodies = HubBodies(generation, self.options.server, self.options.accept)
            self.input_names = tuple(self._bodies.task.inputs)
            self.rows_per_call = self.options.rows_per_call if self._bodies.task.batches else 1
            self.dict_is_body = False

    @cached_property
    def connection(self) -> Connection:
        stated = self.access.connection(self.target.conn_id)
        # The worker's token is for Hugging Face alone, never for a host that a task names.
        if stated.host or stated.password or self.options.base_url:
            return stated
        return replace(stated, password=os.environ.get("HF_TOKEN"))

    def default_url(self) -> str:
        if self.options.server not in (None, "router"):
            return super().default_url()
        if not self.connection.password:
            raise InputError("Hugging Face's router needs a token: a connection's password, or HF_TOKEN.")
        return ROUTER_URL

    @cached_property
    def _task_url(self) -> str:
        task, root = self.generation.task, _API_PATH.sub("", self.url)
        if task == "chat":
            return f"{root}/v1/chat/completions"
        if root != ROUTER_URL and self.options.server != "router":
            return self.url
        if not _MODEL_ID.fullmatch(self.target.model):
            raise InputError("The router needs a model's id, as in huggingface:facebook/bart-large-mnli.")
        pipeline = f"/pipeline/{task}" if task in _NAMED_IN_PATH else ""
        return f"{root}/hf-inference/models/{self.target.model}{pipeline}"

    @property
    def root(self) -> str | None:
        root = _API_PATH.sub("", self.url)
        return None if root == ROUTER_URL or self.options.server in ("router", "community") else root

    def identity(self) -> dict[str, Any]:
        identity = super().identity()
        assert self._task_url  # a bad model id fails here, before any row is read
        if isinstance(self._bodies, OpenAIBodies):
            return identity
        settings = self._bodies.settings
        # A cut-off that goes unreported is stored as `ok`, so there another cap must be another request.
        cap = None if settings.get("details") else settings.get("max_new_tokens")
        shaping = {"accept": self._bodies.file_format, "max_tokens": cap}
        return identity | {name: value for name, value in shaping.items() if value}

    @property
    def wire(self) -> str:
        return (self.options.server or "") + super().wire

    def answer_type(self) -> AnswerType | None:
        return self._bodies.answer_type() if isinstance(self._bodies, HubBodies) else None

    def encode(self, request: Request) -> bytes:
        return self._payload([request]).content

    def ask(self, requests: Sequence[Request]) -> list[Result]:
        payload = self._payload(requests, tei=self.generation.task in TEI_TASKS and self.facts().kind == "tei")
        headers = {
            "content-type": payload.media_type,
            "accept": self._bodies.accept if isinstance(self._bodies, HubBodies) else payload.media_type,
            # An endpoint that is scaled to zero holds the call for this long before it answers 503.
            "x-scale-up-timeout": str(int(min(600, self.options.timeout / 2))),
        }
        reply = self.request("POST", self._task_url, content=payload.content, headers=headers)
        if isinstance(self._bodies, OpenAIBodies):
            [result] = self._bodies.parse(msgspec.json.decode(reply.content), requests)
            self.blame_context(result, msgspec.json.decode(payload.content))
            return [result]
        return self._bodies.parse(reply.content, reply.headers.get("content-type", ""), len(requests))

    def _payload(self, requests: Sequence[Request], *, tei: bool = False) -> Payload:
        if isinstance(self._bodies, HubBodies):
            return self._bodies.build(requests, tei=tei)
        # An endpoint serves one model, but the field must be there.
        return Payload(msgspec.json.encode(self._bodies.build(requests, self.target.model or "tgi")))


class _TGIChat(OpenAIBodies):
    def schema_settings(self, schema: dict[str, Any]) -> dict[str, Any]:
        return {"response_format": {"type": "json", "value": schema}}
