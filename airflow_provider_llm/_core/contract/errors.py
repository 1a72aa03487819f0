"""What can go wrong. The type decides what happens next; no message holds row text or a secret."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class LLMError(Exception):
    """The task failed. Another try may succeed, and pays only for what is still missing."""

    result: Any = None  # from `run_table`, the table that was made all the same


class FinalError(LLMError):
    """The task failed, and would fail the same way again."""


class InputError(FinalError, ValueError):
    """An argument, the source or the destination cannot be used."""


class NoBatch(InputError):
    """This model or task has no batch API, though its service has one. `reason` is a sentence that says which."""

    def __init__(self, reason: str, cost: str = "") -> None:
        super().__init__(reason, cost)
        self.reason = reason
        self.cost = cost

    def __str__(self) -> str:
        way_out = 'Pass mode="live" to use the on-demand API, which has no batch discount.'
        return f"This model or task has no batch API. {self.reason.rstrip('.')}. {way_out} {self.cost}".rstrip()


class RecordError(FinalError):
    """Something that we stored is damaged, missing or from a newer release."""


class AccessError(FinalError):
    """The service refuses the credentials, the model or the job's settings."""


class Interrupted(LLMError):
    """The process was asked to stop, or a newer try has taken over."""


class Outage(LLMError):
    """The service gives no answer. `silent` is for how many seconds, and `had_answered` says that it did before."""

    def __init__(self, message: str, silent: float = 0.0, *, had_answered: bool = False, busy: bool = False) -> None:
        super().__init__(message)
        self.silent, self.had_answered, self.busy = silent, had_answered, busy


class RowError(Exception):
    """One request cannot be built, or the service refuses it for good. Other rows are unaffected."""

    def __init__(self, message: str, code: str = "bad_row") -> None:
        super().__init__(message)
        self.code = code


class TransientError(LLMError):
    """A call failed and may work later. Unless a subclass says otherwise, it may have taken effect and been billed.

    That covers a timeout, a reply that is broken or unreadable, and a gateway's error behind which the model may have
    run. `ServerError`, `Unreachable`, `Busy` and `RowError` are the failures that are not billed.
    """


class ServerError(TransientError):
    """The service itself answered that it failed, so it bills nothing. Of several rows, one may be the cause.

    A create that ends so may have made its job all the same.
    """


class Unreachable(TransientError):
    """The call did not get through (no connection, lapsed credentials), so it had no effect."""


class Busy(TransientError):
    """The service declined for now because of a rate, a quota or a cold start. The call had no effect."""

    def __init__(self, message: str, *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class TokenQuota(Busy):
    """Too many tokens are queued. A smaller job may fit where this one does not."""

    def __init__(self, message: str, *, limit: int | None = None) -> None:
        super().__init__(message)
        self.limit = limit


class TooLarge(FinalError):
    """The service will never take a job of this size."""


@contextmanager
def needs_extra(extra: str | None, why: str = "") -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if extra is None:
            raise
        raise InputError(
            f'{why} {error.name} is not installed. Install "airflow-provider-llm[{extra}]".'.lstrip()
        ) from None


@contextmanager
def about(subject: str) -> Iterator[None]:
    """An error says what it is about, and keeps its kind."""
    try:
        yield
    except LLMError as error:
        if type(error).__str__ is not LLMError.__str__:
            raise InputError(f"{subject}: {error}") from None
        error.args = (f"{subject}: {error}",)
        raise
