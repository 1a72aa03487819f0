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


class Body(Enum):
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
class Task:
    inputs: Mapping[str, Callable[[str, Any], Any]]  # each with its check
    answer: Callable[[], AnswerType]
    body: Body = Body.JSON
    needs: tuple[str, ...] = ()  # parameters
    defaults: Mapping[str, Any] = field(default_factory=dict)
    cap: Cap = Cap.NEVER
    accept: str | None = None  # the default format of the files that it makes
    batches: bool = False


def _records(shape: Any, read: Callable[[Any], Any] = answers.many) -> Callable[[], AnswerType]:
    return partial(answers.Records, shape, read)


_TEXT = {"inputs": checks.text}
_FILE = {"inputs": checks.file}
_DIALOGUE = {"text": checks.text, "past_user_inputs": checks.history, "generated_responses": checks.history}
_LABELS = _records(list[answers.Label], answers.labels)
_MASKS = partial(answers.RecordsWithFiles, list[answers.Mask], answers.many)
_TRACKS = partial(answers.RecordsWithFiles, list[answers.Track], answers.tracks)
_NUMBERS = _records(list[float], answers.numbers)

TASKS = {
    "text-generation": Task(_TEXT, AnswerType, cap=Cap.ALWAYS, defaults={"return_full_text": False, "details": True}),
    "text2text-generation": Task(_TEXT, AnswerType, cap=Cap.ALWAYS),
    "summarization": Task(_TEXT, AnswerType, cap=Cap.IF_CHANGED),
    "translation": Task(_TEXT, AnswerType, cap=Cap.IF_CHANGED),
    "text-classification": Task(_TEXT, _LABELS),
    "token-classification": Task(_TEXT, _records(list[answers.Entity], answers.entities)),
    "fill-mask": Task(_TEXT, _records(list[answers.Filling])),
    "feature-extraction": Task(_TEXT, VectorAnswer, batches=True),
    "text-to-image": Task(_TEXT, FileAnswer, accept="image/png"),
    "text-to-speech": Task(_TEXT, FileAnswer, accept="audio/flac"),
    "zero-shot-classification": Task(_TEXT, _LABELS, needs=("candidate_labels",)),
    "question-answering": Task({"question": checks.text, "context": checks.text}, _records(answers.Span, answers.one)),
    "sentence-similarity": Task({"source_sentence": checks.text, "sentences": checks.sentences}, _NUMBERS),
    "conversational": Task(_DIALOGUE, AnswerType, cap=Cap.IF_CHANGED),
    "table-question-answering": Task(
        {"query": checks.text, "table": checks.table}, _records(answers.Cells, answers.one)
    ),
    "tabular-classification": Task({"data": checks.table}, _records(list[str], answers.classes)),
    "tabular-regression": Task({"data": checks.table}, _NUMBERS),
    "automatic-speech-recognition": Task(_FILE, AnswerType, Body.AUDIO),
    "audio-classification": Task(_FILE, _LABELS, Body.AUDIO),
    "audio-to-audio": Task(_FILE, _TRACKS, Body.AUDIO, accept="audio/flac"),
    "speech-segmentation": Task(_FILE, _records(list[answers.Segment], answers.segments), Body.AUDIO),
    "image-classification": Task(_FILE, _LABELS, Body.IMAGE),
    "image-segmentation": Task(_FILE, _MASKS, Body.IMAGE),
    "image-to-text": Task(_FILE, AnswerType, Body.IMAGE, cap=Cap.IF_CHANGED),
    "image-to-image": Task(_FILE, FileAnswer, Body.IMAGE, accept="image/png"),
    "object-detection": Task(_FILE, _records(list[answers.Detection]), Body.IMAGE),
    "zero-shot-image-classification": Task(_FILE, _LABELS, Body.IMAGE, needs=("candidate_labels",)),
    "latent-to-image": Task(
        {"inputs": checks.tensor}, FileAnswer, Body.TENSOR, needs=("shape", "dtype"), accept="image/png"
    ),
}
