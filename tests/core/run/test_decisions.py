"""What a try does next, as tables. Each state is built from records, as the ledger would build it."""

import pytest

from airflow_provider_llm._core.contract.prices import PriceList
from airflow_provider_llm._core.contract.settings import Policy, Settings, Target
from airflow_provider_llm._core.ledger import events
from airflow_provider_llm._core.ledger.state import State
from airflow_provider_llm._core.planning.plan import Plan
from airflow_provider_llm._core.run import decisions
from airflow_provider_llm._core.run.decisions import PartStep, PassStep, Start
from airflow_provider_llm._core.storage.names import TaskRun

NOW, DEADLINE = 100.0, 1_000.0
FIRST, RETRY = events.Try(id="1", max_tries=3), events.Try(id="2", number=2, max_tries=3)
CLEAR = events.Try(id="3", number=2, max_tries=4)
COUNTS = {"ok": 9, "error": 0, "skipped": 0}


def settings(**policy):
    return Settings(target=Target(service="s"), policy=Policy(**policy))


def planned(id_="p", replaces=None, **policy):
    plan = Plan(
        id="plan",
        fingerprint="rows",
        settings_digest="d",
        chunk_rows=(9,),
        unsent=0,
        max_output_tokens=1,
        setting_digests={},
    )
    task = TaskRun(dag_id="d", task_id="t", run_id="r")
    return events.Planned(
        pass_id=id_,
        replaces=replaces,
        task=task,
        by=FIRST,
        plan=plan,
        settings=settings(**policy),
        tariff=PriceList(),
        wire="",
        deadline=DEADLINE,
    )


def part(id_="a", live=False, canary=False):
    return events.Part(id=id_, round=1, live=live, canary=canary, requests=3, bytes=3, tokens=3, max_cost_usd=1.0)


def opened(*parts, number=1):
    return events.RoundOpened(pass_id="p", number=number, parts=parts)


def stopped(cause):
    return events.Stopped(pass_id="p", try_id=FIRST.id, cause=cause, message="")


def state_of(*history):
    state = State()
    for event in history:
        assert state.accepts(event), event
        state.apply(events.Record(at=NOW, writer="w", event=event))
    return state


CLAIMED = events.Intended(part_id="a", number=1)
SUBMITTED = events.Submitted(part_id="a", job_id="job")
COLLECTED = events.Collected(part_id="a", segment="s", totals=events.Totals(counts={"ok": 3}), budget_usd=0.0)
FINISHED = events.Finished(pass_id="p", receipt={"counts": COUNTS})
QUOTA = events.Postponed(part_id="a", until=NOW + 5, cause="quota", reason="", void_claim=1)
FAULT = events.Postponed(part_id="a", until=NOW + 5, cause="fault", reason="")
SUPERSEDED = planned("q", replaces="p")


@pytest.mark.parametrize(
    ("history", "fingerprint", "policy", "by", "step"),
    [
        ([], "rows", {}, FIRST, Start.NEW_PLAN),
        ([planned()], "rows", {}, RETRY, Start.ATTACH),
        ([planned()], "rows", {}, CLEAR, Start.ATTACH),
        ([planned()], "edited", {}, RETRY, Start.NEW_PLAN),
        ([planned()], "rows", {"max_rounds": 9}, RETRY, Start.SAME_PLAN),
        ([planned(), stopped("deadline")], "rows", {}, RETRY, Start.SAME_PLAN),
        ([planned(), stopped("canary")], "rows", {}, RETRY, Start.REFUSE),
        ([planned(), stopped("cancelled_outside")], "edited", {}, RETRY, Start.REFUSE),
        ([planned(), stopped("cancelled_outside")], "rows", {}, CLEAR, Start.SAME_PLAN),
        ([planned(), FINISHED], "rows", {}, CLEAR, Start.SAME_PLAN),
        ([planned(retry_failed=True), FINISHED], "rows", {"retry_failed": True}, RETRY, Start.SAME_PLAN),
    ],
)
def test_how_a_try_starts(history, fingerprint, policy, by, step):
    last = state_of(*history).current if history else None
    assert decisions.start(last, fingerprint, settings(**policy), by) is step


@pytest.mark.parametrize(
    ("by", "started_after", "overtaken"),
    [(FIRST, -1, True), (FIRST, 1, False), (RETRY, -1, False), (CLEAR, -1, False)],
)
def test_a_try_gives_way_to_a_later_one_that_came_while_it_was_planning(by, started_after, overtaken):
    last = state_of(planned(), events.Attached(pass_id="p", by=RETRY, deadline=NOW)).current
    assert decisions.is_overtaken(last, by, last.attached_at + started_after) is overtaken


@pytest.mark.parametrize(
    ("history", "now", "step"),
    [
        ([], NOW, PassStep.OPEN_TURN),
        ([opened(part())], NOW, PassStep.SEND),
        ([opened(part())], DEADLINE, PassStep.GIVE_UP),
        ([opened(part()), CLAIMED, SUBMITTED, COLLECTED], NOW, PassStep.OPEN_RETRY_ROUND),
        ([opened(part()), CLAIMED, SUBMITTED, COLLECTED, opened(number=2)], NOW, PassStep.COMMIT),
        ([opened(), events.Committed(pass_id="p", turn=1)], DEADLINE, PassStep.DONE),
        ([opened(part()), stopped("killed")], NOW, PassStep.FAIL),
        ([opened(part()), CLAIMED, SUBMITTED, SUPERSEDED], NOW, PassStep.SEND),  # the earlier job comes first
    ],
)
def test_what_a_pass_does_next(history, now, step):
    assert decisions.pass_step(state_of(planned(), *history), now) is step


@pytest.mark.parametrize(
    ("live", "history", "free", "paid"),
    [
        (False, [], PartStep.NOTHING, PartStep.SUBMIT),
        (False, [CLAIMED], PartStep.NOTHING, PartStep.FIND_OR_SUBMIT),
        (False, [CLAIMED, FAULT], PartStep.NOTHING, PartStep.NOTHING),
        (False, [CLAIMED, QUOTA], PartStep.NOTHING, PartStep.NOTHING),
        (False, [CLAIMED, SUBMITTED], PartStep.POLL, PartStep.NOTHING),
        (False, [CLAIMED, SUBMITTED, COLLECTED], PartStep.NOTHING, PartStep.NOTHING),
        (False, [SUPERSEDED], PartStep.DROP, PartStep.NOTHING),
        (False, [CLAIMED, SUPERSEDED], PartStep.FIND_OR_DROP, PartStep.NOTHING),
        (False, [CLAIMED, stopped("killed")], PartStep.FIND_OR_DROP, PartStep.NOTHING),
        (False, [CLAIMED, SUBMITTED, stopped("killed")], PartStep.POLL, PartStep.NOTHING),
        (True, [], PartStep.NOTHING, PartStep.WORK),
        (True, [CLAIMED], PartStep.NOTHING, PartStep.WORK),
        (True, [SUPERSEDED], PartStep.DROP, PartStep.NOTHING),
        (True, [CLAIMED, SUPERSEDED], PartStep.CLOSE, PartStep.NOTHING),
    ],
)
def test_what_a_part_does_next(live, history, free, paid):
    state = state_of(planned(), opened(part(live=live)), *history)
    assert decisions.free_step(state, state.parts["a"], NOW) is free
    assert decisions.paid_step(state, state.parts["a"], NOW) is paid


@pytest.mark.parametrize(
    ("first", "policy", "history", "step", "until"),
    [
        (part(), {}, [CLAIMED, SUBMITTED], PartStep.SUBMIT, 0.0),
        (part(), {"max_active_jobs": 1}, [CLAIMED, SUBMITTED], PartStep.NOTHING, DEADLINE),
        (part(), {}, [CLAIMED, QUOTA], PartStep.NOTHING, NOW + 5),
        (part(live=True, canary=True), {}, [], PartStep.NOTHING, 0.0),
    ],
)
def test_what_holds_back_a_second_job(first, policy, history, step, until):
    state = state_of(planned(**policy), opened(first, part("b")), *history)
    assert decisions.paid_step(state, state.parts["b"], NOW) is step
    assert decisions.wait(state, NOW).until == until
