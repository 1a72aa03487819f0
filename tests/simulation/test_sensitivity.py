"""Each test puts one fault into the core, to show that the simulation would find it."""

import json
from random import Random

import pytest

from airflow_provider_llm._core.budget import shared
from airflow_provider_llm._core.budget.limits import Limit
from airflow_provider_llm._core.budget.metering import Metering
from airflow_provider_llm._core.cache.store import Cache
from airflow_provider_llm._core.job import execute, fallback
from airflow_provider_llm._core.ledger.state import State
from airflow_provider_llm._core.maintenance import retention
from airflow_provider_llm._core.maintenance.forget_runs import Traces
from airflow_provider_llm._core.parsing import packs
from airflow_provider_llm._core.planning import calls
from airflow_provider_llm._core.run import decisions, reservations, turns
from airflow_provider_llm._core.run.batch_jobs import BatchParts
from airflow_provider_llm._core.run.decisions import PartStep
from airflow_provider_llm._core.run.live_client import LiveEngine
from airflow_provider_llm._core.run.reservations import Share
from airflow_provider_llm._core.sources.files import manifests
from tests.simulation.scenario import IN_THE_OUTPUT, RunPlan, Scenario, arguments_of, draw
from tests.simulation.world import World, simulate

pytestmark = [pytest.mark.slow, pytest.mark.sweep]


def overlapping_runs_share_nothing(patch):
    patch(turns, "share_out", lambda space, pending, *others: Share(pending, 0, ()))


def lost_replies_cost_nothing(patch):
    patch(State, "doubtful_usd", lambda state, owner=None: 0.0)


def the_lost_create_of_a_run_that_gave_up_is_not_looked_for(patch):
    real = decisions.free_step

    def free_step(*facts, **more):
        step = real(*facts, **more)
        return PartStep.DROP if step is PartStep.FIND_OR_DROP else step

    patch(decisions, "free_step", free_step)


def a_deadline_abandons_the_calls_in_flight(patch):
    real = LiveEngine.run

    def run(engine, requests):
        for answered in real(engine, requests):
            yield answered
            if engine.closing:
                return

    patch(LiveEngine, "run", run)


def a_superseded_try_writes_its_output(patch):
    patch(execute, "_require_current", lambda run, pass_id: None)


def readers_trust_any_part_that_the_manifest_names(patch):
    class AnySum(str):
        __hash__ = str.__hash__

        def __ne__(self, other):
            return False

    patch(manifests, "checksum", lambda file: AnySum())


def what_killed_writers_left_on_a_cache_stays(patch):
    patch(Cache, "sweep", lambda cache: [])


def an_erasure_drops_the_whole_file(patch):
    patch(Traces, "without", lambda traces, table: table.slice(0, 0))


def a_purge_drops_answers_that_are_in_use(patch):
    patch(retention, "dropped", lambda answers, uses, wanted: (answers, uses))


def the_answers_of_a_later_step_are_not_looked_for(patch):
    patch(fallback, "rows_to_ask", lambda steps, rows, scratch: rows)


def an_invalid_answer_is_asked_for_again_unchanged(patch):
    patch(calls, "repaired", lambda request, answer, reason: request)


def a_late_job_is_given_up_without_being_cancelled(patch):
    patch(BatchParts, "withdraw", BatchParts.poll)


def any_outage_moves_the_table(patch):
    real = decisions.silence

    def silence(*facts):
        return (silent := real(*facts)) and silent.model_copy(update={"until": None})

    patch(decisions, "silence", silence)


def what_other_runs_hold_counts_as_free(patch):
    patch(Limit, "free", Limit.left)


def metered_calls_cost_nothing(patch):
    patch(Metering, "affordable", 10**6)


def a_budget_forgets_what_is_in_doubt(patch):
    patch(shared, "_cost_of_part", lambda part: (part.collected and part.collected.budget_usd) or 0.0)


def a_turn_keeps_its_hold(patch):
    patch(reservations, "release_holds", lambda space: None)


def a_pack_is_paired_by_position(patch):
    def answers_in(reply, rows, typed):
        found = [entry["answer"] for entry in json.loads(reply)["answers"]]
        return (found + [None] * rows)[:rows]

    patch(packs, "answers_in", answers_in)


NEEDS = {
    what_other_runs_hold_counts_as_free: "budget",
    metered_calls_cost_nothing: "budget",
    a_budget_forgets_what_is_in_doubt: "budget",
    a_turn_keeps_its_hold: "budget",
    a_pack_is_paired_by_position: "rows_per_request",
    the_answers_of_a_later_step_are_not_looked_for: "fallback",
    any_outage_moves_the_table: "fallback",
    a_late_job_is_given_up_without_being_cancelled: "batch_until",
}


def uses(seed, argument):
    return any(argument in run.arguments for run in World(seed).scenario.runs)


def aims_at(seed, promise):
    """To save time, a fault is looked for only with the seeds that can show it."""
    if promise in ("erasure", "answer lost"):
        return World(seed).upkeep.has_subjects
    return promise != "output" or draw(Random(seed)).weak_spot in IN_THE_OUTPUT


@pytest.mark.parametrize(
    ("put_back", "broken"),
    [
        (overlapping_runs_share_nothing, "billed twice"),
        (lost_replies_cost_nothing, "cap passed"),
        (the_lost_create_of_a_run_that_gave_up_is_not_looked_for, "billed twice"),
        (a_deadline_abandons_the_calls_in_flight, "billed twice"),
        (the_answers_of_a_later_step_are_not_looked_for, "billed twice"),
        (an_invalid_answer_is_asked_for_again_unchanged, "billed twice"),
        (a_late_job_is_given_up_without_being_cancelled, "billed twice"),
        (any_outage_moves_the_table, "needless fallback"),
        (what_other_runs_hold_counts_as_free, "budget passed"),
        (metered_calls_cost_nothing, "budget passed"),
        (a_budget_forgets_what_is_in_doubt, "spending forgotten"),
        (a_turn_keeps_its_hold, "money reserved"),
        (a_pack_is_paired_by_position, "output"),
        (a_superseded_try_writes_its_output, "output"),
        (what_killed_writers_left_on_a_cache_stays, "erasure"),
        (an_erasure_drops_the_whole_file, "answer lost"),
        (a_purge_drops_answers_that_are_in_use, "answer lost"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_simulation_finds_that(put_back, broken, monkeypatch):
    put_back(monkeypatch.setattr)
    seeds = (seed for seed in range(2_000) if aims_at(seed, broken) and uses(seed, NEEDS.get(put_back, "model")))
    found = next((seed for seed in seeds if broken in dict(simulate(seed).violations)), None)
    assert found is not None
    print(f"Found by seed {found}.")
    monkeypatch.undo()
    assert not simulate(found).violations


def test_the_simulation_finds_that_readers_trust_any_part_that_the_manifest_names(monkeypatch):
    """Written out, since an upload that lands in another run's table is too rare for the first seeds."""
    texts, arguments = [f"q{n}" for n in range(6)], arguments_of("shared", "live")
    runs = [RunPlan(f"run{n}", 20.0 * n, texts, False, 0, arguments) for n in range(2)]
    late = ("run0", "answers-000001", "fails, and lands late", 100)
    scenario = Scenario(runs, ["fails before"], 0.0, "", False, 150, [], 3, None, script=(late,))
    assert not simulate(0, scenario).violations
    readers_trust_any_part_that_the_manifest_names(monkeypatch.setattr)
    assert "no one's whole table" in dict(simulate(0, scenario).violations)["output"]
