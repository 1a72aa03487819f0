"""One request, answered on demand, with no ledger behind it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from airflow_provider_llm._core.answers.answer_types import AnswerType, Invalid
from airflow_provider_llm._core.answers.reasons import without_row_text
from airflow_provider_llm._core.answers.segments import stored_data
from airflow_provider_llm._core.answers.vectors import task_answer_type
from airflow_provider_llm._core.contract.backend import Backend, HttpFacts
from airflow_provider_llm._core.contract.errors import InputError, LLMError, RowError
from airflow_provider_llm._core.contract.requests import Request, encode_content
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.contract.settings import Policy
from airflow_provider_llm._core.planning.content import normalise
from airflow_provider_llm._core.planning.plan import request_id
from airflow_provider_llm._core.planning.printing import Skip
from airflow_provider_llm._core.run.clock import Clock
from airflow_provider_llm._core.run.live_engine import LiveEngine


@dataclass(frozen=True, kw_only=True)
class Response:
    """`answer` is what a table's answer column would hold, except that files are bytes. None unless `ok`."""

    answer: Any = field(repr=False)
    result: Result = field(repr=False)
    status_code: int | None
    headers: dict[str, str] = field(repr=False)
    cookies: dict[str, str] = field(repr=False)


def call(backend: Backend, system: str | None, inputs: Any, requested: AnswerType) -> Response:
    backend.identity()  # checks the connection and the model, as planning a table would
    try:
        request = Request(request_id("", 0), *normalise(system, inputs))
        encode_content(request.content)
        backend.encode(request)
    except (Skip, RowError) as error:
        raise InputError(f"The input cannot be sent: {error}") from None
    engine = LiveEngine(lambda: backend, lambda: None, Policy(), Clock(), known_good=False)
    try:
        results = [result for answered in engine.run(iter([request])) for _, result in answered]
    finally:
        engine.drain(0)
    if engine.error:
        raise engine.error
    [result] = results
    if result.status == "error":
        raise LLMError(without_row_text(result.error or "", [system, request.content]))
    answer = _answer(result, task_answer_type(backend) or requested) if result.status == "ok" else None
    reply = backend.last_reply or HttpFacts(None, {}, ())
    cookies = {cookie.name: cookie.value for cookie in reply.cookies}
    return Response(
        answer=answer, result=result, status_code=reply.status, headers=dict(reply.headers), cookies=cookies
    )


def _answer(result: Result, answer_type: AnswerType) -> Any:
    payload = result.text if answer_type.payload == "text" else stored_data(result)
    try:
        answer_type.learn(payload or b"")
        cell = answer_type.cell(payload)
        return cell if answer_type.has_files else answer_type.column([cell])[0].as_py(maps_as_pydicts="lossy")
    except (Invalid, OverflowError, pa.ArrowException) as problem:
        result.status = "invalid"
        result.error = str(problem) if isinstance(problem, Invalid) else "The answer does not fit its type."
        return None
