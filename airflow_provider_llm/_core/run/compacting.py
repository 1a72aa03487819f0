"""Removes a run's working files once its answers are on the shelf. Its ledger, notes and last samples stay."""

from __future__ import annotations

from airflow_provider_llm._core.ledger.events import Compacted
from airflow_provider_llm._core.ledger.records import Ledger
from airflow_provider_llm._core.storage.locations import delete_all, remove_empty_folders


def compact(ledger: Ledger, pass_id: str) -> bool:
    """False if the run still needs its files, or has gone on to another pass. Safe to repeat."""
    state, folder = ledger.refresh(), ledger.run_folder
    if not state.passes or state.current.id != pass_id:
        return False
    # Listed first: what a newer try uploads before the record, it uploads again under another name.
    event, kept = Compacted(after=state.records), ("ledger/", "destinations/", f"samples/{state.current.id}")
    files = [file for file in folder.files() if not file.relative_to(folder).startswith(kept)]
    if not ledger.append(event):
        return False
    ledger.remove_quotes()
    delete_all(files)
    remove_empty_folders(folder)
    return True
