"""Decides what a turn sends again: passing faults as they were, and invalid answers with the reason for it."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.cache.files import Segment
from airflow_provider_llm._core.cache.lookup import Pending, PendingWriter
from airflow_provider_llm._core.contract.backend import Limits
from airflow_provider_llm._core.contract.errors import InputError, RowError
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.ledger.events import RoundOpened
from airflow_provider_llm._core.ledger.state import PartState, Pass
from airflow_provider_llm._core.planning.bounds import Meter
from airflow_provider_llm._core.planning.plan import INDEX, REPAIRS
from airflow_provider_llm._core.planning.repair import repaired
from airflow_provider_llm._core.run import decisions
from airflow_provider_llm._core.run.decisions import FEW, Trial
from airflow_provider_llm._core.run.funding import Funded, fund
from airflow_provider_llm._core.run.partition import PartCutter
from airflow_provider_llm._core.run.turns import announce_round, job_limits
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.storage.scratch import scratch_folder

log = logging.getLogger(__name__)

_OUTCOME = ("row", "status", "retry", "text")


class _Kind(NamedTuple):
    """Requests of one kind can share a part."""

    round: int
    repair: bool


def open_retry_round(space: Workspace) -> None:
    """A round with no parts ends the turn."""
    current = space.state.current
    turn, trial = current.turns[-1], decisions.trial(current)
    with scratch_folder() as scratch:
        backlog = {} if current.left_service else _backlog(space, current, trial, scratch)
        held = PartCutter(current.planned, scratch)
        on_trial = [kind for kind in backlog if trial is Trial.SERVICE or (trial is Trial.BEGIN and kind.repair)]
        if sum(backlog[kind].count for kind in on_trial) > (FEW if trial is Trial.SERVICE else 2 * FEW):
            backlog = _hold_back(backlog, on_trial, held, scratch)
        is_few = current.policy.mode == "auto" and sum(pending.count for pending in backlog.values()) <= FEW
        limits = None if is_few else job_limits(space, current.planned)
        sent, rest, *_ = _funded(space, backlog, limits, scratch)
        waiting = space.store_parts(held) + turn.rounds[-1].held * (trial in (Trial.UNDER_WAY, Trial.FAILED))
        opened = RoundOpened(
            pass_id=current.id,
            number=len(current.rounds) + 1,
            turn=turn.number,
            parts=space.store_parts(sent),
            held=waiting + space.store_parts(PartCutter(current.planned, scratch, list(rest))) if sent.parts else (),
            on_trial=bool(waiting) and trial is not Trial.SERVICE,
            futile=trial is Trial.FAILED and not sent.parts,
        )
    if space.ledger.append(opened):
        others = counted(sum(part.requests for part in waiting), "other row")
        if opened.futile:
            log.warning(f"Repair was tried on {FEW} rows and mended too few, so it is not bought for {others}.")
        elif trial is Trial.BEGIN and opened.on_trial:
            log.info(f"Most answers were invalid, so repair is tried on {FEW} rows before it is bought for {others}.")
        announce_round(current, limits)


def _funded(space: Workspace, backlog: dict[_Kind, Pending], limits: Limits | None, scratch: Path) -> Funded:
    def cut(limits: Limits | None) -> PartCutter:
        cutter = PartCutter(space.state.current.planned, scratch)
        for kind, pending in backlog.items():
            cutter.cut(pending, limits, kind.round)
        return cutter

    try:
        funded = fund(space, whole := cut(limits), limits, cut)
    except InputError as error:
        log.warning(f"Failed rows are not sent again. {error}")
        return Funded(PartCutter(space.state.current.planned, scratch))
    if whole.parts and not funded.cutter.parts:  # a turn that has reserved its requests never waits
        log.warning("Failed rows are not sent again in this try, since other runs have reserved the money.")
    return funded


def _backlog(space: Workspace, current: Pass, trial: Trial, scratch: Path) -> dict[_Kind, Pending]:
    turn, most, writers = current.turns[-1], current.policy.max_rounds, dict[_Kind, PendingWriter]()

    def add(round_: int, index: pa.Table) -> None:
        # An outage is no row's fault, so it uses up nobody's last round.
        kind = _Kind(min(round_, most) if trial is Trial.SERVICE else round_, "answer" in index.column_names)
        if len(index) and kind.round <= most:
            writers.setdefault(kind, PendingWriter(scratch, REPAIRS if kind.repair else INDEX)).add(index)

    for waiting in () if trial in (Trial.UNDER_WAY, Trial.FAILED) else turn.rounds[-1].held:
        add(waiting.round, space.part_index(waiting))
    for part in turn.last_parts:
        if part.may_hold_failures or part.left_rows:
            for round_, index in _not_done(space, part):
                add(round_, index)
    return {kind: writer.close() for kind, writer in writers.items()}


def _not_done(space: Workspace, part: PartState) -> Iterator[tuple[int, pa.Table]]:
    """The part's requests that can do better, with the round that each would be in."""
    index, round_ = space.part_index(part.part), part.part.round
    unsent = index
    for block in Segment(space.work_dir / part.collected.segment).blocks(_OUTCOME) if part.collected else ():
        unsent = unsent.filter(pc.invert(pc.is_in(unsent["row"], block["row"].combine_chunks())))
        is_unchecked = pc.and_(pc.equal(block["status"], "ok"), bool(part.collected and part.collected.unjudged))
        again = block.filter(pc.or_(block["retry"], is_unchecked)).sort_by("row")
        requests = index.take(pc.index_in(again["row"], index["row"].combine_chunks()))
        is_error = pc.equal(again["status"], "error")
        yield round_ + 1, requests.filter(is_error)
        if round_ < part.owner.policy.max_rounds and len(invalid := again.filter(pc.invert(is_error))):
            yield round_ + 1, _repairs(space, part.owner, requests.filter(pc.invert(is_error)), invalid)
    if round_ > 1:  # one that was never sent is the next turn's
        yield round_, unsent


def _repairs(space: Workspace, owner: Pass, index: pa.Table, invalid: pa.Table) -> pa.Table:
    """With the size and the bound of the longer request."""
    backend, judge, lines = space.backend(owner), space.judge(owner), index.select(INDEX.names).to_pylist()
    if not judge or judge.answer_type.payload != "text":
        return pa.Table.from_pylist(lines, REPAIRS).filter(pc.equal(invalid["status"], "invalid"))
    meter, answers = Meter(backend), invalid["text"].to_pylist()
    requests, problems = space.plan_files(owner).select(index["row"]), judge.problems(index["key"], answers)
    for line, request, answer, problem in zip(lines, requests, answers, problems, strict=True):
        if problem and answer and not answer.isspace():
            try:
                encoded = backend.encode(longer := repaired(request, answer, problem.detail))
            except (InputError, RowError):  # the model takes no conversation, so it is asked as before
                continue
            line |= {"answer": answer, "reason": problem.detail, "size": len(encoded) + 1}
            line["max_input_tokens"] = meter.input_tokens(longer, encoded)
    return pa.Table.from_pylist([line for line, problem in zip(lines, problems, strict=True) if problem], REPAIRS)


def _hold_back(
    backlog: dict[_Kind, Pending], on_trial: list[_Kind], held: PartCutter, scratch: Path
) -> dict[_Kind, Pending]:
    """Of these kinds, only a few requests go on. Keys are hashes, so the least ones are a random sample."""
    largest = max(on_trial, key=lambda kind: backlog[kind].count)
    keys = backlog[largest].keys()
    keys = keys.take(pc.sort_indices(keys))
    for kind in on_trial:
        held.cut(backlog[kind].without(keys[:FEW], scratch), None, kind.round)
    others = {kind: pending for kind, pending in backlog.items() if kind not in on_trial}
    return others | {largest: backlog[largest].without(keys[FEW:], scratch)}
