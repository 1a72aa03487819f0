"""Whatever mix of crashes, edits, quotas, partial jobs and clears, no request is billed twice."""

import tempfile
import time

import pytest
from airflow.providers.common.compat.sdk import TaskDeferred
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from airflow_provider_llm.testing import BedrockStandIn, Reply
from tests.contract.conftest import SmallJobs
from tests.crashes import Crasher
from tests.harness import execute, tickets
from tests.memory_service import MemoryService

ARGUMENTS = {"max_rounds": 30, "options": {"limits": {"max_records": 20}}}


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.patches, self.folder = pytest.MonkeyPatch(), tempfile.TemporaryDirectory()
        self.service = self.start_service()
        self.bench = SmallJobs(self.service, self.folder.name, self.patches)
        self.crasher = Crasher(self.patches, self.service.model)
        self.rows, self.edits = tickets(45), 0

    def start_service(self):
        return MemoryService(time.time, self.respond).install(self.patches)

    def respond(self, call):
        if call.attempt == 1 and call.prompt.endswith("3"):
            return Reply(error=500)
        return f"echo: {call.prompt}"

    @rule(steps=st.integers(1, 40), clear=st.booleans())
    def crash(self, steps, clear):
        self.bench.ti.clear() if clear else self.bench.ti.retry()
        make = self.bench.task(self.rows, deferrable=True, **ARGUMENTS)
        outcomes = []
        survived = self.crasher.survives(lambda: outcomes.append(execute(make, self.bench.ti)), steps)
        if survived and not isinstance(outcomes[0], TaskDeferred):
            self.bench.assert_each_row_has_its_answer(self.rows)

    @rule(count=st.integers(0, 25), shuffle=st.randoms(use_true_random=False), steps=st.integers(1, 40))
    def edit_and_crash(self, count, shuffle, steps):
        self.edits += 1
        self.rows = [*self.rows[count:], *tickets(count, start=100 * self.edits)]
        shuffle.shuffle(self.rows)
        self.crash(steps, clear=True)

    @rule(jobs=st.integers(1, 3), held=st.booleans())
    def quota(self, jobs, held):
        self.service.max_active_jobs = jobs
        self.service.hold(answered=4) if held else self.service.release()

    @rule(ending=st.sampled_from(["partial", "expired", "failed"]), answered=st.integers(1, 9))
    def partial_job(self, ending, answered):
        self.service.end_next(ending, answered=answered)

    @rule(fault=st.sampled_from(["lost_reply", "server", "quota"]))
    def failed_create(self, fault):
        self.service.fail_next("create", fault)

    @rule()
    def finish_the_day(self):
        self.service.release()
        self.bench.ti.clear()
        self.bench.run(self.rows, **ARGUMENTS)
        self.bench.assert_each_row_has_its_answer(self.rows)
        self.bench.next_day()

    @invariant()
    def nothing_is_billed_twice(self):
        assert self.bench.billed_twice() == 0

    def teardown(self):
        try:
            self.finish_the_day()
            self.nothing_is_billed_twice()
        finally:
            self.patches.undo()
            self.folder.cleanup()


class HistoryOnBedrock(History):
    def start_service(self):
        return BedrockStandIn(self.respond, min_records=10).start()

    def teardown(self):
        try:
            super().teardown()
        finally:
            self.service.stop()


@pytest.mark.parametrize("history", [History, HistoryOnBedrock])
@pytest.mark.slow
@pytest.mark.sweep
def test_no_history_bills_a_request_twice(history):
    run_state_machine_as_test(history, settings=settings(max_examples=20, stateful_step_count=10))
