"""Carries out what `decisions` says of a part."""

from __future__ import annotations

from airflow_provider_llm._core.contract.settings import Policy
from airflow_provider_llm._core.ledger.events import Replaced
from airflow_provider_llm._core.ledger.state import PartState, PartStatus, Pass
from airflow_provider_llm._core.run import decisions
from airflow_provider_llm._core.run.batch_jobs import BatchParts
from airflow_provider_llm._core.run.decisions import PartStep
from airflow_provider_llm._core.run.live_worker import LiveParts
from airflow_provider_llm._core.run.workspace import Workspace


class PartSteps:
    def __init__(self, space: Workspace, acting_for: Policy | None = None) -> None:
        """`acting_for` is the policy of a neighbour that takes these steps for the run in `space`."""
        self.batch = BatchParts(space, acting_for)
        self.live = LiveParts(space)
        self._space = space
        self._cleaned_up: set[str] = set()

    def follow(self, part: PartState, *, expired: bool = False) -> None:
        self.take(decisions.free_step(self._space.state, part, self._space.clock.now(), expired=expired), part)

    def take(self, step: PartStep, part: PartState) -> None:
        intents = part.intents
        match step:
            case PartStep.POLL:
                self.batch.poll(part)
            case PartStep.CANCEL:
                self.batch.withdraw(part)
            case PartStep.ABANDON:
                self.batch.abandon(part)
            case PartStep.DROP | PartStep.FIND_OR_DROP if step is PartStep.DROP or self.batch.resolve(part):
                self._space.ledger.append(Replaced(part_id=part.part.id, claims=intents))
            case PartStep.SUBMIT | PartStep.FIND_OR_SUBMIT if step is PartStep.SUBMIT or self.batch.resolve(part):
                self.batch.submit(part, intents + 1)
            case PartStep.CLOSE if not self.live.taken(part):
                self.live.close(part)

    def clean_up(self, owner: Pass) -> None:
        """Once a turn is committed, the catalog remembers what could not be deleted."""
        for part in [part for turn in owner.turns if not turn.committed for part in turn.parts]:
            if (
                part.stage is PartStatus.CLOSED
                and part.staged
                and not part.cleaned_up
                and part.part.id not in self._cleaned_up
            ):
                self._cleaned_up.add(part.part.id)
                self.batch.clean_up(part)
