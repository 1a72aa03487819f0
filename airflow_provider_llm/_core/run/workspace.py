"""What every step of a run works with: its ledger, files, services and clock."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.budget.bounds import bound_of
from airflow_provider_llm._core.budget.expected import Later
from airflow_provider_llm._core.budget.limits import Spend
from airflow_provider_llm._core.cache.files import SEGMENT, Segment, totals_of
from airflow_provider_llm._core.cache.store import Cache
from airflow_provider_llm._core.contract.backend import Backend, Backends, BatchBackend
from airflow_provider_llm._core.contract.errors import LLMError
from airflow_provider_llm._core.ledger.events import Collected, Narrowed, Part, Planned
from airflow_provider_llm._core.ledger.records import Ledger
from airflow_provider_llm._core.ledger.state import PartState, Pass, State, Turn
from airflow_provider_llm._core.migrations.work_dir import migrate
from airflow_provider_llm._core.parsing.judge import Judge
from airflow_provider_llm._core.parsing.types import AnswerType, task_answer_type
from airflow_provider_llm._core.planning.packs import Packer, for_packs
from airflow_provider_llm._core.planning.plan import PlanFiles
from airflow_provider_llm._core.run.clock import Clock
from airflow_provider_llm._core.run.decisions import is_late
from airflow_provider_llm._core.run.partition import PartCutter
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import TaskRun, new_id
from airflow_provider_llm._core.storage.scratch import scratch_folder
from airflow_provider_llm._core.storage.tables import StoredTable, TableWriter, write_table

_CHECKPOINT = ".checkpoint.parquet"


@dataclass
class Workspace:
    work_dir: Location
    task: TaskRun
    backends: Backends
    answer_type: AnswerType | None = None  # None where this process cannot judge answers
    clock: Clock = field(default_factory=Clock)
    repeats: bool = False  # whether a pass that succeeded ends a piece of work
    # Told the requests of a part that are done so far, by part id.
    on_progress: Callable[[State, dict[str, int]], None] = lambda state, done: None
    on_features: Callable[[int, int], None] = lambda done, total: None
    is_variant: bool = False  # its settings are meant to differ, so they are no change in its scope
    is_judged: bool = False  # by an evaluation, so each step of a fallback takes every row that reaches it
    elsewhere: Callable[[], Spend] = Spend  # of the other runs that share this run's limits
    later: Later | None = None  # what must fit those limits after this run
    supposed: PlanFiles | None = None  # of an estimate, which stores no plan
    is_marked: bool = False  # whether work_dir is known to state its format, which an empty one does not

    def __post_init__(self) -> None:
        self._judges: dict[str, Judge] = {}
        self.is_marked = self.is_marked or migrate(self.work_dir)

    @cached_property
    def folder(self) -> Location:
        return self.task.folder(self.work_dir)

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(self.folder, self.clock.now)

    @property
    def state(self) -> State:
        return self.ledger.state

    def backend(self, owner: Pass, pack: int = 1) -> Backend:
        generation = for_packs(owner.planned.settings.generation, pack)
        if generation.flex and is_late(owner.planned, self.clock.now()):
            generation = generation.model_copy(update={"flex": False})
        return self.backends.get(owner.planned.settings.target, generation)

    def batch_backend(self, owner: Pass, pack: int = 1) -> BatchBackend:
        return self.backends.batch(owner.planned.settings.target, for_packs(owner.planned.settings.generation, pack))

    def cutter(self, scratch: Path) -> PartCutter:
        """For the current pass."""
        current = self.state.current
        packer = Packer(self.supposed or self.plan_files(current), current.planned.settings, self.backends)
        return PartCutter(current.planned, scratch, packer=packer)

    def type_of(self, planned: Planned) -> AnswerType | None:
        """None for answers to an earlier schema, which are stored as they are and judged when they are read."""
        target, generation = planned.settings.target, planned.settings.generation
        if own := task_answer_type(self.backends.get(target, generation)):
            return own
        return self.answer_type if self.answer_type and self.answer_type.schema == generation.output_schema else None

    def required_type(self, planned: Planned) -> AnswerType:
        if answer_type := self.type_of(planned):
            return answer_type
        raise LLMError("output_type has changed since the requests were planned. The next try plans them again.")

    def judge(self, owner: Pass) -> Judge | None:
        if not (answer_type := self.type_of(owner.planned)):
            return None
        if not (kept := self._judges.get(owner.id)) or kept.answer_type is not answer_type:
            kept = self._judges[owner.id] = Judge(answer_type, self.plan_files(owner))
        return kept

    def plan_files(self, owner: Pass) -> PlanFiles:
        plan, name = owner.planned.plan, owner.narrowed and owner.narrowed.file
        only = self._read(self.folder / name)["wanted"].combine_chunks() if name else None
        return PlanFiles(plan, self.folder / "plans" / plan.id, only)

    def narrow(self, owner: Pass, only: pa.BooleanArray) -> None:
        """From now on, the pass works on these rows of its plan."""
        name = f"parts/{new_id()}.wanted.parquet" if only.false_count else None
        if name:
            with scratch_folder() as scratch:
                (self.folder / name).upload(write_table(scratch / "wanted.parquet", pa.table({"wanted": only})))
        self.ledger.append(Narrowed(pass_id=owner.id, rows=only.true_count, file=name))

    def scope(self, planned: Planned) -> Location:
        return self.work_dir / "store" / self.task.scope_name(planned.settings.policy.reuse_scope)

    def cache(self, planned: Planned) -> Cache:
        return Cache(self.scope(planned) / planned.plan.settings_digest)

    def turn_files(self, turn: Turn) -> Iterator[Location]:
        """What a turn reused, then what it bought, oldest round first."""
        first = turn.rounds[0]
        yield from (
            self.folder / name for name in (first.reused_file, first.borrowed_file, first.predicted_file) if name
        )
        for part in sorted(turn.parts, key=lambda part: part.part.round):
            if part.collected:
                yield self.work_dir / part.collected.segment

    def answer_files(self, owner: Pass) -> list[Location]:
        return [file for turn in owner.turns for file in self.turn_files(turn)]

    def store_checkpoint(self, data: bytes, part: PartState) -> None:
        (self.folder / "bought" / f"{part.part.id}-{new_id()[:8]}{_CHECKPOINT}").write(data)

    def collected(
        self,
        part: PartState,
        file: Path,
        doubtful_codes: Sequence[str],
        most: int | None = None,
        *,
        moved: bool = False,
    ) -> Collected:
        """Store a part's answers and describe them. Up to `most` errors with these codes may have been billed.

        With `moved`, the requests that a job did not reach get no outcome, since they are sent another way.
        """
        answers = Segment(Location.local(file)).read(["row", "error_code"])
        rows = answers["row"].filter(pc.is_in(answers["error_code"], pa.array(doubtful_codes))).combine_chunks()
        doubtful_usd = 0.0
        if len(rows) and most != 0:
            index = self.part_index(part.part)
            dearest = index.filter(pc.is_in(index["row"], rows)).sort_by([("max_input_tokens", "descending")])
            doubtful_usd = bound_of(part.owner.planned, dearest.slice(0, most), live=part.part.live) or 0.0
        if moved:
            with TableWriter(file.with_name("reached.parquet"), SEGMENT) as reached:
                for block in Segment(Location.local(file)).blocks():
                    is_billed = (pc.field("input_tokens") > 0) | (pc.field("output_tokens") > 0)  # as a pack's rows are
                    reached.write(block.filter((pc.field("status") != "error") | ~pc.field("retry") | is_billed))
            file = reached.file
        totals = totals_of(file)
        # A name of its own for each writer: a try that lost a race must not overwrite the winner's.
        segment = self.folder / "bought" / f"{part.part.id}-{new_id()[:8]}.parquet"
        segment.upload(file)
        return Collected(
            part_id=part.part.id,
            segment=segment.relative_to(self.work_dir),
            totals=totals,
            budget_usd=part.part.max_cost_usd if totals.cost_usd is None else totals.cost_usd,
            doubtful_usd=doubtful_usd,
        )

    def part_index(self, part: Part) -> pa.Table:
        return self._read(self._part_file(part))

    def _read(self, file: Location) -> pa.Table:
        return StoredTable(file, f"Restore it, or delete {self.folder} once none of its jobs is running.").read()

    def store_parts(self, cutter: PartCutter) -> tuple[Part, ...]:
        for part in cutter.parts:
            self._part_file(part).upload(cutter.file(part))
        return tuple(cutter.parts)

    def _part_file(self, part: Part) -> Location:
        return self.folder / "parts" / f"{part.id}.parquet"


def checkpoints_of(work_dir: Location, part: PartState) -> list[Location]:
    """What has been saved so far of on-demand work."""
    files = (part.owner.planned.task.folder(work_dir) / "bought").files()
    return [file for file in files if file.name.startswith(part.part.id) and file.name.endswith(_CHECKPOINT)]
