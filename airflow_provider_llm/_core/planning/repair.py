"""A request that shows the model its answer, and why that failed."""

from __future__ import annotations

from airflow_provider_llm._core.contract.requests import Message, Request

_FEEDBACK = "That answer was rejected. {}\nReply with only the whole corrected answer, in the same form."


def repaired(request: Request, answer: str | None, reason: str | None) -> Request:
    """Raises InputError for a request that is no conversation."""
    if answer is None:
        return request
    turns = list(request.turns)
    begun = turns.pop()["parts"] if turns[-1]["role"] == "assistant" else []  # services want roles to alternate
    added: list[Message] = [
        {"role": "assistant", "parts": [*begun, answer]},
        {"role": "user", "parts": [_FEEDBACK.format(reason)]},
    ]
    return request._replace(content=turns + added)
