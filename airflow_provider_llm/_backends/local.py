"""A small model in the worker's own process, through mistral.rs."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from pydantic import Field

from airflow_provider_llm._core.contract.backend import Access, Backend
from airflow_provider_llm._core.contract.errors import InputError, RowError
from airflow_provider_llm._core.contract.prices import Price
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.contract.settings import Count, Generation, Strict, Target, checked
from airflow_provider_llm._core.storage.models import model_folder
from airflow_provider_llm._formats import openai_chat, schemas
from airflow_provider_llm._formats.replies import answer, json_text

# The library reads this as it loads, and would otherwise log a dozen coloured lines for each model.
os.environ.setdefault("RUST_LOG", "error")
import mistralrs

log = logging.getLogger(__name__)

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MODEL_FILES = ["*.json", "*.safetensors", "*.jinja", "*.txt", "tokenizer.model"]
_TOO_LONG = re.compile(r"Prompt sequence length is greater than (\d+)")

Probability = Annotated[float, Field(ge=0, le=1)]


class LocalOptions(Strict):
    revision: str | None = None
    dtype: Literal["F32", "F16", "BF16", "Auto"] = "F32"  # most CPUs only emulate the 16-bit types


class _Sampling(Strict):
    """The library can also run tools and code, so only these settings are passed on."""

    temperature: Annotated[float, Field(ge=0)] = 0.0
    top_p: Probability | None = None
    top_k: Count | None = None
    min_p: Probability | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    enable_thinking: bool | None = None
    stop: str | list[str] | None = None


def open_local(target: Target, generation: Generation, access: Access) -> Backend:
    if generation.task == "embedding":
        from airflow_provider_llm._backends.local_embeddings import LocalEmbeddings

        return LocalEmbeddings(target, generation, access)
    return LocalModel(target, generation, access)


class LocalModel(Backend):
    tasks = ("chat", "embedding")  # `open_local` hands the second to another class
    concurrency = 1

    def __init__(self, target: Target, generation: Generation, access: Access) -> None:
        super().__init__(target, generation, access)
        self._options = checked(LocalOptions, target.options, "options")
        self._model = target.model or _DEFAULT_MODEL
        if self._model.startswith(("/", "~", ".")) and not Path(self._model).expanduser().is_dir():
            raise InputError(f"There is no model folder at {self._model}.")
        sampling = checked(_Sampling, generation.request_params, "request_params")
        self._settings: dict[str, Any] = sampling.model_dump(exclude_none=True, exclude={"stop"})
        if sampling.stop:
            self._settings["stop_seqs"] = [sampling.stop] if isinstance(sampling.stop, str) else sampling.stop
        if generation.output_schema:
            # Left free to choose its white space, a small model can fill max_tokens with it.
            spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
            guidance = spacing | {"coerce_one_of": True}  # Pydantic writes tagged unions as oneOf
            grammar = json_text(schemas.without_unlisted_keys(generation.output_schema) | {"x-guidance": guidance})
            self._settings |= {"grammar_type": "json_schema", "grammar": grammar}

    def identity(self) -> dict[str, Any]:
        identity = {"endpoint": "", "model": self._model, **self._options.model_dump()}
        if (folder := Path(self._model).expanduser()).is_dir():  # new weights may take the old ones' place
            stats = {file.name: file.stat() for file in folder.glob("*.safetensors")}
            identity["weights"] = {name: [stat.st_size, int(stat.st_mtime)] for name, stat in stats.items()}
        return identity

    def list_price(self) -> Price:
        return Price.flat(0, 0)

    def encode(self, request: Request) -> bytes:
        return msgspec.json.encode(openai_chat.text_only(request, "The local model"))

    def connect(self) -> None:
        self._runner = _load(self._model, self._options)

    def send(self, requests: Sequence[Request]) -> list[Result]:
        [request] = requests
        chat = mistralrs.ChatCompletionRequest(
            model="default",
            max_tokens=self.generation.max_tokens,
            **openai_chat.text_only(request, "The local model"),
            **self._settings,
        )
        try:
            reply: Any = self._runner.send_chat_completion_request(chat)
        except (ValueError, RuntimeError) as error:
            if "Invalid grammar" in str(error):
                raise InputError(f"output_type cannot be enforced by the local model: {error}") from None
            if too_long := _TOO_LONG.search(str(error)):
                message = f"The prompt is longer than the model's context of {int(too_long[1]):,} tokens."
                raise RowError(message, "prompt_too_long") from None
            raise RowError(str(error), "rejected") from None
        choice, usage = reply.choices[0], reply.usage
        text = choice.message.content or ""
        return [
            answer(
                None,
                text,
                choice.finish_reason,
                usage.prompt_tokens,
                usage.completion_tokens,
                model=self._model,
            )
        ]


@lru_cache(maxsize=1)
def _load(model: str, options: LocalOptions) -> mistralrs.Runner:
    log.info(f"Loading {model}.")
    folder = model_folder(model, options.revision, _MODEL_FILES)  # the library's own download fails behind a proxy
    if not (folder / "config.json").is_file() or not any(folder.glob("*.safetensors")):
        raise InputError(f"{model} cannot be loaded: it needs a config.json and *.safetensors files.")
    try:
        which: Any = mistralrs.Which.Plain(model_id=str(folder), dtype=getattr(mistralrs.ModelDType, options.dtype))
        return mistralrs.Runner(which=which, token_source="none")
    except (ValueError, RuntimeError) as error:
        raise InputError(f"{model} cannot be loaded: {error}") from None
