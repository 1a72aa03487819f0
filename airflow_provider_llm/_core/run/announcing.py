"""Tells the log what a round is about to do, and why stored answers did not serve."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import msgspec

from airflow_provider_llm._core.answers.lookup import Lookup
from airflow_provider_llm._core.contract.backend import Limits
from airflow_provider_llm._core.contract.prices import dollars, total
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.ledger.events import Planned
from airflow_provider_llm._core.ledger.state import Pass
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.storage.locations import Location

log = logging.getLogger(__name__)

_LAST_SETTINGS = "last-settings.json"


def scope_of(planned: Planned) -> str:
    """As reuse_scope would name it."""
    return planned.settings.policy.reuse_scope or f"{planned.task.dag_id}/{planned.task.task_id}"


def remember_settings(space: Workspace, planned: Planned) -> None:
    content = {"format_version": 2, "digests": planned.plan.setting_digests, "shelf": planned.plan.settings_digest}
    content["scope"] = scope_of(planned)
    if not space.is_variant:
        (space.scope(planned) / _LAST_SETTINGS).write(msgspec.json.encode(content))


def changed_settings(space: Workspace, planned: Planned) -> tuple[str, ...]:
    """The settings that differ from the last run in this scope. Only ever used to explain."""
    if space.is_variant:
        return ()
    data = (space.scope(planned) / _LAST_SETTINGS).read() or (space.old_folder(planned).scope / _LAST_SETTINGS).read()
    try:
        before = msgspec.json.decode(data or b"")["digests"]
    except (msgspec.DecodeError, KeyError, TypeError):
        return ()
    return tuple(name for name, value in planned.plan.setting_digests.items() if before.get(name) != value)


def last_shelf(space: Workspace, planned: Planned) -> str | None:
    """The settings digest of the last run in this scope. Format version 1 did not note it."""
    return last_noted(space.scope(planned), "shelf")


def last_noted(scope: Location, name: str) -> str | None:
    try:
        return msgspec.json.decode((scope / _LAST_SETTINGS).read() or b"")[name]
    except (msgspec.DecodeError, KeyError, TypeError):
        return None


def warn_of_buying_again(requests: int, changed: Sequence[str]) -> None:
    if requests:
        log.warning(
            f"{counted(requests, 'of the requests to send was', 'of the requests to send were')} already answered "
            f"under other settings (changed since the last run: {', '.join(changed)}). "
            'With reuse="any", those answers are kept and only the rest is sent.'
        )


def log_lookup(planned: Planned, found: Lookup, changed: Sequence[str]) -> None:
    plan, policy = planned.plan, planned.settings.policy
    repeats = plan.rows - plan.unsent - found.pending.count - found.reused
    log.info(
        f"{counted(plan.rows, 'row')}: {counted(found.pending.count, 'request')} to send, "
        f"{counted(found.reused, 'stored answer')} reused, {counted(repeats, 'row repeats', 'rows repeat')} another, "
        f"{counted(plan.unsent, 'has', 'have')} nothing to send."
    )
    if found.reused_failures:
        failures = counted(found.reused_failures, "reused outcome is a failure", "reused outcomes are failures")
        log.info(f"{failures}. retry_failed=True buys them again.")
    if found.pending.count and not found.reused:
        if not policy.reuse:
            why = "reuse=False"
        elif changed:
            why = f"changed since the last run: {', '.join(changed)}"
        else:
            why = "none is stored for these requests" + (" within reuse_for" if policy.reuse_for else "")
        log.info(f"No answer was reused ({why}).")


def announce_round(owner: Pass, limits: Limits | None) -> None:
    opened, number = owner.rounds[-1], sum(bool(some.parts) for some in owner.rounds)
    if opened.awaited:
        awaited = counted(opened.awaited, "request is", "requests are")
        log.info(f"{awaited} being bought by other runs. This one waits for their answers.")
    if not opened.parts:
        return
    jobs = [part.requests for part in opened.parts if not part.live]
    on_demand = sum(part.requests for part in opened.parts if part.live)
    bound = total([part.max_cost_usd for part in opened.parts])
    log.info(
        f"Round {number}: {counted(sum(jobs), 'request')} "
        f"in {counted(len(jobs), 'batch job')} "
        f"and {on_demand:,} on demand. "
        + ("The price is unknown." if bound is None else f"They can cost at most {dollars(bound)}.")
    )
    leftover = sum(part.requests for part in opened.parts if part.live and not part.canary)
    if leftover and limits:
        log.warning(
            f"{counted(leftover, 'request does', 'requests do')} not make a batch job "
            f"(minimum {limits.min_records:,} records), so {'it goes' if leftover == 1 else 'they go'} "
            "to the on-demand API, with the same model and settings, at its price."
        )
