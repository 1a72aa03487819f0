"""What one folder holds, on disk or in object storage."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.sources.batches import changed
from airflow_provider_llm._core.storage.locations import Location

_CHANGE_MARKS = ("mtime", "created", "ETag", "etag", "generation")


def kind_of(place: Location) -> str | None:
    place.fs.invalidate_cache(place.path)
    try:
        # `exists` and `isfile` would take a time-out for "not there".
        return "directory" if place.fs.info(place.path)["type"] == "directory" else "file"
    except (FileNotFoundError, NotADirectoryError):
        return None


def regular(file: Location) -> Location:
    """Opening a pipe would wait for a writer, and a device may never end."""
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
