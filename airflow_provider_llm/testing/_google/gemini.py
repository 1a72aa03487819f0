"""The Gemini API's batch and on-demand inference, with its files, on a local port."""

import secrets
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import msgspec
from werkzeug import Request, Response

from airflow_provider_llm.testing._base import Handler, Route, StandIn
from airflow_provider_llm.testing._calls import Answer, Json, Question, Reply, ServiceError
from airflow_provider_llm.testing._google.bodies import (
    fields,
    read_embed,
    read_generate,
    repeated,
    write_embedding,
    write_generate,
)
from airflow_provider_llm.testing._google.files import (
    MAX_ID_LENGTH,
    Batch,
    File,
    Files,
    error_body,
    inline_output,
    is_last_chunk,
    read_records,
    rpc_status,
)
from airflow_provider_llm.testing._jobs import Job, Outcome, Record, Results
from airflow_provider_llm.testing._server import json_body, json_response

_MODELS = ("gemini-2.5-flash", "gemini-2.5-pro", "gemini-embedding-001")
_MAX_LIVE_EMBEDDINGS = 100
_TIERS = ("unspecified", "flex", "standard", "priority")
_REFUSALS = {
    "throttle": (429, "Resource has been exhausted (e.g. check quota)."),
    "server": (500, "An internal error has occurred. Please retry."),
    "denied": (403, "The caller does not have permission"),
    "expired_credentials": (400, "API key expired. Please renew the API key.", "API_KEY_INVALID"),
    "quota": (
        429,
        "You exceeded your current quota, please check your plan and billing details. "
        "For more information on this error, head to: https://ai.google.dev/gemini-api/docs/rate-limits.",
    ),
    "wrong_key": (400, "API key not valid. Please pass a valid API key.", "API_KEY_INVALID"),
    "no_key": (403, "Method doesn't allow unregistered callers. Please use an API key."),
}


@dataclass(eq=False, repr=False, kw_only=True)
class GeminiStandIn(StandIn):
    """Serves the `google-genai` SDK's models, files and batches at `url`, as the Gemini API (not Vertex).

    The key "wrong-key" and revoked keys get a 400 with the reason `API_KEY_INVALID`, and a model with
    "no-such" in its name is not found. A repeated create is a second job. Batches take a JSONL file of
    `{key, request}`; a bad line refuses the create, while a bad request, such as one with an unknown
    field, is an error line. Create gives a 429 over `max_active_jobs` or `max_queued_tokens`, and an
    upload a 413 over `max_bytes`. The service documents no limit on records.

    An expired, cancelled or failed job gives no results, though what it answered is billed. A "partial"
    one succeeds with error lines for the rest. Deleting a batch deletes its output but does not stop it.
    A file that is gone is a 403 to get or delete and a 404 to download. The `upload` operation is the
    last chunk of an upload; `delete` covers files and batches. Embeddings have 8 dimensions by default.

    Three switches are also attributes:

    - `block_prompts`: a refusal is a block reason with no candidates, not a `SAFETY` finish with no parts.
    - `inline_results`: results come back inside the batch, each with its key in `metadata`.
    - `long_file_names`: an output file's id is too long for get and delete, but it can be downloaded.

    A batch ignores the schema fields that the attribute `batch_ignores` names, as users report of `responseJsonSchema`.
    """

    model = "gemini:gemini-2.5-flash"
    embedding_model = "gemini:gemini-embedding-001"
    delivers_partial_results = False
    batch_ignores: tuple[str, ...] = field(default=("responseJsonSchema",), init=False)
    _conn_type = "http"
    _refusals = _REFUSALS
    _no_flex_capacity = (503, "This model is currently experiencing high demand. Please try again later.")
    _no_flex_tier = (400, "The flex service tier is not supported for this model.")

    max_records: int = sys.maxsize
    max_bytes: float = 2e9
    max_active_jobs: int | None = 100
    block_prompts: bool = False
    inline_results: bool = False
    long_file_names: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._files = Files()
        self._batches: dict[str, Batch] = {}

    def stored_files(self) -> list[str]:
        self._advance()
        return [f"files/{file.id}" for file in self._files.all()]

    def expire_files(self) -> None:
        self._advance()
        for file in self._files.all():
            self._files.discard(file.id)

    # HTTP

    def _route(self, request: Request) -> tuple[str | None, Handler]:
        if "upload_id" in request.args:  # the upload's URL is its credential
            return "upload" if is_last_chunk(request) else None, partial(self._files.continue_upload, request)
        return super()._route(request)

    def _routes(self) -> list[Route]:
        api, name = "/v1(?:beta)?", "([^/:]+)"
        model = f"{api}/models/{name}"
        return [
            (f"POST {model}:generateContent", "live", self._generate),
            (f"POST {model}:embedContent", "live", self._embed),
            (f"POST {model}:batchEmbedContents", "live", self._embed_several),
            (f"POST {model}:batchGenerateContent", "create", partial(self._create, embeds=False)),
            (f"POST {model}:asyncBatchEmbedContent", "create", partial(self._create, embeds=True)),
            (f"GET {api}/batches", "list", self._list),
            (f"GET {api}/batches/{name}", "get", self._get),
            (f"POST {api}/batches/{name}:cancel", "cancel", self._cancel_batch),
            (f"DELETE {api}/batches/{name}", "delete", self._delete),
            (f"POST /upload{api}/files", None, partial(self._files.start_upload, max_bytes=self.max_bytes)),
            (f"GET {api}/files", None, self._list_files),
            (f"GET {api}/files/{name}", None, self._files.get),
            (f"GET (?:/download)?{api}/files/{name}:download", "download", self._files.download),
            (f"DELETE {api}/files/{name}", "delete", self._files.delete),
            (f"GET {api}/models", None, self._list_models),
            (f"GET {model}", None, self._get_model),
        ]

    def _access_key(self, request: Request) -> str | None:
        return request.headers.get("x-goog-api-key") or request.args.get("key")

    def _token_quota_error(self, request: Request) -> ServiceError:
        return self._fault_error(request, "quota")  # it does not say which quota

    def _error_response(self, request: Request, error: ServiceError) -> Response:
        # Without this header the SDK sleeps and sends the chunk again.
        headers = {"x-goog-upload-status": "final"} if "upload_id" in request.args else None
        return json_response(error_body(error), error.status, headers)

    def _page(self, request: Request, field: str, items: Mapping[str, Callable[[], Json]]) -> Response:
        """One page of `items`, whose keys sort newest last. The token is a key, so changes shift nothing."""
        size = self._page_length(request, "pageSize", 50)
        token = request.args.get("pageToken")
        places = sorted((place for place in items if not token or place <= token), reverse=True)
        page: Json = {field: [items[place]() for place in places[:size]]} if places else {}
        if len(places) > size:
            page["nextPageToken"] = places[size]
        return json_response(page)

    def _list_files(self, request: Request) -> Response:
        self._advance()
        files = {
            f"{file.created:%Y%m%d%H%M%S%f}{file.id}": partial(file.describe, request) for file in self._files.all()
        }
        return self._page(request, "files", files)

    # Models and on-demand calls

    def _list_models(self, request: Request) -> Response:
        return self._page(request, "models", {model: partial(_describe_model, model) for model in _MODELS})

    def _get_model(self, request: Request, model: str) -> Response:
        return json_response(_describe_model(model))

    def _generate(self, request: Request, model: str) -> Response:
        _require_method(model, "generateContent")
        body = json_body(request)
        question = read_generate(body)
        question.flex = self._serves_flex(fields(body).get("serviceTier"), _TIERS)
        answer = self._answer_live(question, model, body)
        reply = write_generate(body, answer, model, block_prompts=self.block_prompts)
        return json_response(reply, headers={"X-Gemini-Service-Tier": "flex" if question.flex else "standard"})

    def _embed(self, request: Request, model: str) -> Response:
        return json_response({"embedding": self._embeddings(model, [json_body(request)])[0]})

    def _embed_several(self, request: Request, model: str) -> Response:
        bodies = repeated(fields(json_body(request), ("requests",)).get("requests", []))
        if not 1 <= len(bodies) <= _MAX_LIVE_EMBEDDINGS:
            raise ServiceError(400, f"BatchEmbedContentsRequest.requests takes 1 to {_MAX_LIVE_EMBEDDINGS} requests.")
        if any(fields(body).get("model") != f"models/{model}" for body in bodies):
            raise ServiceError(400, f"BatchEmbedContentsRequest.requests.model must be models/{model}.")
        return json_response({"embeddings": self._embeddings(model, bodies)})

    def _embeddings(self, model: str, bodies: list[Json]) -> list[Json]:
        _require_method(model, "embedContent")
        asked = [(body, read_embed(body)) for body in bodies]
        self._stopped.wait(self.live_seconds)
        sent = bodies[0] if len(bodies) == 1 else {"requests": bodies}
        for answer in self._answer_together([question for _, question in asked], model, sent, batch=False):
            if answer.reply.error:
                raise ServiceError(answer.reply.error, answer.reply.message)
        return [write_embedding(body, question) for body, question in asked]

    # Batches

    def _create(self, request: Request, model: str, *, embeds: bool) -> Response:
        _require_method(model, "asyncBatchEmbedContent" if embeds else "batchGenerateContent")
        body = fields(json_body(request), ("batch",))
        settings = fields(body.get("batch", {}), ("model", "displayName", "inputConfig", "priority", "webhookConfig"))
        file_name = fields(settings.get("inputConfig", {})).get("fileName")
        if not isinstance(file_name, str):
            raise ServiceError(400, "The stand-in takes a batch's input only from input_config.file_name.")
        content = self._files.find(file_name.removeprefix("files/")).content
        records = read_records(content)
        job = Job(id=f"batches/{secrets.token_hex(16)}", records=len(records), bytes=len(content), request=body)
        batch = Batch(job, model, embeds, settings.get("displayName", ""), file_name)
        with self._jobs_lock:
            # Counting the job's tokens needs its batch.
            self._batches[job.id] = batch
            try:
                self._admit(request, job, records)
            except ServiceError:
                del self._batches[job.id]
                raise
            # Described first: the service never replies to a create with an ended batch.
            accepted = batch.describe()
            self._submit(job, records)
        return json_response(accepted)

    def _find(self, batch_id: str) -> Batch:
        self._advance()
        batch = self._batches.get(f"batches/{batch_id}")
        if batch is None or batch.deleted:
            raise ServiceError(404, "Requested entity was not found.")
        return batch

    def _get(self, request: Request, batch_id: str) -> Response:
        with self._jobs_lock:
            return json_response(self._find(batch_id).describe())

    def _list(self, request: Request) -> Response:
        with self._jobs_lock:
            self._advance()
            numbered = enumerate(self._batches.values())
            return self._page(
                request, "operations", {f"{place:09}": batch.describe for place, batch in numbered if not batch.deleted}
            )

    def _cancel_batch(self, request: Request, batch_id: str) -> Response:
        with self._jobs_lock:
            self.cancel(self._find(batch_id).job.id)
        return json_response({})

    def _delete(self, request: Request, batch_id: str) -> Response:
        with self._jobs_lock:
            batch = self._find(batch_id)
            if batch.output and "responsesFile" in batch.output:
                self._files.discard(batch.output["responsesFile"].removeprefix("files/"))
            batch.output, batch.deleted = None, True
        return json_response({})

    def _read_record(self, job: Job, record: Record) -> Question:
        if self._batches[job.id].embeds:
            return read_embed(record.body)
        return read_generate(record.body, ignoring=self.batch_ignores)

    def _work(self, job: Job, record: Record) -> Outcome:
        batch = self._batches[job.id]
        try:
            question = self._read_record(job, record)
            answer = self._answer(question, batch.model, record.body, batch=True)
        except ServiceError as error:
            answer = Answer(Reply(error=error.status, message=error.message))
        if answer.reply.error:
            return Outcome(answer, _error_line(record.id, answer.reply.error, answer.reply.message))
        if batch.embeds:
            response = {"embedding": write_embedding(record.body, question), "tokenCount": str(answer.input_tokens)}
        else:
            response = write_generate(record.body, answer, batch.model, block_prompts=self.block_prompts)
        return Outcome(answer, msgspec.json.encode({"response": response, "key": record.id}))

    def _deliver(self, job: Job, results: Results, unreached: list[str]) -> None:
        batch = self._batches[job.id]
        if batch.deleted or job.state not in ("completed", "partial"):
            return
        lines = [line for line, _ in results.get("", [])]
        lines += [_error_line(key, 503, job.message or "The service is currently unavailable.") for key in unreached]
        if self.inline_results:
            batch.output = inline_output(lines)
            return
        file_id = job.id.replace("batches/", "batch-")
        if self.long_file_names:
            file_id = file_id.ljust(MAX_ID_LENGTH + 2, "0")
        self._files.add(File(file_id, content=b"".join(line + b"\n" for line in lines), generated=True))
        batch.output = {"responsesFile": f"files/{file_id}"}


def _describe_model(model: str) -> Json:
    if "no-such" in model:
        raise ServiceError(404, f"models/{model} is not found.")
    embeds = "embedding" in model
    methods = ["embedContent", "asyncBatchEmbedContent"] if embeds else ["generateContent", "batchGenerateContent"]
    return {"name": f"models/{model}", "displayName": model, "supportedGenerationMethods": methods}


def _require_method(model: str, method: str) -> None:
    if method not in _describe_model(model)["supportedGenerationMethods"]:
        message = f"models/{model} is not found for API version v1beta, or is not supported for {method}."
        raise ServiceError(404, f"{message} Call ListModels to see the list of available models.")


def _error_line(key: str, status: int, message: str) -> bytes:
    return msgspec.json.encode({"error": rpc_status(status, message), "key": key})
