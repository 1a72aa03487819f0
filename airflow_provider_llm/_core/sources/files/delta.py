"""A Delta table's current snapshot.

deltalake replays a local copy of the log, and our own Parquet reader reads the files that it names. Storage is
therefore reached only through the source's connection, and the rows come in the same order each time.
"""

from __future__ import annotations

import json
import logging
import posixpath
import re
import tempfile
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from airflow_provider_llm._core.contract.errors import InputError, needs_extra
from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.sources.batches import Batch, Readable
from airflow_provider_llm._core.sources.files.discovery import DELTA_LOG, USE_A_QUERY, Pattern, matches, regular
from airflow_provider_llm._core.sources.files.parquet import open_parquets
from airflow_provider_llm._core.storage.locations import Location, in_parallel

log = logging.getLogger(__name__)

_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
}
# The annotation that says what a column is known by in the files.
_MAPPED_BY = {"none": b"", "name": b"delta.columnMapping.physicalName", "id": b"delta.columnMapping.id"}
_FIELD_ID = b"PARQUET:field_id"
_ABSOLUTE = re.compile(r"/|\w+:/")
_LOG_FILE = re.compile(r"(\d{20})\..*(json|parquet)")


def open_delta(root: Location, patterns: Collection[Pattern], scratch: Path) -> Readable:
    """The rows in those of the snapshot's files that match."""
    with needs_extra("delta", f"{root} is a Delta table."):
        from deltalake import DeltaTable
    scratch.mkdir(parents=True, exist_ok=True)
    copy = Path(tempfile.mkdtemp(dir=scratch)).resolve()
    _copy(_log_files(root), root, copy)
    table = _asked(root, lambda: DeltaTable(copy))
    mapping = _check_protocol(root, table)
    schema = _asked(root, lambda: pa.schema(table.schema().to_arrow()))
    actions = _current_files(root, _asked(root, lambda: pa.table(table.get_add_actions())), patterns)
    kept = _kept_rows(root, table, actions, copy)
    log.info("%s: reading version %d of the Delta table.", root, table.version())
    try:
        parts = open_parquets([regular(root / action["path"]) for action in actions], scratch)
    except FileNotFoundError:
        raise InputError(f"{root} lacks a file that its Delta log names. Restore or repair the table.") from None

    logical = pa.schema(_field(field, lambda field: field.name) for field in schema)
    stored = pa.schema(_field(field, partial(_tag, _MAPPED_BY[mapping])) for field in schema)

    def read() -> Iterator[Batch]:
        for action, part in zip(actions, parts, strict=True):
            origin = root / action["path"]
            if part is None:
                raise InputError(f"{origin} is empty, though the Delta log names it. Restore or repair the table.")
            as_table = partial(_in_table_schema, origin, stored, logical, action.get("partition") or {})
            for rows in _without_deleted(part, kept.get(action["path"])):
                yield Batch(as_table(_named_by_id(origin, rows, part.schema) if mapping == "id" else rows), {})

    return Readable(logical, read)


def _asked(root: Location, question: Any) -> Any:
    try:
        return question()
    except Exception as error:  # deltalake raises plain Exception too, and may quote a row's statistics.
        raise InputError(
            f"The Delta log of {root} is damaged, incomplete or too new to read ({type(error).__name__}). "
            f"{USE_A_QUERY}."
        ) from None


def _log_files(root: Location) -> list[Location]:
    """Without the commits that the last checkpoint sums up."""
    checkpoint = regular(root / DELTA_LOG / "_last_checkpoint")
    try:
        with checkpoint.open() as stream:
            first = int(json.loads(stream.read(limits.DELTA_LINE_BYTES))["version"])
    except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError):
        first = 0
    return [
        file
        for file in (root / DELTA_LOG).files()
        if "/_sidecars/" in file.path or ((named := _LOG_FILE.fullmatch(file.name)) and int(named[1]) >= first)
    ]


def _copy(files: list[Location], root: Location, folder: Path) -> None:
    def fetch(file: Location) -> None:
        target = folder / file.relative_to(root)
        target.parent.mkdir(parents=True, exist_ok=True)
        file.fs.get_file(regular(file).path, str(target))
        if target.suffix == ".json":
            with target.open("rb") as lines:
                lengths = map(len, iter(partial(lines.readline, limits.DELTA_LINE_BYTES + 1), b""))
                if any(length > limits.DELTA_LINE_BYTES for length in lengths):
                    limit = f"the limit of {limits.DELTA_LINE_BYTES >> 20} MB"
                    raise InputError(f"{file} has a line that is longer than {limit}. {USE_A_QUERY}.")

    in_parallel(fetch, files)


def _check_protocol(root: Location, table: Any) -> str:
    """Returns the table's column mapping."""
    protocol = table.protocol()
    unknown = sorted(set(protocol.reader_features or ()) - _FEATURES)
    mapping = table.metadata().configuration.get("delta.columnMapping.mode", "none").lower()
    if mapping not in _MAPPED_BY:
        unknown.append(f"column mapping by {mapping}")
    if protocol.min_reader_version > 3:
        unknown.append(f"reader version {protocol.min_reader_version}")
    if unknown:
        raise InputError(f"{root} is a Delta table with {', '.join(unknown)}, which is not supported. {USE_A_QUERY}.")
    return mapping


def _current_files(root: Location, added: pa.Table, patterns: Collection[Pattern]) -> list[dict[str, Any]]:
    wanted = [
        name for name in ("path", "modification_time", "partition", "deletion_vector") if name in added.schema.names
    ]
    every = [action | {"path": unquote(action["path"])} for action in added.select(wanted).to_pylist()]
    if any(_lies_elsewhere(action) for action in every):
        raise InputError(
            f"{root} is a Delta table that names files outside its folder, as a clone does. {USE_A_QUERY}."
        )
    taken = [action for action in every if matches(patterns, action["path"], show_hidden=True)]
    if every and not taken:
        raise InputError(
            f"The source lies in the Delta table {root}, and none of its files is in the current snapshot. "
            "Give the table's folder as the source."
        )
    if len(taken) < len(every):
        log.warning("%s: the source takes %d of the Delta table's %d current files.", root, len(taken), len(every))
    return sorted(taken, key=lambda action: (action["modification_time"], action["path"]))


def _lies_elsewhere(action: dict[str, Any]) -> bool:
    path, vector = action["path"], action.get("deletion_vector") or {}
    absolute_vector = "p" in (vector.get("storage_type"), vector.get("storageType"))
    return bool(_ABSOLUTE.match(path)) or ".." in path.split("/") or absolute_vector


def _kept_rows(root: Location, table: Any, actions: list[dict[str, Any]], copy: Path) -> dict[str, pa.Array]:
    """For each file with a deletion vector, a mask of the rows that remain."""
    marked = {action["path"] for action in actions if action.get("deletion_vector")}
    if not marked:
        return {}
    _copy([file for file in root.files() if file.name.startswith("deletion_vector_")], root, copy)
    vectors = _asked(root, lambda: pa.table(table.deletion_vectors()))
    masks = {
        posixpath.relpath(unquote(uri.as_py().removeprefix("file://")), copy): mask.values
        for uri, mask in zip(vectors["filepath"], vectors["selection_vector"], strict=True)
    }
    if not marked <= masks.keys():
        raise InputError(f"A deletion vector of the Delta table {root} cannot be read. {USE_A_QUERY}.")
    return masks


def _without_deleted(part: Readable, kept: pa.Array | None) -> Iterator[pa.Table]:
    start = 0
    for rows, _ in part.read():
        # A mask may end at the last deleted row.
        mask = pa.array([], pa.bool_()) if kept is None else kept[start : start + len(rows)]
        start += len(rows)
        left = pa.concat_tables([rows[: len(mask)].filter(mask), rows[len(mask) :]]) if len(mask) else rows
        if len(left):
            yield left.combine_chunks()


def _tag(key: bytes, field: pa.Field) -> str:
    return (field.metadata or {}).get(key, b"").decode() or field.name


def _named_by_id(origin: Location, rows: pa.Table, in_file: pa.Schema) -> pa.Table:
    if not all(_FIELD_ID in (field.metadata or {}) for field in in_file if not field.name.startswith("_")):
        raise InputError(f"{origin} lacks the field ids by which its Delta table maps columns. {USE_A_QUERY}.")
    fields = [_field(field, partial(_tag, _FIELD_ID)) for field in in_file]
    columns = [column.combine_chunks().view(field.type) for column, field in zip(rows.columns, fields, strict=True)]
    return pa.Table.from_arrays(columns, schema=pa.schema(fields))


def _field(field: pa.Field, name_of: Callable[[pa.Field], str]) -> pa.Field:
    """Without annotations, and renamed at every depth."""
    type_, inner = field.type, partial(_field, name_of=name_of)
    if pa.types.is_struct(type_):
        type_ = pa.struct(map(inner, type_))
    elif pa.types.is_map(type_):
        type_ = pa.map_(inner(type_.key_field).type, inner(type_.item_field).type)
    elif pa.types.is_list(type_):
        type_ = pa.list_(inner(type_.value_field).type)
    elif pa.types.is_large_list(type_):
        type_ = pa.large_list(inner(type_.value_field).type)
    return pa.field(name_of(field), type_)


def _in_table_schema(
    origin: Location, stored: pa.Schema, logical: pa.Schema, partition: dict[str, Any], rows: pa.Table
) -> pa.Table:
    """An older file lacks the columns that came later, and may have narrower types."""
    names = {name.casefold(): name for name in rows.column_names}
    columns = []
    for in_file, field in zip(stored, logical, strict=True):
        name = names.get(in_file.name.casefold())
        try:
            if name is None or field.name in partition:
                columns.append(pa.array([partition.get(field.name)] * len(rows), field.type))
            else:
                columns.append(rows[name].cast(in_file.type).combine_chunks().view(field.type))
        except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError):
            raise InputError(f"{origin}: {field.name!r} cannot be read as {field.type}. {USE_A_QUERY}.") from None
    return pa.Table.from_arrays(columns, schema=logical)
