"""Decides what a round sends: first all that has no stored outcome, then the rows that can do better."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.cache.catalog import Catalog
from airflow_provider_llm._core.cache.files import Segment
from airflow_provider_llm._core.cache.lookup import Lookup, Pending, PendingWriter, Visibility, look_up, tags_of
from airflow_provider_llm._core.contract.backend import BatchBackend, Limits
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.prices import dollars, total
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.ledger.events import Found, Planned, Prediction, RoundOpened
from airflow_provider_llm._core.ledger.state import Pass, Turn
from airflow_provider_llm._core.planning.plan import PlanFiles
from airflow_provider_llm._core.run.budget import budget_problem
from airflow_provider_llm._core.run.earlier_caches import could_borrow, record_loans, with_borrowed
from airflow_provider_llm._core.run.partition import PartCutter
from airflow_provider_llm._core.run.reservations import Share, awaited_reservations, reserve, saved_by, share_out
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._core.storage.scratch import scratch_folder
from airflow_provider_llm._core.storage.tables import MissingFile

log = logging.getLogger(__name__)

_BORROWED = ".borrowed.parquet"

_LAST_SETTINGS = "last-settings.json"


def open_turn(space: Workspace, current: Pass) -> None:
    """Reuse what is stored, leave to other runs what they are buying, and cut the rest into parts."""
    planned, files = current.planned, space.plan_files(current.planned)
    opened = RoundOpened(pass_id=current.id, number=len(current.rounds) + 1, turn=len(current.turns) + 1, parts=())
    with scratch_folder() as scratch:
        found, seen = find_answers(space, current, files, scratch)
        found, borrowed = with_borrowed(space, files, found, scratch)
        choice = _choose(space, current, files, found, scratch)
        reserved = wanted = choice.among(found.pending, scratch)
        share = Share(wanted, 0, ())
        if reserved.count:
            opened = opened.model_copy(update={"reserved": True})
            catalog, earlier = reserve(space, current, opened.turn, reserved, seen, scratch)
            if catalog.answers != seen.answers and current.policy.reuse:  # a holder let go between the two
                found, _ = find_answers(space, current, files, scratch)
                found, borrowed = with_borrowed(space, files, found, scratch)
                wanted = choice.among(found.pending, scratch)
            share = share_out(space, wanted, reserved, earlier if current.policy.reuse else [], scratch)
        changed = changed_settings(space, planned) if found.pending.count and opened.turn == 1 else ()
        warn_of_buying_again(could_borrow(space, files, found, changed, scratch), changed)
        counts = {"stored": found.reused, "failures": found.reused_failures, "pending": found.pending.count}
        opened = opened.model_copy(update={"found": Found(**counts, withheld=found.pending.count - wanted.count)})
        try:
            whole_table = (
                opened.turn == 1 and not found.reused and not share.awaited and wanted.count == found.pending.count
            )
            cutter = first_parts(space, planned, share.ours, scratch, whole_table=whole_table, turn=opened.turn)
            if problem := budget_problem(space.state, planned, cutter.parts, space.elsewhere(), changed):
                raise InputError(f"Nothing {'more ' if space.state.collected(current) else ''}was sent. {problem}")
        except InputError as error:
            space.ledger.append(opened.model_copy(update={"cut_short": True, "refusal": str(error)}))
            raise
        reused_file = f"reused/{new_id()}.parquet" if found.reused else None
        if reused_file:
            # The run keeps its own copy, so that neither a purge nor reuse_for can take them from it.
            (space.folder / reused_file).upload(found.reused_file)
        facts = {"reused_file": reused_file, "changed": changed, "awaited": share.awaited, "holders": share.holders}
        if share.awaited_keys:
            facts["awaited_file"] = name = f"parts/{new_id()}.awaited.parquet"
            (space.folder / name).upload(share.awaited_keys)
        if borrowed:
            facts["borrowed_file"] = name = f"reused/{new_id()}{_BORROWED}"
            record_loans(space, current, borrowed, scratch)
            (space.folder / name).upload(borrowed)
        opened = opened.model_copy(update={"partial": not choice.is_last, "prediction": choice.report})
        if choice.predictions:
            facts["predicted_file"] = name = f"bought/{new_id()}.predicted.parquet"
            (space.folder / name).upload(choice.predictions)
        opened = opened.model_copy(update={"parts": space.store_parts(cutter), **facts})
    if space.ledger.append(opened):
        if opened.turn == 1:
            remember_settings(space, planned)
            log_lookup(planned, found, changed)
        announce_round(current, job_limits(space, planned))


def _choose(space: Workspace, current: Pass, files: PlanFiles, found: Lookup, scratch: Path) -> Choice:
    if not current.policy.predicts:
        return Choice()
    from airflow_provider_llm._core.run.prediction import Predictor  # it needs an extra

    def never_predicted() -> Pending:
        visibility = replace(Visibility.of(space.state), min_agreement=0.0)
        unpredicted, _ = find_answers(space, current, files, scratch, visibility)
        return with_borrowed(space, files, unpredicted, scratch)[0].pending

    return Predictor(space, files, scratch).choose(found, never_predicted)


def first_parts(
    space: Workspace, planned: Planned, pending: Pending, scratch: Path, *, whole_table: bool, turn: int = 1
) -> PartCutter:
    """A turn's first round, worked out in scratch space. Nothing is stored or sent."""
    policy, limits = planned.settings.policy, job_limits(space, planned)
    cutter, tested = PartCutter(planned, 1, scratch), turn > 1 and space.state.collected(space.state.current)
    parts = cutter.cut(pending, limits, 0 if tested else policy.canary_rows)
    if not all(part.live for part in parts):
        space.backends.batch(planned.settings.target, planned.settings.generation).check_batch()
    if limits and policy.mode == "batch" and pending.count:
        too_small = (pending.count if whole_table else planned.plan.rows - planned.plan.unsent) < limits.min_records
        if too_small or (whole_table and not policy.canary_rows and any(part.live for part in parts)):
            raise InputError(
                f"{counted(pending.count, 'request')} cannot be sent in jobs of {limits.min_records:,} to "
                f"{limits.max_records:,} records (the minimum and maximum) and at most {limits.max_bytes:,} bytes. "
                'Nothing was sent. With mode="auto", what does not fill a job goes on demand.'
            )
    return cutter


def open_retry_round(space: Workspace) -> None:
    """A round with no parts ends the turn."""
    current = space.state.current
    turn, number = current.turns[-1], len(current.rounds) + 1
    with scratch_folder() as scratch:
        cutter = PartCutter(current.planned, len(turn.rounds) + 1, scratch)
        if cutter.round <= current.policy.max_rounds:
            cutter.cut(_can_do_better(space, turn, scratch), job_limits(space, current.planned))
        if problem := budget_problem(space.state, current.planned, cutter.parts, space.elsewhere()):
            log.warning("Failed rows are not sent again. %s", problem)
            cutter.parts.clear()
        opened = RoundOpened(pass_id=current.id, number=number, turn=turn.number, parts=space.store_parts(cutter))
    if space.ledger.append(opened):
        announce_round(current, job_limits(space, current.planned))


def _can_do_better(space: Workspace, turn: Turn, scratch: Path) -> Pending:
    pending = PendingWriter(scratch)
    for part in turn.imperfect_parts:
        assert part.collected is not None
        answers, index = (
            Segment(space.work_dir / part.collected.segment).read(["row", "retry"]),
            space.part_index(part.part),
        )
        pending.add(index.filter(pc.is_in(index["row"], answers["row"].filter(answers["retry"]).combine_chunks())))
    return pending.close()


def find_answers(
    space: Workspace, current: Pass, files: PlanFiles, scratch: Path, visibility: Visibility | None = None
) -> tuple[Lookup, Catalog]:
    """What is stored for the requests that the pass still lacks, and the catalog that it was found in."""
    planned, cache = current.planned, space.cache(current.planned)
    answer_type, visibility = space.required_judge(planned), visibility or Visibility.of(space.state)
    earlier = [p for p in space.state.passes[:-1] if p.planned.plan.settings_digest == planned.plan.settings_digest]
    own = [
        Segment(file)
        for p in earlier
        if not p.compacted
        for file in space.answer_files(p)
        # What was borrowed is looked up again, so that only a pass that may borrow gets it.
        if file.is_within(space.folder) and not file.name.endswith(_BORROWED)
    ]
    while True:
        # In this order, since answers move from the old folder to the cache.
        old, catalog = space.old_folder(planned).segments(), cache.catalog.read()
        tags = tags_of(files) if any(file.indexed for file in catalog.answers) else None
        shared = [*map(Segment, old), *(cache.narrowed(file, tags) for file in catalog.answers)]
        saved = [file for held in awaited_reservations(current, catalog) for file in saved_by(held, space.work_dir)]
        shared = [segment for segment in shared if segment.only != ()] + list(map(Segment, saved))
        try:
            found = look_up(
                files,
                visibility,
                answer_type,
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
            elif error.file not in old or error.file in space.answer_files(current):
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
    return backend.limits if isinstance(backend, BatchBackend) and planned.settings.policy.mode != "live" else None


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


def last_cache(space: Workspace, planned: Planned) -> str | None:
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
