"""A run buys a request only while it holds the earliest reservation on it, so overlapping runs pay once."""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.answers.catalog import Catalog, Reservation
from airflow_provider_llm._core.answers.lookup import KEYS, Pending, PendingWriter
from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.ledger.state import Pass
from airflow_provider_llm._core.planning.plan import INDEX
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._core.storage.spool import Spool, piles_for
from airflow_provider_llm._core.storage.tables import StoredTable, TableWriter

_HELD = pa.schema([*KEYS, ("holder", pa.int64())])
_TAG, _MOST_TAGS = 4, 1_000


class Share(NamedTuple):
    ours: Pending
    awaited: int  # requests that are left to other runs
    holders: tuple[tuple[str, int], ...]
    awaited_keys: Path | None = None


def store_keys(space: Workspace, reservation: Reservation, keys: Iterator[pa.Table], scratch: Path) -> None:
    with TableWriter(scratch / "reserved.parquet", KEYS) as writer:
        for table in keys:
            writer.write(table.select(["key"]))
    reservation.keys_file(space.work_dir).upload(writer.file)


def reserve(
    space: Workspace, owner: Pass, turn: int, pending: Pending, seen: Catalog, scratch: Path
) -> tuple[Catalog, list[Reservation]]:
    """Join the queue. Returns the catalog as of then, and the reservations that come first."""
    tags = (
        b64encode(b"".join(_tags(pa.table({"key": pending.keys()})).to_pylist())).decode()
        if pending.count <= _MOST_TAGS
        else None
    )
    ours = Reservation(id=new_id(), task=space.task, pass_id=owner.id, turn=turn, at=space.clock.now(), tags=tags)
    store_keys(space, ours, pending.blocks(["key"]), scratch)
    catalog = space.shelf(owner.planned).catalog.update(
        lambda catalog: (
            catalog if ours in catalog.reservations else catalog.but(reservations=(*catalog.reservations, ours))
        ),
        seen,
    )
    earlier = takewhile(lambda other: other != ours, catalog.reservations)
    # Another try at this very turn is no rival: the ledger lets only one of us open it.
    return catalog, [other for other in earlier if other.holder != ours.holder]


def share_out(
    space: Workspace, pending: Pending, reserved: Pending, earlier: Sequence[Reservation], scratch: Path
) -> Share:
    """Of what is pending, we may buy what we reserved and nobody had reserved before us."""
    if any(other.tags for other in earlier):
        own = pa.concat_arrays([_tags(block) for block in pending.blocks(["key"])] or [pa.array([], pa.binary())])
        earlier = [other for other in earlier if other.tags is None or _may_share(own, b64decode(other.tags))]
    if pending is reserved and not earlier:
        return Share(pending, 0, ())
    piles = piles_for(4 * pending.count)
    held, holders = Spool(_HELD, scratch), set()
    for place, other in enumerate(earlier):
        try:
            keys = StoredTable(other.keys_file(space.work_dir), "").blocks()
            held.add_by_key((table.append_column("holder", pa.repeat(place, len(table))) for table in keys), piles)
        except RecordError:  # it may hold any of them
            holders.add(place)
    unknown, ours = bool(holders), PendingWriter(scratch)
    allowed = Spool(KEYS, scratch).add_by_key(reserved.blocks(["key"]), piles)
    with TableWriter(scratch / "awaited.parquet", KEYS) as awaited:
        for pile, requests in Spool(INDEX, scratch).add_by_key(pending.blocks(), piles):
            keys, others = requests["key"].combine_chunks(), held.take(pile)
            holders.update(others["holder"].filter(pc.is_in(others["key"], keys)).unique().to_pylist())
            is_ours = pc.and_(pc.is_in(keys, allowed.take(pile)["key"].combine_chunks()), not unknown)
            is_ours = pc.and_not(is_ours, pc.is_in(keys, others["key"].combine_chunks()))
            ours.add(requests.filter(is_ours))
            awaited.write(requests.select(["key"]).filter(pc.invert(is_ours)))
    named = tuple(sorted({earlier[place].holder for place in holders}))
    return Share(ours.close(), awaited.rows, named, awaited.file if named else None)


def _tags(keys: pa.Table) -> pa.Array:
    return pc.binary_slice(keys["key"].combine_chunks().cast(pa.binary()), 0, _TAG)


def _may_share(tags: pa.Array, others: bytes) -> bool:
    listed = pa.array([others[at : at + _TAG] for at in range(0, len(others), _TAG)], pa.binary())
    return pc.any(pc.is_in(tags, listed), min_count=0).as_py()


def saved_by(reservation: Reservation, work_dir: Location) -> list[Location]:
    """The answers that its holder has saved so far. They reach the shelf only when its turn ends."""
    files = (reservation.task.folder(work_dir) / "bought").files()
    return [file for file in files if file.name.endswith(".parquet") and ".predicted." not in file.name]


def awaited_reservations(owner: Pass, catalog: Catalog) -> list[Reservation]:
    """Those that the pass's last turn left requests to, and that still stand."""
    holders = owner.turns[-1].rounds[0].holders if owner.turns else ()
    return list({held.holder: held for held in catalog.reservations if held.holder in holders}.values())
