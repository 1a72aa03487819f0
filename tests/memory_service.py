"""A batch service in memory. It has no HTTP and no threads, and its time is whatever the given clock says."""

import copy
import json
import sys
import threading
from collections import Counter, deque
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from types import SimpleNamespace

from airflow_provider_llm import _backends
from airflow_provider_llm._core.contract.backend import BatchBackend, Limits
from airflow_provider_llm._core.contract.errors import AccessError, Busy, InputError, ServerError, TransientError
from airflow_provider_llm._core.contract.jobs import BatchStatus, Job
from airflow_provider_llm._core.contract.prices import Price
from airflow_provider_llm._core.contract.results import Result, failure
from airflow_provider_llm.testing import Call, Reply
from airflow_provider_llm.testing._calls import Bill, Question, measure

STATUSES = {
    "running": BatchStatus.IN_PROGRESS,
    "completed": BatchStatus.COMPLETED,
    "partial": BatchStatus.PARTIALLY_COMPLETED,
    "expired": BatchStatus.EXPIRED,
    "failed": BatchStatus.FAILED,
    "cancelled": BatchStatus.CANCELLED,
}
FINISHES = {"stop": "ok", "length": "truncated", "refusal": "refused"}
FAULTS = {"lost_reply": TransientError, "server": ServerError, "throttle": Busy, "quota": Busy, "denied": AccessError}


@dataclass
class MemoryJob:
    id: str
    token: str
    created: float
    bodies: list
    ending: str
    reach: int  # how many requests it answers before it ends
    message: str
    state: str = "running"
    results: list = field(default_factory=list)

    @property
    def records(self):
        return len(self.bodies)


class MemoryService:
    """The vendor's side, which outlives every try. Tests steer it as they do a stand-in. `now` returns seconds."""

    model = "memory:echo"
    connection = {"conn_type": "generic"}
    options = {}

    def __init__(self, now, respond=lambda call: f"echo: {call.prompt}", *, job_seconds=0.0, max_active_jobs=None):
        self.now, self.respond = now, respond
        self.job_seconds, self.max_active_jobs = job_seconds, max_active_jobs
        self.operations = Counter()
        self.files = {}  # the staged requests and the results, by name
        self._bill, self._jobs, self._attempts = Bill(), {}, Counter()
        self._endings, self._faults, self._held_at = deque(), {}, None
        self._lock = threading.RLock()  # the product calls from several threads

    def install(self, monkeypatch, name="memory"):
        """Makes `model` lead here."""
        self.model = f"{name}:echo"
        backend = type("Memory", (MemoryBackend,), {"service": self})
        monkeypatch.setitem(sys.modules, f"{_backends.__name__}.{name}", SimpleNamespace(Memory=backend))
        monkeypatch.setitem(_backends.SERVICES, name, _backends._Service(name, "Memory"))
        return self

    @property
    def bill(self):
        self._advance()
        return self._bill

    @property
    def jobs(self):
        self._advance()
        return list(self._jobs.values())

    def stored_files(self):
        self._advance()
        return sorted(self.files)

    def hold(self, answered=0):
        """Keeps jobs running until `release`, each with its first `answered` requests finished."""
        self._advance()
        self._held_at = answered
        self._advance()

    def release(self):
        self._held_at = None
        self._advance()

    def end_next(self, state, *, answered=0, message=""):
        self._endings.append((state, answered, message))

    def fail_next(self, operation, fault, times=1):
        """A call that meets `lost_reply` takes effect. One that meets another fault does not."""
        self._faults.setdefault(operation, deque()).extend([fault] * times)

    def cancel(self, job_id):
        self._advance()
        if self._jobs[job_id].state == "running":
            self._end(self._jobs[job_id], "cancelled")

    @contextmanager
    def serving(self, operation):
        with self._lock:
            self.operations[operation] += 1
            self._advance()
            fault = self._faults[operation].popleft() if self._faults.get(operation) else None
            if fault in (None, "lost_reply"):
                yield
            if fault:
                raise FAULTS[fault](f"The {operation} call met the fault {fault}.")

    def job(self, job_id):
        return self._jobs[job_id]

    def submit(self, token, staged):
        """The same token twice makes two jobs, as it does at most vendors."""
        if self.max_active_jobs is not None and self.max_active_jobs <= sum(j.state == "running" for j in self.jobs):
            raise Busy("Too many jobs are running.")
        bodies = self.files[staged]
        ending = self._endings.popleft() if self._endings else ("completed", len(bodies), "")
        job = MemoryJob(f"job-{len(self._jobs)}", token, self.now(), bodies, *ending)
        self._jobs[job.id] = job
        return job.id

    def answer(self, body, *, batch):
        """Asks `respond` and bills the result."""
        question = Question(
            list(map(tuple, body["turns"])), body["asked"]["system"], max_tokens=body["asked"]["max_tokens"]
        )
        prompt = question.prompt
        self._attempts[prompt] += 1
        facts = {"turns": question.turns, "attempt": self._attempts[prompt], "feedback": question.feedback}
        call = Call(prompt, batch=batch, **facts, **body["asked"])
        said = self.respond(call)
        answer = measure(question, said if isinstance(said, Reply) else Reply(said))
        reply, tokens = answer.reply, {"input_tokens": answer.input_tokens, "output_tokens": answer.output_tokens}
        if reply.error:
            return failure(reply.message, None, reply.error, body["id"])
        self._bill.answers[prompt] += 1
        self._bill.batch += batch
        self._bill.live += not batch
        self._bill.input_tokens += answer.input_tokens
        self._bill.output_tokens += answer.output_tokens
        return Result(id=body["id"], status=FINISHES[reply.finish], text=reply.text, **tokens)

    def _advance(self):
        with self._lock:
            for job in [job for job in self._jobs.values() if job.state == "running"]:
                due = self._held_at is None and self.now() >= job.created + self.job_seconds
                reach = job.reach if due else min(job.reach, self._held_at or 0)
                job.results += [self.answer(body, batch=True) for body in job.bodies[len(job.results) : reach]]
                if due:
                    self._end(job, job.ending)

    def _end(self, job, state):
        job.state = state
        self.files[job.id] = job.results[::-1]  # no vendor promises an order


class MemoryBackend(BatchBackend):
    service: MemoryService

    def __init__(self, target, generation, access):
        super().__init__(target, generation, access)
        self.limits = Limits(**{"max_records": 50_000, "max_bytes": 10**8} | target.options.get("limits", {}))
        self.keep_files = target.options.get("keep_files", False)

    def identity(self):
        return {"endpoint": "memory", "model": self.target.model}

    def list_price(self):
        return Price.flat(1.0, 5.0)

    def encode(self, request):
        turns = [(turn["role"], "".join(turn["parts"])) for turn in request.turns]
        generation = self.generation
        asked = {"system": request.system, "schema": generation.output_schema, "max_tokens": generation.max_tokens}
        return json.dumps({"id": request.id, "turns": turns, "asked": asked}).encode()

    def send(self, requests):
        with self.service.serving("live"):
            [result] = [self.service.answer(json.loads(self.encode(request)), batch=False) for request in requests]
        if result.retryable:
            raise (Busy if result.http_status == 429 else ServerError)(result.error)
        return [result]

    def stage(self, submission, lines):
        with self.service.serving("upload"):
            name = f"{submission.token}-{self.service.operations['upload']}"
            self.service.files[name] = [json.loads(line) for line in lines.read_bytes().splitlines()]
            return name

    def create(self, submission, staged, lines):
        with self.service.serving("create"):
            return self.service.submit(submission.token, staged)

    def find(self, submission):
        with self.service.serving("list"):
            return next(
                (
                    job.id
                    for job in self.service.jobs
                    if job.token == submission.token and job.id not in submission.other_jobs
                ),
                None,
            )

    def get(self, job_id):
        with self.service.serving("get"):
            return _report(self.service.job(job_id))

    def list_jobs(self, **hints):
        with self.service.serving("list"):
            return iter([_report(job) for job in reversed(self.service.jobs)])

    def stop(self, job_id):
        with self.service.serving("cancel"):
            self.service.cancel(job_id)

    def results(self, job):
        with self.service.serving("download"):
            return map(copy.copy, self.service.files.get(job.id, []))

    def clean_up(self, submission, staged, job_id):
        with self.service.serving("delete"):
            for name in (staged, job_id):
                self.service.files.pop(name, None)

    def read_prepared(self, line):
        raise InputError("The service in memory has no file format.")


def _report(job):
    failed = sum(result.status == "error" for result in job.results)
    return Job(
        id=job.id,
        service="memory",
        status=STATUSES[job.state],
        native_status=job.state,
        name=job.token,
        message=job.message if job.state == job.ending else None,
        created_at=datetime.fromtimestamp(job.created, UTC),
        total=job.records,
        succeeded=len(job.results) - failed,
        failed=failed,
    )
