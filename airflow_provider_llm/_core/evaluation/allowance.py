"""One max_cost_usd and one max_requests for all variants together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.evaluation import naming
from airflow_provider_llm._core.contract.prices import dollars
from airflow_provider_llm._core.contract.settings import Policy, Settings
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.job.door import Door
from airflow_provider_llm._core.ledger.events import Part, Planned, Try
from airflow_provider_llm._core.ledger.records import Ledger
from airflow_provider_llm._core.planning.plan import PlanFiles
from airflow_provider_llm._core.run import decisions
from airflow_provider_llm._core.run.budget import Outlay, outlay, why_no_cap, within
from airflow_provider_llm._core.run.loop import Run
from airflow_provider_llm._core.run.rounds import find_answers, first_parts
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import TaskRun, folder_name
from airflow_provider_llm._core.storage.tables import KEY


class Entrant(NamedTuple):
    run: Run  # not begun
    files: PlanFiles
    settings: Settings


class Forecast(NamedTuple):
    planned: Planned
    parts: list[Part]  # that no round has opened yet
    taken: Outlay  # by earlier tries


def forecasts(entrants: Mapping[str, Entrant], by: Try, scratch: Path) -> dict[str, Forecast]:
    """What each would send, where a request that several share counts once. Nothing is stored; the runs are used up."""
    under_way = {name for name, entrant in entrants.items() if _is_under_way(entrant, by)}
    claimed: dict[str, list[bytes]] = defaultdict(list)  # by shelf
    made = {}
    for name in sorted(entrants, key=lambda name: name not in under_way):
        (run, files, settings), folder = entrants[name], scratch / folder_name(name)
        folder.mkdir()
        with naming(name):
            planned, taken = run.describe(files.plan, settings, by), outlay([run.space.state])
            run.space.ledger.suppose(planned)
            found, _ = find_answers(run.space, run.current, files, folder)
            others = claimed[files.plan.settings_digest]
            pending = found.pending.without(pa.array(others if settings.policy.reuse else [], KEY), folder)
            others += [key for block in pending.blocks(["key"]) for key in block["key"].to_pylist()]
            if name in under_way:
                made[name] = Forecast(planned, [], taken)
            else:
                whole_table = not found.reused and pending.count == found.pending.count
                parts = first_parts(run.space, planned, pending, folder, whole_table=whole_table).parts
                made[name] = Forecast(planned, parts, outlay([run.space.state]))
    return {name: made[name] for name in entrants}


def _is_under_way(entrant: Entrant, by: Try) -> bool:
    state = entrant.run.space.state
    if not state.passes:
        return False
    attaches = decisions.start(state.current, entrant.files.plan.fingerprint, entrant.settings, by)
    has_parts = any(turn.parts for turn in state.current.turns)
    return bool(state.open_parts) or (attaches is decisions.Start.ATTACH and has_parts)


def refusal(made: Mapping[str, Forecast], policy: Policy, dropped_usd: float) -> str | None:
    """Why the variants together would break a limit. `dropped_usd` went to variants of earlier tries."""
    parts = [part for forecast in made.values() for part in forecast.parts]
    if not parts:
        return None
    requests = sum(part.requests for part in parts) + sum(forecast.taken.requests for forecast in made.values())
    if policy.max_requests is not None and requests > policy.max_requests:
        return (
            f"The variants together would send {counted(requests, 'request')}: "
            f"more than max_requests={policy.max_requests}. "
            f"If that is intended, raise max_requests to {requests}."
        )
    if policy.max_cost_usd is None:
        return None
    for name, forecast in made.items():
        if reason := why_no_cap(forecast.planned, forecast.parts):
            return f"Variant {name!r}: {reason}"
    bound = sum(part.max_cost_usd or 0.0 for part in parts)
    spent = dropped_usd + sum(forecast.taken.usd for forecast in made.values())
    if within(spent + bound, policy.max_cost_usd):
        return None
    earlier = f", after the {dollars(spent)} of earlier tries" if spent else ""
    return (
        f"The variants together could cost {dollars(bound)}{earlier}: more than max_cost_usd={policy.max_cost_usd:g}. "
        "Raise max_cost_usd, or lower sample or max_tokens."
    )


def share_limits(runs: Mapping[str, Run], dropped_usd: float) -> None:
    """From here on, each round of each variant must fit beside what the others have taken."""
    for run in runs.values():
        others = [other.space.ledger for other in runs.values() if other is not run]

        def elsewhere(others: Sequence[Ledger] = others) -> Outlay:
            taken = outlay([ledger.refresh() for ledger in others])
            return taken._replace(usd=taken.usd + dropped_usd)

        run.space.elsewhere = elsewhere


def enrol(door: Door, tasks: Sequence[TaskRun]) -> None:
    """A task's budget outlasts a change of its variants, so it keeps a list of their runs."""
    if roster := _roster(door):
        for task in tasks:
            (roster / f"{folder_name(task.run_id)}.json").create(task.model_dump_json().encode())


def spent_by_dropped(door: Door, tasks: Sequence[TaskRun]) -> float:
    roster = _roster(door)
    files = [file for file in roster.files() if file.name.endswith(".json")] if roster else []
    try:
        enrolled = {TaskRun.model_validate_json(data) for file in files if (data := file.read())}
    except ValueError:
        raise InputError(f"A file in {roster} is damaged. Delete it, and its variant's spend is not counted.") from None
    return outlay([Ledger(task.folder(door.work_dir), door.clock.now).state for task in enrolled - set(tasks)]).usd


def _roster(door: Door) -> Location | None:
    task = None if door.repeats else door.task_run(None)
    return task.folder(door.work_dir) / "variants" if task else None
