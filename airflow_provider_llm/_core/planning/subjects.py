"""Whose row is whose. Only a hash of each subject is stored."""

from __future__ import annotations

import hashlib
import re
import unicodedata

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.planning.prepared import SUBJECTS
from airflow_provider_llm._core.sources.columns import listed, match_column
from airflow_provider_llm._core.storage.tables import KEY
from airflow_provider_llm._core.storage.values import python_values

_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")
_UUID = re.compile(r"\{?([0-9a-f]{8})-([0-9a-f]{4})-([0-9a-f]{4})-([0-9a-f]{4})-([0-9a-f]{12})\}?")


def subject_hash(value: object) -> bytes | None:
    """The same for a cell and for what a person would type to mean it. None for a null or blank, which is nobody.

    Stored hashes outlive releases, so these rules never change.
    """
    if value is None or type(value).__name__ == "NAType" or value != value:  # pandas has NA, NaN and NaT
        return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    elif isinstance(value, bytes):
        decoded = value.decode(errors="surrogateescape")
        value = decoded if decoded.strip().isprintable() else value.hex()  # such as a UUID
    # Letter case is ignored: erasing too much costs one more request, and erasing too little breaks a promise.
    text = unicodedata.normalize("NFC", str(value).strip().casefold())
    if parts := _WHOLE_NUMBER.fullmatch(text) or _UUID.fullmatch(text):
        text = "".join(parts.groups())
    return hashlib.sha256(b"subject\0" + text.encode(errors="replace")).digest()[: KEY.byte_width] if text else None


def subject_column_in(schema: pa.Schema, name: str | None) -> str | None:
    """The source's column that `name` means."""
    if name is None or not schema.names:
        return None
    if (column := match_column(name, schema.names)) is None:
        raise InputError(
            f"The source has no column {name!r}, which subject_column names. Its columns are: {listed(schema.names)}."
        )
    if pa.types.is_nested(schema.field(column).type) and column != SUBJECTS:
        raise InputError(f"subject_column {column!r} holds lists or objects. Name a column with one value in each row.")
    return column


def with_subjects(requests: pa.Table, rows: pa.Table, column: str | None) -> pa.Table:
    if column is None:
        return requests
    if column == SUBJECTS:
        each = rows[column].combine_chunks().cast(pa.list_(KEY))
        firsts = pc.list_slice(each, 0, 1, return_fixed_size_list=True).values
        return requests.append_column("subject", firsts).append_column("subjects", each)
    return requests.append_column("subject", pa.array(map(subject_hash, python_values(rows[column])), KEY))


def subject_pairs(requests: pa.Table) -> pa.Table:
    """A `key` and a `subject` for everyone whose rows went into each request."""
    pairs = requests.select(["key", "subject"])
    if "subjects" not in requests.column_names:
        return pairs
    each = requests["subjects"].combine_chunks()
    return pa.concat_tables(
        [pairs, pa.table([requests["key"].take(pc.list_parent_indices(each)), each.flatten()], pairs.schema.names)]
    )
