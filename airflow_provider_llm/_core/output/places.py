"""The places outside work_dir to which a run gave rows or answers. An erasure cannot reach them, so it lists them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.contract.settings import Strict, Target
from airflow_provider_llm._core.ledger.state import State
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import folder_name
from airflow_provider_llm._core.storage.versions import parse_record


class Place(NamedTuple):
    kind: Literal["destinations", "staged", "vendors"]
    name: str


class _PlaceNote(Strict):
    format_version: int = 2
    destination: str


def note_destination(run_folder: Location, destination: str) -> None:
    """Before it is written, since a try may end with no receipt. The note lasts as long as the ledger."""
    note = _PlaceNote(destination=destination).model_dump_json().encode()
    (run_folder / "destinations" / f"{folder_name(destination)}.json").write(note)


def places_of(run_folder: Location, history: Iterable[State]) -> set[Place]:
    places = set()
    for file in (run_folder / "destinations").files():
        if file.name.endswith(".json") and (data := file.read()) is not None:
            if (note := parse_record(_PlaceNote, data, file)) is None:
                raise RecordError(f"{file} is damaged. It names a destination of its run. Restore it, or delete it.")
            places.add(Place("destinations", note.destination))
    for state in history:
        for owner in state.passes:
            if destination := (owner.receipt or {}).get("destination"):
                places.add(Place("destinations", destination))
            if (service := owner.planned.settings.target.service) != "local":
                places.add(Place("vendors", service))
        for part in state.parts.values():
            target = part.owner.planned.settings.target
            if part.staged and (target.options.get("keep_files") or not part.cleaned_up):
                places.add(staged_at(target, part.staged, part.job_id))
    return places


def staged_at(target: Target, staged: str, job_id: str | None) -> Place:
    return Place("staged", f"{target.service}: {staged}" + (f" (job {job_id})" if job_id else ""))
