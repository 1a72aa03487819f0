"""The program layer, through a cascade whose second stage asks a larger model about the first one's failed rows."""

from collections import Counter
from dataclasses import replace
from itertools import count

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from airflow.providers.common.compat.sdk import TaskDeferred

from airflow_provider_llm import LLMTableOperator
from airflow_provider_llm._airflow.handle import Handle
from airflow_provider_llm._airflow.runtime import describe, program_runtime
from airflow_provider_llm._core.contract.errors import InputError, LLMError
from airflow_provider_llm._core.job.program import run_program
from airflow_provider_llm._core.ledger.records import Ledger
from tests.harness import Triage, execute, fire, run_task, tickets

ROWS, HARD = tickets(6), ("ticket 1", "ticket 4")
ONCE = Counter([*(row["text"] for row in ROWS), *(f"Think: {text}" for text in HARD)])


class Killed(BaseException):
    pass


def respond(call):
    return "no idea" if call.prompt in HARD else '{"category": "billing", "urgent": false}'


def failed_rows(table):
    return table.filter(pc.field("answer_status") != "ok").select(["id", "text"])


def second_stage(job, rows):
    return replace(job, source=rows, prompt="Think: {{ row.text }}")


def cascade(program, job, choose=failed_rows):
    first = program.ask("first", job)
    second = program.ask("second", second_stage(job, choose(first)))
    best = pa.concat_tables([first.filter(pc.field("answer_status") == "ok"), second]).sort_by("id")
    return best["answer_status"].to_pylist(), program.finish()


def task(bench, function=cascade, source=ROWS, **changes):
    class ProgramOperator(LLMTableOperator):
        def execute(self, context, event=None):
            job = describe(self)
            return run_program(lambda program: function(program, job), job, *program_runtime(self, context, job, event))

        execute_complete = execute

    bench.service.respond = respond
    arguments = bench.arguments(source, **{"output_type": Triage, "max_rounds": 1, "deferrable": True, **changes})
    return lambda: ProgramOperator(**arguments)


def passes(bench):
    handles = bench.ti.xcoms["llm_evaluation"]["variants"]
    return {name: Handle.model_validate(handle).open().current for name, handle in handles.items()}


def deferred_in_second_stage(bench, make):
    bench.service.hold()
    deferred = execute(make, bench.ti)
    bench.service.release()
    event = fire(deferred.trigger)
    bench.service.hold()
    deferred = execute(make, bench.ti, event)
    assert isinstance(deferred, TaskDeferred)
    assert len(bench.service.jobs) == 2
    return deferred


def test_each_stage_defers_and_all_share_a_trigger_a_card_a_deadline_and_a_receipt(memory):
    deferred = deferred_in_second_stage(memory, task(memory))
    assert "ticket 1" not in str(deferred.trigger.serialize())
    assert passes(memory)["first"].deadline == passes(memory)["second"].deadline
    memory.service.release()
    statuses, receipt = execute(task(memory), memory.ti, fire(deferred.trigger))
    assert (statuses, memory.service.bill.answers) == (["ok"] * 6, ONCE)
    assert [each["sent"] for each in (receipt, *receipt["stages"].values())] == [8, 6, 2]
    assert receipt["cost_usd"] == pytest.approx(sum(each["cost_usd"] for each in receipt["stages"].values()))
    assert [current.compacted for current in passes(memory).values()] == [True, True]


def test_a_stage_may_have_no_rows(memory):
    statuses, receipt = run_task(task(memory, source=ROWS[:1], deferrable=False))
    assert (statuses, receipt["sent"]) == (["ok"], 1)


@pytest.mark.parametrize("stage", ["first", "second"])
def test_a_retry_attaches_to_every_stage_even_with_nothing_to_reuse(memory, stage):
    make = task(memory, reuse=False)
    if stage == "first":
        memory.service.hold()
        execute(make, memory.ti)
    else:
        deferred_in_second_stage(memory, make)
    memory.ti.retry()
    memory.service.release()
    assert (run_task(make, memory.ti)[0], memory.service.bill.answers) == (["ok"] * 6, ONCE)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("deferrable", [True, False])
def test_killed_before_any_record_it_pays_for_nothing_twice(memory, monkeypatch, deferrable):
    append, left = Ledger.append, [0]

    def append_or_die(ledger, event):
        left[0] -= 1
        if not left[0]:
            raise Killed(event.kind)
        return append(ledger, event)

    monkeypatch.setattr(Ledger, "append", append_or_die)
    for step in count(1):
        memory.next_day()
        before, left[0] = Counter(memory.service.bill.answers), step
        make = task(memory, deferrable=deferrable, reuse_scope=f"step{step}")
        try:
            statuses, _ = run_task(make, memory.ti)
        except Killed:
            memory.ti.retry()
            statuses, _ = run_task(make, memory.ti)
        assert (statuses, Counter(memory.service.bill.answers) - before) == (["ok"] * 6, ONCE), step
        if left[0] > 0:
            break
    assert step > 15


def test_rows_that_come_out_otherwise_on_waking_fail_the_try_and_the_next_buys_only_the_new_ones(memory):
    deferred = deferred_in_second_stage(memory, task(memory))
    memory.service.release()
    other = task(memory, lambda program, job: cascade(program, job, lambda first: first.select(["id", "text"])[:2]))
    with pytest.raises(LLMError, match="input of stage 'second' has changed"):
        execute(other, memory.ti, fire(deferred.trigger))
    assert [current.attended for current in passes(memory).values()] == [False, False]
    memory.ti.retry()
    run_task(other, memory.ti)
    assert memory.service.bill.answers == ONCE + Counter(["Think: ticket 0"])


def test_a_finished_stages_rows_are_checked_too(memory):
    deferred = deferred_in_second_stage(memory, task(memory, source=pa.Table.from_pylist(ROWS)))
    memory.service.release()
    with pytest.raises(LLMError, match=r"input of stage 'first' has changed.*Still running"):
        execute(task(memory, source=pa.Table.from_pylist(tickets(7))), memory.ti, fire(deferred.trigger))


def test_a_wake_up_that_skips_a_stage_fails(memory):
    deferred = deferred_in_second_stage(memory, task(memory))
    memory.service.release()
    with pytest.raises(LLMError, match="stages have changed"):
        execute(task(memory, lambda program, job: program.ask("first", job)), memory.ti, fire(deferred.trigger))


def test_two_stages_cannot_share_a_name(memory):
    with pytest.raises(InputError, match="Two stages are named 'a'"):
        run_task(task(memory, lambda program, job: [program.ask("a", job) for _ in range(2)]))


def test_max_requests_holds_over_all_stages_and_dropped_ones(memory):
    with pytest.raises(InputError, match=r"Nothing more was sent.*raise max_requests to 8"):
        run_task(task(memory, max_requests=7), memory.ti)
    memory.ti.clear()
    renamed = task(memory, lambda program, job: program.ask("other", second_stage(job, ROWS)), max_requests=7)
    with pytest.raises(InputError, match="raise max_requests to 12"):
        run_task(renamed, memory.ti)
    assert memory.service.bill.total == 6


def test_max_cost_usd_is_the_programs_whatever_a_stage_says(memory):
    def uncapped(program, job):
        first = program.ask("first", job)
        policy = job.settings.policy.model_copy(update={"max_cost_usd": None})
        job = replace(job, settings=job.settings.model_copy(update={"policy": policy}))
        program.ask("second", second_stage(job, first.select(["id", "text"])))

    memory.service.respond = lambda call: "1234"
    money = {"prices": {"input": 0, "output": 1e6, "batch_output": 1e6}, "max_tokens": 1, "max_rounds": 1}
    with pytest.raises(InputError, match=r"has spent \$6.00: more than max_cost_usd"):
        run_task(task(memory, uncapped, max_cost_usd=6, **money))
    assert memory.service.bill.total == 6


def test_when_one_stage_fails_every_run_records_that_the_try_has_left(memory, monkeypatch):
    append = Ledger.append

    def failing(ledger, event):
        if event.kind == "submitted" and len(memory.service.jobs) == 2:
            raise OSError("The disk is full.")
        return append(ledger, event)

    memory.service.hold()
    monkeypatch.setattr(Ledger, "append", failing)
    with pytest.raises(OSError, match="disk is full"):
        run_task(
            task(memory, lambda program, job: program.ask_all({"a": job, "b": second_stage(job, ROWS)})), memory.ti
        )
    assert [current.attended for current in passes(memory).values()] == [False, False]
