"""What the core needs from a service, and what a service needs from its surroundings."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

from pydantic import Field, model_validator

from airflow_provider_llm._core.contract.errors import InputError, LLMError, TransientError
from airflow_provider_llm._core.contract.jobs import BatchStatus, Job
from airflow_provider_llm._core.contract.prices import Price
from airflow_provider_llm._core.contract.requests import Request, Splice
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.contract.settings import Count, Generation, Strict, Target
from airflow_provider_llm._core.contract.sql import Database

if TYPE_CHECKING:
    from airflow_provider_llm._core.parsing.types import AnswerType
    from airflow_provider_llm._core.storage.locations import Location

# Before a call is abandoned, the SDK's own timeout gets this much longer: it knows whether the call was ever sent.
GRACE_SECONDS = 0.25


@dataclass(frozen=True, repr=False)
class Connection:
    """An Airflow connection's fields. Empty where the task names none."""

    conn_type: str | None = None
    host: str | None = None
    schema: str | None = None
    port: int | None = None
    login: str | None = None
    password: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)


class HttpFacts(NamedTuple):
    status: int | None
    headers: Mapping[str, str]
    cookies: Iterable[Any]  # each with a name and a value


class Access(Protocol):
    """Credentials and storage: Airflow's connections in a task, the environment on the command line."""

    def connection(self, conn_id: str | None) -> Connection: ...

    def location(self, uri: Any) -> Location: ...

    def database(self, conn_id: str) -> Database: ...

    def aws_client(
        self, conn_id: str | None, service: str, *, region: str | None, verify: bool | str | None, config: Any
    ) -> Any: ...


class Limits(Strict):
    """What one job may hold. Users override these under `options["limits"]`."""

    min_records: Count = 1
    max_records: Count = Field(le=1_000_000)
    max_bytes: Count
    max_tokens: Count | None = None
    # How long after a create with no reply the job may still appear. Until then it is not sent again.
    settle_seconds: float = Field(default=60.0, ge=0)

    @model_validator(mode="after")
    def _leave_room_for_a_job(self) -> Self:
        if self.min_records > self.max_records:
            raise ValueError("min_records is above max_records")
        return self


@dataclass(frozen=True)
class Submission:
    """One job that we mean to create."""

    token: str  # lower-case letters and digits, unique to this job
    label: str  # for people: any text
    requests: int
    bytes: int = 0
    since: float = 0.0  # when its creation was last attempted
    other_jobs: frozenset[str] = frozenset()  # known not to be this one

    @property
    def id_prefix(self) -> str:
        """How the id of each of its requests starts."""
        return self.token[:6]


class Backend(ABC):
    """A service that answers on demand.

    Methods raise the types in `errors`, never a vendor's. The constructor checks `target.options` and does
    no I/O. `send` is called from several threads.
    """

    tasks: ClassVar[tuple[str, ...]] = ("chat",)
    flex_tasks: ClassVar[tuple[str, ...]] = ()  # those that have a discounted on-demand tier
    batch_share: ClassVar[float] = 1.0  # of the list price
    concurrency = 8
    max_requests_per_minute: float = math.inf  # the task's `requests_per_minute` can only lower it
    rows_per_call = 1
    max_image_tokens = 5_000  # services scale images down
    input_names: Sequence[str] = ()  # the columns that the task reads when it has neither a prompt nor `inputs`
    dict_is_body = True  # else a dict names the task's inputs, and `max_tokens` still applies to it
    last_reply: HttpFacts | None = None  # meaningful only after a single call

    def __init__(self, target: Target, generation: Generation, access: Access) -> None:
        if generation.task not in self.tasks:
            raise InputError(f"{target.service} has no task {generation.task!r}. It has: {', '.join(self.tasks)}.")
        if generation.output_schema and generation.task not in ("chat", "completion"):
            raise InputError(f"The task {generation.task!r} has answers of its own type, so it takes no output_type.")
        self.target = target
        self.generation = generation
        self.access = access
        if generation.flex:
            self._check_flex()

    def _check_flex(self) -> None:
        service, task = self.target.service, self.generation.task
        if task not in self.flex_tasks:
            what = f" for the task {task!r}" if self.flex_tasks else ""
            raise InputError(f'{service} has no flex tier{what}, so mode="flex" cannot be used. Use mode="auto".')
        for name in ("service_tier", "serviceTier"):
            if self.generation.request_params.get(name) not in (None, "flex", {"type": "flex"}):
                raise InputError(f'mode="flex" chooses the tier, so leave {name} out of request_params.')

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """`endpoint`, `model` and any option that changes answers. Part of every request's key."""

    @property
    def wire(self) -> str:
        """Names the form that requests take. One that was rejected is tried again when this changes."""
        return ""

    @property
    def call_seconds(self) -> float:
        """How long the engine waits for one `send`. An SDK's timeout bounds only each wait on the socket."""
        return math.inf

    def timed_out(self) -> TransientError:
        return TransientError(f"The call timed out after {self.call_seconds:g} s.")

    def answer_type(self) -> AnswerType | None:
        """The type of a task that only this service has."""
        return None

    def list_price(self) -> Price | None:
        return None

    @abstractmethod
    def encode(self, request: Request) -> bytes:
        """The request as it travels: a batch line without its newline, or else a body.

        Called for every row before anything is sent. Raises RowError for one bad row and InputError for
        what no row can pass.
        """

    def splice(self, system: str | None) -> Splice | None:
        """A quicker `encode` for plain texts. None where `encode` must see each one."""
        return None

    def connect(self) -> None:  # noqa: B027
        """Read credentials or load the model. Called before `send`, from the task's own thread."""

    @abstractmethod
    def send(self, requests: Sequence[Request]) -> list[Result]:
        """Answer up to `rows_per_call` requests, in order, with one call and no retry."""


class BatchBackend(Backend):
    """A service that also takes jobs."""

    batch_share = 0.5
    limits: Limits
    keep_files = False

    def splice(self, system: str | None) -> Splice | None:
        # Only a format that holds the text as one JSON string, as it is, yields a splice.
        return Splice.of(self.encode, system)

    def check_batch(self) -> None:
        """Raise InputError if a setting that only jobs need is missing, and NoBatch if no job can be made."""

    @abstractmethod
    def stage(self, submission: Submission, lines: Path) -> str:
        """Upload a file of encoded requests, which is free. Returns a reference for `create` and `clean_up`."""

    @abstractmethod
    def create(self, submission: Submission, staged: str, lines: Callable[[], Path]) -> str:
        """Create the job with one call and no retry, and return its id. May raise NoBatch."""

    @abstractmethod
    def find(self, submission: Submission) -> str | None:
        """The id of the job that an earlier `create` made, or None if the service surely has none.

        Never one of `submission.other_jobs`.
        """

    def duplicate_of(self, submission: Submission) -> str | None:
        """A job outside `submission.other_jobs` that is surely this submission's too, and so may be cancelled."""
        return self.find(submission)

    @abstractmethod
    def get(self, job_id: str) -> Job: ...

    @abstractmethod
    def list_jobs(
        self,
        *,
        status: BatchStatus | None = None,
        name_contains: str | None = None,
        created_after: datetime | None = None,
        created_before: datetime | None = None,
    ) -> Iterator[Job]:
        """Newest first, through all pages. Callers filter again, so the filters are only hints."""

    @abstractmethod
    def stop(self, job_id: str) -> None: ...

    def cancel(self, job_id: str) -> None:
        """Ask the service to stop the job. One that has ended is left as it is."""
        try:
            self.stop(job_id)
        except LLMError:
            status = self.get(job_id).status
            if not status.ended and status is not BatchStatus.CANCELLING:
                raise

    def console_url(self, job_id: str) -> str | None:
        """Where a person can see the job."""
        return None

    def settle_seconds(self, submission: Submission) -> float:
        return self.limits.settle_seconds

    @abstractmethod
    def results(self, job: Job) -> Iterator[Result]:
        """Stream an ended job's lines. A file that is surely gone yields nothing."""

    @abstractmethod
    def clean_up(self, submission: Submission, staged: str, job_id: str | None) -> None:
        """Delete what `stage` and the job left at the service. Safe to repeat.

        Tries every file, and then raises if one could not be deleted.
        """

    @abstractmethod
    def read_prepared(self, line: Mapping[str, Any]) -> tuple[str | None, dict[str, Any]]:
        """The id and body in one line of an input file in the service's own format."""

    def failure_cause(self, job: Job) -> LLMError | None:
        """For a failed job: the quota, size limit, passing fault or wrong model that its message names, if any."""
        return None


class Backends:
    """Opens back ends and keeps them until their credentials may have lapsed."""

    def __init__(self, open_backend: Callable[[Target, Generation], Backend]) -> None:
        self._open = open_backend
        self._kept: dict[str, Backend] = {}

    def get(self, target: Target, generation: Generation | None = None) -> Backend:
        generation = generation or Generation()
        name = target.model_dump_json() + generation.model_dump_json()
        backend = self._kept.get(name)
        if backend is None:
            backend = self._kept[name] = self._open(target, generation)
        return backend

    def batch(self, target: Target, generation: Generation | None = None) -> BatchBackend:
        backend = self.get(target, generation)
        if not isinstance(backend, BatchBackend):
            raise InputError(f'{target.service} has no batch API. Use mode="auto" or mode="live".')
        return backend

    def renew(self) -> None:
        """Make the next call read its connection again."""
        self._kept = {}
