"""Embeddings in the worker's own process, through ONNX Runtime."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from airflow_provider_llm._core.contract.backend import Access, Backend
from airflow_provider_llm._core.contract.errors import InputError, RowError
from airflow_provider_llm._core.contract.prices import Price
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.contract.settings import Generation, Strict, Target, checked
from airflow_provider_llm._core.learning.encoder import DEFAULT_ENCODER, DEFAULT_WEIGHTS, MOST_TOKENS, load_encoder


class EmbeddingOptions(Strict):
    revision: str | None = None
    weights: str = DEFAULT_WEIGHTS


class LocalEmbeddings(Backend):
    tasks = ("embedding",)
    concurrency = 2

    def __init__(self, target: Target, generation: Generation, access: Access) -> None:
        super().__init__(target, generation, access)
        self._options = checked(EmbeddingOptions, target.options, "options")
        self._model = target.model or DEFAULT_ENCODER
        if generation.request_params.keys() - {"truncate"}:
            raise InputError("The local embedding model takes no request_params but truncate.")

    def identity(self) -> dict[str, Any]:
        identity = {"endpoint": "", "model": self._model, **self._options.model_dump(exclude_defaults=True)}
        if (file := Path(self._model).expanduser() / self._options.weights).is_file():  # it may be replaced
            identity["file"] = [file.stat().st_size, int(file.stat().st_mtime)]
        return identity

    def list_price(self) -> Price:
        return Price.flat(0, 0)

    def encode(self, request: Request) -> bytes:
        return request.text.encode()

    def connect(self) -> None:
        self._encoder = load_encoder(self._model, self._options.revision, self._options.weights)

    def send(self, requests: Sequence[Request]) -> list[Result]:
        [request] = requests
        vector, tokens = self._encoder.embed(request.text)
        filled = tokens == MOST_TOKENS or len(request.text) > 20 * MOST_TOKENS  # the encoder reads no further
        if filled and not self.generation.request_params.get("truncate"):
            raise RowError(
                f"The text is too long: the model reads fewer than {MOST_TOKENS} tokens. Split long texts, "
                'or pass request_params={"truncate": True} to embed only their beginnings.',
                "prompt_too_long",
            )
        return [Result(status="ok", embedding=vector.tolist(), input_tokens=tokens, output_tokens=0, model=self._model)]
