"""The service in memory, behind the network, with a bill that names who bought what."""

from dataclasses import dataclass

from airflow_provider_llm._core.contract.errors import Busy, TransientError, Unreachable
from airflow_provider_llm.testing import Reply
from tests.memory_service import MemoryBackend, MemoryService
from tests.simulation.scheduler import EPOCH

# Every answer fills max_tokens and input is free, so a request costs exactly its bound and a cap has no slack.
MAX_TOKENS = 5
PRICES = {"input": 0, "output": 1e6 / MAX_TOKENS}
LIVE_USD, BATCH_USD = 1.0, 0.5


@dataclass(eq=False)
class Charge:
    prompt: str
    answer: str  # no other charge has the same
    at: float
    trip: object  # the on-demand call, or the create
    job: object

    @property
    def usd(self):
        return BATCH_USD if self.job else LIVE_USD


class Service(MemoryService):
    def __init__(self, scheduler, network, random, max_active_jobs):
        super().__init__(lambda: EPOCH + scheduler.now, self._respond, max_active_jobs=max_active_jobs)
        self.scheduler, self.network, self.random = scheduler, network, random
        self.charges = []
        self._working_on = None

    def submit(self, token, staged):
        if staged not in self.files:
            raise Unreachable("The input file is gone.")
        job = self.job(super().submit(token, staged))
        job.trip, job.seconds = self.network.trip, self.random.choice((2, 15, 40)) * self.random.uniform(0.5, 1.5)
        if self.network.rate and self.random.random() < 0.1:
            job.ending, job.reach = "expired", self.random.randrange(job.records)
        self.scheduler.note(f"  {job.id}: {' '.join(body['turns'][-1][1] for body in job.bodies)}", job.trip.process)
        return job.id

    def _advance(self):
        for job in self._jobs.values():
            if job.state == "running":
                share = min(1.0, (self.now() - job.created) / job.seconds)
                self._working_on = job
                due = job.bodies[len(job.results) : int(job.reach * share)]
                job.results += [self.answer(body, batch=True) for body in due]
                if share == 1:
                    self._end(job, job.ending)

    def _respond(self, call):
        if self.network.rate and self.random.random() < 0.04:
            return Reply(error=self.random.choice((429, 500)))
        job = self._working_on if call.batch else None
        answer = f"{call.prompt}#{len(self.charges)}".ljust(4 * MAX_TOKENS, ".")
        charge = Charge(call.prompt, answer, self.scheduler.now, job.trip if job else self.network.trip, job)
        self.charges.append(charge)
        self.scheduler.note(f"  BILLED {answer.rstrip('.')} {job.id if job else ''}", charge.trip.process)
        return answer


class Backend(MemoryBackend):
    def __init__(self, service, target, generation, access):
        super().__init__(target, generation, access)
        self.service = service

    def send(self, requests):
        seconds = self.service.random.choice((0.1, 0.5, 1.5, 5.0))
        return self._call(f"ask {requests[0].content}", super().send, requests, risk="paid", seconds=seconds)

    def stage(self, submission, lines):
        data = lines.read_bytes()  # the file may be gone when the call lands
        sent = type("Sent", (), {"read_bytes": lambda: data})
        return self._call(f"stage {submission.token}", super().stage, submission, sent, risk="write")

    def create(self, submission, staged, lines):
        def create():
            job_id = MemoryBackend.create(self, submission, staged, lines)
            self.service.job(job_id).claimed_at = submission.since
            return job_id

        return self._call(f"create job {submission.token}", create, risk="paid")

    def find(self, submission):
        return self._call(f"find {submission.token}", super().find, submission, risk="write")

    def get(self, job_id):
        return self._call(f"poll {job_id}", super().get, job_id)

    def list_jobs(self, **hints):
        return self._call("list jobs", super().list_jobs)

    def stop(self, job_id):
        return self._call(f"cancel {job_id}", super().stop, job_id, risk="write")

    def results(self, job):
        return self._call(f"download {job.id}", super().results, job, risk="write")

    def clean_up(self, submission, staged, job_id):
        return self._call(f"clean_up {staged} {job_id}", super().clean_up, submission, staged, job_id, risk="write")

    def _call(self, label, method, *arguments, **how):
        def error(had_effect):
            kind = TransientError if had_effect else self.service.random.choice((TransientError, Unreachable, Busy))
            return kind(f"The call failed: {label}")

        return self.service.network.call(label, lambda: method(*arguments), error, **how)
