"""Hugging Face's tasks: what each takes and gives, and its body and reply on each kind of server."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any, Literal, NamedTuple

import msgspec

from airflow_provider_llm._core.contract.errors import InputError, RowError, TransientError
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.contract.settings import Generation
from airflow_provider_llm._core.output.folder import FileAnswer
from airflow_provider_llm._core.parsing.types import AnswerType, VectorAnswer
from airflow_provider_llm._core.storage.locations import UNKNOWN_FILE, file_type
from airflow_provider_llm._formats import huggingface_answers as answers
from airflow_provider_llm._formats import huggingface_checks as checks
from airflow_provider_llm._formats import replies


class HubBody(Enum):
    JSON = auto()
    # The file's own bytes or, to carry parameters, JSON with the file in base64.
    IMAGE = auto()
    AUDIO = auto()
    TENSOR = auto()  # always JSON


class Cap(Enum):
    """When `max_tokens` is sent."""

    NEVER = auto()
    IF_CHANGED = auto()  # the model has a length of its own, which our default should not replace
    ALWAYS = auto()


@dataclass(frozen=True)
class HubTask:
    inputs: Mapping[str, Callable[[str, Any], Any]]  # each with its check
    answer: Callable[[], AnswerType]
    body: HubBody = HubBody.JSON
    needs: tuple[str, ...] = ()  # parameters
    defaults: Mapping[str, Any] = field(default_factory=dict)
    cap: Cap = Cap.NEVER
    accept: str | None = None  # the default format of the files that it makes
    batches: bool = False


def _records(shape: Any, read: Callable[[Any], Any] = answers.many) -> Callable[[], AnswerType]:
    return partial(answers.RecordsAnswer, shape, read)


_TEXT = {"inputs": checks.text}
_FILE = {"inputs": checks.file}
_DIALOGUE = {"text": checks.text, "past_user_inputs": checks.history, "generated_responses": checks.history}
_LABELS = _records(list[answers.Label], answers.labels)
_MASKS = partial(answers.RecordsWithFiles, list[answers.Mask], answers.many)
_TRACKS = partial(answers.RecordsWithFiles, list[answers.Track], answers.tracks)
_NUMBERS = _records(list[float], answers.numbers)

TASKS = {
    "text-generation": HubTask(
        _TEXT, AnswerType, cap=Cap.ALWAYS, defaults={"return_full_text": False, "details": True}
    ),
    "text2text-generation": HubTask(_TEXT, AnswerType, cap=Cap.ALWAYS),
    "summarization": HubTask(_TEXT, AnswerType, cap=Cap.IF_CHANGED),
    "translation": HubTask(_TEXT, AnswerType, cap=Cap.IF_CHANGED),
    "text-classification": HubTask(_TEXT, _LABELS),
    "token-classification": HubTask(_TEXT, _records(list[answers.Entity], answers.entities)),
    "fill-mask": HubTask(_TEXT, _records(list[answers.Filling])),
    "feature-extraction": HubTask(_TEXT, VectorAnswer, batches=True),
    "text-to-image": HubTask(_TEXT, FileAnswer, accept="image/png"),
    "text-to-speech": HubTask(_TEXT, FileAnswer, accept="audio/flac"),
    "zero-shot-classification": HubTask(_TEXT, _LABELS, needs=("candidate_labels",)),
    "question-answering": HubTask(
        {"question": checks.text, "context": checks.text}, _records(answers.Span, answers.one)
    ),
    "sentence-similarity": HubTask({"source_sentence": checks.text, "sentences": checks.sentences}, _NUMBERS),
    "conversational": HubTask(_DIALOGUE, AnswerType, cap=Cap.IF_CHANGED),
    "table-question-answering": HubTask(
        {"query": checks.text, "table": checks.table}, _records(answers.Cells, answers.one)
    ),
    "tabular-classification": HubTask({"data": checks.table}, _records(list[str], answers.classes)),
    "tabular-regression": HubTask({"data": checks.table}, _NUMBERS),
    "automatic-speech-recognition": HubTask(_FILE, AnswerType, HubBody.AUDIO),
    "audio-classification": HubTask(_FILE, _LABELS, HubBody.AUDIO),
    "audio-to-audio": HubTask(_FILE, _TRACKS, HubBody.AUDIO, accept="audio/flac"),
    "speech-segmentation": HubTask(_FILE, _records(list[answers.SpeechSegment], answers.segments), HubBody.AUDIO),
    "image-classification": HubTask(_FILE, _LABELS, HubBody.IMAGE),
    "image-segmentation": HubTask(_FILE, _MASKS, HubBody.IMAGE),
    "image-to-text": HubTask(_FILE, AnswerType, HubBody.IMAGE, cap=Cap.IF_CHANGED),
    "image-to-image": HubTask(_FILE, FileAnswer, HubBody.IMAGE, accept="image/png"),
    "object-detection": HubTask(_FILE, _records(list[answers.Detection]), HubBody.IMAGE),
    "zero-shot-image-classification": HubTask(_FILE, _LABELS, HubBody.IMAGE, needs=("candidate_labels",)),
    "latent-to-image": HubTask(
        {"inputs": checks.tensor}, FileAnswer, HubBody.TENSOR, needs=("shape", "dtype"), accept="image/png"
    ),
}


Server = Literal["endpoint", "router", "tgi", "community"]
JSON = "application/json"
TEI_TASKS = ("text-classification", "sentence-similarity")  # those in which only TEI takes `truncate`

_BOUNDS: dict[str, type[checks.Parameters]] = {
    "community": checks.CommunityParameters,
    "tgi": checks.TGIParameters,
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


def checked_request_params(generation: Generation, bounds: type[checks.Parameters]) -> dict[str, Any]:
    try:
        return checks.parameters(bounds, generation.request_params)
    except RowError as error:
        raise InputError(f"request_params: {error}") from None


class HubBodies:
    def __init__(self, generation: Generation, server: Server | None, accept: str | None) -> None:
        self.task = TASKS[generation.task]
        self._name, self._community = generation.task, server == "community"
        if self._community and self._name == "translation":
            raise InputError('api-inference-community has no translation task. Use task="text2text-generation".')
        self._bounds = _BOUNDS.get(server or "", checks.Parameters)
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
        return answers.RecordsAnswer(list[str], answers.texts) if self._several_texts else self.task.answer()

    def build(self, requests: Sequence[Request], *, tei: bool = False) -> Payload:
        rows = [self._checked(request) for request in requests]
        inputs, parameters = rows[0]
        if len(rows) > 1:
            if any(other != parameters for _, other in rows):
                # The engine answers this by halving the call.
                raise RowError("Rows with different parameters cannot share a call.")
            inputs = [text for text, _ in rows]
        if self.task.body is HubBody.TENSOR:
            checks.tensor_size(inputs, parameters["shape"], parameters["dtype"])
        if isinstance(inputs, bytes) and not parameters:
            return Payload(inputs, file_type(inputs).media_type)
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
        required = [name for name, check in self.task.inputs.items() if check is not checks.history]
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
        own = {name: checks.cell_value(name, value) for name, value in of_row.items() if value is not None}
        if own:
            if own.keys() & _SAME_FOR_ALL_ROWS:
                raise InputError("Set max_tokens and num_return_sequences for the whole task, not for a row.")
            self._check_parameters_can_travel(own)
            parameters = checks.parameters(self._bounds, parameters | own)
        if missing := [name for name in self.task.needs if name not in parameters]:
            raise RowError(f"{' and '.join(missing)} must not be null.", "bad_parameter")
        return parameters

    def parse(self, content: bytes, media_type: str, rows: int) -> list[Result]:
        if isinstance(self._answer, FileAnswer) and (
            media_type.startswith(("image/", "audio/")) or file_type(content) != UNKNOWN_FILE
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
        first = answers.one(reply)
        details = (first.get("details") if isinstance(first, dict) else None) or {}
        text = content.decode() if self._several_texts else answers.texts(reply)[0]
        # Only TGI says why it stopped.
        finish = details.get("finish_reason") or "stop"
        return replies.answer(reply, text, finish, None, details.get("generated_tokens"))


def _vector(reply: Any) -> Result:
    while len(reply) == 1 and isinstance(reply[0], list):
        reply = reply[0]
    if reply and isinstance(reply[0], list):
        raise InputError("The model gives a vector for each token. Use one that pools them, as sentence models do.")
    return replies.embedding(reply, reply, None)
