"""The service in memory, behind the network, with a bill that names who bought what."""

import json
import math
from dataclasses import dataclass, field

from airflow_provider_llm._core.contract.errors import Busy, TransientError, Unreachable
from airflow_provider_llm.testing import Reply
from tests.memory_service import MemoryBackend, MemoryService
from tests.simulation.scheduler import EPOCH

# A usual answer has this many tokens and input is free. With that max_tokens, a request costs exactly its bound.
MAX_TOKENS = 5
PRICES = {"input": 0, "output": 1e6 / MAX_TOKENS}
LIVE_USD, BATCH_USD = 1.0, 0.5


@dataclass(frozen=True)
class Habits:
    """How a service behaves, beside the network's faults."""

    flaws: dict = field(default_factory=dict)  # by prompt: "wrong once", "always wrong" or "refused"
    down: tuple = (0.0, 0.0)  # from, until
    job_seconds: tuple = (2, 15, 40)  # each give or take a half
    stuck: float = 0.0  # the share of jobs that never end
    stuck_at: tuple = (0.0, 0.5, 1.0)  # the shares of its requests that such a job may have answered
    deaf: float = 0.0  # the share of jobs that will not stop
    wordy: set = field(default_factory=set)  # prompts whose answers fill max_tokens, whatever it is
    sloppy: float = 0.0  # how often it refuses a pack, invents an id, or drops or repeats a row's


@dataclass(eq=False)
class Charge:
    prompt: str  # the row's, also in a repair
    answer: str  # no other charge has the same
    at: float
    trip: object  # the on-demand call, or the create
    job: object
    service: object
    repairs: object  # the charge whose answer the model was shown
    flaw: str | None
    tokens: float
    packed: bool = False

    @property
    def task(self):
        return self.trip.process.task

    @property
    def is_spoiled(self):
        """Whether its pack gave it no good answer, so that it is asked again as if for the first time."""
        return self.packed and bool(self.flaw)

    @property
    def usd(self):
        return (BATCH_USD if self.job else LIVE_USD) * self.tokens / MAX_TOKENS


class Service(MemoryService):
    def __init__(self, scheduler, network, random, max_active_jobs, model, habits, charges):
        """All services add to the same `charges`."""
        super().__init__(lambda: EPOCH + scheduler.now, self._respond, max_active_jobs=max_active_jobs)
        self.scheduler, self.network, self.random = scheduler, network, random
        self.model, self.habits, self.charges = model, habits, charges
        self.failed_calls, self.errors = [], set()  # when, and for which prompts
        self._working_on = None

    def submit(self, token, staged):
        if staged not in self.files:
            raise Unreachable("The input file is gone.")
        job = self.job(super().submit(token, staged))
        habits, random = self.habits, self.random
        job.trip, job.seconds = self.network.trip, random.choice(habits.job_seconds) * random.uniform(0.5, 1.5)
        job.stuck, job.deaf = (bool(share) and random.random() < share for share in (habits.stuck, habits.deaf))
        job.cleaned_up_at = math.inf
        if job.stuck:
            job.reach = int(job.records * random.choice(habits.stuck_at))
        if self.network.rate and self.random.random() < 0.1:
            job.ending, job.reach = "expired", self.random.randrange(job.records)
        asked = " ".join(body["turns"][0][1] for body in job.bodies)
        self.scheduler.note(f"  {job.id}: {asked}{' (stuck)' * job.stuck}{' (deaf)' * job.deaf}", job.trip.process)
        return job.id

    def cancel(self, job_id):
        if not self.job(job_id).deaf:
            super().cancel(job_id)

    def expire(self, job):
        self._end(job, "expired")

    def has_failed(self, prompt):
        """Whether a request for it has ever ended in an error."""
        cut_off = (job for job in self._jobs.values() if job.state in ("expired", "cancelled"))
        asked = (prompts_in(body["turns"][0][1]) for job in cut_off for body in job.bodies)
        return prompt in self.errors or any(prompt in prompts for prompts in asked)

    def _advance(self):
        for job in self._jobs.values():
            if job.state == "running":
                share = min(1.0, (self.now() - job.created) / job.seconds)
                self._working_on = job
                due = job.bodies[len(job.results) : int(job.reach * share)]
                job.results += [self.answer(body, batch=True) for body in due]
                if share == 1 and not job.stuck:
                    self._end(job, job.ending)

    def _respond(self, call):
        prompt, *shown = (text for _, text in call.turns)
        if self.network.rate and self.random.random() < 0.04:
            self.errors.update(prompts_in(prompt))
            return Reply(error=self.random.choice((429, 500)))
        if prompts_in(prompt) != [prompt]:
            return self._respond_to_pack(call)
        repairs = next(charge for charge in self.charges if charge.answer == shown[0]) if shown else None
        flaw = self.habits.flaws.get(prompt)
        # Only the right answer and its own reason teach the model anything.
        if flaw == "wrong once" and repairs and repairs.prompt == prompt and f"begin with {prompt}#" in shown[1]:
            flaw = None
        tokens = call.max_tokens if prompt in self.habits.wordy else MAX_TOKENS
        answer = self._charge(call, prompt, flaw, tokens, repairs).answer
        return Reply(answer, finish="refusal" if flaw == "refused" else "stop")

    def _respond_to_pack(self, call):
        random, items = self.random, json.loads(call.prompt)
        sloppy = self.habits.sloppy if self.network.rate else 0.0
        flaws = [self.habits.flaws.get(item["input"]) for item in items]
        is_refused, entries, charges = "refused" in flaws or random.random() < sloppy / 2, [], []
        for item, flaw in zip(items, flaws, strict=True):
            times = 0 if is_refused else random.choice((0, 2)) if random.random() < sloppy else 1
            charges.append(self._charge(call, item["input"], flaw if times == 1 else "unanswered", 3, packed=True))
            entries += [{"id": item["id"], "answer": charges[-1].answer}] * times
        if random.random() < sloppy:
            entries.append({"id": len(items) + 1, "answer": "q0#invented"})
        random.shuffle(entries)
        text = "No." if is_refused else json.dumps({"answers": entries}, separators=(",", ":"))
        tokens = math.ceil(len(text) / 4)
        for charge in charges:
            charge.tokens = min(tokens, call.max_tokens) / len(charges)
            charge.flaw = "cut off" if tokens > call.max_tokens else charge.flaw
        self.errors.update(charge.prompt for charge in charges if charge.flaw in ("unanswered", "cut off"))
        return Reply(text, finish="refusal" if is_refused else "stop")

    def _charge(self, call, prompt, flaw, tokens, repairs=None, packed=False):
        answer = f"{'not ' * bool(flaw)}{prompt}#{len(self.charges)}".ljust(4 * tokens, ".")
        job = self._working_on if call.batch else None
        trip = job.trip if job else self.network.trip
        charge = Charge(prompt, answer, self.scheduler.now, trip, job, self, repairs, flaw, tokens, packed)
        self.charges.append(charge)
        how = f"{self.model} {job.id if job else ''}{' as a repair' * bool(repairs)}{' in a pack' * packed}"
        self.scheduler.note(f"  BILLED {answer.rstrip('.')} {how}", trip.process)
        return charge


def prompts_in(message):
    return [item["input"] for item in json.loads(message)] if message.startswith("[") else [message]


class Backend(MemoryBackend):
    def __init__(self, service, target, generation, access):
        super().__init__(target, generation, access)
        self.service = service

    def send(self, requests):
        seconds = self.service.random.choice((0.1, 0.5, 1.5, 5.0))
        prompt = requests[0].turns[0]["parts"][0]
        try:
            return self._call(f"ask {prompt}", super().send, requests, risk="paid", seconds=seconds)
        except TransientError:
            self.service.errors.update(prompts_in(prompt))
            raise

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
        if job_id:
            job = self.service.job(job_id)
            job.cleaned_up_at = min(job.cleaned_up_at, self.service.scheduler.now)
        return self._call(f"clean_up {staged} {job_id}", super().clean_up, submission, staged, job_id, risk="write")

    def _call(self, label, method, *arguments, **how):
        service = self.service

        def error(had_effect):
            service.failed_calls.append(service.scheduler.now)
            kind = TransientError if had_effect else self.service.random.choice((TransientError, Unreachable, Busy))
            return kind(f"The call failed: {label}")

        if service.habits.down[0] <= service.scheduler.now < service.habits.down[1]:
            service.scheduler.wait(0.5)
            service.failed_calls.append(service.scheduler.now)
            raise Unreachable(f"The service is down: {label}")
        return service.network.call(label, lambda: method(*arguments), error, **how)
