"""Hugging Face's tasks: what each takes, how it travels and what it gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any

from airflow_provider_llm._core.output.folder import FileAnswer
from airflow_provider_llm._core.parsing.types import AnswerType, VectorAnswer
from airflow_provider_llm._formats import huggingface_answers as answers
from airflow_provider_llm._formats import huggingface_checks as checks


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
    "speech-segmentation": HubTask(_FILE, _records(list[answers.ImageSegment], answers.segments), HubBody.AUDIO),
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
