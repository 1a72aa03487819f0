"""The `options` of the `bedrock` service, and the body that they and a model's id choose."""

from __future__ import annotations

import re
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field

from airflow_provider_llm._backends.vendor_api import staging_folder
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.settings import Generation, Strict
from airflow_provider_llm._formats import anthropic, converse, schemas, system_cache
from airflow_provider_llm._formats.bedrock import CONVERSE, FAMILIES, FamilyName, family_of
from airflow_provider_llm._formats.replies import json_text

# AWS's default quotas, December 2026. A job is one file, so the limits for a file apply.
# Its create is idempotent, so one with no reply can be repeated at once.
DEFAULT_LIMITS = {"min_records": 100, "max_records": 50_000, "max_bytes": 1_000_000_000, "settle_seconds": 0}

_TAG = r"^[a-zA-Z0-9\s._:/=+@-]*$"
_NetworkId = Annotated[str, Field(pattern=r"^[-0-9a-zA-Z]{1,32}$")]
# Bedrock refuses characters that run ids and partitions bring, such as `:`, `+` and `=`.
_STAGING = staging_folder("s3", bucket=r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]", refused=r"[^a-zA-Z0-9!_*'().-]")

# The service takes the model from the job, and rejects a record that names one.
_MODEL_KEYS = ("model", "modelId")
_CONVERSE_KEYS = {"messages", "system", "inferenceConfig", "additionalModelRequestFields", "outputConfig"}
_CLAUDE_WITHOUT_CACHE = re.compile(r"claude-(v\d|instant|3-(haiku|sonnet|opus)|3-5-sonnet-20240620)")


class BedrockOptions(Strict):
    role_arn: Annotated[str, Field(pattern=r"^arn:aws(-[^:]+)?:iam::([0-9]{12})?:role/.+$")] | None = None
    staging_uri: Annotated[str, Field(max_length=900), _STAGING] | None = None
    region_name: str | None = None
    verify: bool | str | None = None
    invocation_type: Literal["Converse", "InvokeModel"] | None = None
    model_family: FamilyName | None = None
    structured_output: Literal["prompt", "native"] = "prompt"
    cache_system: bool = False
    tags: dict[
        Annotated[str, Field(min_length=1, max_length=128, pattern=_TAG)],
        Annotated[str, Field(max_length=256, pattern=_TAG)],
    ] = Field(default={}, max_length=200)
    subnet_ids: list[_NetworkId] = Field(default=[], max_length=16)
    security_group_ids: list[_NetworkId] = Field(default=[], max_length=5)
    kms_key_id: Annotated[str, Field(min_length=1, max_length=2048)] | None = None
    bucket_owner: Annotated[str, Field(pattern=r"^[0-9]{12}$")] | None = None
    timeout_hours: Annotated[int, Field(ge=24, le=168)] | None = None
    timeout: float = Field(default=900.0, gt=0)  # of one on-demand call
    keep_files: bool = False
    limits: dict[str, Any] = {}


class BedrockBodies:
    def __init__(self, model: str, generation: Generation, options: BedrockOptions) -> None:
        embedding = generation.task == "embedding"
        own_format = options.model_family or generation.prepared or embedding
        self.invocation_type = options.invocation_type or ("InvokeModel" if own_format else "Converse")
        is_converse = self.invocation_type == "Converse"
        self._name = "converse" if is_converse else options.model_family or family_of(model) or "raw"
        self._family = CONVERSE if is_converse else FAMILIES.get(self._name)  # type: ignore[arg-type]
        if embedding != (self._name == "titan-embed") and not generation.prepared:
            raise InputError('On Bedrock, task="embedding" goes with Titan text embedding models, through InvokeModel.')
        self._generation = generation
        self._type_stated = bool(options.invocation_type or own_format)
        schema = generation.output_schema
        self.native_schema = schema if options.structured_output == "native" else None
        self._instruction = schemas.instruction(schema) if schema and not self.native_schema else None
        self.wire = self._name
        self._model = model
        self._is_claude = "anthropic" in (options.model_family, family_of(model))
        self._cache_system = options.cache_system

    def check_batch(self) -> None:
        if self._cache_system:
            raise InputError('Bedrock has no prompt cache in batch jobs. Leave cache_system out, or use mode="live".')
        if self._name == "converse" and "toolConfig" in self._generation.request_params:
            raise InputError("Bedrock refuses toolConfig in Converse batch jobs. Use output_type for typed answers.")

    def build(self, request: Request) -> dict[str, Any]:
        body = self._body(request)
        settings = converse.in_messages_terms(body) if self._name == "converse" else body
        # An ARN may hide the model, but only Claude's thinking has a budget of this name.
        has_budget = self._model.startswith("arn:") and "budget_tokens" in str(settings.get("thinking"))
        if self._is_claude or has_budget:
            anthropic.check_settings(self._model, request, settings, settings.get("anthropic_beta") or ())
        return self._with_cache_mark(body) if self._cache_system else body

    def _with_cache_mark(self, body: dict[str, Any]) -> dict[str, Any]:
        maker = family_of(self._model) if self._name in ("converse", "raw") else self._name
        unknown_body = self._name == "raw" and maker is None
        if maker not in ("anthropic", "nova", None) or unknown_body or _CLAUDE_WITHOUT_CACHE.search(self._model):
            raise InputError(
                f"cache_system does not work with {self._model}. It is for Nova, and for Claude from 3.5 Haiku on."
            )
        if self._name == "converse" or maker == "nova":
            return system_cache.in_converse(body)
        return system_cache.in_messages(body, hour=False)  # only some models keep an entry for an hour

    def _body(self, request: Request) -> dict[str, Any]:
        if isinstance(request.content, dict):
            return self._raw(request.content)
        if self._family is None:
            raise InputError(
                "InvokeModel needs the model's family, which its id does not show. Set options.model_family "
                f'({", ".join(FAMILIES)}), return the whole body from a prompt function, or use "Converse".'
            )
        return self._family.prompt(schemas.instructed(request, self._instruction)) | self._settings

    def _raw(self, body: dict[str, Any]) -> dict[str, Any]:
        body = {key: value for key, value in (self._generation.request_params | body).items() if key not in _MODEL_KEYS}
        if not self._type_stated and not ("messages" in body and body.keys() <= _CONVERSE_KEYS):
            raise InputError('The prompt returned a body that is not Converse. Set options.model_family="raw".')
        return body

    @cached_property
    def _settings(self) -> dict[str, Any]:
        assert self._family is not None
        params = {k: v for k, v in self._generation.request_params.items() if k not in _MODEL_KEYS}
        settings = self._family.settings(self._generation.model_copy(update={"request_params": params}))
        if not self.native_schema:
            return settings
        if (anthropic.version(self._model) or 4) < 4:
            raise InputError(f'{self._model} cannot enforce a schema. Use structured_output="prompt".')
        if self._name == "converse":
            schema = anthropic.fitted(self.native_schema, claude=self._is_claude)
            structure = {"jsonSchema": {"name": "answer", "schema": json_text(schema)}}
            text_format = {"textFormat": {"type": "json_schema", "structure": structure}}
            return settings | {"outputConfig": settings.get("outputConfig", {}) | text_format}
        if self._name == "anthropic":
            return anthropic.with_schema(settings, self.native_schema)
        if self._name in ("gpt-oss", "mistral-chat"):
            anthropic.check_schema(self.native_schema)
            return settings | schemas.response_format(self.native_schema)
        raise InputError(f'The {self._name} body has no field for a schema. Use structured_output="prompt".')
