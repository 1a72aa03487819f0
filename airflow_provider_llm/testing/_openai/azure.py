"""Azure OpenAI: OpenAI's service under other paths, with a content filter."""

import re
from typing import Literal

import msgspec
from werkzeug import Request, Response

from airflow_provider_llm.testing._base import Route
from airflow_provider_llm.testing._calls import Answer, Json, Question
from airflow_provider_llm.testing._jobs import Job, Record, Rejection
from airflow_provider_llm.testing._openai.bodies import CHAT, EMBEDDINGS, invalid
from airflow_provider_llm.testing._openai.service import OpenAIStandIn

_V1_ROOT = "/openai/v1"
_DATED_ROOT = "/openai"
_O_SERIES, _FIRST_VERSION_WITH_O_SERIES = re.compile(r"o\d"), "2024-12-01"
_SAFE = {name: {"filtered": False, "severity": "safe"} for name in ("hate", "self_harm", "sexual", "violence")}
_FILTERED = _SAFE | {"violence": {"filtered": True, "severity": "high"}}


class AzureStandIn(OpenAIStandIn):
    """Serves `openai.AzureOpenAI(azure_endpoint=url)` and `openai.OpenAI(base_url=f"{url}/openai/v1")`.

    Two attributes choose among Azure's behaviours:

    - `fail_fast`: a job over `max_queued_tokens` is refused with a 400, as in ten regions. Otherwise it fails later.
    - `batch_embeddings`: a job of embeddings is `served`, `refused` at once, or `failed` in validation.
    """

    model = "azure:gpt-4o-mini"
    embedding_model = "azure:text-embedding-3-small"

    fail_fast = True
    batch_embeddings: Literal["served", "refused", "failed"] = "served"

    _usual_max_records = 100_000
    _max_files = 500
    _endpoints = (CHAT, EMBEDDINGS, f"/v1{CHAT}", f"/v1{EMBEDDINGS}")

    @property
    def connection(self) -> Json:
        return super().connection | {"host": self.url}

    def _routes(self) -> list[Route]:
        return [*super()._routes(), (f"POST /deployments/([^/]+)({CHAT}|{EMBEDDINGS})", "live", self._deployed)]

    def _api_path(self, request: Request) -> str | None:
        if request.path.startswith(f"{_V1_ROOT}/"):
            path = request.path.removeprefix(_V1_ROOT)
            return None if path.startswith("/deployments/") else path
        if request.path.startswith(f"{_DATED_ROOT}/") and request.args.get("api-version"):
            path = request.path.removeprefix(_DATED_ROOT)
            # The dated API reaches a model only through its deployment.
            return None if path in (CHAT, EMBEDDINGS) else path
        return None

    def _access_key(self, request: Request) -> str | None:
        return request.headers.get("api-key") or super()._access_key(request)

    def _deployed(self, request: Request, deployment: str, endpoint: str) -> Response:
        _check_version(request, deployment)
        return self._live(request, endpoint, deployment)

    def _admit(self, request: Request, job: Job, records: list[Record]) -> None:
        super()._admit(request, job, records)
        _check_version(request, records[0].body["model"] if records else "")
        if job.request["endpoint"].endswith(EMBEDDINGS) and self.batch_embeddings != "served":
            error = invalid("The stand-in was told to take no job of embeddings.", "invalid_request")
            if self.batch_embeddings == "refused":
                raise error
            job.rejection = Rejection(error.message, "invalid_request")
        if self.fail_fast and self.max_queued_tokens is not None and self._overfills_queue(job, records):
            limit = f"{self.max_queued_tokens / 1000:.10g}K"
            message = f"The number of enqueued tokens has surpassed the configured limit of {limit}."
            raise invalid(message, "token_limit_exceeded")

    def _write_chat(self, question: Question, answer: Answer, model: str) -> Json:
        body = super()._write_chat(question, answer, model)
        body["prompt_filter_results"] = [{"prompt_index": 0, "content_filter_results": _SAFE}]
        choice = body["choices"][0]
        choice["content_filter_results"] = _SAFE
        if answer.reply.finish == "refusal":
            choice.update(
                finish_reason="content_filter", message={"role": "assistant"}, content_filter_results=_FILTERED
            )
        return body

    def _result_line(self, fields: Json) -> bytes:
        return msgspec.json.encode(fields)


def _check_version(request: Request, model: str) -> None:
    if _O_SERIES.match(model) and request.args.get("api-version", "v1") < _FIRST_VERSION_WITH_O_SERIES:
        message = f"Model {model} is enabled only for api versions {_FIRST_VERSION_WITH_O_SERIES}-preview and later"
        raise invalid(message, "BadRequest")
