"""Finds the money for a round: under max_cost_usd, and from a shared budget, in which it leaves a hold."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.budget.bounds import why_no_cap
from airflow_provider_llm._core.budget.expected import expected_in_run
from airflow_provider_llm._core.budget.limits import (
    PROBE_REQUESTS,
    Limit,
    Need,
    allowance,
    spend_of,
    too_dear,
    waves_in_words,
    within,
)
from airflow_provider_llm._core.budget.shared import Balance, BudgetFolder, Hold, rest_of
from airflow_provider_llm._core.cache.files import SEGMENT
from airflow_provider_llm._core.cache.lookup import segments_of
from airflow_provider_llm._core.cache.store import Cache
from airflow_provider_llm._core.contract.backend import Limits
from airflow_provider_llm._core.contract.errors import InputError, RecordError
from airflow_provider_llm._core.contract.results import PREDICTED
from airflow_provider_llm._core.contract.words import counted, dollars
from airflow_provider_llm._core.ledger.events import Part, Planned, Wave
from airflow_provider_llm._core.run.earlier_caches import earlier_caches, last_noted
from airflow_provider_llm._core.run.partition import PartCutter
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._core.storage.tables import MissingFile

log = logging.getLogger(__name__)

# Cuts a round's requests into parts, anew at each call. With no limits, they all go on demand.
Cut = Callable[[Limits | None], PartCutter]


class Funded(NamedTuple):
    cutter: PartCutter  # with the parts that may be sent now
    rest: Sequence[Part] = ()
    wave: Wave | None = None
    hold: str | None = None
    news: str = ""  # for the log
    expected_usd: float = 0.0  # to keep reserved


def fund(space: Workspace, cutter: PartCutter, jobs: Limits | None, cut: Cut) -> Funded:
    """`cutter` has the whole round. Raises InputError if it does not fit, and waiting for others would not help."""
    state, recent = space.state, cache(partial(recent_answers, space, cutter.planned))
    current, budget = state.current, state.current.policy.budget
    if not (cutter.parts and current.policy.cap_name):
        return Funded(cutter)
    if reason := why_no_cap(current.planned, cutter.parts):
        raise InputError(reason)
    if not budget:
        return wave_of(space, cutter, jobs, cut, limits_of(space), recent)
    turn = current.open_turn
    folder, new = BudgetFolder.of(budget, space.work_dir), new_id()
    decided: list[Funded] = []

    def reserve(balance: Balance) -> Balance:
        if any(hold.id == new for hold in balance.holds):
            return balance  # it did count, after a long stall
        balance, now = balance.settled(state), space.clock.now()
        own, paid = balance.in_use(turn)
        funded = wave_of(space, cutter, jobs, cut, limits_of(space, balance), recent)
        hold = Hold(
            id=own.id if own else new,
            task=space.task,
            pass_id=current.id,
            turn=len(current.turns) + (not turn),
            at=now,
            since=state.passes[0].started_at,
            period=balance.period_at(now),
            round=len(current.rounds) + 1,
            bound_usd=sum(part.max_cost_usd or 0.0 for part in funded.cutter.parts) + paid,
            expected_usd=funded.expected_usd + (rest_of(turn) if turn else 0.0),
        )
        decided.append(funded._replace(hold=hold.id if funded.cutter.parts else None))
        if funded.cutter.parts:
            return balance.holding(hold).but(usd=budget.usd)
        # A run that has begun keeps its expected cost, or newcomers could take all that comes free.
        return balance.holding(hold.model_copy(update={"id": new, "round": 0, "bound_usd": 0.0})) if turn else balance

    folder.update(reserve)
    return decided[-1]


def limits_of(space: Workspace, balance: Balance | None = None) -> list[Limit]:
    policy, spend, limits = space.state.current.policy, spend_of([space.state]).plus(space.elsewhere()), []
    if policy.max_cost_usd is not None:
        limits.append(Limit(policy.max_cost_usd, spend.usd, spend.open_usd))
    if policy.budget:
        balance = balance or BudgetFolder.of(policy.budget, space.work_dir).read().settled(space.state)
        limits.append(balance.limit(policy.budget, space.state, space.clock.now()))
    return limits


def wave_of(
    space: Workspace,
    whole: PartCutter,
    jobs: Limits | None,
    cut: Cut,
    limits: Sequence[Limit],
    recent: Callable[[], pa.Table],
) -> Funded:
    """Nothing is stored, and `whole` stays as it is."""
    planned = whole.planned
    tightest = min(limits, key=lambda limit: limit.left)
    fits = within(sum(part.max_cost_usd or 0.0 for part in whole.parts), min(limit.free for limit in limits))
    if fits and not space.later:
        return Funded(whole)
    may_leave_jobs = jobs is not None and planned.settings.policy.mode == "auto"
    if may_leave_jobs and not within(whole.least_usd(whole.parts[0], jobs), tightest.left):
        with suppress(InputError):  # a refusal then quotes the price of jobs
            return wave_of(space, cut(None), None, cut, limits, recent)
    need = need_of(space, whole, jobs, recent)
    allowed, expected_usd = allowance(planned, need, limits), need.expected_usd + need.later_usd
    if fits and not (allowed.is_probe or allowed.awaited_usd):
        return Funded(whole, expected_usd=expected_usd)
    cutter = PartCutter(planned, whole.scratch, list(whole.parts))
    if allowed.is_probe and may_leave_jobs:
        calls = cut(None)  # which answer sooner, but cost more than a job
        cutter = calls if within(calls.least_usd(calls.parts[0], None), allowed.usd) else cutter
    wave = Wave(requests=need.requests, expected_usd=need.expected_usd, awaited_usd=allowed.awaited_usd)
    if allowed.awaited_usd:
        holder = min(limits, key=lambda limit: limit.free).name
        whose = f"in the budget {holder!r} that other runs have" if holder else "that the task's other jobs have"
        news = f"Waiting for {dollars(allowed.awaited_usd)} {whose} reserved."
        return Funded(PartCutter(planned, whole.scratch), whole.parts, wave, news=news, expected_usd=expected_usd)
    rest = cutter.fit(allowed.usd, jobs, PROBE_REQUESTS if allowed.is_probe else None)
    if not cutter.parts:
        raise too_dear(planned, need, tightest)
    if not allowed.is_probe:
        return Funded(cutter, rest, wave, news=waves_in_words(planned, need, allowed.usd), expected_usd=expected_usd)
    few = counted(sum(part.requests for part in cutter.parts), "request")
    news = f"By a guess at the answers' length, the run would cost {dollars(expected_usd)}, which does not fit."
    return Funded(cutter, rest, wave.model_copy(update={"expected_usd": 0.0}), news=f"{news} {few} find out.")


def need_of(space: Workspace, whole: PartCutter, jobs: Limits | None, recent: Callable[[], pa.Table]) -> Need:
    state, settings = space.state, whole.planned.plan.settings_digest
    has_tried = any(state.collected(owner) for owner in state.passes if owner.planned.plan.settings_digest == settings)
    expected = expected_in_run(state, whole.parts, recent)
    need = Need(whole.parts, expected, whole.least_usd(whole.parts[0], jobs), has_begun=has_tried)
    if not space.later or state.current.open_turn:  # a retry round that fits is never left out for their sake
        return need
    later, least = (space.later(state.sent + need.requests, tokens) for tokens in (expected.answer_tokens, 0))
    return need._replace(later_usd=later, later_guessed_usd=(later - least) * expected.is_guess)


def recent_answers(space: Workspace, planned: Planned) -> pa.Table:
    """Those of today's settings. With none, those of the last settings that gave the same kind of answer."""
    if len(found := _latest_of(space.cache(planned))):
        return found
    with suppress(RecordError):  # a guess will do
        last, (others, _) = last_noted(space.scope(planned), "shelf"), earlier_caches(space, planned)
        for other in sorted(others, key=lambda other: other.folder.name != last):
            if len(found := _latest_of(other)):
                break
    return found


def _latest_of(cache: Cache) -> pa.Table:
    columns = ["status", "input_tokens", "output_tokens"]
    found = SEGMENT.empty_table().select(columns)
    for segment in reversed(segments_of(cache, cache.catalog.read())[-20:]):
        if len(found) < 5_000:
            with suppress(MissingFile):  # merged meanwhile
                found = pa.concat_tables(
                    [found, segment.read(columns).filter(pc.field("status") != PREDICTED)[-5_000:]]
                )
    return found
