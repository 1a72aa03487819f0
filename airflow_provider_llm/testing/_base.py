"""Everything a stand-in does that is the same for every vendor."""

import logging
import re
import threading
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from functools import partial
from typing import Any, ClassVar, Literal, Self

from werkzeug import Request, Response

from airflow_provider_llm.testing._calls import (
    Answer,
    Bill,
    Call,
    Json,
    Question,
    Reply,
    Script,
    ServiceError,
    default_reply,
    measure,
    require_choice,
    trailing_schema,
)
from airflow_provider_llm.testing._jobs import Ending, Job, Outcome, Record, Rejection, Results, Run
from airflow_provider_llm.testing._server import Server, drop_connection

log = logging.getLogger(__name__)

Respond = Callable[[Call], str | Reply]
Handler = Callable[[], Response]

_TICK_SECONDS = 0.05

# A pattern for "METHOD /path", the operation's name, and a handler of the request and the pattern's groups.
Route = tuple[str, str | None, Callable[..., Response]]


@dataclass(eq=False, repr=False)
class StandIn(ABC):
    """A model service on a local port. A subclass supplies the abstract members: the vendor's dialect.

    It declares only the settings that it adds, and those whose defaults differ.
    """

    model: str = field(init=False)
    _conn_type: ClassVar[str]
    # The arguments of a ServiceError for each fault, and for "wrong_key" and "no_key".
    _refusals: ClassVar[Mapping[str, tuple[Any, ...]]]
    _unknown_path_code: ClassVar[str | None] = None
    # The same for a flex call that finds no capacity, and for one to a model that lacks the tier.
    _no_flex_capacity: ClassVar[tuple[Any, ...]]
    _no_flex_tier: ClassVar[tuple[Any, ...]]

    respond: Respond | None = None
    _: KW_ONLY
    port: int = 0
    host: str = "127.0.0.1"
    job_seconds: float = 0.0
    live_seconds: float = 0.0
    min_records: int = 1
    max_records: int = 100_000
    max_bytes: float = 256e6
    max_active_jobs: int | None = None
    max_queued_tokens: int | None = None
    page_size: int = 10
    keep_calls: bool = True
    flex: Literal["served", "standard", "refused"] = "served"
    flex_shortage: float = 0

    def __post_init__(self) -> None:
        require_choice("flex", self.flex, ("served", "standard", "refused"))
        self.peak_active_jobs = 0

        self._server: Server | None = None
        self._clock: threading.Thread | None = None
        self._stopped = threading.Event()
        self._script = Script()

        self._bill_lock = threading.Lock()
        self._bill = Bill()
        self._calls: list[Call] = []
        self._attempts: Counter[str] = Counter()

        self._jobs_lock = threading.RLock()
        self._jobs: dict[str, Job] = {}
        self._runs: dict[str, Run] = {}
        self._endings: deque[Ending] = deque()
        self._held_at: int | None = None
        self._advancing = False

    # The vendor's dialect

    @property
    def connection(self) -> Json:
        """An Airflow connection to this stand-in; `json.dumps` makes it an `AIRFLOW_CONN_*` value."""
        return {"conn_type": self._conn_type, "host": self.url, "password": "testing"}

    @property
    def options(self) -> Json:
        return {}

    @abstractmethod
    def stored_files(self) -> list[str]:
        """Names of the staged inputs and outputs that are still held."""

    @abstractmethod
    def expire_files(self) -> None:
        """Delete every staged input and output."""

    @abstractmethod
    def _routes(self) -> list[Route]:
        """The endpoints that need a key."""

    @abstractmethod
    def _access_key(self, request: Request) -> str | None:
        """The credential that `revoke` would name."""

    @abstractmethod
    def _error_response(self, request: Request, error: ServiceError) -> Response:
        """A refusal in the vendor's wire format."""

    @abstractmethod
    def _read_record(self, job: Job, record: Record) -> Question:
        """Take a record apart, or raise ServiceError."""

    @abstractmethod
    def _work(self, job: Job, record: Record) -> Outcome:
        """Answer a record through `_answer` and write its result line."""

    @abstractmethod
    def _deliver(self, job: Job, results: Results, unreached: list[str]) -> None:
        """Publish the results of a job that has just ended. `unreached` are the ids of the records that it left."""

    def _route(self, request: Request) -> tuple[str | None, Handler]:
        """The operation's name, or None if tests cannot address it, and what carries it out."""
        for pattern, operation, handle in self._routes():
            if match := re.fullmatch(pattern, f"{request.method} {self._api_path(request)}"):
                return operation, partial(self._with_key, request, partial(handle, request, *match.groups()))
        message = f"The stand-in does not serve {request.method} {request.path}"
        return None, partial(self._error_response, request, ServiceError(404, message, self._unknown_path_code))

    def _api_path(self, request: Request) -> str | None:
        """The path below the API's root, or None if the request is not addressed to the API."""
        return request.path

    def _with_key(self, request: Request, handle: Handler) -> Response:
        key = self._access_key(request)
        if not key or key == "wrong-key":
            raise self._fault_error(request, "wrong_key" if key else "no_key")
        return handle()

    def _fault_error(self, request: Request, fault: str) -> ServiceError:
        return ServiceError(*self._refusals[fault])

    # Starting and stopping

    def start(self) -> Self:
        if self._server is None:
            self._server = Server(self.host, self.port, self._serve)
            self._stopped.clear()
            self._clock = threading.Thread(target=self._keep_time, name="stand-in clock", daemon=True)
            self._clock.start()
        return self

    def stop(self) -> None:
        self._stopped.set()
        if self._server and self._clock:
            self._server.stop()
            self._clock.join()
        self._server = self._clock = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def url(self) -> str:
        if self._server is None:
            raise RuntimeError("The stand-in is not running. Call start(), or use it in a with block.")
        return self._server.url

    # What tests observe

    @property
    def bill(self) -> Bill:
        self._advance()
        return self._bill

    @property
    def calls(self) -> list[Call]:
        self._advance()
        return list(self._calls)

    @property
    def jobs(self) -> list[Job]:
        with self._jobs_lock:
            self._advance()
            return list(self._jobs.values())

    @property
    def operations(self) -> Counter[str]:
        """Requests received, refused ones included."""
        return self._script.operations

    # What tests control

    def hold(self, answered: int = 0) -> None:
        """Keep jobs running until `release`, each with its first `answered` records finished."""
        with self._jobs_lock:
            self._advance()
            self._held_at = answered
            self._advance()

    def release(self) -> None:
        with self._jobs_lock:
            self._held_at = None
            self._advance()

    def end_next(self, state: Literal["partial", "expired", "failed"], *, answered: int = 0, message: str = "") -> None:
        """Make the next job end in `state` after only `answered` records. Repeated calls queue up."""
        require_choice("state", state, ("partial", "expired", "failed"))
        self._endings.append(Ending(state, answered, message))

    def cancel(self, job_id: str) -> None:
        """Cancel a job as from the vendor's console. One that has ended stays as it is."""
        with self._jobs_lock:
            if job_id not in self._jobs:
                raise ValueError(f"No job has the id {job_id!r}")
            self._advance()
            if run := self._runs.pop(job_id, None):
                run.end("cancelled")

    def fail_next(self, operation: str, fault: str, times: int = 1) -> None:
        """Make the next `times` requests for `operation` meet `fault`. An SDK's own retries count."""
        self._script.add_fault(operation, fault, times)

    def after(self, operation: str, callback: Callable[[], object]) -> Callable[[], None]:
        """Run `callback()` each time `operation` has taken effect, before the reply is sent.

        Returns a function that removes the callback.
        """
        return self._script.add_callback(operation, callback)

    def revoke(self, key: str) -> None:
        """Refuse every later request made with this key as expired."""
        self._script.revoked.add(key)

    # What subclasses build on

    def _serves_flex(self, tier: object, tiers: tuple[str, ...]) -> bool:
        """Whether an on-demand call that asks for `tier`, which must be one of the vendor's `tiers`, gets flex."""
        if tier is not None and tier not in tiers:
            raise ServiceError(400, f"Invalid service tier {tier!r}. The values are: {', '.join(tiers)}.")
        if tier != "flex":
            return False
        if self.flex == "refused":
            raise ServiceError(*self._no_flex_tier)
        with self._bill_lock:
            if self.flex_shortage > 0:
                self.flex_shortage -= 1
                raise ServiceError(*self._no_flex_capacity)
        return self.flex == "served"

    def _answer(self, question: Question, model: str, body: Json, *, batch: bool) -> Answer:
        """Ask `respond` and bill the result."""
        return self._answer_together([question], model, body, batch=batch)[0]

    def _answer_together(self, questions: list[Question], model: str, body: Json, *, batch: bool) -> list[Answer]:
        """Answer the questions of one request. If any of them fails, none is billed."""
        asked = [self._ask(question, model, body, batch=batch) for question in questions]
        if not any(answer.reply.error or (batch and answer.reply.line == "missing") for _, answer in asked):
            for call, answer in asked:
                self._charge(call, answer)
        return [answer for _, answer in asked]

    def _ask(self, question: Question, model: str, body: Json, *, batch: bool) -> tuple[Call, Answer]:
        prompt = question.prompt
        schema = question.schema
        if schema is None and question.system:
            schema = trailing_schema(question.system)
        with self._bill_lock:
            call = Call(
                prompt=prompt,
                system=question.system,
                turns=question.turns,
                attachments=question.attachments,
                schema=schema,
                max_tokens=question.max_tokens,
                model=model,
                body=body,
                batch=batch,
                attempt=self._attempts.get(prompt, 0) + 1,
                feedback=question.feedback,
                flex=question.flex,
            )
            if self.keep_calls:
                self._attempts[prompt] = call.attempt
                self._calls.append(call)
        try:
            said = (self.respond or default_reply)(call)
            reply = said if isinstance(said, Reply) else Reply(said)
            answer = measure(question, reply)
        except Exception as error:
            log.exception("respond raised")
            answer = Answer(Reply(error=500, message=f"The stand-in's respond function raised {error!r}"))
        return call, answer

    def _answer_live(self, question: Question, model: str, body: Json) -> Answer:
        self._stopped.wait(self.live_seconds)
        answer = self._answer(question, model, body, batch=False)
        if answer.reply.error:
            raise ServiceError(answer.reply.error, answer.reply.message)
        return answer

    def _admit(self, request: Request, job: Job, records: list[Record]) -> None:
        """Refuse a job that breaks a limit. The caller holds the jobs lock until it has submitted the job."""
        if not self.min_records <= job.records <= self.max_records:
            raise ServiceError(
                400, f"A batch takes {self.min_records} to {self.max_records} requests; this one has {job.records}."
            )
        self._require_room(request)
        if self._overfills_queue(job, records):
            raise self._token_quota_error(request)

    def _token_quota_error(self, request: Request) -> ServiceError:
        return ServiceError(429, f"This batch would exceed your quota of {self.max_queued_tokens} enqueued tokens.")

    def _page_length(self, request: Request, parameter: str, default: int) -> int:
        asked = request.args.get(parameter, str(default))
        if not asked.isdecimal() or not 1 <= int(asked) <= 1000:
            raise ServiceError(400, f"{parameter} must be from 1 to 1000.")
        return min(int(asked), self.page_size)

    def _require_room(self, request: Request) -> None:
        self._advance()
        if self.max_active_jobs is not None and len(self._runs) >= self.max_active_jobs:
            raise self._fault_error(request, "quota")

    def _overfills_queue(self, job: Job, records: list[Record]) -> bool:
        if self.max_queued_tokens is None or job.rejection:
            return False
        runs = [*self._runs.values(), Run(job, records, Ending(), self._work, self._deliver)]
        return sum(self._queued_tokens(run) for run in runs if not run.job.rejection) > self.max_queued_tokens

    def _submit(self, job: Job, records: list[Record]) -> None:
        """Accept a job. One that has a `rejection`, or overfills the queue, fails in validation."""
        with self._jobs_lock:
            self._advance()
            if self._overfills_queue(job, records):
                reason = f"Enqueued token limit reached. Limit: {self.max_queued_tokens:,} enqueued tokens."
                job.rejection = Rejection(f"token_limit_exceeded: {reason}", "token_limit_exceeded")
            ending = self._endings.popleft() if self._endings else Ending()
            run = Run(job, records, ending, self._work, self._deliver)
            self._jobs[job.id], self._runs[job.id] = job, run
            self.peak_active_jobs = max(self.peak_active_jobs, len(self._runs))
            self._advance()

    # Inner workings

    def _serve(self, request: Request) -> Response:
        # Reading first means that a client killed in mid-upload changes nothing.
        request.get_data()
        operation, handle = self._route(request)
        fault = self._script.begin(operation, self._access_key(request))
        try:
            if fault and fault != "lost_reply":
                raise self._fault_error(request, fault)
            response = handle()
        except ServiceError as error:
            response = self._error_response(request, error)
        if operation and response.status_code < 400:
            self._script.call_back(operation)
        if fault == "lost_reply":
            drop_connection(request)
        return response

    def _charge(self, call: Call, answer: Answer) -> None:
        with self._bill_lock:
            bill = self._bill
            bill.batch += call.batch
            bill.live += not call.batch
            bill.flex += call.flex
            bill.input_tokens += answer.input_tokens
            bill.output_tokens += answer.output_tokens
            if self.keep_calls:
                bill.answers[call.prompt] += 1

    def _queued_tokens(self, run: Run) -> int:
        if run.queued_tokens is None:
            run.queued_tokens = 0
            for record in run.records:
                try:
                    run.queued_tokens += self._read_record(run.job, record).tokens
                except ServiceError:
                    continue  # it becomes an error line when its turn comes
        return run.queued_tokens

    def _keep_time(self) -> None:
        while not self._stopped.wait(_TICK_SECONDS):
            self._advance()

    def _advance(self) -> None:
        with self._jobs_lock:
            if self._advancing:  # `respond` is reading the bill
                return
            self._advancing = True
            try:
                for run in list(self._runs.values()):
                    run.advance(self.job_seconds, self._held_at)
                    if run.job.state != "running":
                        self._runs.pop(run.job.id, None)
            finally:
                self._advancing = False


def timestamp(moment: datetime | None) -> str | None:
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ") if moment else None
