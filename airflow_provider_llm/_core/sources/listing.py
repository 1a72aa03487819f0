"""Which files a source stands for, and in what order."""

from __future__ import annotations

import glob
import logging
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import unquote

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.source_options import Format
from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.sources.folders import entries_of, kind_of, regular
from airflow_provider_llm._core.sources.globs import Pattern, is_hidden, matches, split_glob, step
from airflow_provider_llm._core.sources.lake_tables import DELTA_LOG, require_delta, table_above, table_format
from airflow_provider_llm._core.sources.manifests import MANIFEST, listed_parts
from airflow_provider_llm._core.sources.passed_over import data_among
from airflow_provider_llm._core.storage.locations import Location

log = logging.getLogger(__name__)

_FORMATS: dict[str, Format] = {
    "csv": "csv",
    "tsv": "csv",
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "parquet": "parquet",
    "pq": "parquet",
    **dict.fromkeys(("xlsx", "xlsm", "xlsb", "xls", "ods"), "xlsx"),
}
_NEVER_DATA = re.compile(
    r"(readme|license)(\.txt)?|thumbs\.db|desktop\.ini|.*_\$folder\$|.*\.(md|pdf|crc|md5|sha256)", re.I
)
_CHECKSUM_OR_LITTER = re.compile(r"thumbs\.db|desktop\.ini|.*_\$folder\$|.*\.(crc|md5|sha256)", re.I)
_EVERYTHING: set[Pattern] = {(), ("*",), ("**",)}
_AS_DOCUMENTS = 'To make a row of each document, set source_options={"format": "files"}.'
HIDDEN_RULE = (
    "Names that start with _ or . are left out. To read them, rename them, or spell out that first character "
    "in the source."
)


class SourceFile(NamedTuple):
    location: Location
    partition: dict[str, str | None]
    checksum: str | None = None
    in_delta: frozenset[Pattern] = frozenset()
    """Set if `location` is a Delta table: which of its files are wanted."""


def source_files(source: Location) -> list[Location]:
    """Every file that the source may stand for, whatever its options."""
    return [file.location for file in _Walk(documents=True).files(source)]


def list_source(source: Location, *, documents: bool) -> tuple[list[SourceFile], str]:
    """The files in reading order, and the names of hidden data files. Only a finished export may have no files."""
    walk = _Walk(documents)
    files = walk.files(source)
    if not files and not walk.finished:
        others = data_among([*walk.hidden, *walk.unmatched, *((file, False) for file in walk.skipped)])
        advice = [HIDDEN_RULE] * bool(data_among(walk.hidden)) + [_AS_DOCUMENTS] * bool(walk.skipped)
        passed = " ".join([f" It passed over {others}.", *advice]) if others else ""
        raise InputError(f"The source {source} matches no file. Check the path and that the data is there.{passed}")
    if not files and (skipped := data_among((file, False) for file in walk.skipped)):
        raise InputError(f"The source {source} has no table, but it passed over {skipped}. {_AS_DOCUMENTS}")
    for file in walk.skipped:
        log.warning("Skipped %s, which is not a %s.", file, "document" if documents else "table")
    if not documents and any(map(_may_lie_in_table, files)):
        place, pattern = _start(source)
        if above := table_above(place):
            require_delta(*above)
            inner = (*map(glob.escape, place.relative_to(above[0]).split("/")), *pattern)
            return [SourceFile(above[0], {}, in_delta=frozenset({inner}))], ""
    return files, data_among(walk.hidden)


def would_read(source: Location, file: Location) -> bool:
    """Whether a file at that place, which need not exist, would be part of the source."""
    folder, pattern = _start(source)
    routes = [(folder.path, file.path)]
    if source.is_local:
        routes.append((os.path.realpath(folder.path), os.path.realpath(file.path)))
    return source.fs.protocol == file.fs.protocol and any(
        matches([pattern], posixpath.relpath(path, start)) for start, path in routes
    )


def extension(file: Location) -> str:
    return posixpath.splitext(re.sub(r"\.(gz|gzip)$", "", file.name.lower()))[1].lstrip(".")


def format_of(file: Location) -> Format:
    if known := _FORMATS.get(extension(file)):
        return known
    raise InputError(
        f"The name of {file} does not say whether it is CSV, JSONL, Parquet or Excel. If it is one of them, say "
        f'which, as in source_options={{"format": "csv"}}. If not, leave it out with a glob. {_AS_DOCUMENTS}'
    )


def _start(source: Location) -> tuple[Location, Pattern]:
    return (source, ()) if kind_of(source) else split_glob(source)


def _may_lie_in_table(file: SourceFile) -> bool:
    return not file.checksum and not file.in_delta and extension(file.location) in ("parquet", "orc", "avro")


@dataclass
class _Walk:
    """Finds a source's files, and notes what it leaves out. A place comes with whether it is a folder."""

    documents: bool
    finished: bool = False
    hidden: list[tuple[Location, bool]] = field(default_factory=list)
    unmatched: list[tuple[Location, bool]] = field(default_factory=list)
    skipped: list[Location] = field(default_factory=list)

    def files(self, source: Location) -> list[SourceFile]:
        kind = kind_of(source)
        if kind == "file":
            return [SourceFile(regular(source), {})]
        folder, pattern = (source, ()) if kind else split_glob(source)
        found = self._below(folder, {pattern}, ()) if (kind or kind_of(folder)) == "directory" else ()
        # A table's own folder may be a partition too.
        return [
            file._replace(partition=_partition(file.location.relative_to(folder) + "/" * bool(file.in_delta)))
            for file in found
        ]

    def _below(self, folder: Location, patterns: set[Pattern], above: tuple[str, ...]) -> Iterator[SourceFile]:
        real_path = os.path.realpath(folder.path) if folder.is_local else folder.path
        if real_path in above:
            raise InputError(f"{folder} is a link to a folder that holds it. Remove the link.")
        if len(above) > limits.FOLDER_DEPTH:
            raise InputError(
                f"The folders in {above[0]} are nested deeper than the limit of {limits.FOLDER_DEPTH} levels. "
                "Move the files up, or leave the deep folders out with a glob."
            )
        entries = entries_of(folder)
        table = None if self.documents else table_format(folder, {name for name, is_folder in entries if is_folder})
        if table and (
            patterns & _EVERYTHING or any(map(_may_lie_in_table, _Walk(documents=True)._below(folder, patterns, above)))
        ):
            require_delta(folder, table)
            yield SourceFile(folder, {}, in_delta=frozenset(patterns))
        else:
            yield from self._among(folder, entries, patterns, (*above, real_path))

    def _among(
        self, folder: Location, entries: list[tuple[str, bool]], patterns: set[Pattern], above: tuple[str, ...]
    ) -> Iterator[SourceFile]:
        names = {name for name, _ in entries}
        steps = [(name, is_folder, step(patterns, name)) for name, is_folder in entries]
        # With a glob, a folder's marks count only if the glob takes its files, or would if it had any.
        only_marks = all(map(is_hidden, names)) and min(map(len, patterns)) <= 1
        takes_files = only_marks or () in patterns or any(() in left and not sub for _, sub, left in steps)
        if takes_files and MANIFEST in names:
            regular(folder / MANIFEST)
        if takes_files and (parts := listed_parts(folder, names)) is not None:
            self.finished = True
            wanted = (name for name in parts if () in step(patterns, name))
            yield from (SourceFile(regular(folder / name), {}, parts[name]) for name in wanted)
            return
        self.finished |= "_SUCCESS" in names and only_marks
        never_data = _CHECKSUM_OR_LITTER if self.documents else _NEVER_DATA
        for name, is_folder, left in steps:
            if is_folder and left:
                yield from self._below(folder / name, left, above)
            elif () in left and never_data.fullmatch(name):
                self.skipped.append(folder / name)
            elif () in left:
                yield SourceFile(regular(folder / name), {})
            elif is_hidden(name) and name != DELTA_LOG and (only_marks or _would_take(patterns, name, is_folder)):
                self.hidden.append((folder / name, is_folder))
            else:
                self.unmatched.append((folder / name, is_folder))


def _would_take(patterns: set[Pattern], hidden_name: str, is_folder: bool) -> bool:
    left = step(patterns, hidden_name, show_hidden=True)
    return bool(left) if is_folder else () in left


def _partition(relative_path: str) -> dict[str, str | None]:
    pairs = (name.partition("=") for name in relative_path.split("/")[:-1])
    return {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, equals, value in pairs
        if key and equals
    }
