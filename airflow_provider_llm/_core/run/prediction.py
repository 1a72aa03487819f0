"""With min_agreement, says which of a turn's pending requests it buys. The others wait, and are at last predicted."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.cache.files import SEGMENT, Segment, wire_of
from airflow_provider_llm._core.cache.lookup import Lookup, Pending, oldest_reused
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.requests import digest
from airflow_provider_llm._core.contract.results import PREDICTED
from airflow_provider_llm._core.contract.settings import Policy
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.learning.evidence import StoredEvidence, StudyFiles
from airflow_provider_llm._core.learning.features import ColumnFeatures, Features, TextFeatures
from airflow_provider_llm._core.learning.promise import stored_findings, with_reused
from airflow_provider_llm._core.learning.study import Study, StudyStep, next_round
from airflow_provider_llm._core.ledger.events import Prediction
from airflow_provider_llm._core.parsing.types import TypedAnswer
from airflow_provider_llm._core.planning.plan import PlanFiles
from airflow_provider_llm._core.run.turns import Choice
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.tables import KEY, TableWriter

log = logging.getLogger(__name__)

MOST_ROWS = 10_000_000  # a few numbers for each are held in memory
_LOG_SECONDS = 15.0
_PURPOSE = {
    StudyStep.TYPICAL: "typical ones, to train a classifier",
    StudyStep.DOUBTFUL: "those that the classifier is least sure of",
    StudyStep.SAMPLE: "more of which the classifier is unsure, and a random sample to check it on",
    StudyStep.REST: "those that are not predicted",
}


def check_plan(files: PlanFiles, policy: Policy) -> None:
    """Raise InputError if the plan's rows cannot be predicted."""
    if files.plan.rows > MOST_ROWS:
        raise InputError(f"min_agreement takes at most {MOST_ROWS:,} rows in one run. Split the table.")
    if any(pc.any(pc.invert(requests["is_text"])).as_py() for requests in files.keyed(["key", "is_text"])):
        raise InputError(
            "min_agreement needs prompts that are plain text. The classifier cannot read an attachment, "
            "a conversation or a request body."
        )
    _features(files, policy).check()


def _features(files: PlanFiles, policy: Policy) -> Features:
    return ColumnFeatures(files, policy.embedding_column) if policy.embedding_column else TextFeatures(files)


class Predictor:
    def __init__(self, space: Workspace, files: PlanFiles, scratch: Path) -> None:
        self._space, self._files, self._scratch = space, files, scratch
        self._pass = space.state.current
        chunks = (files.requests(chunk, ["key"])["key"] for chunk in files.chunks)
        self._plan_keys = pa.concat_arrays([pa.array([], KEY), *(array for keys in chunks for array in keys.chunks)])
        # Named after the work and not the plan, so that a retry whose rows come in another order finds it.
        policy, keys = self._pass.policy, self._plan_keys.drop_null()
        work = [_digest_of(keys.sort()), policy.min_agreement, policy.embedding_column]
        self._stored = StudyFiles(space.folder / "study" / digest(work), scratch)
        self._logged_at = space.clock.now()

    def choose(self, found: Lookup, unpredicted: Callable[[], Pending]) -> Choice:
        """`unpredicted` gives the pending requests that have no earlier prediction either."""
        choice = self._choose(found, unpredicted)
        if not choice.is_last or not (reused := self._reused_findings(found)):
            return choice
        return replace(choice, report=with_reused(choice.report or Prediction(counted_rows=0, rounds=0), reused))

    def _reused_findings(self, found: Lookup) -> set[tuple[bytes | None, float]]:
        reused: set[tuple[bytes | None, float]] = set()
        for segment in self._segments(found):
            for block in segment.blocks(["status", "data", "agreement"]):
                predictions = block.filter(pc.field("status") == PREDICTED)
                distinct = predictions.group_by(["data", "agreement"], use_threads=False).aggregate([])
                reused.update(zip(*distinct.to_pydict().values(), strict=True))
        return reused

    def _segments(self, found: Lookup) -> list[Segment]:
        """The pass's outcomes so far, without those of other settings."""
        space, current = self._space, self._pass
        borrowed = [space.folder / opened.borrowed_file for opened in current.rounds if opened.borrowed_file]
        own = [file for file in space.answer_files(current) if file not in borrowed]
        return [Segment(file) for file in (*own, Location.local(found.reused_file))]

    def _choose(self, found: Lookup, unpredicted: Callable[[], Pending]) -> Choice:
        pending = found.pending.keys()
        while True:
            latest = self._stored.latest()
            keys, study = latest or self._begin(unpredicted().keys())
            if not len(keys):
                return Choice()
            withheld = keys.filter(pa.array(~study.bought))
            if latest and (buying := pc.is_in(pending, withheld).false_count):
                requests = counted(buying, "request is", "requests are")
                log.info(f"For min_agreement, the next {requests} {_PURPOSE[study.stage]}.")
                return Choice(withheld, is_last=False)
            evidence = self._evidence(keys, found)
            if study.stage is StudyStep.REST:
                return self._conclude(study, evidence, found.pending, withheld)
            decided = next_round(study, evidence)
            self._stored.add(study.stage, keys, decided)
            if decided.report and decided.report.unused:
                log.warning(f"No row is predicted, and every row goes to the model: {decided.report.unused}.")

    def _begin(self, keys: pa.Array) -> tuple[pa.Array, Study]:
        keys, policy = keys.sort(), self._pass.policy
        seed = int(digest([self._files.plan.fingerprint, _digest_of(keys)])[:7], 16)
        keys = keys.take(np.random.default_rng(seed).permutation(len(keys)))
        rows = np.bincount(pc.index_in(self._plan_keys, keys).drop_null().to_numpy(), minlength=len(keys))
        assert policy.min_agreement is not None
        return keys, Study.of(rows, policy.min_agreement, seed)

    def _evidence(self, keys: pa.Array, found: Lookup) -> StoredEvidence:
        space, current = self._space, self._pass
        answer_type = space.required_type(current.planned)
        assert isinstance(answer_type, TypedAnswer)
        return StoredEvidence(
            keys=keys,
            plan_keys=self._plan_keys,
            features=_features(self._files, current.policy),
            answer_type=answer_type,
            segments=self._segments(found),
            cache=space.cache(current.planned),
            since=oldest_reused(current),
            files=self._stored,
            on_vectors=self._show_progress,
        )

    def _show_progress(self, done: int, total: int) -> None:
        clock = self._space.clock
        clock.check()
        self._space.on_features(done, total)
        if clock.now() >= self._logged_at + _LOG_SECONDS:
            self._logged_at = clock.now()
            log.info(f"Computing features: {done:,} of {counted(total, 'request')}.")

    def _conclude(self, study: Study, evidence: StoredEvidence, pending: Pending, withheld: pa.Array) -> Choice:
        evidence.keep_examples(np.flatnonzero(study.bought))
        if not pending.count:
            return Choice(report=study.report)
        planned = self._pass.planned
        constants = {
            "status": PREDICTED,
            "model": f"{PREDICTED}:{planned.settings.target.model}",
            "cost_usd": None if planned.tariff.live is None else 0.0,
            "data": study.report and stored_findings(study.report),
            "retry": False,
            "final": False,
            "answered_at": self._space.clock.now(),
            "wire": wire_of(planned, packed=True),
            "buyer": planned.pass_id,
            "agreement": study.min_agreement,
        }
        texts = pa.array(study.texts, pa.string())
        guesses, start = study.guess[pc.index_in(pending.keys(), evidence.keys).to_numpy()], 0
        with TableWriter(self._scratch / "predicted.parquet", SEGMENT) as writer:
            for block in pending.blocks(["key", "row"]):
                own = {"key": block["key"], "row": block["row"], "text": texts.take(guesses[start:][: len(block)])}
                columns = [
                    own[f.name] if f.name in own else pa.repeat(pa.scalar(constants.get(f.name), f.type), len(block))
                    for f in SEGMENT
                ]
                writer.write(pa.table(columns, schema=SEGMENT))
                start += len(block)
        return Choice(withheld, predictions=writer.file, report=study.report)


def _digest_of(keys: pa.Array) -> str:
    return hashlib.sha256(keys.buffers()[1][: len(keys) * KEY.byte_width] if len(keys) else b"").hexdigest()
