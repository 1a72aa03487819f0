"""Takes a part through a batch service: stage it, record the intent, create or find its job, collect and clean up."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Literal

from airflow_provider_llm._core.budget.bounds import bound_of
from airflow_provider_llm._core.cache.files import SegmentWriter
from airflow_provider_llm._core.contract.backend import Submission
from airflow_provider_llm._core.contract.errors import (
    AccessError,
    Busy,
    FinalError,
    InputError,
    LLMError,
    NoBatch,
    Outage,
    TokenQuota,
    TooLarge,
    TransientError,
    Unreachable,
)
from airflow_provider_llm._core.contract.jobs import BatchStatus, Job
from airflow_provider_llm._core.contract.prices import total
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.results import UNREADABLE_LINE
from airflow_provider_llm._core.contract.settings import Policy
from airflow_provider_llm._core.contract.words import counted, dollars
from airflow_provider_llm._core.ledger.events import (
    CleanedUp,
    Duplicated,
    Intended,
    Postponed,
    Replaced,
    StopCause,
    Submitted,
)
from airflow_provider_llm._core.ledger.state import PartState, PartStatus
from airflow_provider_llm._core.parsing.reasons import blank, blanking, without_requests
from airflow_provider_llm._core.planning.calls import calls_of
from airflow_provider_llm._core.run.batch_results import MISSING, Tally, read_job, report
from airflow_provider_llm._core.run.clock import backoff, patiently
from airflow_provider_llm._core.run.decisions import LONGEST_WAIT
from airflow_provider_llm._core.run.partition import PartCutter
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.storage.scratch import scratch_folder

log = logging.getLogger(__name__)

_MAX_FAULTS = 8
_READS_OF_ABSENT_RESULTS = 3
_STAGED_SECONDS = 24 * 3_600  # then a file is uploaded again, since services let them expire
_SLOWEST_INTENT_SECONDS = 5.0


class UnreadableResults(FinalError):
    """A job's results are paid for, but this release cannot read them."""


class BatchParts:
    def __init__(self, space: Workspace, acting_for: Policy | None = None) -> None:
        self._acting_for = acting_for
        self._space = space
        self._ledger = space.ledger
        self.seen: dict[str, Job] = {}  # each job as it was last polled
        self.stopped: dict[str, Job] = {}  # the jobs that this process asked to stop, and that ended or are stopping
        self._asked_to_stop: set[str] = set()

    def submit(self, part: PartState, intent: int) -> None:
        """Create the job of a part that is new, or whose earlier create is known to have made none."""
        try:
            self._submit(part, intent)
        except NoBatch as error:
            refusal = self._priced(error, part)
            if self._ledger.append(Replaced(part_id=part.part.id, claims=part.intents)) and part.staged:
                self.clean_up(part)
            raise refusal from None

    def _priced(self, error: NoBatch, part: PartState) -> NoBatch:
        """With what the parts that have no answers yet would cost on demand."""
        requests, bounds = 0, []
        for other in part.owner.open_parts:
            index = self._space.part_index(other.part)
            requests += len(index)
            bounds.append(bound_of(part.owner.planned, index, live=True))
        bound = total(bounds)
        cost = "is unknown" if bound is None else f"is at most {dollars(bound)}"
        return NoBatch(error.reason, f"The price of {counted(requests, 'request')} there {cost}.")

    def _submit(self, part: PartState, intent: int) -> None:
        space = self._space
        backend = space.batch_backend(part.owner, part.part.pack)
        backend.check_batch()
        with scratch_folder() as scratch, self._or_postpone(part):
            lines = cache(lambda: self._write_lines(part, scratch / "requests.jsonl"))
            still_there = space.clock.now() < part.staged_at + _STAGED_SECONDS
            with blanking(lambda: self._requests(part)):
                staged = part.staged if part.staged and still_there else backend.stage(part.submission, lines())
            space.clock.check()
            if not self._ledger.append(Intended(part_id=part.part.id, number=intent, staged=staged)):
                if staged != part.staged or part.cleaned_up:
                    backend.clean_up(part.submission, staged, None)
                return
            settle_seconds = backend.settle_seconds(part.submission)
            if space.clock.now() > part.submission.since + max(settle_seconds / 2, _SLOWEST_INTENT_SECONDS):
                return  # others may soon take this create for one that made nothing
            try:
                with blanking(lambda: self._requests(part)):
                    job_id = backend.create(part.submission, staged, lines)
            except (TokenQuota, TooLarge) as error:
                self._make_room(part, error)
            except (Busy, Unreachable) as error:
                self._postpone(part, error, void_claim=intent)
            except (AccessError, InputError) as error:
                self._record_setback(part, "fault", str(error), until=0.0, void_claim=intent)
                raise
            else:
                if self._adopt(part, job_id):
                    log.info(f"Created job {job_id} with {counted(part.part.calls, 'request')}.")

    def resolve(self, part: PartState) -> bool:
        """Look for the job of a create that has no recorded outcome. True if there surely is none."""
        submission = self._besides_known_jobs(part)
        with self._or_postpone(part):
            backend = self._space.batch_backend(part.owner)
            # Judged before the search: a job that appears during it must not be missed.
            settled_at = submission.since + backend.settle_seconds(submission)
            settled = self._space.clock.now() >= settled_at
            if job_id := backend.find(submission):
                if self._adopt(part, job_id):
                    log.info(f"Found job {job_id}, which an earlier create had made.")
                return False
            if settled:
                return True
            log.info("A create has no known outcome yet. Its job is looked for again before any is sent.")
            part.not_before = min(settled_at, self._space.clock.now() + part.owner.policy.poll_interval)
        return False

    def _besides_known_jobs(self, part: PartState) -> Submission:
        known = (job for other in self._space.state.parts.values() for job in (other.job_id, *other.duplicates))
        return replace(part.submission, other_jobs=frozenset(filter(None, known)))

    def _adopt(self, part: PartState, job_id: str) -> bool:
        """Record the job as the part's. If the part has moved on without it, it is a duplicate."""
        if self._ledger.append(Submitted(part_id=part.part.id, job_id=job_id)):
            return True
        if job_id != part.job_id:
            self._ledger.append(Duplicated(part_id=part.part.id, job_id=job_id))
            log.warning(f"Job {job_id} appeared late and duplicates other work, so it is cancelled. It may be billed.")
            self._cancel_job(part, job_id)
        return False

    def poll(self, part: PartState) -> None:
        """Collect the job if it has ended."""
        try:
            try:
                self._poll(part)
            except AccessError:
                self._space.backends.renew()  # the key may have been rotated
                self._poll(part)
        except AccessError as error:
            self._ledger.refresh()
            if part.stage is not PartStatus.CLOSED:  # or else another try collected the job and deleted it
                raise LLMError(
                    f"Job {part.job_id} cannot be read: {error} It may still be running; the next try attaches "
                    f"to it. If it is gone for good, delete {self._space.folder} and clear the task."
                ) from None

    def _poll(self, part: PartState) -> None:
        assert part.job_id is not None
        try:
            backend = self._space.batch_backend(part.owner)
            job = backend.get(part.job_id)
            if part.sent_in_doubt and (duplicate := backend.duplicate_of(self._besides_known_jobs(part))):
                self._adopt(part, duplicate)
        except TransientError as error:
            self._space.backends.renew()
            log.warning(f"The status of job {part.job_id} is not known just now: {error}")
            return
        self.seen[job.id] = job
        if job.status.ended:
            with scratch_folder() as scratch, self._or_postpone(part):
                self._collect(part, job, scratch)

    def cancel(self, part: PartState) -> bool:
        try:
            if part.stage is PartStatus.INTENDED:
                self.resolve(part)
        except LLMError as error:
            log.warning(f"The job of part {part.part.id} could not be looked for, and may run on: {error}")
            return False
        return not part.job_id or self._cancel_job(part, part.job_id)

    def _cancel_job(self, part: PartState, job_id: str) -> bool:
        try:
            patiently(self._space.batch_backend(part.owner).cancel, self._space.clock.pause)(job_id)
        except LLMError as error:
            log.warning(f"Job {job_id} could not be cancelled and may run on: {error}")
            return False
        self._asked_to_stop.add(job_id)
        kept = " Its finished answers are kept." * (job_id == part.job_id)
        status = BatchStatus.UNKNOWN
        with suppress(LLMError):
            job = self._space.batch_backend(part.owner).get(job_id)
            if (status := job.status).ended or status is BatchStatus.CANCELLING:
                self.stopped[job_id] = job
        if status is BatchStatus.CANCELLED:
            log.info(f"Cancelled job {job_id}.{kept}")
        elif status.ended:
            log.info(f"Job {job_id} had ended already ({status}).{kept}")
        else:
            log.info(f"Job {job_id} was asked to stop, and has not stopped yet.{kept}")
        return True

    def withdraw(self, part: PartState) -> None:
        """After batch_until: stop the job, and collect what it has."""
        assert part.job_id is not None
        self.seen.pop(part.job_id, None)
        self.poll(part)
        if part.stage is PartStatus.CLOSED or part.job_id in self._asked_to_stop:
            return
        job = self.seen.get(part.job_id)
        if job and (job.status.ended or job.status is BatchStatus.CANCELLING):
            return
        if self._cancel_job(part, part.job_id):
            self.poll(part)
        elif not job and part.owner.planned.settings.steps_left and not self._acting_for:
            raise Outage(f"Job {part.job_id} can be neither read nor cancelled.")

    def abandon(self, part: PartState) -> None:
        with suppress(Outage):
            if part.stage is PartStatus.INTENDED and self.resolve(part):
                self._ledger.append(Replaced(part_id=part.part.id, claims=part.intents))
            elif part.stage is PartStatus.RUNNING:
                self.withdraw(part)
        doubt = Replaced(part_id=part.part.id, claims=part.intents, doubtful_usd=part.part.max_cost_usd or 0.0)
        if self._ledger.append(doubt):
            what = f"Job {part.job_id} has not stopped" if part.job_id else "A create has no known outcome"
            log.warning(f"{what}, so {counted(part.part.requests, 'request')} may be billed besides being sent again.")

    def clean_up(self, part: PartState) -> None:
        assert part.staged is not None
        try:
            backend = self._space.batch_backend(part.owner)
            if not backend.keep_files:
                patiently(backend.clean_up, self._space.clock.pause)(part.submission, part.staged, part.job_id)
        except LLMError as error:
            log.warning(
                f"The files of {part.job_id or part.staged} could not be deleted. A later run tries again: {error}"
            )
        else:
            self._ledger.append(CleanedUp(part_id=part.part.id))

    def _requests(self, part: PartState) -> Iterator[Request]:
        index = self._space.part_index(part.part)
        yield from calls_of(self._space.plan_files(part.owner), index, part.submission.id_prefix)

    def _write_lines(self, part: PartState, file: Path) -> Path:
        backend, requests = self._space.backend(part.owner, part.part.pack), self._requests(part)
        with file.open("wb", buffering=1 << 20) as lines:
            first = next(requests)
            splice = backend.splice(first.system) if isinstance(first.content, str) else None
            for request in chain([first], requests):
                id_, system, content = request
                if splice and system == first.system and isinstance(content, str):
                    lines.write(splice.fill(id_, content))
                else:
                    lines.write(backend.encode(request))
                lines.write(b"\n")
        return file

    def _collect(self, part: PartState, job: Job, scratch: Path) -> None:
        space, backend = self._space, self._space.batch_backend(part.owner, part.part.pack)
        index, now = space.part_index(part.part), space.clock.now()
        with SegmentWriter(scratch / "segment.parquet", part, index, space.judge(part.owner), now) as writer:
            tally = read_job(job, backend.results(job), part.submission.id_prefix, part.part.calls, writer)
        if tally.mostly_unreadable and not (self._acting_for or space.state.current.policy).retry_failed:
            raise UnreadableResults(
                f"Job {job.id} has ended, but {tally.unreadable + tally.unknown:,} of its result lines cannot be read. "
                "They are paid for, so nothing is bought again and its files are kept at the service. Report this, and "
                "clear the task with a release that reads them. Or run once with retry_failed=True to buy them again."
            )
        untold = max(0, (job.succeeded or 0) - tally.answered)
        cause = backend.failure_cause(job) if job.status is BatchStatus.FAILED else None
        blank(cause, self._requests(part))
        if isinstance(cause, NoBatch):
            cause = self._priced(cause, part)
        if isinstance(cause, Busy | TooLarge) and not tally.answered and not untold:
            return self._make_room(part, cause)
        if (
            untold > tally.unreadable
            and job.status is BatchStatus.COMPLETED
            and part.setbacks["no_results"] + 1 < _READS_OF_ABSENT_RESULTS
        ):
            # They are paid for, so it is worth looking again before they are bought a second time.
            answers = counted(job.succeeded or 0, "answer")
            reason = f"Job {job.id} counts {answers}, but its files hold {tally.answered:,}."
            return self._record_setback(part, "no_results", reason, until=now + part.owner.policy.poll_interval)

        # Where the service does not count its answers, any request with no line may have been billed.
        billed = None if job.succeeded is None and job.status is not BatchStatus.FAILED else untold
        moved = job.status is BatchStatus.CANCELLED and bool(self._ledger.refresh().current.left_batch_at)
        collected = space.collected(part, writer.file, (MISSING, UNREADABLE_LINE), billed, moved=moved)
        stop, message = (None, "") if moved else _verdict(part, job, tally, cause)
        message = without_requests(message, self._requests(part))
        facts = {"job_status": job.status, "unreached": tally.unreached * (not moved), "stop": stop, "message": message}
        collected = collected.model_copy(update=facts | {"unjudged": not space.judge(part.owner)})
        if self._ledger.append(collected):
            report(job, tally)
        else:
            (space.work_dir / collected.segment).delete()
        return None

    def _make_room(self, part: PartState, error: Busy | TooLarge) -> None:
        """A part met a quota or a size limit, unbilled. Queue its requests again, halved if that may help."""
        state, space = self._space.state, self._space
        limit = error.limit if isinstance(error, TokenQuota) else None
        never_fits = isinstance(error, TooLarge) or (limit is not None and part.part.tokens > limit)
        # Our count of tokens is a guess. A part that is refused again with none of ours ahead may be too big.
        alone = not any(other.job_id for other in state.open_parts if other is not part)
        suspect = isinstance(error, TokenQuota) and alone and part.setbacks["replaced"] + part.setbacks["quota"]
        can_halve = part.part.calls >= 2 * space.batch_backend(part.owner).limits.min_records
        halve = can_halve and (never_fits or bool(suspect and (limit is None or part.part.bytes > limit)))
        if never_fits and not can_halve and alone:
            self._replace(part, 1, 0.0, str(error))
            raise TooLarge(
                f"A job of {counted(part.part.requests, 'request')} does not fit and cannot be made smaller: {error} "
                'Ask for a higher quota, shorten the prompts, or use mode="live".'
            )
        if part.job_id is None and not halve:
            return self._postpone(part, Busy(str(error)), void_claim=part.intents)
        until = 0.0 if never_fits and halve else self._after(part, state.quota_refusals)
        log.info(f"{'Splitting a job' if halve else 'Waiting for room'}: {error}")
        return self._replace(part, 2 if halve else 1, until, str(error))

    def _replace(self, part: PartState, pieces: int, until: float, reason: str) -> None:
        index = self._space.part_index(part.part)
        with scratch_folder() as scratch:
            cutter = PartCutter(part.owner.planned, scratch)
            cutter.divide(part.part, index, part.part.calls // pieces)
            by = self._space.store_parts(cutter)
        self._ledger.append(Replaced(part_id=part.part.id, claims=part.intents, by=by, until=until, reason=reason))

    @contextmanager
    def _or_postpone(self, part: PartState) -> Iterator[None]:
        try:
            yield
        except TransientError as error:
            self._postpone(part, error)

    def _postpone(self, part: PartState, error: TransientError, void_claim: int | None = None) -> None:
        if isinstance(error, Busy):
            refusals = self._space.state.quota_refusals if void_claim else part.setbacks["quota"]
            until = max(self._after(part, refusals), self._space.clock.now() + (error.retry_after or 0))
            return self._record_setback(part, "quota", str(error), until, void_claim)
        self._space.backends.renew()
        self._record_setback(part, "fault", str(error), self._after(part, part.setbacks["fault"] - 3), void_claim)
        planned = self._space.state.current.planned
        if planned.settings.steps_left and not (self._acting_for or part.job_id or part.owner.left_batch_at):
            raise Outage(str(error))
        if part.setbacks["fault"] >= _MAX_FAULTS and planned.batch_until is None:  # which ends the wait by itself
            raise LLMError(f"The service failed {_MAX_FAULTS} times in a row: {error}")
        return None

    def _record_setback(
        self,
        part: PartState,
        cause: Literal["quota", "fault", "no_results"],
        reason: str,
        until: float,
        void_claim: int | None = None,
    ) -> None:
        event = Postponed(part_id=part.part.id, until=until, cause=cause, reason=reason, void_claim=void_claim)
        if self._ledger.append(event) and until:
            level = logging.INFO if cause == "quota" else logging.WARNING
            log.log(level, f"Trying again in {max(0, until - self._space.clock.now()):.1f} s: {reason}")

    def _after(self, part: PartState, failures: int) -> float:
        interval = part.owner.policy.poll_interval
        return self._space.clock.now() + backoff(interval, failures, longest=LONGEST_WAIT * interval)


def _verdict(part: PartState, job: Job, tally: Tally, cause: LLMError | None) -> tuple[StopCause | None, str]:
    """Whether the way in which the job ended should stop the task, rather than start another round."""
    if job.status is BatchStatus.CANCELLED:
        return "cancelled_outside", (
            f"Job {job.id} was cancelled outside this task. "
            f"Its {counted(tally.answered, 'finished answer is', 'finished answers are')} kept. "
            "Clear the task to buy the rest."
        )
    if job.status is BatchStatus.FAILED and not tally.lines and not isinstance(cause, TransientError):
        stop: StopCause = "refused" if isinstance(cause, AccessError | NoBatch) else "job_failed"
        reason = cause if stop == "refused" else job.message
        return stop, f"Job {job.id} failed: {reason or 'the service gave no reason.'}"
    if tally.denial and not tally.answered:
        return "refused", f"Job {job.id} answered nothing: {tally.denial}"
    if job.status is BatchStatus.COMPLETED and job.succeeded and not tally.lines and part.part.round > 1:
        return "job_failed", (
            f"Job {job.id} counts {counted(job.succeeded, 'answer')}, but no result file can be found. "
            "Check for a rule that deletes or moves the files."
        )
    return None, ""
