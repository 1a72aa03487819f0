"""How a worker shows that it is still at an on-demand part, and how much of it may have been sent."""

from __future__ import annotations

import msgspec

from airflow_provider_llm._core.ledger.state import PartState
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.versions import FORMAT_VERSION


class Heartbeat(msgspec.Struct):
    at: float  # zero once the worker has left
    done: int
    # The intent to pay: the worker starts no more of the part's requests than this, counting those that are saved.
    allowed: int = 0
    format_version: int = FORMAT_VERSION


def heartbeat_file(run_folder: Location, part: PartState, writer: str, intent: int) -> Location:
    return run_folder / "parts" / f"{part.part.id}.{writer}.{intent}.alive"


def last_heartbeat(run_folder: Location, part: PartState) -> Heartbeat | None:
    """None if the worker left in good order."""
    if not part.intent or (data := heartbeat_file(run_folder, part, part.intent.writer, part.intents).read()) is None:
        return None
    try:
        return msgspec.json.decode(data, type=Heartbeat)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return Heartbeat(part.intent.at, 0, allowed=part.part.requests)
