"""Which files a source stands for, and in what order."""

from __future__ import annotations

import glob
import logging
import os
import posixpath
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.settings import Format
from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.sources.batches import changed
from airflow_provider_llm._core.sources.files.manifests import MANIFEST, listed_parts
from airflow_provider_llm._core.storage.locations import Location

_WILDCARD = re.compile(r"[*?\[]")
_EXTENSION = re.compile(r"\.\w+(\.gz)?$", re.I)

# What a path still has to match. Once it is empty, everything below is taken.
Pattern = tuple[str, ...]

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
_CHECKSUM_OR_SYSTEM_FILE = re.compile(r"thumbs\.db|desktop\.ini|~.*\.tmp|.*_\$folder\$|.*\.(crc|md5|sha256)", re.I)
_EVERYTHING: set[Pattern] = {(), ("*",), ("**",)}
_AS_DOCUMENTS = 'To make a row of each document, set source_options={"format": "documents"} or "files".'
HIDDEN_RULE = (
    "Names that start with _ or . are left out. To read them, rename them, or spell out that first character "
    "in the source."
)

_CHANGE_MARKS = ("mtime", "created", "ETag", "etag", "generation")

# A folder such as `.git` is not searched to its end.
_MOST_FOLDERS = 100
_MOST_NAMED = 5
_DATA = re.compile(
    r"(?!\._|~\$|readme|license)"
    r"(.*\.(csv|tsv|jsonl|ndjson|parquet|pq|xls[xmb]?|ods|orc|avro|txt|md|pdf|html?|docx|png|jpe?g)"
    r"|[^._].*\.json|_?part-[\w-]+|\d+_\d+)(\.(gz|gzip|bz2|zst|snappy|zip))?",
    re.I,
)

_DELTA, DELTA_LOG = "Delta", "_delta_log"
USE_A_QUERY = "Read it with Query(sql, conn_id=...), through an engine that knows the table"


def _split_glob(source: Location) -> tuple[Location, Pattern]:
    names = source.path.rstrip("/").split("/")
    first = next((at for at, name in enumerate(names) if _WILDCARD.search(name)), len(names))
    return replace(source, path="/".join(names[:first]) or "/"), tuple(names[first:])


def is_hidden(name: str) -> bool:
    """As in Spark, `_load_date=2026-03-01` is a partition. Office keeps `~$name` beside an open file."""
    return name.startswith((".", "~$")) or (name.startswith("_") and "=" not in name)


def step(patterns: Iterable[Pattern], name: str, *, show_hidden: bool = False) -> set[Pattern]:
    """What is left of the patterns after one more name of a path."""
    left: set[Pattern] = set()
    hidden = is_hidden(name) and not show_hidden
    for pattern in patterns:
        if not pattern or pattern[0] == "**":
            left |= set() if hidden else {pattern}
            left |= step({pattern[1:]}, name, show_hidden=show_hidden) if pattern else set()
        elif name == pattern[0] or (_fits(name, pattern[0]) and (pattern[0][0] == name[0] or not hidden)):
            left.add(pattern[1:])
    return left


def _fits(name: str, pattern: str) -> bool:
    """`*.pdf` also finds `SCAN.PDF`, as scanners and Windows name it."""
    lowered = _EXTENSION.sub(lambda found: found[0].lower(), name)
    return fnmatchcase(name, pattern) or bool(_WILDCARD.search(pattern) and fnmatchcase(lowered, pattern))


def matches(patterns: Iterable[Pattern], relative_path: str, *, show_hidden: bool = False) -> bool:
    left = set(patterns)
    for name in relative_path.split("/"):
        if name == "..":
            return False
        if name != ".":
            left = step(left, name, show_hidden=show_hidden)
    return () in left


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
        others = _data_among([*walk.hidden, *walk.unmatched, *((file, False) for file in walk.skipped)])
        advice = [HIDDEN_RULE] * bool(_data_among(walk.hidden)) + [_AS_DOCUMENTS] * bool(walk.skipped)
        passed = " ".join([f" It passed over {others}.", *advice]) if others else ""
        raise InputError(f"The source {source} matches no file. Check the path and that the data is there.{passed}")
    if not files and (skipped := _data_among((file, False) for file in walk.skipped)):
        raise InputError(f"The source {source} has no table, but it passed over {skipped}. {_AS_DOCUMENTS}")
    for file in walk.skipped:
        log.warning("Skipped %s, which is not a %s.", file, "document" if documents else "table")
    if not documents and any(map(_may_lie_in_table, files)):
        place, pattern = _start(source)
        if above := _table_above(place):
            _require_delta(*above)
            inner = (*map(glob.escape, place.relative_to(above[0]).split("/")), *pattern)
            return [SourceFile(above[0], {}, in_delta=frozenset({inner}))], ""
    return files, _data_among(walk.hidden)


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
    return (source, ()) if kind_of(source) else _split_glob(source)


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
        folder, pattern = (source, ()) if kind else _split_glob(source)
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
        table = None if self.documents else _table_format(folder, {name for name, is_folder in entries if is_folder})
        if table and (
            patterns & _EVERYTHING or any(map(_may_lie_in_table, _Walk(documents=True)._below(folder, patterns, above)))
        ):
            _require_delta(folder, table)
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
        never_data = _CHECKSUM_OR_SYSTEM_FILE if self.documents else _NEVER_DATA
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


def kind_of(place: Location) -> str | None:
    place.fs.invalidate_cache(place.path)
    try:
        # `exists` and `isfile` would take a time-out for "not there".
        return "directory" if place.fs.info(place.path)["type"] == "directory" else "file"
    except (FileNotFoundError, NotADirectoryError):
        return None


def regular(file: Location) -> Location:
    """Opening a pipe would wait for a writer, and a device may never end."""
    if file.is_local and os.path.islink(file.path) and not os.path.exists(file.path):
        raise InputError(f"{file} is a link to nothing. Remove it, or leave it out with a glob.")
    if file.is_local and os.path.exists(file.path) and not (os.path.isfile(file.path) or os.path.isdir(file.path)):
        raise InputError(f"{file} is a pipe, a socket or a device, not a file. Move it, or leave it out with a glob.")
    return file


def entries_of(folder: Location) -> list[tuple[str, bool]]:
    """The names in a folder in natural order, each with whether it is a folder."""
    if folder.is_local:
        with os.scandir(folder.path) as scan:
            entries = {(entry.name, entry.is_dir()) for entry in scan}
    else:
        folder.fs.invalidate_cache(folder.path)
        entries = {
            (posixpath.basename(entry["name"].rstrip("/")), entry["type"] == "directory")
            for entry in folder.fs.ls(folder.path, detail=True)
            # Consoles mark a folder with an empty object of the same name.
            if entry["name"].strip("/") != folder.path.strip("/")
        }
    return sorted(entries, key=lambda entry: (_natural(entry[0]), entry))


def version_of(facts: Mapping[str, Any]) -> str | None:
    """From what a file system says of a file. On a disk, `created` moves even where `mtime` is put back."""
    marks = [f"{facts[name]}" for name in _CHANGE_MARKS if facts.get(name) is not None]
    return " ".join([str(facts.get("size")), *marks]) if marks else None


def versions_of(files: Sequence[Location]) -> list[str | None]:
    """With one listing for each folder, and no file opened."""

    @lru_cache(64)
    def listing(folder: str) -> dict[str, Any]:
        return {posixpath.basename(entry["name"]): entry for entry in files[0].fs.ls(folder, detail=True)}

    def facts(file: Location) -> Mapping[str, Any]:
        return (
            file.fs.info(os.path.realpath(file.path))
            if file.is_local
            else listing(posixpath.dirname(file.path))[file.name]
        )

    try:
        return [version_of(facts(file)) for file in files]
    except (FileNotFoundError, KeyError):
        raise changed("The source") from None


def _natural(name: str) -> list[str | int]:
    return [int(piece) if at % 2 else piece for at, piece in enumerate(re.split(r"([0-9]+)", name))]


def _data_among(places: Iterable[tuple[Location, bool]]) -> str:
    """Names the first few data files among these files and folders. Empty if there are none."""
    waiting, found, folders = deque(places), list[str](), 0
    while waiting and len(found) <= _MOST_NAMED:
        place, is_folder = waiting.popleft()
        if not is_folder and _DATA.fullmatch(place.name):
            found.append(str(place))
        elif is_folder and folders < _MOST_FOLDERS:
            folders += 1
            with suppress(PermissionError, FileNotFoundError):
                waiting.extend((place / name, inner) for name, inner in entries_of(place))
    return ", ".join(found[:_MOST_NAMED]) + (" and more" if len(found) > _MOST_NAMED else "")


def _table_format(folder: Location, subfolders: Collection[str]) -> str | None:
    if DELTA_LOG in subfolders:
        return _DELTA
    if ".hoodie" in subfolders:
        return "Hudi"
    if "metadata" in subfolders:
        names = [name.removesuffix(".gz") for name, _ in entries_of(folder / "metadata")]
        if any(name.endswith((".metadata.json", "version-hint.text")) for name in names):
            return "Iceberg"
    return None


def _table_above(place: Location) -> tuple[Location, str] | None:
    """The nearest table that this file or folder lies in, and its format."""
    path, name = posixpath.split(place.path.rstrip("/"))
    while path.strip("/"):
        folder = replace(place, path=path)
        marks = [DELTA_LOG, ".hoodie", *(["metadata"] if name == "data" else [])]
        with suppress(PermissionError):  # Credentials often reach no higher than the source.
            if found := _table_format(folder, [mark for mark in marks if kind_of(folder / mark) == "directory"]):
                return folder, found
        path, name = posixpath.split(path)
    return None


def _require_delta(folder: Location, found: str) -> None:
    if found != _DELTA:
        raise InputError(
            f"{folder} is a table in the {found} format. Its files, read as they lie, would bring back deleted "
            f"rows. {USE_A_QUERY}."
        )
