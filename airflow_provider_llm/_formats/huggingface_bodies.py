"""The body and reply of one Hugging Face task, on one kind of server."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import filetype
import msgspec

from airflow_provider_llm._core.contract.errors import InputError, RowError, TransientError
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.contract.settings import Generation
from airflow_provider_llm._core.output.folder import FileAnswer
from airflow_provider_llm._core.parsing.types import AnswerType
from airflow_provider_llm._formats import huggingface_answers, huggingface_checks, replies
from airflow_provider_llm._formats.huggingface_tasks import TASKS, Cap, HubBody

Server = Literal["endpoint", "router", "tgi", "community"]
JSON = "application/json"
TEI_TASKS = ("text-classification", "sentence-similarity")  # those in which only TEI takes `truncate`

_BOUNDS: dict[str, type[huggingface_checks.Parameters]] = {
    "community": huggingface_checks.CommunityParameters,
    "tgi": huggingface_checks.TGIParameters,
}
_SAME_FOR_ALL_ROWS = ("max_new_tokens", "num_return_sequences")
# api-inference-community knows formats by these names, and answers any other with the first.
_COMMUNITY_FORMATS = {
    "audio": ("flac", "ogg", "mp3", "wav", "m4a", "aac", "webm"),
    "image": ("jpeg", "png", "webp", "tiff", "bmp"),
}
_COMMUNITY_NAMES = {"mpeg": "mp3", "x-wav": "wav", "x-flac": "flac", "jpg": "jpeg"}


class Payload(NamedTuple):
    content: bytes
    media_type: str = JSON


def checked_request_params(generation: Generation, bounds: type[huggingface_checks.Parameters]) -> dict[str, Any]:
    try:
        return huggingface_checks.parameters(bounds, generation.request_params)
    except RowError as error:
        raise InputError(f"request_params: {error}") from None


class HubBodies:
    def __init__(self, generation: Generation, server: Server | None, accept: str | None) -> None:
        self.task = TASKS[generation.task]
        self._name, self._community = generation.task, server == "community"
        if self._community and self._name == "translation":
            raise InputError('api-inference-community has no translation task. Use task="text2text-generation".')
        self._bounds = _BOUNDS.get(server or "", huggingface_checks.Parameters)
        given = checked_request_params(generation, self._bounds)
        defaults = self._defaults(generation).items()
        self.settings = {name: value for name, value in defaults if name not in generation.request_params} | given
        self._check_parameters_can_travel(self.settings)
        self.file_format = self._file_format(accept)
        self._several_texts = self.task.answer is AnswerType and self.settings.get("num_return_sequences", 1) > 1
        self._answer = self.answer_type()

    def _defaults(self, generation: Generation) -> dict[str, Any]:
        defaults = dict(self.task.defaults)
        if self._community:
            defaults.pop("details", None)  # TGI's word, which a pipeline would refuse
        changed = generation.max_tokens != Generation().max_tokens
        # transformers ignores max_length when it is given both.
        always = self.task.cap is Cap.ALWAYS and not generation.request_params.get("max_length")
        if always or (changed and self.task.cap is not Cap.NEVER):
            defaults["max_new_tokens"] = generation.max_tokens
        return defaults

    def _file_format(self, accept: str | None) -> str | None:
        if self.task.accept is None:
            if accept:
                raise InputError(f"options.accept is for tasks that make images or audio, which {self._name} does not.")
            return None
        kind, _, name = (accept or self.task.accept).partition("/")
        if not self.task.accept.startswith(f"{kind}/"):
            raise InputError(f"options.accept must be a format such as {self.task.accept} for {self._name}.")
        if self._community and (name := _COMMUNITY_NAMES.get(name, name)) not in _COMMUNITY_FORMATS[kind]:
            raise InputError(f"options.accept must be {kind}/ and one of: {', '.join(_COMMUNITY_FORMATS[kind])}.")
        return f"{kind}/{name}"

    def _check_parameters_can_travel(self, parameters: dict[str, Any]) -> None:
        if parameters and self._community and self.task.body is HubBody.AUDIO:
            raise InputError(f"api-inference-community takes no parameters with audio: {', '.join(parameters)}.")

    @property
    def accept(self) -> str:
        # Only api-inference-community reads the header for files that come inside JSON.
        return self.file_format if self.file_format and (self._community or self.task.answer is FileAnswer) else JSON

    def answer_type(self) -> AnswerType:
        return (
            huggingface_answers.RecordsAnswer(list[str], huggingface_answers.texts)
            if self._several_texts
            else self.task.answer()
        )

    def build(self, requests: Sequence[Request], *, tei: bool = False) -> Payload:
        rows = [self._checked(request) for request in requests]
        inputs, parameters = rows[0]
        if len(rows) > 1:
            if any(other != parameters for _, other in rows):
                # The engine answers this by halving the call.
                raise RowError("Rows with different parameters cannot share a call.")
            inputs = [text for text, _ in rows]
        if self.task.body is HubBody.TENSOR:
            huggingface_checks.tensor_size(inputs, parameters["shape"], parameters["dtype"])
        if isinstance(inputs, bytes) and not parameters:
            return Payload(inputs, filetype.guess_mime(inputs) or "application/octet-stream")
        # TEI and the router take the parameters of feature-extraction beside the inputs.
        beside = (self.task.batches and not self._community) or (tei and self._name == "text-classification")
        if beside or tei:
            parameters = {"truncate": False} | parameters  # or a long text is cut without a word
        beside = beside or not parameters
        return Payload(msgspec.json.encode((parameters if beside else {"parameters": parameters}) | {"inputs": inputs}))

    def _checked(self, request: Request) -> tuple[Any, dict[str, Any]]:
        """The row's inputs and parameters. A value that is not one of the task's inputs is a parameter."""
        values = self._named_values(request)
        offered = values.keys() | self.settings.keys()
        required = [name for name, check in self.task.inputs.items() if check is not huggingface_checks.history]
        if missing := [name for name in required if name not in values]:
            raise InputError(f"{self._name} needs {' and '.join(missing)}. Map columns with inputs={{name: column}}.")
        if missing := [name for name in self.task.needs if name not in offered]:
            raise InputError(f"{self._name} needs {' and '.join(missing)}, in request_params or from a column.")
        inputs = {name: check(name, values.pop(name, None)) for name, check in self.task.inputs.items()}
        return inputs.get("inputs", inputs), self._parameters(values)

    def _named_values(self, request: Request) -> dict[str, Any]:
        if request.system or isinstance(request.content, list):
            raise InputError(
                f"{self._name} takes no system text, messages or attachments. For a file, use inputs, not prompt."
            )
        if isinstance(request.content, str):
            return {next(iter(self.task.inputs)): request.content}
        values = dict(request.content)
        # The server's own form, {"inputs": {...}, "parameters": {...}}, is taken too.
        for group in ("parameters",) if "inputs" in self.task.inputs else ("parameters", "inputs"):
            members = values.pop(group, None) or {}
            if not isinstance(members, dict):
                raise RowError(f"{group} must map names to values.", "bad_input")
            values = members | values
        return values

    def _parameters(self, of_row: dict[str, Any]) -> dict[str, Any]:
        parameters = self.settings
        own = {name: huggingface_checks.cell_value(name, value) for name, value in of_row.items() if value is not None}
        if own:
            if own.keys() & _SAME_FOR_ALL_ROWS:
                raise InputError("Set max_tokens and num_return_sequences for the whole task, not for a row.")
            self._check_parameters_can_travel(own)
            parameters = huggingface_checks.parameters(self._bounds, parameters | own)
        if missing := [name for name in self.task.needs if name not in parameters]:
            raise RowError(f"{' and '.join(missing)} must not be null.", "bad_parameter")
        return parameters

    def parse(self, content: bytes, media_type: str, rows: int) -> list[Result]:
        if isinstance(self._answer, FileAnswer) and (
            media_type.startswith(("image/", "audio/")) or (content and filetype.guess(content))
        ):
            return [Result(status="ok", body=content)]
        reply = msgspec.json.decode(content)
        if isinstance(reply, dict) and reply.get("error"):
            raise RowError(str(reply["error"]), "model_error")
        if isinstance(self._answer, FileAnswer):
            raise TransientError(f"The server sent JSON, not {self.file_format}. Does it serve {self._name}?")
        if self.task.batches:
            return [_vector(item) for item in (reply if rows > 1 else [reply])]
        if self._answer.has_files:
            return [Result(status="ok", body=content)]
        if self.task.answer is not AnswerType:
            return [Result(status="ok", text=content.decode(), body=reply)]
        return [self._generated(reply, content)]

    def _generated(self, reply: Any, content: bytes) -> Result:
        first = huggingface_answers.one(reply)
        details = (first.get("details") if isinstance(first, dict) else None) or {}
        text = content.decode() if self._several_texts else huggingface_answers.texts(reply)[0]
        # Only TGI says why it stopped.
        finish = details.get("finish_reason") or "stop"
        return replies.answer(reply, text, finish, None, details.get("generated_tokens"))


def _vector(reply: Any) -> Result:
    while len(reply) == 1 and isinstance(reply[0], list):
        reply = reply[0]
    if reply and isinstance(reply[0], list):
        raise InputError("The model gives a vector for each token. Use one that pools them, as sentence models do.")
    return replies.embedding(reply, reply, None)
