"""Histories that once went wrong, written out so that they depend on no seed's numbering."""

from dataclasses import replace
from datetime import timedelta

import pytest

from tests.simulation.money import ABANDONED, STALLED
from tests.simulation.scenario import CHECKED, SMALL, RunPlan, Scenario, arguments_of, fallback_of
from tests.simulation.service import Habits
from tests.simulation.world import simulate

TEXTS = [f"q{n}" for n in range(6)]


def run(number, starts_at=0.0, mode="live", twins=(), **changes):
    return RunPlan(f"run{number}", starts_at, TEXTS, False, 0, arguments_of(f"run{number}", mode) | changes, twins)


def play(runs, *script, deeds=(), drifts=(), **habits):
    """`deeds` are (when, what is done to the world), and `drifts` how far ahead each run's machines are."""
    calm = Scenario(runs, ["fails before"], 0.0, "", False, 150, [], 100, None)
    worlds = []

    def direct(world):
        worlds.append(world)
        world.drifts = dict(drifts)
        for when, deed in deeds:
            world.scheduler.after(when, lambda deed=deed: deed(world))

    verdict = simulate(0, replace(calm, script=script, habits=Habits(**habits), reruns=bool(habits)), direct)
    assert verdict.violations == []
    assert sum("FAULT" in line for line in verdict.history) >= len(script)
    assert all(task.state == "success" for task in worlds[0].tasks.values())
    return worlds[0], verdict


def purge(world):
    world.upkeep.purge(world.process("purge"), 0)


def clear(world):
    world.tasks["run0"].clear()


def lose_touch(world):
    world.tasks["run0"].lose_touch()


def bought(world):
    return sorted(charge.prompt for charge in world.charges)


@pytest.mark.parametrize("ahead", [15, -15, 600, -600, 86_400])
def test_a_healthy_run_is_left_alone_whatever_the_others_clock_says(ahead):
    slow = ("run0", "ask q0", "stalls after", 40)
    world, _ = play([run(0), run(1, 2)], slow, drifts={"run1": ahead})
    assert bought(world) == TEXTS


@pytest.mark.parametrize("ahead", [0, 600, -600])
def test_a_dead_worker_is_taken_over_in_seconds_whatever_its_clock_said(ahead):
    world, _ = play([run(0), run(1, 2)], ("run0", "ask q0", "kills before", 0), drifts={"run0": ahead})
    assert bought(world) == TEXTS
    assert max(charge.at for charge in world.charges) < 45


def test_a_create_that_is_on_its_way_is_waited_for_by_a_clock_that_is_ahead():
    late = ("run0", "create job", "stalls before", 25)
    world, _ = play([run(0, mode="batch"), run(1, 5, "batch")], late, drifts={"run1": 600})
    assert (len(world.service.jobs), bought(world)) == (1, TEXTS)
    assert world.service.jobs[0].trip.process.task.name == "run0"


def test_a_purge_whose_clock_is_ahead_keeps_what_is_young():
    def purge_older(world):
        world.upkeep.purge(world.process("purge"), 300)

    world, _ = play([run(0)], deeds=[(60, purge_older), (80, clear)], drifts={"purge": 600})
    assert bought(world) == TEXTS


def test_a_purge_that_is_slow_to_open_the_work_dir_keeps_what_was_bought_since_it_began():
    slow = ("purge", "read work/format.json", "stalls before", 90)
    world, _ = play([run(0, 5)], slow, deeds=[(1, purge), (150, clear)])
    assert bought(world) == TEXTS


@pytest.mark.parametrize("cleared_at", [50, 120], ids=["beside a new ledger", "in an empty folder"])
def test_a_worker_that_slept_through_a_purge_adds_nothing_to_the_ledger(cleared_at):
    """Seed 50135 of release b5572c2."""
    asleep = ("run0", "clean_up", "stalls before", 90)
    world, _ = play(
        [run(0, mode="batch", deadline=3)], asleep, deeds=[(35, lose_touch), (40, purge), (cleared_at, clear)]
    )
    assert world.storage.purges_of("run0")


@pytest.mark.parametrize("record", [1, 4])
def test_a_purge_that_slept_deletes_nothing_from_a_later_ledger(record):
    """Seed 2224 of release b5572c2."""
    asleep = ("purge", f"delete work/runs/dag/task/run0/ledger/{record:06}", "fails, and lands late", 70)
    world, _ = play([run(0)], asleep, deeds=[(40, purge), (50, purge), (60, clear), (130, clear)])
    assert len({purger for _, purger in world.storage.purges_of("run0")}) == 2


def test_a_try_that_slept_through_a_later_try_and_its_purge_writes_no_older_table():
    def edit(world):
        lose_touch(world)
        world.tasks["run0"].edit(TEXTS[1:])

    world, _ = play([run(0)], ("run0", ".draft", "stalls before", 90), deeds=[(2, edit), (60, purge)])
    assert world.storage.purges_of("run0")


def test_a_worker_whose_heartbeats_are_refused_past_its_lease_loses_only_what_it_has_in_hand():
    """Seed 3420 of release b5572c2. Nobody can tell such a worker from a dead one."""
    script = ("run0", "ask q0", "stalls after", 45), ("run0", "checkpoint", "fails for a while", 35)
    world, verdict = play([run(0, concurrency=2), run(1, 2)], *script)
    assert set(verdict.excuses) == {("billed twice", STALLED)}
    refused_at = next(charge.trip.process for charge in world.charges).failed_writes[0]
    assert not [c for c in world.charges if c.trip.process.task.name == "run0" and c.trip.sent_at > refused_at]


def test_a_worker_that_cannot_read_its_ledger_keeps_hold_of_its_calls_in_flight():
    unread = ("run0", "read work/runs/dag/task/run0/ledger/000004", "fails before", 0)
    world, _ = play([run(0), run(1, 2)], ("run0", "ask q0", "stalls after", 40), unread)
    assert bought(world) == TEXTS


def test_a_worker_that_was_paused_sends_none_of_the_calls_that_it_had_queued():
    world, _ = play([run(0, concurrency=4), run(1, 2)], ("run0", "ask q0", "freezes its worker", 60))
    assert [charge.prompt for charge in world.charges if charge.trip.process.task.name == "run0"] == ["q0"]


@pytest.mark.parametrize("other", [{}, {"max_requests": 100}])
def test_separate_calls_that_do_the_same_work_all_finish_and_buy_once(other):
    world, _ = play([run(0, twins=((0.15, other), (2, {})))])
    assert (bought(world), len(world.outputs.successes)) == (TEXTS, 3)


def test_a_409_and_a_delete_that_fails_in_silence_are_made_good():
    script = ("run0", "round_opened", "misleads", 0), ("run0", "delete work/runs/dag/task/run0/plans", "misleads", 0)
    world, verdict = play([run(0)], *script)
    assert not [path for path in world.storage.files if "/plans/" in path]
    assert not [line for line in verdict.history if "fails" in line]


def test_a_worker_that_is_killed_before_a_repair_leaves_it_to_the_next_try():
    plan = replace(run(0, mode="batch", output_type=CHECKED), retries=1)
    world, verdict = play([plan], ("run0", "clean_up", "kills after", 0), flaws={"q1": "wrong once"})
    assert (bought(world), verdict.excuses) == (sorted([*TEXTS, "q1"]), {})
    assert world.charges[-1].answer in world.outputs.answers_of(world.tasks["run0"])


@pytest.mark.parametrize(("flaw", "repairs"), [("wrong once", len(TEXTS)), ("always wrong", 2 * SMALL["FEW"])])
def test_repair_is_tried_on_a_few_rows_and_the_next_night_buys_nothing(flaw, repairs):
    world, _ = play([run(0, output_type=CHECKED, max_failed_fraction=1)], flaws=dict.fromkeys(TEXTS, flaw))
    assert len(world.charges) == len(TEXTS) + repairs


@pytest.mark.parametrize("mode", ["live", "batch"])
@pytest.mark.parametrize(("down_for", "moved"), [(30, ["q1"]), (400, TEXTS)])
def test_only_a_long_outage_moves_the_table_and_the_next_night_buys_nothing(mode, down_for, moved):
    world, _ = play([run(0, mode=mode, fallback=[fallback_of(mode)])], flaws={"q1": "refused"}, down=(0, down_for))
    assert sorted(charge.prompt for charge in world.charges if charge.service is not world.service) == moved
    assert bought(world) == sorted(TEXTS + ["q1"] * (moved != TEXTS))


@pytest.mark.parametrize(("deaf", "twice"), [(0, 0), (1, 3)])
def test_a_job_that_never_ends_is_paid_for_twice_only_if_it_will_not_stop(deaf, twice):
    late = run(0, mode="batch", batch_until=timedelta(seconds=70))
    world, verdict = play([late], stuck=1, stuck_at=(0.5,), deaf=deaf)
    assert (len(world.charges), verdict.excuses["billed twice", ABANDONED]) == (len(TEXTS) + twice, twice)


@pytest.mark.parametrize("trouble", [("kills before", 0), ("stalls before", 60)], ids=["dead", "slow"])
def test_a_late_run_takes_over_a_job_that_another_run_has_not_made_yet(trouble):
    late = run(1, 3, "batch", batch_until=timedelta(seconds=2))
    world, _ = play([run(0, mode="batch"), late], ("run0", "stage", *trouble))
    assert (bought(world), world.service.jobs) == (TEXTS, [])
    assert max(charge.at for charge in world.charges) < 40
