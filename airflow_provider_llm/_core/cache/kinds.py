"""Tells what kind of answers a cache holds. Where its catalog does not say, the ledgers of the runs that bought do."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from airflow_provider_llm._core.cache.catalog import AnswerKind, Catalog
from airflow_provider_llm._core.cache.store import Cache
from airflow_provider_llm._core.cache.version_1 import OldFolder, part_of
from airflow_provider_llm._core.ledger.events import Planned, Record
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.versions import parse_record

_DIGEST = re.compile(r"[0-9a-f]{32}")
UNKNOWN = AnswerKind(task=None, typed=False)


class Kinds:
    """Lists the runs at most once, and only if some cache's kind is not on record."""

    def __init__(self, work_dir: Location) -> None:
        self._work_dir = work_dir

    def of(self, old: OldFolder, catalog: Catalog) -> AnswerKind | None:
        """None for a cache that has no answers yet."""
        if catalog.kind and catalog.kind.typed and not catalog.kind.question:
            return self._planned(old.settings_digest)
        if catalog.kind:
            return catalog.kind
        if not (parts := {part_of(file) for file in old.segments()}):
            return UNKNOWN if catalog.answers else None
        for run in self._runs.values():
            if not parts.isdisjoint(file.name.partition(".")[0] for file in run["parts"]):
                for planned in _plans(run["ledger"]):
                    if planned.plan.settings_digest == old.settings_digest:
                        return AnswerKind.of(planned.settings.generation)
        return UNKNOWN

    def remembered(self, old: OldFolder, cache: Cache, catalog: Catalog) -> Catalog:
        """The catalog, with the kind on record. So is an unknown one, which is then not looked for again."""
        if (kind := self.of(old, catalog)) == catalog.kind:
            return catalog
        return cache.catalog.update(lambda now: now.but(kind=kind) if now.kind == catalog.kind else now, catalog)

    def _planned(self, settings_digest: str) -> AnswerKind:
        """Every run's first record is read before any other, since it is a plan."""
        records = sorted((file for run in self._runs.values() for file in run["ledger"]), key=lambda file: file.name)
        alike = (planned for planned in _plans(records) if planned.plan.settings_digest == settings_digest)
        return next((AnswerKind.of(planned.settings.generation) for planned in alike), UNKNOWN)

    @cached_property
    def _runs(self) -> dict[tuple[str, ...], dict[str, list[Location]]]:
        runs: dict[tuple[str, ...], dict[str, list[Location]]] = defaultdict(lambda: defaultdict(list))
        for file in (self._work_dir / "runs").files():
            if len(steps := file.relative_to(self._work_dir / "runs").split("/")) == 5:
                runs[tuple(steps[:3])][steps[3]].append(file)
        return runs


def digests_in(*scopes: Location) -> list[str]:
    """The settings that have a folder in any of these."""
    names = {file.relative_to(scope).partition("/")[0] for scope in scopes for file in scope.files()}
    return sorted(filter(_DIGEST.fullmatch, names))


def _plans(ledger: Iterable[Location]) -> Iterable[Planned]:
    """From every record, since a ledger loads only its latest piece of work."""
    for file in ledger:
        record = parse_record(Record, file.read() or b"", file)
        if record and isinstance(record.event, Planned):
            yield record.event
