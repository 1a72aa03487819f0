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
from airflow_provider_llm._core.parsing.packs import SPLIT, UNANSWERED
from airflow_provider_llm._core.planning.bounds import Meter
from airflow_provider_llm._core.planning.calls import repaired
from airflow_provider_llm._core.planning.packs import unpacked
from airflow_provider_llm._core.planning.plan import INDEX, REPAIRS
from airflow_provider_llm._core.run import decisions
from airflow_provider_llm._core.run.decisions import FEW, Trial
from airflow_provider_llm._core.run.funding import Funded, fund
from airflow_provider_llm._core.run.partition import PartCutter
from airflow_provider_llm._core.run.reservations import release_holds
from airflow_provider_llm._core.run.turns import announce_round, job_limits
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.storage.scratch import scratch_folder

log = logging.getLogger(__name__)

_OUTCOME = ("row", "status", "retry", "text", "error_code")


class _Kind(NamedTuple):
    """Requests of one kind can share a part."""

    round: int
    repair: bool = False
    pack: int = 1


def open_retry_round(space: Workspace) -> None:
    """A round with no parts ends the turn, unless it is a pause."""
    current = space.state.current
    turn, number, trial = current.turns[-1], len(current.rounds) + 1, decisions.trial(current)
    with scratch_folder() as scratch:
        backlog = {} if current.left_service else _backlog(space, current, trial, scratch)
        held = space.cutter(scratch)
        on_trial = [kind for kind in backlog if trial is Trial.SERVICE or (trial is Trial.BEGIN and kind.repair)]
        if sum(backlog[kind].count for kind in on_trial) > (FEW if trial is Trial.SERVICE else 2 * FEW):
            backlog = _hold_back(backlog, on_trial, held, scratch)
        is_few = (
            current.policy.mode == "auto"
            and sum(-(-pending.count // kind.pack) for kind, pending in backlog.items()) <= FEW
        )
        limits = None if is_few else job_limits(space, current.planned)
        sent, rest, wave, hold, news, _ = _funded(space, backlog, limits, scratch)
        if wave and wave.awaited_usd:
            if space.ledger.append(
                RoundOpened(pass_id=current.id, number=number, turn=turn.number, parts=(), wave=wave)
            ):
                release_holds(space)
                log.info(f"{news} Failed rows are then sent again.")
            return
        waiting = space.store_parts(held) + turn.last_round.held * (trial in (Trial.UNDER_WAY, Trial.FAILED))
        opened = RoundOpened(
            pass_id=current.id,
            number=number,
            turn=turn.number,
            parts=space.store_parts(sent),
            hold=hold,
            held=waiting + space.store_parts(PartCutter(current.planned, scratch, list(rest))) if sent.parts else (),
            on_trial=bool(waiting) and trial is not Trial.SERVICE,
            futile=trial is Trial.FAILED and not sent.parts,
        )
    if not space.ledger.append(opened):
        release_holds(space, hold)
    else:
        others = counted(sum(part.requests for part in waiting), "other row")
        if opened.futile:
            log.warning(f"Repair was tried on {FEW} rows and mended too few, so it is not bought for {others}.")
        elif trial is Trial.BEGIN and opened.on_trial:
            log.info(f"Most answers were invalid, so repair is tried on {FEW} rows before it is bought for {others}.")
        announce_round(current, limits)


def _funded(space: Workspace, backlog: dict[_Kind, Pending], limits: Limits | None, scratch: Path) -> Funded:
    def cut(limits: Limits | None) -> PartCutter:
        cutter = space.cutter(scratch)
        for kind, pending in backlog.items():
            cutter.cut(pending, limits, kind.round, pack=kind.pack)
        return cutter

    try:
        return fund(space, cut(limits), limits, cut)
    except InputError as error:
        log.warning(f"Failed rows are not sent again. {error}")
        return Funded(PartCutter(space.state.current.planned, scratch))


def _backlog(space: Workspace, current: Pass, trial: Trial, scratch: Path) -> dict[_Kind, Pending]:
    turn, writers = current.turns[-1], dict[_Kind, PendingWriter]()

    def add(kind: _Kind, index: pa.Table) -> None:
        if len(index):
            writers.setdefault(kind, PendingWriter(scratch, REPAIRS if kind.repair else INDEX)).add(unpacked(index))

    for waiting in () if trial in (Trial.UNDER_WAY, Trial.FAILED) else turn.last_round.held:
        add(_Kind(waiting.round, waiting.repair, waiting.pack), space.part_index(waiting))
    for part in turn.last_parts:
        if part.may_hold_failures or part.left_rows:
            # An outage is no row's fault, so it uses up nobody's last round.
            for kind, index in _not_done(space, part, may_repeat=trial is Trial.SERVICE):
                add(kind, index)
    return {kind: writer.close() for kind, writer in writers.items()}


def _not_done(space: Workspace, part: PartState, *, may_repeat: bool) -> Iterator[tuple[_Kind, pa.Table]]:
    """The part's requests that can do better, by how each is to be sent."""
    index, same = space.part_index(part.part), _Kind(part.part.round, part.part.repair, part.part.pack)
    unsent, has_rounds = index, same.round < part.owner.policy.max_rounds
    # Whatever a pack did to a row, the row has a round of its own.
    alone = _Kind(max(2, same.round))

    def requests(outcomes: pa.Table) -> pa.Table:
        return index.take(pc.index_in(outcomes["row"], index["row"].combine_chunks()))

    for block in Segment(space.work_dir / part.collected.segment).blocks(_OUTCOME) if part.collected else ():
        unsent = unsent.filter(pc.invert(pc.is_in(unsent["row"], block["row"].combine_chunks())))
        is_unchecked = pc.and_(pc.equal(block["status"], "ok"), bool(part.collected and part.collected.unjudged))
        again = block.filter(pc.or_(block["retry"], is_unchecked)).sort_by("row")
        errors, invalid = (again.filter(test(again["status"], "error")) for test in (pc.equal, pc.not_equal))
        if part.part.packs:
            yield alone._replace(pack=(same.pack + 1) // 2), requests(errors.filter(pc.field("error_code") == SPLIT))
            yield alone, requests(errors.filter(pc.field("error_code") == UNANSWERED))
            yield alone, requests(_still_invalid(space, part.owner, requests(invalid), invalid))
            errors = errors.filter(~pc.field("error_code").isin([SPLIT, UNANSWERED]))
        elif has_rounds and len(invalid):
            yield _Kind(same.round + 1, repair=True), _repairs(space, part.owner, requests(invalid), invalid)
        if has_rounds or may_repeat:
            yield same._replace(round=same.round + has_rounds), requests(errors)
    if same.round > 1:  # one that was never sent is the next turn's
        yield same, unsent


def _still_invalid(space: Workspace, owner: Pass, index: pa.Table, answers: pa.Table) -> pa.Table:
    """Another run may have collected them, with other checks or with none."""
    if not (judge := space.judge(owner)):
        return answers.filter(pc.field("status") == "invalid")
    problems = judge.problems(index["key"], answers["text"].to_pylist())
    return answers.filter(pa.array([problem is not None for problem in problems], pa.bool_()))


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
        held.cut(backlog[kind].without(keys[:FEW], scratch), None, kind.round, pack=kind.pack)
    others = {kind: pending for kind, pending in backlog.items() if kind not in on_trial}
    return others | {largest: backlog[largest].without(keys[FEW:], scratch)}
