"""A job with a fallback: a run for each step, all over the same rows, and each narrowed to those that are left."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import reduce
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.cache.files import Segment
from airflow_provider_llm._core.contract.errors import AccessError
from airflow_provider_llm._core.contract.results import SERVER_CONTEXT
from airflow_provider_llm._core.contract.spec import naming_step
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.output.outcomes import StepAnswers, rows_that_are
from airflow_provider_llm._core.parsing.reasons import without_requests
from airflow_provider_llm._core.planning.plan import PlanFiles
from airflow_provider_llm._core.run.loop import Overtaken, Run
from airflow_provider_llm._core.run.turns import find_stored
from airflow_provider_llm._core.run.waiting import Poller, Wait
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.status.account import model_named
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.scratch import scratch_folder

log = logging.getLogger(__name__)


class RunWithFallback(Run):
    """The first step, which is the task's own run, and speaks for all."""

    def __init__(self, space: Workspace, later: Sequence[Run], pass_id: str | None = None) -> None:
        super().__init__(space, pass_id)
        self._later = later
        self._at_work: Run = self

    @property
    def steps(self) -> Sequence[Run]:
        return [self, *self._later]

    @contextmanager
    def attending(self) -> Iterator[None]:
        """A try that fails leaves every step, also those that it has not reached."""
        with ExitStack() as stack:
            for step in self.steps:
                stack.enter_context(Run.attending(step))
            yield

    def prepare(self) -> None:
        if not self._narrow(0):
            super().prepare()

    def advance(self, *, leave_live: bool = False) -> Wait | None:
        for number, step in enumerate(self.steps):
            self._at_work = step
            with self.attending():
                wait = self._narrow(number)
                with naming_step(number):
                    if wait := wait or Run.advance(step, leave_live=leave_live):
                        return wait
        return None

    def poller(self, wait: Wait) -> Poller:
        return Run.poller(self._at_work, wait)

    def _narrow(self, number: int) -> Wait | None:
        """Settle which rows a step takes, unless that is on record."""
        steps, step = self.steps, self.steps[number]
        step.space.ledger.refresh()
        if number and step.current.planned.settings.follows != steps[number - 1].current.id:
            raise Overtaken("A newer try, with other input or settings, has taken over this run.")
        if step.current.narrowed or not step.current.active:
            return None
        for later in steps[number + 1 :]:  # an earlier try's jobs may hold answers for these rows
            if wait := later.settle():
                self._at_work = later
                return wait
        with scratch_folder() as scratch:
            left = pa.repeat(True, step.current.planned.plan.rows)
            if number:
                with naming_step(number - 1):
                    _require_right_settings(steps[number - 1])
            for earlier in steps[:number]:
                left = pc.and_not(left, rows_that_are(("ok", "skipped"), answers_of(earlier), scratch))
            plans = [(run, run.space.plan_files(run.current)) for run in steps[number:]]
            step.space.narrow(step.current, rows_to_ask(plans, left, scratch))
        if number and (rows := step.current.narrowed and step.current.narrowed.rows):
            log.info(f"Fallback {number}: {model_named(step.current.planned)} takes {counted(rows, 'row')}.")
        return None


def answers_of(step: Run) -> StepAnswers:
    space, current = step.space, step.current
    return StepAnswers(
        space.plan_files(current),
        space.answer_files(current),
        space.required_type(current.planned),
        priced=current.planned.tariff.live is not None,
        has_gaps=current.left_service,
    )


def rows_to_ask(steps: Sequence[tuple[Run, PlanFiles]], rows: pa.BooleanArray, scratch: Path) -> pa.BooleanArray:
    """Of `rows`, those that the first of these steps takes: all but what only a later one has a good answer for."""
    first, *later = steps
    if first[0].space.is_judged:  # or the fallback's stored answers would be measured in this step's place
        return rows
    stored = reduce(pc.or_, (stored_good(*step, rows, scratch) for step in later), pa.repeat(False, len(rows)))
    return pc.and_not(rows, pc.and_not(stored, stored_good(*first, stored, scratch)))


def stored_good(step: Run, files: PlanFiles, rows: pa.BooleanArray, scratch: Path) -> pa.BooleanArray:
    space, current = step.space, step.current
    if not (rows.true_count and (current.policy.reuse == "any" or space.cache(current.planned).catalog.read().answers)):
        return pa.repeat(False, len(rows))
    files = replace(files, only=rows)
    found = find_stored(space, current, files, scratch)
    answers = [Location.local(file) for file in (found.lookup.reused_file, found.earlier_answers) if file]
    stored = StepAnswers(files, answers, space.required_type(current.planned), has_gaps=True)
    return rows_that_are(("ok",), stored, scratch)


def _require_right_settings(step: Run) -> None:
    """A service that turns down most requests, for no reason that is their rows' own, is set up wrongly."""
    space, current = step.space, step.current
    parts = [part for turn in current.turns for part in turn.parts if part.collected and part.part.round == 1]
    rejected, example = 0, None
    for part in (part for part in parts if part.collected and part.answers < part.outcomes):
        assert part.collected is not None
        for block in Segment(space.work_dir / part.collected.segment).blocks(
            ["row", "error", "error_code", "retry", "final"]
        ):
            block = block.filter(~pc.field("retry") & ~pc.field("final") & (pc.field("error_code") != SERVER_CONTEXT))
            rejected, example = rejected + len(block), example or block[:1]
    # One new row among stored answers says nothing about the settings.
    least = 2 if any(opened.reused_file for opened in current.rounds) else 1
    if example and rejected >= least and 2 * rejected > sum(part.outcomes for part in parts):
        reason = without_requests(example["error"][0].as_py(), space.plan_files(current).select(example["row"]))
        message = (
            f"{model_named(current.planned)} turned down {counted(rejected, 'request')}, most of those that it was "
            f"sent. That points to a wrong setting, so they do not go to the fallback. The first reason: {reason[:300]}"
        )
        step.stop("rejected", message, cancel=False)
        raise AccessError(message)
