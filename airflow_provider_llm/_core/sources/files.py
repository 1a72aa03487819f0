"""Which reader takes each file of a source."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator
from pathlib import Path

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.source_options import SourceOptions
from airflow_provider_llm._core.sources.batches import Member, Readable
from airflow_provider_llm._core.sources.columns import match_column
from airflow_provider_llm._core.sources.csv_file import open_csv
from airflow_provider_llm._core.sources.delta_table import open_delta
from airflow_provider_llm._core.sources.documents import open_document
from airflow_provider_llm._core.sources.jsonl_file import open_jsonl
from airflow_provider_llm._core.sources.listing import HIDDEN_RULE, SourceFile, format_of, list_source
from airflow_provider_llm._core.sources.manifests import verified_copy
from airflow_provider_llm._core.sources.parquet_file import open_parquets
from airflow_provider_llm._core.sources.workbook import open_workbook
from airflow_provider_llm._core.storage.locations import Location

log = logging.getLogger(__name__)


def open_files(source: Location, needed: Collection[str], scratch: Path, options: SourceOptions) -> list[Member]:
    listed, hidden = list_source(source, documents=options.format == "files")
    parts = zip(listed, _parts(listed, needed, scratch, options), strict=True)
    members = [Member(str(entry.location), part, entry.partition) for entry, part in parts if part]
    # Every document is a row, so none is opened to find that out.
    if hidden and not any(options.format == "files" or next(member.part.read(), None) for member in members):
        raise InputError(f"The source {source} has no rows, but it passed over {hidden}. {HIDDEN_RULE}")
    if hidden:
        log.warning("Passed over %s. %s", hidden, HIDDEN_RULE)
    return members


def _parts(
    listed: list[SourceFile], needed: Collection[str], scratch: Path, options: SourceOptions
) -> Iterator[Readable | None]:
    kinds = ["delta" if entry.in_delta else options.format or format_of(entry.location) for entry in listed]
    files = [
        verified_copy(entry.location, entry.checksum, scratch) if entry.checksum and kind != "files" else entry.location
        for entry, kind in zip(listed, kinds, strict=True)
    ]

    def all_of(wanted: str) -> list[Location]:
        return [file for file, kind in zip(files, kinds, strict=True) if kind == wanted]

    # In these formats, all files together decide a column's type.
    together = {
        "jsonl": iter(open_jsonl(all_of("jsonl"), options.encoding)),
        "parquet": iter(open_parquets(all_of("parquet"), scratch)),
    }
    for entry, file, kind in zip(listed, files, kinds, strict=True):
        in_file = [name for name in needed if match_column(name, list(entry.partition)) is None]
        if kind in together:
            yield next(together[kind])
        elif kind == "csv":
            yield open_csv(file, in_file, options)
        elif kind == "xlsx":
            yield open_workbook(file, in_file, scratch, options)
        elif kind == "delta":
            yield open_delta(file, entry.in_delta, scratch)
        else:
            yield open_document(file, options.encoding, needs_text=match_column("text", in_file) is not None)
