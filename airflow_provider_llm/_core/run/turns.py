"""Decides what a turn sends: all that has no stored outcome, and that no other run is buying."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.budget.limits import too_many
from airflow_provider_llm._core.cache.catalog import Catalog, Reservation
from airflow_provider_llm._core.cache.files import Segment
from airflow_provider_llm._core.cache.lookup import (
    Lookup,
    Pending,
    Visibility,
    look_up,
    segments_of,
    tags_of,
)
from airflow_provider_llm._core.contract.backend import BatchBackend, Limits
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.prices import total
from airflow_provider_llm._core.contract.words import counted, dollars
from airflow_provider_llm._core.ledger.events import Found, Planned, Prediction, RoundOpened
from airflow_provider_llm._core.ledger.state import Pass
from airflow_provider_llm._core.parsing.judge import Judge
from airflow_provider_llm._core.planning.plan import VERSION_OF, PlanFiles
from airflow_provider_llm._core.run.decisions import is_late
from airflow_provider_llm._core.run.earlier_caches import (
    LAST_SETTINGS,
    count_earlier_answers,
    last_noted,
    record_uses,
    with_earlier_answers,
)
from airflow_provider_llm._core.run.funding import Cut, Funded, fund
from airflow_provider_llm._core.run.partition import PartCutter
from airflow_provider_llm._core.run.reservations import (
    Share,
    awaited_reservations,
    release_holds,
    reserve,
    saved_by,
    share_out,
)
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._core.storage.scratch import scratch_folder
from airflow_provider_llm._core.storage.tables import MissingFile

log = logging.getLogger(__name__)

SMALL_LEVEL = 100  # requests
_EARLIER = ".borrowed.parquet"


class _Stored(NamedTuple):
    lookup: Lookup
    earlier_answers: Path | None  # those that other settings gave
    catalog: Catalog


@dataclass(frozen=True)
class TurnPlan:
    """Where a turn gets each answer: from the cache, from a classifier, from another run or from the service."""

    pass_id: str
    number: int
    round: int
    stored: _Stored
    choice: Choice
    wanted: int  # the pending requests that the classifier leaves
    share: Share
    reserved: bool
    changed: tuple[str, ...]  # settings

    @property
    def is_whole_table(self) -> bool:
        found = self.stored.lookup
        return self.number == 1 and not found.reused and not self.share.awaited and self.wanted == found.pending.count

    def files(self) -> dict[str, tuple[str, Path]]:
        """By the record's field. The run keeps its own copy of what it reuses, so that no purge takes that away."""
        found = self.stored.lookup
        files = {
            "reused_file": (f"reused/{new_id()}.parquet", found.reused_file if found.reused else None),
            "awaited_file": (f"parts/{new_id()}.awaited.parquet", self.share.awaited_keys),
            "borrowed_file": (f"reused/{new_id()}{_EARLIER}", self.stored.earlier_answers),
            "predicted_file": (f"bought/{new_id()}.predicted.parquet", self.choice.predictions),
        }
        return {field: (name, file) for field, (name, file) in files.items() if file}

    def refused(self, reason: str) -> RoundOpened:
        return self._record(parts=(), cut_short=True, refusal=reason)

    def opened(self, funded: Funded, **stored: Any) -> RoundOpened:
        others = {"awaited": self.share.awaited, "holders": self.share.holders}
        prediction = {"partial": not self.choice.is_last or bool(funded.rest), "prediction": self.choice.report}
        return self._record(changed=self.changed, wave=funded.wave, hold=funded.hold, **others, **prediction, **stored)

    def _record(self, **facts: Any) -> RoundOpened:
        lookup, pending = self.stored.lookup, self.stored.lookup.pending.count
        found = Found(
            stored=lookup.reused, failures=lookup.reused_failures, pending=pending, withheld=pending - self.wanted
        )
        return RoundOpened(
            pass_id=self.pass_id, number=self.round, turn=self.number, reserved=self.reserved, found=found, **facts
        )


def open_turn(space: Workspace, current: Pass, is_awaited: Callable[[Reservation], bool]) -> None:
    """Reuse what is stored, leave to other runs what they are buying, and cut the rest into parts."""
    planned = current.planned
    with scratch_folder() as scratch:
        turn = _plan_turn(space, current, is_awaited, scratch)
        try:
            funded = _parts_within_limits(space, current, turn, scratch)
        except InputError as error:
            space.ledger.append(turn.refused(str(error)))
            raise
        if turn.stored.earlier_answers:
            record_uses(space, current, turn.stored.earlier_answers, scratch)
        names = {}
        for field, (name, file) in turn.files().items():
            (space.folder / name).upload(file)
            names[field] = name
        opened = turn.opened(funded, parts=space.store_parts(funded.cutter), **names)
    if not space.ledger.append(opened):
        release_holds(space, funded.hold)
    else:
        if opened.turn == 1:
            remember_settings(space, planned)
            log_lookup(current, turn.stored.lookup, turn.changed)
        if funded.news:
            log.info(funded.news)
        announce_round(current, job_limits(space, planned))


def _plan_turn(space: Workspace, current: Pass, is_awaited: Callable[[Reservation], bool], scratch: Path) -> TurnPlan:
    files, number, round_ = space.plan_files(current), len(current.turns) + 1, len(current.rounds) + 1
    stored = find_stored(space, current, files, scratch)
    choice = _choose(space, current, files, stored.lookup, scratch)
    reserved = wanted = choice.among(stored.lookup.pending, scratch)
    share = Share(wanted, 0, ())
    if reserved.count:
        catalog, earlier = reserve(space, current, number, reserved, stored.catalog, scratch)
        if catalog.answers != stored.catalog.answers and current.policy.reuse:  # a holder let go between the two
            stored = find_stored(space, current, files, scratch)
            wanted = choice.among(stored.lookup.pending, scratch)
        share = share_out(
            space, wanted, reserved, list(filter(is_awaited, earlier)) if current.policy.reuse else [], scratch
        )
    changed = changed_settings(space, current.planned) if stored.lookup.pending.count and number == 1 else ()
    warn_of_buying_again(space, files, stored.lookup, changed, scratch)
    return TurnPlan(current.id, number, round_, stored, choice, wanted.count, share, bool(reserved.count), changed)


def find_stored(
    space: Workspace, current: Pass, files: PlanFiles, scratch: Path, visibility: Visibility | None = None
) -> _Stored:
    found, catalog = find_answers(space, current, files, scratch, visibility)
    return _Stored(*with_earlier_answers(space, files, found, scratch), catalog)


def _parts_within_limits(space: Workspace, current: Pass, turn: TurnPlan, scratch: Path) -> Funded:
    planned = current.planned
    cutter = first_parts(space, planned, turn.share.ours, scratch, whole_table=turn.is_whole_table)
    try:
        if problem := too_many(space.state, cutter.parts, space.elsewhere(), turn.changed):
            raise InputError(problem)
        return fund(space, cutter, job_limits(space, planned), cut_for(space, turn.share.ours, scratch))
    except InputError as error:
        has_sent = space.state.collected(current) or planned.settings.follows or planned.settings.is_upper_level
        raise InputError(f"Nothing {'more ' * bool(has_sent)}was sent. {error}") from None


def cut_for(space: Workspace, pending: Pending, scratch: Path) -> Cut:
    def cut(limits: Limits | None) -> PartCutter:
        current = space.state.current
        cutter, canary = space.cutter(scratch), 0 if space.state.collected(current) else current.policy.canary_rows
        if current.planned.settings.is_upper_level and current.policy.mode == "auto" and pending.count <= SMALL_LEVEL:
            limits = None
        cutter.cut(pending, limits, canary=canary, pack=current.policy.rows_per_request)
        return cutter

    return cut


def _choose(space: Workspace, current: Pass, files: PlanFiles, found: Lookup, scratch: Path) -> Choice:
    if not current.policy.predicts:
        return Choice()
    from airflow_provider_llm._core.run.prediction import Predictor  # it needs an extra

    def never_predicted() -> Pending:
        visibility = replace(Visibility.of(space.state, is_judged=space.is_judged), min_agreement=0.0)
        return find_stored(space, current, files, scratch, visibility).lookup.pending

    return Predictor(space, files, scratch).choose(found, never_predicted)


def first_parts(
    space: Workspace, planned: Planned, pending: Pending, scratch: Path, *, whole_table: bool
) -> PartCutter:
    """A turn's first round, worked out in scratch space. Nothing is stored or sent."""
    policy, limits = planned.settings.policy, job_limits(space, planned)
    parts = (cutter := cut_for(space, pending, scratch)(limits)).parts
    if not all(part.live for part in parts):
        space.backends.batch(planned.settings.target, planned.settings.generation).check_batch()
    if limits and policy.mode == "batch" and pending.count and not planned.settings.is_upper_level:
        rows = pending.count if whole_table else planned.plan.rows - planned.plan.unsent
        calls = sum(part.calls for part in parts)
        too_small = -(-rows // policy.rows_per_request) < limits.min_records
        if too_small or (whole_table and not policy.canary_rows and any(part.live for part in parts)):
            raise InputError(
                f"{counted(calls, 'request')} cannot be sent in jobs of {limits.min_records:,} to "
                f"{limits.max_records:,} records (the minimum and maximum) and at most {limits.max_bytes:,} bytes. "
                'Nothing was sent. With mode="auto", what does not fill a job goes on demand.'
            )
    return cutter


def find_answers(
    space: Workspace, current: Pass, files: PlanFiles, scratch: Path, visibility: Visibility | None = None
) -> tuple[Lookup, Catalog]:
    """What is stored for the requests that the pass still lacks, and the catalog that it was found in."""
    planned, cache = current.planned, space.cache(current.planned)
    judge, visibility = (
        Judge(space.required_type(planned), files),
        visibility or Visibility.of(space.state, is_judged=space.is_judged),
    )
    earlier = [p for p in space.state.passes[:-1] if p.planned.plan.settings_digest == planned.plan.settings_digest]
    own = [
        Segment(file)
        for p in earlier
        if not p.compacted
        for file in space.answer_files(p)
        # What other settings gave is looked up again, so that only a pass with reuse="any" gets it.
        if file.is_within(space.folder) and not file.name.endswith(_EARLIER)
    ]
    while True:
        catalog = cache.catalog.read()
        tags = tags_of(files) if any(file.indexed for file in catalog.answers) else None
        saved = [file for held in awaited_reservations(current, catalog) for file in saved_by(held, space.work_dir)]
        shared = [*segments_of(cache, catalog, tags), *map(Segment, saved)]
        try:
            found = look_up(
                files,
                visibility,
                judge,
                settled=_settled(space, current),
                own=own,
                shared=shared,
                scratch=scratch,
            )
        except MissingFile as error:
            if error.file.is_within(cache.folder):
                cache.drop_if_deleted(error.file)
            elif error.file in saved:
                continue  # merged, or committed
            elif error.file in [segment.file for segment in own]:
                own = [segment for segment in own if segment.file != error.file]  # its answers are in the cache too
            else:
                raise
        else:
            return found, catalog


def _settled(space: Workspace, current: Pass) -> Iterator[pa.Table]:
    for turn in current.turns:
        for file in space.turn_files(turn):
            for block in Segment(file).blocks(["key", "row", "retry"]):
                # What the turn bought and would have sent again, had it been left to finish.
                open_still = pc.and_(pc.and_(block["retry"], block["row"].is_valid()), turn.cut_short)
                yield block.filter(pc.invert(open_still))


def job_limits(space: Workspace, planned: Planned) -> Limits | None:
    backend = space.backends.get(planned.settings.target, planned.settings.generation)
    makes_jobs = planned.settings.policy.makes_jobs and not is_late(planned, space.clock.now())
    return backend.limits if isinstance(backend, BatchBackend) and makes_jobs else None


@dataclass(frozen=True)
class Choice:
    withheld: pa.Array | None = None  # keys
    is_last: bool = True
    predictions: Path | None = None  # a segment, with an outcome for each pending request
    report: Prediction | None = None

    def among(self, pending: Pending, scratch: Path) -> Pending:
        return pending if self.withheld is None else pending.without(self.withheld, scratch)


def scope_of(planned: Planned) -> str:
    """As reuse_scope would name it."""
    return planned.settings.policy.reuse_scope or f"{planned.task.dag_id}/{planned.task.task_id}"


def remember_settings(space: Workspace, planned: Planned) -> None:
    content = {"format_version": 2, "digests": _settings_of(planned), "shelf": planned.plan.settings_digest}
    content["scope"] = scope_of(planned)
    if not (space.is_variant or planned.settings.follows):
        (space.scope(planned) / LAST_SETTINGS).write(msgspec.json.encode(content))


def changed_settings(space: Workspace, planned: Planned) -> tuple[str, ...]:
    """The settings that differ from the last run in this scope. Only ever used to explain."""
    if space.is_variant or planned.settings.follows or (before := last_noted(space.scope(planned), "digests")) is None:
        return ()
    now = _settings_of(planned)
    names = (name for name in now | before if not name.startswith(VERSION_OF) or (name in now and name in before))
    return tuple(name for name in names if before.get(name) != now.get(name))


def _settings_of(planned: Planned) -> dict[str, str]:
    packs = {"rows_per_request": "several"} if planned.settings.policy.rows_per_request > 1 else {}
    return planned.plan.setting_digests | packs


def warn_of_buying_again(
    space: Workspace, files: PlanFiles, found: Lookup, changed: Sequence[str], scratch: Path
) -> None:
    if libraries := [name for name in changed if name.startswith(VERSION_OF)]:
        log.warning(
            f"Changed since the last run: {', '.join(libraries)}. A document whose text now comes out differently "
            "is bought again, though its file is the same. Pin the library's version to avoid that."
        )
    if requests := count_earlier_answers(space, files, found, changed, scratch):
        log.warning(
            f"{counted(requests, 'of the requests to send was', 'of the requests to send were')} already answered "
            f"under other settings (changed since the last run: {', '.join(changed)}). "
            'With reuse="any", those answers are kept and only the rest is sent.'
        )


def log_lookup(owner: Pass, found: Lookup, changed: Sequence[str]) -> None:
    plan, policy = owner.planned.plan, owner.policy
    requests = f"{counted(found.pending.count, 'request')} to send, {counted(found.reused, 'stored answer')} reused"
    repeats = plan.rows - plan.unsent - found.pending.count - found.reused
    if owner.narrowed and owner.narrowed.file:
        log.info(f"{owner.narrowed.rows:,} of {counted(plan.rows, 'row')}: {requests}.")
    else:
        log.info(
            f"{counted(plan.rows, 'row')}: {requests}, {counted(repeats, 'row repeats', 'rows repeat')} another, "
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
    jobs = [part.calls for part in opened.parts if not part.live]
    on_demand = sum(part.calls for part in opened.parts if part.live)
    packed = sum(part.requests for part in opened.parts if part.packs)
    bound = total([part.max_cost_usd for part in opened.parts])
    log.info(
        f"Round {number}: {counted(sum(jobs), 'request')} "
        f"in {counted(len(jobs), 'batch job')} "
        f"and {on_demand:,} on demand. "
        + f"They hold {counted(packed, 'row')} in packs. " * bool(packed)
        + ("The price is unknown." if bound is None else f"They can cost at most {dollars(bound)}.")
    )
    leftover = sum(part.calls for part in opened.parts if part.live and not part.canary)
    if leftover and limits and not owner.planned.settings.is_upper_level:
        who = counted(leftover, "request goes", "requests go")
        if leftover < limits.min_records:
            who = (
                f"{counted(leftover, 'request does', 'requests do')} not make a batch job "
                f"(minimum {limits.min_records:,} records), so {'it goes' if leftover == 1 else 'they go'}"
            )
        log.warning(f"{who} to the on-demand API, with the same model and settings, at its price.")
